"""Checks helper roles and gives the ranks their addresses. The frameworks never see helpers."""

from paceline.api.manifest import Job
from paceline.api.overlay import host_of
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.frameworks.contract import ReplicaContext

ROLE_POLICY = RolePolicy(helper=True, must_succeed="none", essential=False, stable_name=True)


def helpers_of(job: Job) -> list[str]:
    return sorted(name for name, role in job.spec.roles.items() if role.helper)


def without_helpers(job: Job) -> Job:
    if not helpers_of(job):
        return job
    return job.with_spec(roles={n: role for n, role in job.spec.roles.items() if not role.helper})


def check(job: Job) -> None:
    for name in helpers_of(job):
        role, at = job.spec.roles[name], ("spec", "roles", name)
        sizes = {"replicas": role.replicas, "maxReplicas": role.most, "processes": role.processes}
        for field, size in sizes.items():
            if size != 1:
                raise FieldError((*at, field), f"is {size}, but a helper is one process; remove it")
        if role.port:
            raise FieldError((*at, "port"), "a helper picks its own ports; remove it")
    if not without_helpers(job).spec.roles:
        raise FieldError(("spec", "roles"), "has only helpers, so nothing trains; add a worker")


def variable_for(role: str) -> str:
    return "PACELINE_HELPER_" + role.upper().replace("-", "_")


def addresses(context: ReplicaContext) -> dict[str, str]:
    found, runtime = {}, context.runtime
    for name in helpers_of(context.job):
        known_as = ".".join(filter(None, host_of(context.job, (name, 0))))
        address = "127.0.0.1" if runtime.loopback else context.helpers.get(name, context.host)
        found[variable_for(name)] = known_as if known_as and runtime.resolves_known_as else address
    return found
