"""Reads PyTorchJob, PaddleJob, XGBoostJob, JAXJob and TFJob."""

import re
from typing import Any, Literal

from pydantic import Field

from paceline.api.documents import Document, Path
from paceline.api.manifest import RestartPolicy
from paceline.api.model import NonNegative
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, validated
from paceline.formats.foreign import Foreign, Source, Translation
from paceline.formats.kubeflow import common
from paceline.formats.replicas import UNLIMITED, Role, Size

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
_RENDEZVOUS = "rdzv_backend rdzv_host rdzv_port rdzv_id rdzv_conf standalone"
_TF_ROLES = {name: name.lower() for name in ("Chief", "Master", "PS", "Worker", "Evaluator")}


class _ElasticPolicy(Foreign):
    min_replicas: Size = 0
    max_replicas: Size = 0
    max_restarts: NonNegative | None = None
    metrics: Any = None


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
            raise FieldError(
                (*_ELASTIC, "minReplicas"), f"is {least}, above maxReplicas, which is {most}"
            )
        worker.resize_within(max(least - others, 1), max(most - others, 1), _ELASTIC)
    job.limit_retries(policy.max_restarts, (*_ELASTIC, "maxRestarts"))
    if policy.metrics:
        job.warn_ignored(
            policy, _ELASTIC, "metrics", "no autoscaler is created; let yours scale the PacelineJob"
        )


def _restart(role: Role, default: RestartPolicy, *, retried: bool) -> None:
    """With `retried`, the launcher retries whatever the pod's restart policy is."""
    policy = role.source.restart_policy or default
    role.restart("OnFailure" if retried and policy in ("Never", "ExitCode") else policy)


class _TorchElasticPolicy(_ElasticPolicy):
    n_proc_per_node: Size = 0
    rdzv_backend: str = ""
    rdzv_host: str = ""
    rdzv_port: int = 0
    rdzv_id: str = ""
    rdzv_conf: Any = None
    standalone: bool = False


class _PyTorchSpec(common.Spec):
    replica_specs: common.Replicas = Field(alias="pytorchReplicaSpecs")
    elastic_policy: _TorchElasticPolicy | None = None
    nproc_per_node: Any = None  # text, but people leave the quotes out


class PyTorchJob(Source):
    spec: _PyTorchSpec


def read_pytorch(document: Document, bundle: Bundle) -> None:
    source = validated(PyTorchJob, document)
    spec, policy = source.spec, source.spec.elastic_policy
    job = common.begin(source, spec, "pytorch")
    roles = common.roles(job, spec, _ROLES, "pytorchjob-controller")
    processes, at = _processes(spec)
    for role in roles.values():
        role.choose_main_container("pytorch")
        retried = bool(policy and policy.max_restarts) or bool(_OWN_RETRIES.search(role.line))
        _restart(role, "OnFailure", retried=retried)
        configure_torchrun(job, role, processes, at)
    if master := roles.get("Master"):
        master.require_one_replica()
        common.mark_master(master)
        job.put("successPolicy", "Leader")
    if policy:
        _apply_elastic(job, policy, roles.get("Worker"), others=int(bool(master)))
        job.warn_ignored(policy, _ELASTIC, _RENDEZVOUS, "Paceline provides the rendezvous")
    common.end(job, spec, document, bundle)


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
            raise FieldError(
                at, f"is {given}, but elasticPolicy.nProcPerNode is {older}; remove one"
            )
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


class PaddleJob(Source):
    spec: _PaddleSpec


class XGBoostJob(Source):
    spec: _XGBoostSpec


class JAXJob(Source):
    spec: _JAXSpec


def read_paddle(document: Document, bundle: Bundle) -> None:
    source = validated(PaddleJob, document)
    spec, policy = source.spec, source.spec.elastic_policy
    job, names = common.begin(source, spec, "paddle"), {"Master": "ps", "Worker": "worker"}
    roles = common.roles(job, spec, names, "paddlejob-controller")
    for role in roles.values():
        role.choose_main_container("paddle")
        _restart(role, "OnFailure", retried=bool(policy and policy.max_restarts))
    if master := roles.get("Master"):
        common.mark_master(master)
    if policy:
        _apply_elastic(job, policy, roles.get("Worker"))
    common.end(job, spec, document, bundle)


def read_xgboost(document: Document, bundle: Bundle) -> None:
    source = validated(XGBoostJob, document)
    job = common.begin(source, source.spec, "xgboost")
    roles = common.roles(job, source.spec, _ROLES, "xgboostjob-controller")
    if "Master" not in roles:
        raise FieldError(source.spec.replicas_at, "needs the role Master; add it")
    roles["Master"].require_one_replica()
    common.mark_master(roles["Master"])
    for role in roles.values():
        role.choose_main_container("xgboost")
        role.restart(role.source.restart_policy or "Never")
    job.put("successPolicy", "Leader")
    common.end(job, source.spec, document, bundle)


def read_jax(document: Document, bundle: Bundle) -> None:
    source = validated(JAXJob, document)
    job = common.begin(source, source.spec, "jax")
    roles = common.roles(job, source.spec, {"Worker": "worker"}, "jaxjob-controller")
    roles["Worker"].choose_main_container("jax")
    roles["Worker"].restart(roles["Worker"].source.restart_policy or "Never")
    common.end(job, source.spec, document, bundle)


class _TFSpec(common.Spec):
    replica_specs: common.Replicas = Field(alias="tfReplicaSpecs")
    success_policy: Literal["", "AllWorkers"] = ""
    enable_dynamic_worker: bool = False


class TFJob(Source):
    spec: _TFSpec


def read_tensorflow(document: Document, bundle: Bundle) -> None:
    source = validated(TFJob, document)
    spec = source.spec
    job = common.begin(source, spec, "tensorflow")
    roles = common.roles(job, spec, _TF_ROLES, "tfjob-controller")
    for role in roles.values():
        role.choose_main_container("tensorflow")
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
    common.end(job, spec, document, bundle)
