"""Reads PyTorchJob, PaddleJob, XGBoostJob, JAXJob and TFJob."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from paceline.api.documents import Path
from paceline.api.manifest import RestartPolicy
from paceline.api.model import NonNegative
from paceline.errors import FieldError
from paceline.formats.foreign import EMPTY, Foreign, Ignored, Translation, converts
from paceline.formats.kubeflow import common
from paceline.formats.replicas import NO_AUTOSCALER, UNLIMITED, Role, Size

_ELASTIC = ("spec", "elasticPolicy")
_ROLES = {"Master": "master", "Worker": "worker"}
_OWN_RETRIES = re.compile(r"\s--max[-_]restarts[=\s]+0*[1-9]")
# For programs that read torchrun's settings themselves.
_ALIASES = {
    "PET_NNODES": "$(GROUP_WORLD_SIZE)",
    "PET_NODE_RANK": "$(GROUP_RANK)",
    "PET_MASTER_ADDR": "$(MASTER_ADDR)",
    "PET_MASTER_PORT": "$(MASTER_PORT)",
}
_RENDEZVOUS = Ignored("Paceline provides the rendezvous")
_TF_ROLES = {name: name.lower() for name in ("Chief", "Master", "PS", "Worker", "Evaluator")}


class _ElasticPolicy(Foreign):
    min_replicas: Size = 0
    max_replicas: Size = 0
    max_restarts: NonNegative | None = None
    metrics: Annotated[Any, Ignored(NO_AUTOSCALER, unless=EMPTY)] = None


def _apply_elastic(
    job: Translation, policy: _ElasticPolicy, worker: Role | None, others: int = 0
) -> None:
    """Applies the policy. Its sizes include `others` replicas besides the workers."""
    if worker is None:
        raise FieldError(_ELASTIC, "needs the role Worker; add it, or remove this policy")
    if policy.min_replicas or policy.max_replicas:
        least = policy.min_replicas or policy.max_replicas
        most = policy.max_replicas or policy.min_replicas
        if least > most:
            problem = f"is {least}, above maxReplicas, which is {most}"
            raise FieldError((*_ELASTIC, "minReplicas"), problem)
        worker.resize_within(max(least - others, 1), max(most - others, 1), _ELASTIC)
    job.limit_retries(policy.max_restarts, (*_ELASTIC, "maxRestarts"))


def _restart(role: Role, default: RestartPolicy, *, retried: bool) -> None:
    """With `retried`, the launcher retries whatever the pod's restart policy is."""
    policy = role.source.restart_policy or default
    role.restart("OnFailure" if retried and policy in ("Never", "ExitCode") else policy)


class _TorchElasticPolicy(_ElasticPolicy):
    n_proc_per_node: Size = 0
    rdzv_backend: Annotated[str, _RENDEZVOUS] = ""
    rdzv_host: Annotated[str, _RENDEZVOUS] = ""
    rdzv_port: Annotated[int, _RENDEZVOUS] = 0
    rdzv_id: Annotated[str, _RENDEZVOUS] = ""
    rdzv_conf: Annotated[Any, _RENDEZVOUS] = None
    standalone: Annotated[bool, _RENDEZVOUS] = False


class _PyTorchSpec(common.Spec):
    replica_specs: common.Replicas = Field(alias="pytorchReplicaSpecs")
    elastic_policy: _TorchElasticPolicy | None = None
    nproc_per_node: Any = None  # text, but people leave the quotes out


@converts(_PyTorchSpec, framework="pytorch")
def read_pytorch(job: Translation, spec: _PyTorchSpec) -> None:
    roles = common.begin(job, spec, _ROLES, "pytorchjob-controller", "pytorch")
    policy = spec.elastic_policy
    processes, at = _processes(spec)
    for role in roles.values():
        retried = bool(policy and policy.max_restarts) or bool(_OWN_RETRIES.search(role.line))
        _restart(role, "OnFailure", retried=retried)
        configure_torchrun(job, role, processes, at)
    if master := roles.get("Master"):
        master.require_one_replica()
        common.mark_master(master)
        job.put("successPolicy", "Leader")
    if policy:
        _apply_elastic(job, policy, roles.get("Worker"), others=int(bool(master)))
    common.end(job, spec)


def configure_torchrun(job: Translation, role: Role, processes: str, origin: Path) -> None:
    """Sets torchrun's environment variables. `processes` is a value for --nproc-per-node."""
    role.set_variable("PET_NPROC_PER_NODE", processes)
    role.put("knownAs.env", dict(_ALIASES))
    job.origins["spec", "roles", role.name, "processes"] = origin
    is_plain = role.main.command and re.fullmatch(r"\S*python[\d.]* (-u )?\S+\.py.*", role.line)
    if is_plain and processes not in ("auto", "1"):
        problem = f"the command of {role.name} runs once in each replica, as it is not torchrun"
        job.warn(origin, f"only sets PET_NPROC_PER_NODE: {problem}")


def _processes(spec: _PyTorchSpec) -> tuple[str, Path]:
    at: Path = ("spec", "nprocPerNode")
    given = "" if spec.nproc_per_node is None else str(spec.nproc_per_node)
    if older := spec.elastic_policy and spec.elastic_policy.n_proc_per_node:
        if given not in ("", "auto", str(older)):
            problem = f"is {given}, but elasticPolicy.nProcPerNode is {older}; remove one"
            raise FieldError(at, problem)
        return str(older), (*_ELASTIC, "nProcPerNode")
    if not re.fullmatch(r"|auto|cpu|gpu|[1-9][0-9]{0,3}", given):
        raise FieldError(at, f"must be auto, cpu, gpu or a number from 1 up, not {given[:40]!r}")
    return given or "auto", at


class _PaddleSpec(common.Spec):
    replica_specs: common.Replicas = Field(alias="paddleReplicaSpecs")
    elastic_policy: _ElasticPolicy | None = None


class _XGBoostSpec(common.Spec):
    replica_specs: common.Replicas = Field(alias="xgbReplicaSpecs")


class _JAXSpec(common.Spec):
    replica_specs: common.Replicas = Field(alias="jaxReplicaSpecs")


@converts(_PaddleSpec, framework="paddle")
def read_paddle(job: Translation, spec: _PaddleSpec) -> None:
    names, policy = {"Master": "ps", "Worker": "worker"}, spec.elastic_policy
    roles = common.begin(job, spec, names, "paddlejob-controller", "paddle")
    for role in roles.values():
        _restart(role, "OnFailure", retried=bool(policy and policy.max_restarts))
    if master := roles.get("Master"):
        common.mark_master(master)
    if policy:
        _apply_elastic(job, policy, roles.get("Worker"))
    common.end(job, spec)


@converts(_XGBoostSpec, framework="xgboost")
def read_xgboost(job: Translation, spec: _XGBoostSpec) -> None:
    roles = common.begin(job, spec, _ROLES, "xgboostjob-controller", "xgboost")
    if "Master" not in roles:
        raise FieldError(spec.replicas_at, "needs the role Master; add it")
    roles["Master"].require_one_replica()
    common.mark_master(roles["Master"])
    for role in roles.values():
        role.restart(role.source.restart_policy or "Never")
    job.put("successPolicy", "Leader")
    common.end(job, spec)


@converts(_JAXSpec, framework="jax")
def read_jax(job: Translation, spec: _JAXSpec) -> None:
    (worker,) = common.begin(job, spec, {"Worker": "worker"}, "jaxjob-controller", "jax").values()
    worker.restart(worker.source.restart_policy or "Never")
    common.end(job, spec)


class _TFSpec(common.Spec):
    replica_specs: common.Replicas = Field(alias="tfReplicaSpecs")
    success_policy: Literal["", "AllWorkers"] = ""
    enable_dynamic_worker: bool = False


@converts(_TFSpec, framework="tensorflow")
def read_tensorflow(job: Translation, spec: _TFSpec) -> None:
    roles = common.begin(job, spec, _TF_ROLES, "tfjob-controller", "tensorflow")
    for role in roles.values():
        role.restart(role.source.restart_policy or "Never")
        role.put("port", role.port_named("tfjob-port"), (*role.at, "template"))
    chief, worker = roles.get("Chief") or roles.get("Master"), roles.get("Worker")
    if leader := chief or worker:
        common.mark_master(leader)
    if spec.success_policy and chief:
        job.warn_ignored(spec, ("spec",), "success_policy", f"the exit of the {chief.name} decides")
    elif spec.success_policy:
        job.put("successPolicy", "AllWorkers", ("spec", "successPolicy"))
    if spec.enable_dynamic_worker and worker:
        job.put("tensorflow.dynamicWorkers", True, at := ("spec", "enableDynamicWorker"))
        worker.resize_within(1, UNLIMITED, at)
    elif spec.enable_dynamic_worker:
        job.warn_ignored(spec, ("spec",), "enable_dynamic_worker", "the job has no Worker")
    common.end(job, spec)
