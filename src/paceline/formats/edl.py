"""Reads the TrainingJob of Paddle EDL."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from paceline.api.documents import Path
from paceline.api.manifest import Count
from paceline.api.model import GPU, NonNegative, Text, VariableName, load
from paceline.api.pod import Requirements
from paceline.api.quantities import parse_quantity
from paceline.errors import FieldError
from paceline.formats import kueue
from paceline.formats.foreign import (
    INDEX,
    JOB,
    Foreign,
    Ignored,
    Translation,
    converts,
    in_any_case,
)
from paceline.formats.replicas import Size
from paceline.json_types import Json

_OLD_GPU = "alpha.kubernetes.io/nvidia-gpu"
_MAX_PSERVERS = ("spec", "pserver", "max-instance")
_AMOUNTS = ["limits", "requests"]
_OF_THE_SHELL = r"\.|cd|command|eval|exec|exit|export|set|source|time|ulimit|umask"
_NEEDS_NO_SHELL = re.compile(rf"(?!(?:{_OF_THE_SHELL})(?: |$))[\w./-]+( +[\w./=:,@+-]+)*")
_ETCD_HOST = re.compile(r"(?:\w+://)?(\[[^]]*\]|[^:/,]*)")
_Ports = Annotated[int, Field(ge=0, le=100)]


def _listed(value: Any) -> Any:
    return [value] * any(value.values()) if isinstance(value, dict) else value


class _Part(Foreign):
    resources: dict[str, Json | None] = Field(default_factory=dict)
    etcd_endpoint: Text = Field(default="", alias="etcd-endpoint")
    replica_spec: Annotated[Any, Ignored("it is only a record that EDL's controller wrote")] = None


class _Role(_Part):
    min_instance: Size = Field(default=0, alias="min-instance")
    max_instance: Size = Field(default=0, alias="max-instance")
    envs: dict[VariableName, Text] = Field(default_factory=dict)
    tolerations: list[Json] = Field(default_factory=list)
    node_selector: dict[str, str] = Field(default_factory=dict, alias="node_selector")


class _Trainer(_Role):
    min_instance: Count = Field(alias="min-instance")
    entrypoint: Text
    workspace: Text = ""
    passes: NonNegative = 0


class _Spec(Foreign):
    """The spec of a TrainingJob. Go writes 0 or an empty string for a field that is not set."""

    image: str = ""
    port: int = Field(default=0, ge=0, le=65_000)
    ports_num: _Ports = Field(default=0, alias="ports_num")
    ports_num_for_sparse: _Ports = Field(default=0, alias="ports_num_for_sparse")
    fault_tolerant: bool = Field(default=False, alias="fault_tolerant")
    passes: NonNegative = 0
    host_network: bool = Field(default=False, alias="host_network")
    volumes: list[Json] = Field(default_factory=list)
    volume_mounts: list[Json] = Field(default_factory=list, alias="VolumeMounts")
    node_selector: dict[str, str] = Field(default_factory=dict, alias="NodeSelector")
    # The spellings of EDL's first version, which named just one Secret.
    older_host_network: bool = Field(default=False, alias="hostNetwork")
    image_pull_secrets: Annotated[list[Json], BeforeValidator(_listed)] = Field(default=[])
    scheduler_name: str = ""
    master: _Part = Field(default_factory=_Part)
    pserver: _Role = Field(default_factory=_Role)
    trainer: _Trainer


@converts(_Spec, framework="paddle")
def read(job: Translation, spec: _Spec) -> None:
    trainer, pserver = spec.trainer, spec.pserver
    elastic = _max_size(trainer, "trainer") > trainer.min_instance
    if elastic and not spec.fault_tolerant:
        problem = "is above min-instance, which needs fault_tolerant: true"
        raise FieldError(("spec", "trainer", "max-instance"), problem)
    if trainer.passes and spec.passes not in (0, trainer.passes):
        problem = f"differs from trainer.passes, which is {trainer.passes}"
        raise FieldError(("spec", "passes"), problem)
    _add_role(job, spec, "worker", "trainer", trainer)
    if pserver.min_instance:
        _add_role(job, spec, "ps", "pserver", pserver)
    elif pserver.max_instance:
        job.warn(_MAX_PSERVERS, "changes nothing: min-instance is 0, so no pserver runs")
    if elastic and _max_size(pserver, "pserver") > pserver.min_instance > 0:
        job.put("roles.ps.maxReplicas", pserver.min_instance)
        job.warn(_MAX_PSERVERS, "changes nothing: only trainers are autoscaled")
    job.put("autoscale", elastic)
    # Under EDL, the job fails once as many trainers have failed as it began with.
    job.put("runPolicy.backoffLimit", trainer.min_instance - 1 if spec.fault_tolerant else 0)
    if passes := trainer.passes or spec.passes:
        at = ("spec", "trainer", "passes") if trainer.passes else ("spec", "passes")
        job.put("shards.passes", passes, at)
    why = "Paceline's controller does the master's work, so there is no master pod"
    job.warn_ignored(spec.master, ("spec", "master"), "resources", why)
    kueue.apply_labels(job)


def _max_size(role: _Role, name: str) -> int:
    if 0 < role.max_instance < role.min_instance:
        problem = f"is below min-instance, which is {role.min_instance}"
        raise FieldError(("spec", name, "max-instance"), problem)
    return role.max_instance or role.min_instance


def _add_role(job: Translation, spec: _Spec, ours: str, theirs: str, role: _Role) -> None:
    at, line, port = ("spec", theirs), spec.trainer.entrypoint.strip(), spec.port or 7164
    if not line:
        raise FieldError(("spec", "trainer", "entrypoint"), "is empty; name the command")
    for kind in role.resources:
        if kind.lower() not in _AMOUNTS:
            job.warn((*at, "resources", kind), "changes nothing: use limits or requests")
    namespace = {"fieldRef": {"fieldPath": "metadata.namespace"}}
    container = {
        "name": theirs,
        "env": [{"name": "NAMESPACE", "valueFrom": namespace}],
        "resources": _resources(role, at),
        "volumeMounts": spec.volume_mounts,
    }
    if ours == "ps":
        count = (spec.ports_num or 1) + (spec.ports_num_for_sparse or 1)
        container["ports"] = [{"containerPort": port + each} for each in range(count)]
    pod = {
        "containers": [_given(container)],
        "volumes": spec.volumes,
        "hostNetwork": spec.host_network or spec.older_host_network,
        "nodeSelector": spec.node_selector | role.node_selector,
        "tolerations": role.tolerations,
        "imagePullSecrets": spec.image_pull_secrets,
        "schedulerName": spec.scheduler_name,
    }
    etcd = _etcd(role.etcd_endpoint or spec.master.etcd_endpoint)
    native = {
        "replicas": role.min_instance,
        "maxReplicas": _max_size(role, theirs),
        # Without a shell in between, a Python script can restart warm.
        "command": line.split() if _NEEDS_NO_SHELL.fullmatch(line) else ["sh", "-c", line],
        "env": _variables(spec) | etcd | role.envs,
        "workingDir": spec.trainer.workspace or None,
        "image": spec.image or "paddlepaddle/paddlecloud-job",
        "restartPolicy": "OnFailure" if spec.fault_tolerant else "Never",
        "port": port,
        "template": {"spec": _given(pod)},
        "knownAs": {
            "host": f"{JOB}-{theirs}-{INDEX}",
            "labels": {"paddle-job-pserver" if ours == "ps" else "paddle-job": JOB},
            "env": {"PYTHONPATH": "."},
        },
    }
    job.put(f"roles.{ours}", native, at)
    template: Path = ("spec", "roles", ours, "template")
    job.origins |= {
        ("spec", "roles", ours, "command"): ("spec", "trainer", "entrypoint"),
        ("spec", "roles", ours, "replicas"): (*at, "min-instance"),
        template: ("spec",),
        (*template, "spec"): ("spec",),
        (*template, "spec", "containers", 0): at,
        (*template, "spec", "containers", 0, "volumeMounts"): ("spec", "VolumeMounts"),
    }


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _resources(role: _Role, at: Path) -> Json:
    renamed = {
        kind: {GPU if name == _OLD_GPU else name: amount for name, amount in amounts.items()}
        for kind, amounts in in_any_case(role.resources, _AMOUNTS).items()
        if amounts and kind in _AMOUNTS
    }
    load(Requirements, renamed, (*at, "resources"))
    return renamed


def _etcd(endpoint: str) -> dict[str, str]:
    """Returns the variables for an etcd of the user's own. The shard queue needs no etcd."""
    host = _ETCD_HOST.match(endpoint)
    return {"ETCD_ENDPOINT": endpoint, "ETCD_IP": host[1]} if host and endpoint else {}


def _variables(spec: _Spec) -> dict[str, str]:
    """Returns the environment variables that the framework does not set by itself."""
    trainer, asked = spec.trainer, _resources(spec.trainer, ("spec", "trainer"))
    amounts = asked.get("limits", {}) | asked.get("requests", {})
    gpus, cpus = (math.ceil(parse_quantity(amounts.get(name, 0))) for name in (GPU, "cpu"))
    return {
        "ENTRY": trainer.entrypoint,
        "TOPOLOGY": trainer.entrypoint,
        "TRAINER_PACKAGE": trainer.workspace,
        "PADDLE_INIT_PORTS_NUM": str(spec.ports_num or 1),
        "PADDLE_INIT_PORTS_NUM_FOR_SPARSE": str(spec.ports_num_for_sparse or 1),
        "PADDLE_INIT_NUM_PASSES": str(trainer.passes or spec.passes or 1),
        "PADDLE_INIT_USE_GPU": str(int(gpus > 0)),
        "PADDLE_INIT_TRAINER_COUNT": str(gpus or cpus or 1),
    }
