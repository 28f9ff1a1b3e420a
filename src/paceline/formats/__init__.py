"""Converts users' documents into native objects, with the data that comes with them. No I/O."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import cast
from unicodedata import normalize

from paceline.api.documents import Document, flatten
from paceline.api.manifest import API_VERSION, KIND
from paceline.api.queues import KINDS
from paceline.errors import FieldError, InputError
from paceline.formats.bundle import Bundle, Problems, Reader, located
from paceline.formats.flyte.placeholders import has_unfilled_placeholders, read_converted

_MAX_PROBLEMS = 20
_ET, _TRAINER = "kai.alibabacloud.com/v1alpha1", "trainer.kubeflow.org/v1alpha1"
_PAI = "training.pai.ai/v1alpha1"
_KUBEFLOW, _KUEUE = "kubeflow.org/v1", "kueue.x-k8s.io"
# The readers are named and not imported, because importing all of them would slow every command.
_READERS = {
    (API_VERSION, KIND): "bundle:read_job",
    (API_VERSION, "ScaleRequest"): "requests:read",
    (_ET, "ScaleOut"): "requests:read",
    (_ET, "ScaleIn"): "requests:read",
    (_ET, "TrainingJob"): "et_operator:read",
    ("paddlepaddle.org/v1", "TrainingJob"): "edl:read",
    (_KUBEFLOW, "PyTorchJob"): "kubeflow.training_operator:read_pytorch",
    (_KUBEFLOW, "TFJob"): "kubeflow.training_operator:read_tensorflow",
    (_PAI, "TFJob"): "kubeflow.training_operator:read_tensorflow",
    (_KUBEFLOW, "PaddleJob"): "kubeflow.training_operator:read_paddle",
    (_KUBEFLOW, "XGBoostJob"): "kubeflow.training_operator:read_xgboost",
    (_KUBEFLOW, "JAXJob"): "kubeflow.training_operator:read_jax",
    (_KUBEFLOW, "MPIJob"): "kubeflow.mpi:read_v1",
    ("kubeflow.org/v2beta1", "MPIJob"): "kubeflow.mpi:read_v2beta1",
    (_TRAINER, "TrainJob"): "trainer.train_job:read",
    (_TRAINER, "TrainingRuntime"): "trainer.runtimes:read",
    (_TRAINER, "ClusterTrainingRuntime"): "trainer.runtimes:read",
    **{(API_VERSION, kind): "bundle:read_queue_object" for kind in KINDS},
    **{
        (f"{_KUEUE}/{version}", kind): f"kueue.objects:{read}"
        for version in ("v1beta1", "v1beta2")
        for kind, read in [
            ("ClusterQueue", "read_cluster_queue"),
            ("Cohort", "read_cohort"),
            ("LocalQueue", "read_local_queue"),
            ("ResourceFlavor", "read_flavor"),
            ("WorkloadPriorityClass", "read_class"),
        ]
    },
    ("scheduling.k8s.io/v1", "PriorityClass"): "kueue.objects:read_class",
    ("v1", "Secret"): "companions:read_data",
    ("v1", "ConfigMap"): "companions:read_data",
}


def read_bundle(
    documents: Sequence[Document],
    command: list[str] | None = None,
    placeholders: Mapping[str, str] | None = None,
    task_type: str | None = None,
) -> Bundle:
    """Reads all documents. Raises an InputError that lists every problem found."""
    bundle = Bundle(command, list(flatten(documents)), placeholders or {}, task_type)
    found: list[str] = []
    for document in bundle.documents:
        try:
            with located(document):
                _reader(document)(document, bundle)
        except Problems as problems:
            found += problems.found
    if len(found) > _MAX_PROBLEMS:
        found[_MAX_PROBLEMS:] = [f"and {len(found) - _MAX_PROBLEMS} more"]
    if found:
        raise InputError("\n".join(found))
    return bundle


def _reader(document: Document) -> Reader:
    value = document.value
    if isinstance(value, dict) and "kind" not in value:
        from paceline.formats.flyte import task  # slow to import

        if task.is_task(document):
            return task.read
    if has_unfilled_placeholders(document):
        return read_converted
    if not isinstance(value, dict):
        raise FieldError((), f"not a manifest; it should begin with apiVersion: {API_VERSION}")
    for field, ours in [("apiVersion", API_VERSION), ("kind", KIND)]:
        if not isinstance(value.get(field), str):
            if field not in value and (close := get_close_matches(field, list(value), 1)):
                raise FieldError((close[0],), f"unknown field; did you mean {field}?")
            raise FieldError((field,), f"this field is required; write {field}: {ours}")
    version, kind = value["apiVersion"], value["kind"]
    if (version, kind) not in _READERS:
        _check_companion(version, kind)
    name = _READERS.get((version, kind), "companions:read")
    return cast(Reader, resolve_name(f"{__name__}.{name}"))


def _check_companion(version: str, kind: str) -> None:
    """Raises FieldError, unless an object of this kind may be passed on as a companion."""
    group = version.rpartition("/")[0]
    if versions := [known for known, other in _READERS if other == kind]:
        article = "an" if kind.startswith(("MPI", "XGB")) else "a"
        problem = f"{article} {kind} has {' or '.join(versions)}, not {version}"
        raise FieldError(("apiVersion",), problem)
    if group == "kustomize.config.k8s.io":
        fix = "pipe `kubectl kustomize DIRECTORY` into `-f -`"
        raise FieldError(("kind",), f"{kind} ({version}) is not supported; {fix}")
    kinds = {known.lower(): known for _, known in _READERS}
    if meant := kinds.get(normalize("NFKC", kind).lower().strip(" .,;")):
        raise FieldError(("kind",), f"{kind!r} is not supported; did you mean {meant}?")
    if group == _KUEUE:
        read = ", ".join(sorted({other for known, other in _READERS if known.startswith(group)}))
        problem = f"Paceline reads Kueue's {read}; apply this object with kubectl"
        raise FieldError(("kind",), f"{kind} ({version}) is not supported; {problem}")
    is_job = kind.lower().endswith(("job", "jobset", "trainingruntime")) and group != "batch"
    siblings = [other.lower() for known, other in _READERS if known == version]
    close = get_close_matches(kind.lower(), siblings, 1, cutoff=0.85)
    if is_job or close or group == API_VERSION.partition("/")[0]:
        hint = f"did you mean {kinds[close[0]]}?" if close else f"write a {KIND} ({API_VERSION})"
        raise FieldError(("kind",), f"{kind} ({version}) is not supported; {hint}")
