"""TensorFlow: every replica learns the cluster, and its own task in it, from TF_CONFIG."""

import json

from paceline.api.manifest import Job
from paceline.api.plan import Conduct
from paceline.errors import FieldError
from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, Seat, endpoint, literal
from paceline.protocol.messages import FrameworkEnv

_CHIEFS = ("chief", "master")
_ROLES = (*_CHIEFS, "worker", "ps", "evaluator")


def _is_dynamic(job: Job) -> bool:
    return bool(job.spec.tensorflow and job.spec.tensorflow.dynamic_workers)


def _has_chief(job: Job) -> bool:
    return any(name in job.spec.roles for name in _CHIEFS)


def wire(seat: Seat) -> FrameworkEnv:
    wiring, roles = generic.wire(seat), seat.job.spec.roles
    if sum(role.most for role in roles.values()) > 1:
        wiring["variables"]["TF_CONFIG"] = literal(json.dumps(_config(seat)))
        wiring["volatile"].append("TF_CONFIG")
    if "ps" in roles:
        # Or a call to a dead worker waits for it, and its work is never handed to another.
        wiring["defaults"]["GRPC_FAIL_FAST"] = "use_caller"
    return wiring


def _config(seat: Seat) -> dict[str, object]:
    cluster: dict[str, list[str] | dict[str, str]] = {
        role: [endpoint(peer.address, peer.port) for peer in peers]
        for role in _ROLES
        if (peers := seat.of_role(role))
    }
    if _is_dynamic(seat.job):
        index, own = seat.index, endpoint(seat.me.address, seat.me.port)
        cluster = {"ps": cluster["ps"]} if "ps" in cluster else {}
        # In a list, TensorFlow would take any address for that of task 0.
        cluster[seat.role] = {str(index): own} if index or seat.role == "worker" else [own]
    else:
        # Indexes have holes after a replica has been lost or removed by name; tasks may not.
        index = seat.of_role(seat.role).index(seat.me)
    return {"cluster": cluster, "task": {"type": seat.role, "index": index}, "environment": "cloud"}


def conduct(job: Job, role: str) -> Conduct:
    has_servers, dynamic = "ps" in job.spec.roles, _is_dynamic(job)
    if role in _CHIEFS:
        return Conduct()
    if role == "ps":
        # It takes its variables with it, and only a fresh start restores them from a checkpoint.
        return Conduct(awaited="none", serves=True)
    named = has_servers and not dynamic
    if role == "evaluator":
        return Conduct(alone=True, awaited="none", essential=False, named=named)
    everyone, led = job.spec.success_policy == "AllWorkers", _has_chief(job)
    return Conduct(
        alone=has_servers or dynamic,
        transient=dynamic,
        expendable=dynamic,
        awaited="all" if everyone else "none" if led else "first",
        serves=named and led and not everyone,
        # Dynamic workers only help a chief, which trains too.
        essential=not (dynamic and led),
        named=named,
    )


def settle(job: Job) -> tuple[Job, list[FieldError]]:
    _check_roles(job)
    roles, dynamic, warnings = job.spec.roles, _is_dynamic(job), []
    if dynamic and "ps" not in roles:
        problem = "without a ps role each worker knows only itself, and so trains on its own"
        warnings.append(FieldError(("spec", "tensorflow", "dynamicWorkers"), problem))
    if job.spec.success_policy == "AllWorkers" and _has_chief(job) and conduct(job, "worker").named:
        problem = (
            "the workers of ParameterServerStrategy never exit, so such a job would never end; "
            "remove this unless yours do"
        )
        warnings.append(FieldError(("spec", "successPolicy"), problem))
    if "evaluator" in roles and roles["evaluator"].replicas > 1 and not dynamic:
        problem = "TensorFlow's own strategies refuse a cluster with more than one evaluator"
        warnings.append(FieldError(("spec", "roles", "evaluator", "replicas"), problem))
    return job, warnings


def _check_roles(job: Job) -> None:
    roles = job.spec.roles
    if all(name in roles for name in _CHIEFS):
        problem = "master is an older name for chief, and a job has only one; remove either"
        raise FieldError(("spec", "roles", "master"), problem)
    if "worker" not in roles:
        if not _has_chief(job):
            raise FieldError(("spec", "roles"), "nothing here trains; add a worker or a chief")
        problem = "the job has no worker role; add one, or remove this"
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
            problem = f"is {role.replicas}, but a job has only one {name}; make the others workers"
            raise FieldError((*at, "replicas"), problem)
        if name != "worker" and role.least != role.most:
            field = "maxReplicas" if role.most != role.replicas else "minReplicas"
            problem = f"only workers can be elastic in a tensorflow job, not {name}; remove this"
            raise FieldError((*at, field), problem)


FRAMEWORK = Framework(
    roles=_ROLES, wire=wire, settle=settle, conduct=conduct, port=2222, settings="tensorflow"
)
