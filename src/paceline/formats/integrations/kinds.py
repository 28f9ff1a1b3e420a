"""Lists the kinds that the operator can reconcile, and the fields that commands change."""

from dataclasses import dataclass
from typing import Any

KUBEFLOW, TRAINER = "kubeflow.org", "trainer.kubeflow.org"
ET, AIMASTER, EDL = "kai.alibabacloud.com", "training.pai.ai", "paddlepaddle.org"
# A definition with several versions stores them all as one, so each fills this in by default.
WRITTEN_AS = "writtenAs"


@dataclass(frozen=True)
class Kind:
    group: str
    name: str
    versions: tuple[str, ...]
    roles: str = ""  # the field of the spec that holds a replica spec for each role
    workers: tuple[str, ...] = ()  # what `kubectl scale` sets
    suspend: tuple[str, ...] = ()
    short_names: tuple[str, ...] = ()

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    @property
    def definition(self) -> str:
        return f"{self.plural}.{self.group}"

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.versions[0]}"

    @property
    def resource(self) -> tuple[str, str, str, bool]:
        """The fields of a `kube.api.Resource`."""
        return self.api_version, self.plural, self.name, self.namespaced

    @property
    def namespaced(self) -> bool:
        return not self.name.startswith("Cluster")


def _kubeflow(name: str, prefix: str, *versions: str, group: str = KUBEFLOW) -> Kind:
    roles = f"{prefix}ReplicaSpecs"
    workers, suspend = ("spec", roles, "Worker", "replicas"), ("spec", "runPolicy", "suspend")
    return Kind(group, name, versions or ("v1",), roles, workers, suspend)


JOB_KINDS = [
    _kubeflow("PyTorchJob", "pytorch"),
    _kubeflow("TFJob", "tf"),
    _kubeflow("MPIJob", "mpi", "v1", "v2beta1"),
    _kubeflow("PaddleJob", "paddle"),
    _kubeflow("XGBoostJob", "xgb"),
    _kubeflow("JAXJob", "jax"),
    _kubeflow("TFJob", "tf", "v1alpha1", group=AIMASTER),
    Kind(
        TRAINER,
        "TrainJob",
        ("v1alpha1",),
        workers=("spec", "trainer", "numNodes"),
        suspend=("spec", "suspend"),
    ),
    Kind(
        ET,
        "TrainingJob",
        ("v1alpha1",),
        workers=("spec", "etReplicaSpecs", "worker", "replicas"),
        suspend=("metadata", "annotations", "job-supervisor.kube-ai.io/job-suspended"),
    ),
    Kind(EDL, "TrainingJob", ("v1",), short_names=("tj",)),
]
RUNTIME_KINDS = [
    Kind(TRAINER, name, ("v1alpha1",)) for name in ("TrainingRuntime", "ClusterTrainingRuntime")
]
KINDS = JOB_KINDS + RUNTIME_KINDS


def kind_named(group: str, name: object) -> Kind | None:
    return next((kind for kind in KINDS if (kind.group, kind.name) == (group, name)), None)


def kind_of(obj: dict[str, Any]) -> Kind | None:
    """Returns the kind of an object, or of a reference to an object."""
    return kind_named(str(obj.get("apiVersion")).partition("/")[0], obj.get("kind"))


def owner_of(job: dict[str, Any]) -> tuple[Kind, str] | None:
    """Returns the kind and the uid of the object that owns a stored PacelineJob, or None."""
    for each in job["metadata"].get("ownerReferences", ()):
        if each.get("controller") and each["name"] == job["metadata"]["name"]:
            return (kind, each["uid"]) if (kind := kind_of(each)) else None
    return None
