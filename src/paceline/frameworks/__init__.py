"""Per framework: its roles, and how its ranks are wired together. Pure."""

import re
from dataclasses import replace

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import Conduct, Plan, RolePlan
from paceline.api.status import from_ranges
from paceline.api.submission import Requests
from paceline.errors import FieldError
from paceline.frameworks import (
    generic,
    helpers,
    horovod,
    jax,
    mpi,
    paddle,
    pytorch,
    tensorflow,
    xgboost,
)
from paceline.frameworks.contract import Framework, Seat, as_equals, literal
from paceline.protocol.messages import FrameworkEnv

_REFERENCE = re.compile(r"\$\((\w+)\)")
FRAMEWORKS = {
    "generic": generic.FRAMEWORK,
    "horovod": horovod.FRAMEWORK,
    "jax": jax.FRAMEWORK,
    "mpi": mpi.FRAMEWORK,
    "paddle": paddle.FRAMEWORK,
    "pytorch": pytorch.FRAMEWORK,
    "tensorflow": tensorflow.FRAMEWORK,
    "xgboost": xgboost.FRAMEWORK,
}


def framework_of(job: Job, role: str = "") -> Framework:
    if role and job.spec.roles[role].helper:
        return generic.FRAMEWORK
    if job.spec.framework not in FRAMEWORKS:
        raise FieldError(
            ("spec", "framework"),
            f"{job.spec.framework!r} is not supported; use one of {', '.join(FRAMEWORKS)}",
        )
    return FRAMEWORKS[job.spec.framework]


def settle(job: Job) -> tuple[Job, list[FieldError]]:
    """The job with every default made explicit, and warnings. Settling twice changes nothing."""
    helpers.check(job)
    settled, warnings = _settle(helpers.without_helpers(job))
    for name in helpers.helpers_of(job):
        role = job.spec.roles[name].model_copy(update={"min_replicas": 1, "max_replicas": 1})
        settled = settled.with_spec(roles=settled.spec.roles | {name: role})
    return settled, warnings + _doubts_on_scope(settled)


def _settle(job: Job) -> tuple[Job, list[FieldError]]:
    framework = framework_of(job)
    for name, role in job.spec.roles.items():
        if framework.roles and name not in framework.roles:
            known = ", ".join(framework.roles)
            raise FieldError(
                ("spec", "roles", name), f"a {job.spec.framework} job has only {known}"
            )
        if role.port and not framework.port:
            problem = f"{job.spec.framework} takes a fresh port for each round; remove it"
            raise FieldError(("spec", "roles", name, "port"), problem)
        job = job.with_role(name, min_replicas=role.least, max_replicas=role.most)
    for block in {"tensorflow", "mpi"} - {framework.settings}:
        if getattr(job.spec, block):
            raise FieldError(("spec", block), f"means nothing to {job.spec.framework}; remove it")
    return framework.settle(job)


def _doubts_on_scope(job: Job) -> list[FieldError]:
    job, name = helpers.without_helpers(job), job.spec.framework
    if job.spec.monitor.restart_scope != "Replica" or name == "generic":
        return []
    if any(_own_conduct(job, role).alone for role in job.spec.roles):
        return []
    problem = f"suits only ranks that do not talk: a {name} group cannot take one back"
    if all(_own_conduct(job, role).duty != "ranks" for role in job.spec.roles):
        problem = "changes nothing: the launcher ends with any of its ranks"
    return [FieldError(("spec", "monitor", "restartScope"), problem)]


def conduct_of(job: Job, role: str) -> Conduct:
    if job.spec.roles[role].helper:
        return helpers.CONDUCT
    conduct, monitor = _own_conduct(helpers.without_helpers(job), role), job.spec.monitor
    holds_state = conduct.serves and not conduct.alone  # such as a part of the model
    if monitor.restart_scope == "Replica" and conduct.duty == "ranks" and not conduct.alone:
        conduct = replace(conduct, alone=True, named=bool(framework_of(job).port))
    if monitor.max_failure_rate is not None and conduct.alone and not holds_state:
        conduct = replace(conduct, expendable=True)
    return conduct


def _own_conduct(job: Job, role: str) -> Conduct:
    framework = framework_of(job)
    if framework.conduct:
        return framework.conduct(job, role)
    return as_equals(job, role, framework.roles)


def port_of(job: Job, role: str) -> int:
    return job.spec.roles[role].port or framework_of(job, role).port


def wiring_of(seat: Seat) -> FrameworkEnv:
    job, addresses = seat.job, helpers.addresses(seat)
    if addresses and not job.spec.roles[seat.role].helper:
        seat = replace(seat, job=helpers.without_helpers(job))
    wiring, known = framework_of(job, seat.role).wire(seat), job.spec.roles[seat.role].known_as
    variables = wiring["variables"] = wiring["variables"] | addresses
    for name, text in known.env.items() if known else ():
        wiring["defaults"][name] = _REFERENCE.sub(
            lambda m: variables.get(m[1], m[0]), literal(text)
        )
        if any(each in wiring["volatile"] for each in _REFERENCE.findall(text)):
            wiring["volatile"].append(name)
    return wiring


def plan_of(job: Job, requests: Requests) -> Plan:
    vacant = from_ranges(requests.vacant)
    training = helpers.without_helpers(job).spec.roles
    order = filter(training.__contains__, framework_of(job).roles or sorted(training))
    roles = {}
    for name in [*order, *helpers.helpers_of(job)]:
        role = job.spec.roles[name]
        wanted = role.most if job.spec.autoscale else requests.sizes.get(name, role.replicas)
        desired = max(role.least, min(wanted, role.most))
        roles[name] = RolePlan(
            desired=desired,
            least=role.least,
            processes=role.processes,
            restart_policy=role.restart_policy,
            resources=pod_of(job, name).resources,
            conduct=conduct_of(job, name),
            port=port_of(job, name),
            vacant=frozenset(index for of, index in vacant if of == name),
        )
    return Plan(roles, job.spec.run_policy, requests, job.spec.monitor)
