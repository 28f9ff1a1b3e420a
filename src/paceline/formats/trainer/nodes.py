"""Converts a runtime's steps into roles. Earlier steps become init containers of the nodes."""

import math
import re
from decimal import Decimal
from itertools import count

from paceline.api.documents import Document, Path
from paceline.api.model import load
from paceline.api.quantities import parse_quantity
from paceline.errors import FieldError
from paceline.formats import companions
from paceline.formats.bundle import Bundle
from paceline.formats.foreign import INDEX, JOB, Translation
from paceline.formats.kubeflow.training_operator import configure_torchrun
from paceline.formats.replicas import ReplicaSpec, Role
from paceline.formats.trainer import models
from paceline.formats.trainer.pods import CONTAINERS, Pod
from paceline.formats.trainer.runtimes import JOB_SET, ML_POLICY, TRAINER, Runtime, Step

_PROCESSES: Path = (*TRAINER, "numProcPerNode")
_ELASTIC: Path = (*ML_POLICY, "torch", "elasticPolicy")
_JOB_SET_LABEL = "jobset.sigs.k8s.io/"
_INDEX_KEY = "batch.kubernetes.io/job-completion-index"
_RENDEZVOUS = re.compile(r"(?<!\$)\$\(PET_(MASTER_ADDR|MASTER_PORT)\)")
_OWN_COUNT = re.compile(r"\s--nproc[-_]per[-_]node[=\s]+(\w+)")
_CONCURRENT_STEPS = "paceline.dev/concurrent-steps"
_SHARED_VOLUMES = {"persistentVolumeClaim", "nfs", "csi", "hostPath"}
_INIT: Path = ("spec", "initContainers")


def add_roles(job: Translation, trainer: models.Trainer, runtime: Runtime) -> None:
    policy, written = runtime.policy, (runtime.hosts or runtime.trainer).spec.parallelism
    size = trainer.num_nodes or policy.num_nodes or written or 1
    job.put("roles", {}, (*JOB_SET, "replicatedJobs"))
    if policy.torch:
        _torch(job, trainer, runtime, policy.torch, size)
    elif policy.mpi:
        _mpi(job, trainer, runtime, policy.mpi, size)
    else:
        role = _role(job, trainer, runtime, runtime.trainer, "worker", size)
        by_default = _gpus(runtime.trainer.pod) if policy.xgboost else None
        role.put("processes", _number(trainer) or by_default or None, _PROCESSES)


def _role(
    job: Translation, trainer: models.Trainer, runtime: Runtime, step: Step, name: str, size: int
) -> Role:
    pod = step.pod
    _keep_index(pod)
    if step is runtime.trainer:
        _add_init_containers(job, runtime, size)
    pod.value["spec"].pop("restartPolicy", None)
    source = ReplicaSpec(replicas=size, template=pod.value)
    role = Role(job, name, source, step.spec_at, pod.main.name)
    subdomain = runtime.job_set.network.subdomain or JOB
    host_at = (*JOB_SET, "network", "subdomain") if subdomain != JOB else (*step.at, "name")
    role.put("knownAs.host", f"{JOB}-{step.name}-0-{INDEX}.{subdomain}", host_at)
    labels = {"jobset-name": JOB, "replicatedjob-name": step.name, "job-index": "0"}
    role.label({_JOB_SET_LABEL + key: value for key, value in labels.items()} | {_INDEX_KEY: INDEX})
    at = ("spec", "roles", name)
    job.origins |= {(*at, "template", *path): origin for path, origin in pod.origins.items()}
    # An error about the whole role, or about its command, is best fixed in the TrainJob.
    job.origins[at] = TRAINER
    if step is runtime.trainer and (trainer.command or trainer.args):
        job.origins |= {(*at, "template", key): pod.origin((key,)) for key in pod.value}
        job.origins[(*at, "template")] = TRAINER
    return role


def _keep_index(pod: Pod) -> None:
    """Provides the pod's index where a batch Job would: as a variable and as an annotation."""
    for field in CONTAINERS:
        for at, container in enumerate(pod.value["spec"].get(field, ())):
            variables = container.get("env", ())
            for reference in (each.get("valueFrom", {}).get("fieldRef") for each in variables):
                if reference and reference["fieldPath"] == f"metadata.annotations['{_INDEX_KEY}']":
                    reference["fieldPath"] = f"metadata.labels['{_INDEX_KEY}']"
            if all(each["name"] != "JOB_COMPLETION_INDEX" for each in variables):
                index = {"name": "JOB_COMPLETION_INDEX", "value": INDEX}
                pod.insert(("spec", field, at, "env"), index, TRAINER, 0)


def _amounts(pod: Pod) -> dict[str, Decimal]:
    resources = pod.main.resources
    return {name: parse_quantity(n) for name, n in (resources.limits | resources.requests).items()}


def _gpus(pod: Pod) -> int:
    return sum(int(amount) for name, amount in _amounts(pod).items() if name.endswith("/gpu"))


def _number(trainer: models.Trainer) -> int | None:
    if isinstance(given := trainer.num_proc_per_node, str):
        raise FieldError(_PROCESSES, f"must be a number: only a torch runtime accepts {given}")
    return given


def _torch(
    job: Translation, trainer: models.Trainer, runtime: Runtime, torch: models.Torch, size: int
) -> None:
    pod, elastic = runtime.trainer.pod, torch.elastic_policy or models.Elastic()
    given = str(trainer.num_proc_per_node or torch.num_proc_per_node or "auto")
    at = _PROCESSES if trainer.num_proc_per_node else (*ML_POLICY, "torch", "numProcPerNode")
    processes = given
    if given == "cpu" or (given == "auto" and not _gpus(pod)):
        # torchrun itself would count the machine's cores, and not the pod's.
        processes = str(max(1, math.ceil(_amounts(pod).get("cpu", 0))))
    least = elastic.min_nodes or min(size, elastic.max_nodes or size)
    most = elastic.max_nodes or max(size, least)
    if least <= most and not least <= size <= most:
        if trainer.num_nodes:
            problem = f"is outside the runtime's elasticPolicy, which is {least} to {most}"
            raise FieldError((*TRAINER, "numNodes"), problem)
        size = min(max(size, least), most)
    nodes = f"{least}:{most}" if least < most else str(least)
    settings = {"PET_NNODES": nodes, "PET_NPROC_PER_NODE": processes, "PET_NODE_RANK": INDEX}
    _set_for_torchrun(pod, settings, at)
    role = _role(job, trainer, runtime, runtime.trainer, "worker", size)
    configure_torchrun(job, role, given if given.isdecimal() else "auto", at)
    if given != "auto" and (own := _OWN_COUNT.search(role.line)) and own[1] != given:
        job.warn(at, f"changes nothing: the command's own --nproc-per-node {own[1]} overrides it")
    if torch.elastic_policy:
        role.resize_within(least, most, _ELASTIC)
        job.limit_retries(elastic.max_restarts, (*_ELASTIC, "maxRestarts"))


def _set_for_torchrun(pod: Pod, settings: dict[str, str], origin: Path) -> None:
    """Puts the variables first in the template, so that later text can use $(PET_NNODES)."""
    main = pod.get(pod.main_at)
    for at, variable in enumerate(pod.main.env):
        if variable.name in (*settings, "PET_MASTER_ADDR", "PET_MASTER_PORT"):
            problem = f"{variable.name} is set for each node; remove it"
            raise FieldError(pod.origin((*pod.main_at, "env", at)), problem)
    for place, (name, value) in enumerate(settings.items()):
        pod.insert((*pod.main_at, "env"), {"name": name, "value": value}, origin, place)
    # These two are known only when a round starts, and a command gets them by their other names.
    for field in main.keys() & {"command", "args"}:
        main[field] = [_RENDEZVOUS.sub(r"$(\1)", word) for word in main[field]]


def _mpi(
    job: Translation, trainer: models.Trainer, runtime: Runtime, mpi: models.Mpi, size: int
) -> None:
    at = (*ML_POLICY, "mpi")
    launcher_is_node = mpi.run_launcher_as_node or runtime.hosts is None
    workers = size - launcher_is_node
    if workers and not runtime.hosts:
        where = TRAINER if trainer.num_nodes else ML_POLICY
        raise FieldError((*where, "numNodes"), "must be 1, as the runtime has no job called node")
    slots = _number(trainer) or mpi.num_proc_per_node
    if slots == 1 and not trainer.num_proc_per_node:
        slots = _gpus((runtime.hosts or runtime.trainer).pod) or 1
    launcher = _role(job, trainer, runtime, runtime.trainer, "launcher", 1)
    if launcher_is_node:
        launcher.put("processes", slots, _PROCESSES)
    if runtime.hosts and workers:
        worker = _role(job, trainer, runtime, runtime.hosts, "worker", workers)
        worker.put("processes", slots, _PROCESSES)
    job.put("mpi.launcherHasSlots", launcher_is_node)
    job.put("mpi.implementation", mpi.mpi_implementation)
    job.put("mpi.sshAuthMountPath", mpi.ssh_auth_mount_path or None, (*at, "sshAuthMountPath"))


def _add_init_containers(job: Translation, runtime: Runtime, pods: int) -> None:
    """Makes the earlier steps the first init containers of the trainer, which has `pods` pods."""
    trainer, places = runtime.trainer.pod, count()
    is_allowed = job.metadata.get("annotations", {}).get(_CONCURRENT_STEPS) == "true"
    for step in runtime.before:
        spec = step.pod.value["spec"]
        for field in CONTAINERS:
            for at in range(len(spec.get(field, ()))):
                _move_container(step, ("spec", field, at), trainer, next(places))
        _share_settings(job, step, runtime.trainer)
        if pods > 1 and _writes_shared_volume(step) and not is_allowed:
            problem = (
                f"{step.name} would run in {pods} pods at once, and they write to the same volume; "
                f'if that is safe, give the TrainJob the annotation {_CONCURRENT_STEPS}: "true"'
            )
            raise FieldError(step.at, problem)
        if pods > 1:
            job.warn(step.at, f"{step.name} runs in each of the {pods} nodes' pods, not just once")


def _writes_shared_volume(step: Step) -> bool:
    """Trainer's own initializers, which have no command, only download the same files."""
    spec = step.pod.value["spec"]
    shared = {each["name"] for each in spec.get("volumes", ()) if each.keys() & _SHARED_VOLUMES}
    return any(
        mount["name"] in shared and not mount.get("readOnly")
        for field in CONTAINERS
        for container in spec.get(field, ())
        if container.get("command")
        for mount in container.get("volumeMounts", ())
    )


def _move_container(step: Step, path: Path, trainer: Pod, place: int) -> None:
    container, spec = step.pod.get(path), trainer.value["spec"]
    taken = {each.get("name", "main") for field in CONTAINERS for each in spec.get(field, ())}
    own = container.get("name", "main")
    names = (own, f"{step.name}-{own}"[:63].rstrip("-"), f"step-{place}")
    name = next((each for each in names if each not in taken), own)
    new = trainer.insert(_INIT, container | {"name": name}, step.pod.origin(path), place)
    for inner, origin in step.pod.origins.items():
        if inner[: len(path)] == path:
            trainer.origins[(*new, *inner[len(path) :])] = origin


def _share_settings(job: Translation, step: Step, trainer: Step) -> None:
    pod, theirs = step.pod, trainer.pod.value["spec"]
    for at, volume in enumerate(pod.value["spec"].get("volumes", ())):
        origin = pod.origin(("spec", "volumes", at))
        same_name = [each for each in theirs.get("volumes", ()) if each["name"] == volume["name"]]
        if not same_name:
            trainer.pod.insert(("spec", "volumes"), volume, origin)
        elif same_name[0] != volume:
            problem = f"differs from another volume {volume['name']} in the pod of {trainer.name}"
            raise FieldError(origin, f"{problem}, where this step runs; rename one")
    problem = f"changes nothing: {step.name} runs in the pod of {trainer.name}; set it there"
    for key, value in pod.value["spec"].items():
        if key == "imagePullSecrets":
            trainer.pod.merge(("spec",), {key: value}, pod.origin(("spec", key))[:-1])
        elif key not in (*CONTAINERS, "volumes", "restartPolicy") and theirs.get(key) != value:
            job.warn(pod.origin(("spec", key)), problem)
    if pod.value.get("metadata") and pod.value["metadata"] != trainer.pod.value.get("metadata"):
        job.warn(pod.origin(("metadata",)), problem)


def claim_volumes(job: Translation, runtime: Runtime, document: Document, bundle: Bundle) -> None:
    """Adds each claim as a companion of the job, and as a volume of the pods that mount it."""
    for position, policy in enumerate(runtime.job_set.volume_claim_policies):
        for n, claim in enumerate(policy.templates):
            at = (*JOB_SET, "volumeClaimPolicies", position, "templates", n)
            volume = load(models.Named, claim.metadata, (*at, "metadata")).name
            if "name" not in job.metadata:
                problem = f"is needed, since the runtime's claim {volume} is named after the job"
                raise FieldError(("metadata", "name"), problem)
            name = f"{volume}-{job.metadata['name']}"
            metadata = claim.metadata | {"name": name, "namespace": job.metadata.get("namespace")}
            metadata = {key: value for key, value in metadata.items() if value is not None}
            value = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata}
            value["spec"] = claim.spec
            companions.read(document.translated(value, {}), bundle)
            if policy.retention_policy.when_deleted == "Delete":
                job.warn(at, f"on a cluster the claim {name} outlives the job; delete it yourself")
            for step in runtime.steps.values():
                if _lacks(step.pod, volume):
                    source = {"name": volume, "persistentVolumeClaim": {"claimName": name}}
                    step.pod.insert(("spec", "volumes"), source, at)


def _lacks(pod: Pod, volume: str) -> bool:
    spec = pod.value["spec"]
    containers = [each for field in CONTAINERS for each in spec.get(field, ())]
    mounted = {mount["name"] for each in containers for mount in each.get("volumeMounts", ())}
    return volume in mounted - {each["name"] for each in spec.get("volumes", ())}
