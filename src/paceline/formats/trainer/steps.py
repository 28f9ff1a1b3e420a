"""Converts what a JobSet does before the training: its earlier steps and its volume claims."""

from itertools import count

from paceline.api.documents import Document, Path
from paceline.api.model import load
from paceline.errors import FieldError
from paceline.formats import companions
from paceline.formats.bundle import Bundle
from paceline.formats.foreign import Translation
from paceline.formats.trainer import models
from paceline.formats.trainer.pods import CONTAINERS, Pod
from paceline.formats.trainer.runtimes import JOB_SET, Runtime, Step

_INIT: Path = ("spec", "initContainers")


def add_init_containers(job: Translation, runtime: Runtime, pods: int) -> None:
    """Makes the earlier steps the first init containers of the trainer, which has `pods` pods."""
    trainer, places = runtime.trainer.pod, count()
    for step in runtime.before:
        spec = step.pod.value["spec"]
        for field in CONTAINERS:
            for at in range(len(spec.get(field, ()))):
                _move_container(step, ("spec", field, at), trainer, next(places))
        _share_settings(job, step, runtime.trainer)
        if pods > 1:
            job.warn(step.at, f"{step.name} runs in each of the {pods} nodes' pods, not just once")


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
