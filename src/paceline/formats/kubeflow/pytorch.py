"""Reads a PyTorchJob."""

import re
from typing import Any

from paceline.api.documents import Document, Path
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, validated
from paceline.formats.foreign import Source, Translation
from paceline.formats.kubeflow import common, elastic
from paceline.formats.replicas import Role, Size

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


class ElasticPolicy(elastic.Policy):
    n_proc_per_node: Size = 0
    rdzv_backend: str = ""
    rdzv_host: str = ""
    rdzv_port: int = 0
    rdzv_id: str = ""
    rdzv_conf: Any = None
    standalone: bool = False


class _Spec(common.Spec):
    pytorch_replica_specs: common.Replicas
    elastic_policy: ElasticPolicy | None = None
    nproc_per_node: Any = None  # text, but people leave the quotes out


class PyTorchJob(Source):
    spec: _Spec


def read(document: Document, bundle: Bundle) -> None:
    source = validated(PyTorchJob, document)
    spec, policy = source.spec, source.spec.elastic_policy
    job = common.begin(source, spec, "pytorch")
    specs = spec.pytorch_replica_specs
    roles = common.roles(job, "pytorchReplicaSpecs", specs, _ROLES, "pytorchjob-controller")
    processes, at = _processes(spec)
    for role in roles.values():
        role.choose_main_container("pytorch")
        retried = bool(policy and policy.max_restarts) or bool(_OWN_RETRIES.search(role.line))
        elastic.restart(role, "OnFailure", retried=retried)
        configure_torchrun(job, role, processes, at)
    if master := roles.get("Master"):
        master.require_one_replica()
        common.mark_master(master)
        job.put("successPolicy", "Leader")
    if policy:
        elastic.apply(job, policy, roles.get("Worker"), others=int(bool(master)))
        job.warn_ignored(policy, elastic.AT, _RENDEZVOUS, "Paceline provides the rendezvous")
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


def _processes(spec: _Spec) -> tuple[str, Path]:
    at: Path = ("spec", "nprocPerNode")
    given = "" if spec.nproc_per_node is None else str(spec.nproc_per_node)
    if older := spec.elastic_policy and spec.elastic_policy.n_proc_per_node:
        if given not in ("", "auto", str(older)):
            raise FieldError(
                at, f"is {given}, but elasticPolicy.nProcPerNode is {older}; remove one"
            )
        return str(older), (*elastic.AT, "nProcPerNode")
    if not re.fullmatch(r"|auto|cpu|gpu|[1-9][0-9]{0,3}", given):
        raise FieldError(at, f"must be auto, cpu, gpu or a number from 1 up, not {given[:40]!r}")
    return given or "auto", at
