"""Per framework: its roles, and how its ranks are wired together. Pure."""

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import Plan, RolePlan
from paceline.api.submission import Requests
from paceline.errors import FieldError
from paceline.frameworks import generic, pytorch
from paceline.frameworks.contract import Framework

FRAMEWORKS = {"generic": generic.FRAMEWORK, "pytorch": pytorch.FRAMEWORK}


def framework_of(job: Job) -> Framework:
    if job.spec.framework not in FRAMEWORKS:
        raise FieldError(
            ("spec", "framework"),
            f"{job.spec.framework!r} is not supported; use {' or '.join(FRAMEWORKS)}",
        )
    return FRAMEWORKS[job.spec.framework]


def settle(job: Job) -> tuple[Job, list[FieldError]]:
    """The job with every default made explicit, and warnings. Settling twice changes nothing."""
    framework = framework_of(job)
    for name, role in job.spec.roles.items():
        if framework.roles and name not in framework.roles:
            known = " and ".join(framework.roles)
            raise FieldError(
                ("spec", "roles", name), f"a {job.spec.framework} job has only {known}"
            )
        job = job.with_role(name, min_replicas=role.least, max_replicas=role.most)
    job, warnings = framework.settle(job)
    if job.spec.queue:
        warnings.append(FieldError(("spec", "queue"), "changes nothing: all jobs share one queue"))
    return job, warnings


def plan_of(job: Job, requests: Requests) -> Plan:
    order = framework_of(job).roles or sorted(job.spec.roles)
    roles = {}
    for name in filter(job.spec.roles.__contains__, order):
        role = job.spec.roles[name]
        wanted = role.most if job.spec.autoscale else requests.sizes.get(name, role.replicas)
        roles[name] = RolePlan(
            desired=max(role.least, min(wanted, role.most)),
            least=role.least,
            processes=role.processes,
            restart_policy=role.restart_policy,
            resources=pod_of(job, name).resources,
        )
    return Plan(roles, job.spec.run_policy, requests, job.spec.monitor.hang_timeout_seconds)
