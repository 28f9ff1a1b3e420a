"""Reads the MPIJob of the Training Operator (v1) and of the MPI Operator (v2beta1)."""

import math
import re
from typing import Annotated, Literal

from pydantic import Field

from paceline.api.manifest import RestartPolicy
from paceline.errors import FieldError
from paceline.formats.foreign import INDEX, JOB, Ignored, Translation, converts
from paceline.formats.kubeflow import common
from paceline.formats.replicas import UNLIMITED, Role

_ROLES = {"Launcher": "launcher", "Worker": "worker"}
_SLOTS = ("spec", "slotsPerWorker")
_BATCH_JOB_RETRIES = 6  # v2beta1's launcher is a batch Job
_WAITS = Ignored("its command waits for the workers", unless=("", "WaitForWorkersReady"))


class _Spec(common.Spec):
    replica_specs: common.Replicas = Field(alias="mpiReplicaSpecs")
    slots_per_worker: int = Field(default=1, ge=1, le=1024)


class _SpecV1(_Spec):
    main_container: str = ""


class _SpecV2(_Spec):
    ssh_auth_mount_path: str = ""
    mpi_implementation: Literal["", "OpenMPI", "Intel", "MPICH"] = ""
    launcher_creation_policy: Annotated[Literal["", "AtStartup", "WaitForWorkersReady"], _WAITS] = (
        ""
    )
    run_launcher_as_worker: bool = False


@converts(_SpecV1, framework="mpi")
def read_v1(job: Translation, spec: _SpecV1) -> None:
    launcher, _ = _roles(job, spec, "mpijob-controller", spec.main_container, "Never")
    launcher.put("knownAs.host", f"{JOB}-launcher")
    common.mark_master(launcher)
    resources = launcher.main.resources
    if any("gpu" in name and str(n) != "0" for name, n in resources.limits.items()):
        _give_slots(job, launcher, spec)
    common.end(job, spec)


@converts(_SpecV2, framework="mpi")
def read_v2beta1(job: Translation, spec: _SpecV2) -> None:
    launcher, worker = _roles(job, spec, "mpi-operator", "", "OnFailure")
    if common.run_policy(spec).backoff_limit is None:
        job.limit_retries(_BATCH_JOB_RETRIES, ("spec", "runPolicy"))
    launcher.put("knownAs.host", f"{JOB}-launcher.{JOB}")
    if worker:
        worker.put("knownAs.host", f"{JOB}-worker-{INDEX}.{JOB}")
    for role in filter(None, (launcher, worker)):
        role.set_variable("K_MPI_JOB_ROLE", role.name)
        role.label({common.LABEL + "job-role": role.name})
    job.put("mpi.implementation", spec.mpi_implementation or None, ("spec", "mpiImplementation"))
    job.put("mpi.sshAuthMountPath", spec.ssh_auth_mount_path or None, ("spec", "sshAuthMountPath"))
    if spec.run_launcher_as_worker and not _give_slots(job, launcher, spec):
        problem = "changes nothing: elastic Horovod uses only workers"
        job.warn(("spec", "runLauncherAsWorker"), problem)
    common.end(job, spec)


def _roles(
    job: Translation, spec: _Spec, operator: str, container: str, default: RestartPolicy
) -> tuple[Role, Role | None]:
    roles = common.begin(job, spec, _ROLES, operator, container)
    if (launcher := roles.get("Launcher")) is None:
        raise FieldError(spec.replicas_at, "needs the role Launcher; add it")
    launcher.require_one_replica()
    launcher.restart(policy := launcher.source.restart_policy or default)
    if (worker := roles.get("Worker")) is None:
        launcher.put("processes", spec.slots_per_worker, _SLOTS)
        return launcher, None
    worker.put("processes", spec.slots_per_worker, _SLOTS)
    # Under Kubeflow a rank's death is the launcher's failure. Here it is the worker's failure.
    own = worker.source.restart_policy
    worker.restart(own if own and own != "Never" else policy)
    if "--host-discovery-script" in launcher.line:
        job.put("framework", "horovod")
        _apply_horovodrun_flags(launcher, worker, spec.slots_per_worker)
    return launcher, worker


def _apply_horovodrun_flags(launcher: Role, worker: Role, slots: int) -> None:
    def flag(names: str) -> int | None:
        found = re.search(rf"\s(?:{names})[=\s]+([0-9]{{1,9}})\b", launcher.line)
        return int(found[1]) if found else None

    size = worker.source.replicas
    fewest = flag("--min-np|--min-num-proc") or flag("-np|--num-proc") or size * slots
    most = (flag("--max-np|--max-num-proc") or UNLIMITED * slots) // slots
    least = min(math.ceil(fewest / slots), size)
    worker.resize_within(least, min(max(most, size), UNLIMITED), (*launcher.at, "template"))


def _give_slots(job: Translation, launcher: Role, spec: _Spec) -> bool:
    if job.spec["framework"] != "mpi":
        return False
    job.put("mpi.launcherHasSlots", True)
    launcher.put("processes", spec.slots_per_worker, _SLOTS)
    return True
