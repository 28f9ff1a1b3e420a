"""Reads the TrainingJob of et-operator."""

import re
from typing import Annotated, Literal

from pydantic import Field

from paceline.api.manifest import Count, RestartPolicy
from paceline.api.model import GPU, NonNegative
from paceline.api.quantities import parse_quantity
from paceline.errors import FieldError
from paceline.formats import kueue
from paceline.formats.foreign import INDEX, JOB, Foreign, Ignored, Translation, converts
from paceline.formats.replicas import UNLIMITED, Clean, ReplicaSpec, Restart, Role

_AT = ("spec", "etReplicaSpecs")
_SUSPENDED = "job-supervisor.kube-ai.io/job-suspended"
_RETRIES = 6
_BOTH_MODES_WORK = Ignored("both ssh and kubexec.sh reach the workers")
_FIXED_GROUP = re.compile(r"(?:^|[\s;&|/])(?:mpirun|mpiexec|deepspeed)\s")


class _Worker(ReplicaSpec):
    replicas: Count = 1
    min_replicas: Count | None = None
    max_replicas: Count = UNLIMITED


class _Replicas(Foreign):
    launcher: ReplicaSpec
    worker: _Worker


class _Spec(Foreign):
    et_replica_specs: _Replicas
    slots_per_worker: int | None = Field(default=None, ge=1, le=1024)
    clean_pod_policy: Clean = None
    launcher_attach_mode: Annotated[Literal["", "ssh", "kubexec"], _BOTH_MODES_WORK] = ""
    restart_policy: Restart = None
    backoff_limit: NonNegative | None = None


@converts(_Spec, framework="horovod")
def read(job: Translation, spec: _Spec) -> None:
    specs = spec.et_replica_specs
    job.put("roles", {}, _AT)
    launcher = _role(job, "launcher", specs.launcher, f"{JOB}-launcher")
    launcher.require_one_replica()
    worker = _role(job, "worker", specs.worker, f"{JOB}-worker-{INDEX}")
    if _FIXED_GROUP.search(launcher.line) and "horovodrun" not in launcher.line:
        job.put("framework", "mpi")
    least, most = specs.worker.min_replicas, specs.worker.max_replicas
    if least and least > most:
        raise FieldError((*worker.at, "minReplicas"), f"is above maxReplicas, which is {most}")
    worker.resize_within(least or min(specs.worker.replicas, most), most, worker.at)
    gpus = int(parse_quantity(worker.main.resources.limits.get(GPU, 0)))
    worker.put("processes", spec.slots_per_worker or gpus or 1, ("spec", "slotsPerWorker"))
    _retry(job, spec, launcher, worker)
    job.put("runPolicy.cleanPodPolicy", spec.clean_pod_policy or "Running")
    job.put("runPolicy.suspend", job.metadata.get("annotations", {}).get(_SUSPENDED) == "true")
    kueue.apply_labels(job)


def _role(job: Translation, name: str, spec: ReplicaSpec, host: str) -> Role:
    role = Role(job, name, spec, (*_AT, name))
    labels = {"training-job-name": JOB, "training-job-role": name, "replica-index": INDEX}
    role.label({"group-name": "kai.alibabacloud.com"} | labels)
    role.put("knownAs.host", host)
    return role


def _retry(job: Translation, spec: _Spec, launcher: Role, worker: Role) -> None:
    def ours(theirs: RestartPolicy | None) -> RestartPolicy:
        # et-operator's Always replaces a pod, and does not run a job again that has succeeded.
        return "OnFailure" if theirs == "Always" else theirs or "Never"

    whole = ours(spec.restart_policy) != "Never"
    for role in (launcher, worker):
        role.restart("OnFailure" if whole else ours(role.source.restart_policy))
    # et-operator replaces workers without limit, and only a restart of the whole job counts.
    restarts = whole or ours(launcher.source.restart_policy) != "Never"
    default = _RETRIES if restarts else -1
    limit = default if spec.backoff_limit is None else spec.backoff_limit
    job.put("runPolicy.backoffLimit", limit, ("spec", "backoffLimit"))
