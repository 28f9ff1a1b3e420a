"""Knows each framework's roles and the environment variables that its ranks need. Pure."""

import re
from dataclasses import replace

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import Plan, RolePlan, RolePolicy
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
    spares,
    tensorflow,
    xgboost,
)
from paceline.frameworks.contract import Framework, ReplicaContext, default_role_policy, literal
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


def apply_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    """Checks a job, and returns it with explicit defaults and with warnings. It is idempotent."""
    helpers.check(job)
    result, warnings = _framework_defaults(helpers.without_helpers(job))
    for name in helpers.helpers_of(job):
        role = job.spec.roles[name].model_copy(update={"min_replicas": 1, "max_replicas": 1})
        result = result.with_spec(roles=result.spec.roles | {name: role})
    for name, role in result.spec.roles.items():
        if role.spares:
            spares.check(result, name, role_policy_of(result, name))
    return result, warnings + _scope_warnings(result)


def _framework_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    framework = framework_of(job)
    for name, role in job.spec.roles.items():
        if framework.roles and name not in framework.roles:
            known = ", ".join(framework.roles)
            raise FieldError(
                ("spec", "roles", name), f"a {job.spec.framework} job has only {known}"
            )
        if role.port and not framework.port:
            problem = f"{job.spec.framework} uses a new port for each round; remove this field"
            raise FieldError(("spec", "roles", name, "port"), problem)
        job = job.with_role(name, min_replicas=role.least, max_replicas=role.most)
    for block in {"tensorflow", "mpi"} - {framework.settings}:
        if getattr(job.spec, block):
            raise FieldError(("spec", block), f"does not apply to {job.spec.framework}; remove it")
    if job.spec.keep_state and job.spec.framework != "pytorch":
        raise FieldError(("spec", "keepState"), "is only for the framework pytorch; remove it")
    return framework.apply_defaults(job)


def _scope_warnings(job: Job) -> list[FieldError]:
    job, name = helpers.without_helpers(job), job.spec.framework
    if job.spec.monitor.restart_scope != "Replica" or name == "generic":
        return []
    if any(_framework_policy(job, role).restarts_alone for role in job.spec.roles):
        return []
    problem = f"is only for ranks that do not communicate: a rank cannot rejoin a {name} group"
    if all(_framework_policy(job, role).duty != "ranks" for role in job.spec.roles):
        problem = "changes nothing: the launcher exits when any of its ranks fails"
    return [FieldError(("spec", "monitor", "restartScope"), problem)]


def role_policy_of(job: Job, role: str) -> RolePolicy:
    """Returns the framework's policy for a role, as changed by `spec.monitor`."""
    if job.spec.roles[role].helper:
        return helpers.ROLE_POLICY
    policy, monitor = _framework_policy(helpers.without_helpers(job), role), job.spec.monitor
    holds_state = policy.is_server and not policy.restarts_alone  # such as a part of the model
    if monitor.restart_scope == "Replica" and policy.duty == "ranks" and not policy.restarts_alone:
        policy = replace(policy, restarts_alone=True, stable_name=bool(framework_of(job).port))
    if monitor.max_failure_rate is not None and policy.restarts_alone and not holds_state:
        policy = replace(policy, optional=True)
    return policy


def _framework_policy(job: Job, role: str) -> RolePolicy:
    framework = framework_of(job)
    if framework.role_policy:
        return framework.role_policy(job, role)
    return default_role_policy(job, role, framework.roles)


def port_of(job: Job, role: str) -> int:
    return job.spec.roles[role].port or framework_of(job, role).port


def framework_env_of(context: ReplicaContext) -> FrameworkEnv:
    """Returns the environment variables and files of one replica in one round."""
    job, addresses = context.job, helpers.addresses(context)
    if addresses and not job.spec.roles[context.role].helper:
        context = replace(context, job=helpers.without_helpers(job))
    env = framework_of(job, context.role).build_env(context)
    known = job.spec.roles[context.role].known_as
    variables = env["variables"] = env["variables"] | addresses
    for name, text in known.env.items() if known else ():
        env["defaults"][name] = _REFERENCE.sub(lambda m: variables.get(m[1], m[0]), literal(text))
        if any(each in env["volatile"] for each in _REFERENCE.findall(text)):
            env["volatile"].append(name)
    return env


def plan_of(job: Job, requests: Requests) -> Plan:
    """Reduces a job and the requests made since its submission to what the lifecycle needs."""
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
            policy=role_policy_of(job, name),
            port=port_of(job, name),
            vacant=frozenset(index for of, index in vacant if of == name),
            spares=role.spares or 0,
        )
    monitor = job.spec.monitor
    is_allowed = monitor.in_place or (monitor.in_place is None and not monitor.restart_scope)
    in_place = is_allowed and framework_of(job).recovers_in_place
    in_place = in_place and not any(role.policy.restarts_alone for role in roles.values())
    policy, keeps_state = job.spec.run_policy, bool(job.spec.keep_state)
    return Plan(roles, policy, requests, monitor, in_place=in_place, keeps_state=keeps_state)
