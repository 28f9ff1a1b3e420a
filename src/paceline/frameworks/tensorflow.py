"""TensorFlow: every replica learns the cluster, and its own task in it, from TF_CONFIG."""

import json

from paceline.api.manifest import Job
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, ReplicaContext, endpoint, literal
from paceline.protocol.messages import LIBRARY_SIGTERM_VARIABLE, FrameworkEnv

_CHIEFS = ("chief", "master")
_ROLES = (*_CHIEFS, "worker", "ps", "evaluator")


def _is_dynamic(job: Job) -> bool:
    return bool(job.spec.tensorflow and job.spec.tensorflow.dynamic_workers)


def _has_chief(job: Job) -> bool:
    return any(name in job.spec.roles for name in _CHIEFS)


def build_env(context: ReplicaContext) -> FrameworkEnv:
    env, roles = generic.build_env(context), context.job.spec.roles
    env["variables"][LIBRARY_SIGTERM_VARIABLE] = "1"
    if sum(role.most for role in roles.values()) > 1:
        env["variables"]["TF_CONFIG"] = literal(json.dumps(_config(context)))
        env["volatile"].append("TF_CONFIG")
    if "ps" in roles:
        # Otherwise a call to a dead worker waits for it, and its work is never handed to another.
        env["defaults"]["GRPC_FAIL_FAST"] = "use_caller"
    return env


def _config(context: ReplicaContext) -> dict[str, object]:
    cluster: dict[str, list[str] | dict[str, str]] = {
        role: [endpoint(peer.address, peer.port) for peer in peers]
        for role in _ROLES
        if (peers := context.of_role(role))
    }
    if _is_dynamic(context.job):
        index, own = context.index, endpoint(context.me.address, context.me.port)
        cluster = {"ps": cluster["ps"]} if "ps" in cluster else {}
        # In a list, TensorFlow would take any address for that of task 0.
        cluster[context.role] = {str(index): own} if index or context.role == "worker" else [own]
    else:
        # Indexes have holes after a replica has been lost or removed by name; tasks may not.
        index = context.of_role(context.role).index(context.me)
    task = {"type": context.role, "index": index}
    return {"cluster": cluster, "task": task, "environment": "cloud"}


def role_policy(job: Job, role: str) -> RolePolicy:
    has_servers, dynamic = "ps" in job.spec.roles, _is_dynamic(job)
    if role in _CHIEFS:
        return RolePolicy()
    if role == "ps":
        # Its variables die with it, and only a new round restores them from a checkpoint.
        return RolePolicy(must_succeed="none", is_server=True)
    stable_name = has_servers and not dynamic
    if role == "evaluator":
        return RolePolicy(
            restarts_alone=True, must_succeed="none", essential=False, stable_name=stable_name
        )
    everyone, led = job.spec.success_policy == "AllWorkers", _has_chief(job)
    return RolePolicy(
        restarts_alone=has_servers or dynamic,
        dynamic=dynamic,
        optional=dynamic,
        must_succeed="all" if everyone else "none" if led else "first",
        is_server=stable_name and led and not everyone,
        # Dynamic workers only help a chief, which trains too.
        essential=not (dynamic and led),
        stable_name=stable_name,
    )


def apply_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    _check_roles(job)
    roles, dynamic, warnings = job.spec.roles, _is_dynamic(job), []
    if dynamic and "ps" not in roles:
        problem = "without a ps role each worker knows only itself, and so trains alone"
        warnings.append(FieldError(("spec", "tensorflow", "dynamicWorkers"), problem))
    workers_only_serve = _has_chief(job) and "ps" in roles and not dynamic
    if job.spec.success_policy == "AllWorkers" and workers_only_serve:
        problem = (
            "the workers of ParameterServerStrategy never exit, so such a job would never end; "
            "remove this unless your workers exit"
        )
        warnings.append(FieldError(("spec", "successPolicy"), problem))
    if "evaluator" in roles and roles["evaluator"].replicas > 1 and not dynamic:
        problem = "TensorFlow's own strategies refuse a cluster with more than one evaluator"
        warnings.append(FieldError(("spec", "roles", "evaluator", "replicas"), problem))
    return job, warnings


def _check_roles(job: Job) -> None:
    roles = job.spec.roles
    if all(name in roles for name in _CHIEFS):
        problem = "master is an older name for chief; remove one of the two roles"
        raise FieldError(("spec", "roles", "master"), problem)
    if "worker" not in roles:
        if not _has_chief(job):
            raise FieldError(("spec", "roles"), "no role trains; add a worker or a chief")
        problem = "the job has no worker role; add that role, or remove this"
        if _is_dynamic(job):
            raise FieldError(("spec", "tensorflow", "dynamicWorkers"), problem)
        if job.spec.success_policy == "AllWorkers":
            raise FieldError(("spec", "successPolicy"), problem)
    for name, role in roles.items():
        at = ("spec", "roles", name)
        if role.processes > 1:
            problem = (
                f"is {role.processes}, but a TensorFlow task is one process, which uses all of "
                "its replica's GPUs; remove this, or raise replicas"
            )
            raise FieldError((*at, "processes"), problem)
        if name in _CHIEFS and role.replicas > 1:
            problem = f"is {role.replicas}, but a job has only one {name}; use workers instead"
            raise FieldError((*at, "replicas"), problem)
        if name != "worker" and role.least != role.most:
            field = "maxReplicas" if role.most != role.replicas else "minReplicas"
            problem = f"only workers can be elastic in a tensorflow job, not {name}; remove this"
            raise FieldError((*at, field), problem)


FRAMEWORK = Framework(
    roles=_ROLES,
    build_env=build_env,
    apply_defaults=apply_defaults,
    role_policy=role_policy,
    port=2222,
    settings="tensorflow",
)
