"""Converts users' documents into native objects, with the data that comes with them. No I/O."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel

from paceline.api.documents import Document
from paceline.api.manifest import API_VERSION, KIND, Job
from paceline.api.queues import KINDS
from paceline.errors import FieldError, InputError
from paceline.formats.bundle import Bundle, Problems, located
from paceline.formats.flyte.placeholders import has_unfilled_placeholders, read_converted

_MAX_PROBLEMS = 20
_Reader = Callable[[Document, Bundle], None]
_ET, _TRAINER = "kai.alibabacloud.com/v1alpha1", "trainer.kubeflow.org/v1alpha1"
_PAI = "training.pai.ai/v1alpha1"
_KUBEFLOW = "kubeflow.org/v1"
# Each kind's module, its reader, and the model whose ValidationError that reader may raise. They
# are named and not imported, because importing all of them would slow every command with a file.
_READERS = {
    (API_VERSION, KIND): ("native", "read", "Job"),
    (API_VERSION, "ScaleRequest"): ("requests", "read", "ScaleRequest"),
    (_ET, "ScaleOut"): ("requests", "read", "scale.ScaleOut"),
    (_ET, "ScaleIn"): ("requests", "read", "scale.ScaleIn"),
    (_ET, "TrainingJob"): ("et_operator.job", "read", "TrainingJob"),
    ("paddlepaddle.org/v1", "TrainingJob"): ("edl", "read", "TrainingJob"),
    (_KUBEFLOW, "PyTorchJob"): ("kubeflow.pytorch", "read", "PyTorchJob"),
    (_KUBEFLOW, "TFJob"): ("kubeflow.others", "read_tensorflow", "TFJob"),
    (_PAI, "TFJob"): ("kubeflow.others", "read_tensorflow", "TFJob"),
    (_KUBEFLOW, "PaddleJob"): ("kubeflow.others", "read_paddle", "PaddleJob"),
    (_KUBEFLOW, "XGBoostJob"): ("kubeflow.others", "read_xgboost", "XGBoostJob"),
    (_KUBEFLOW, "JAXJob"): ("kubeflow.others", "read_jax", "JAXJob"),
    (_KUBEFLOW, "MPIJob"): ("kubeflow.mpi", "read_v1", "MPIJobV1"),
    ("kubeflow.org/v2beta1", "MPIJob"): ("kubeflow.mpi", "read_v2beta1", "MPIJobV2"),
    (_TRAINER, "TrainJob"): ("trainer.train_job", "read", "models.TrainJob"),
    (_TRAINER, "TrainingRuntime"): ("trainer.runtimes", "read", "models.TrainingRuntime"),
    (_TRAINER, "ClusterTrainingRuntime"): ("trainer.runtimes", "read", "models.TrainingRuntime"),
    **{(API_VERSION, kind): ("queues", "read", kind) for kind in KINDS},
    **{
        (f"kueue.x-k8s.io/{version}", kind): ("kueue.objects", read, kind)
        for version in ("v1beta1", "v1beta2")
        for kind, read in [
            ("ClusterQueue", "read_cluster_queue"),
            ("Cohort", "read_cohort"),
            ("LocalQueue", "read_local_queue"),
            ("ResourceFlavor", "read_flavor"),
            ("WorkloadPriorityClass", "read_class"),
        ]
    },
    ("scheduling.k8s.io/v1", "PriorityClass"): ("queues", "read_pod_class", "KubernetesClass"),
    ("v1", "Secret"): ("companions", "read_data", "DataObject"),
    ("v1", "ConfigMap"): ("companions", "read_data", "DataObject"),
}


def read_bundle(
    documents: Sequence[Document],
    command: list[str] | None = None,
    placeholders: Mapping[str, str] | None = None,
    task_type: str | None = None,
) -> Bundle:
    """Reads all documents. Raises an InputError that lists every problem found."""
    bundle = Bundle(command, list(_flatten(documents)), placeholders or {}, task_type)
    found: list[str] = []
    for document in bundle.documents:
        try:
            with located(document):
                read, model = _reader(document)
            with located(document, model):
                read(document, bundle)
        except Problems as problems:
            found += problems.found
    if len(found) > _MAX_PROBLEMS:
        found[_MAX_PROBLEMS:] = [f"and {len(found) - _MAX_PROBLEMS} more"]
    if found:
        raise InputError("\n".join(found))
    return bundle


def _flatten(documents: Sequence[Document]) -> Iterator[Document]:
    for document in documents:
        value = document.value
        listed = isinstance(value, dict) and str(value.get("kind", "List")).endswith("List")
        if listed and isinstance(value.get("items"), list):
            yield from _flatten([document.part(("items", at)) for at in range(len(value["items"]))])
        else:
            yield document


def _reader(document: Document) -> tuple[_Reader, type[BaseModel]]:
    value = document.value
    if isinstance(value, dict) and "kind" not in value and _named("flyte.forms:is_task")(document):
        return _named("flyte.task:read"), Job
    if has_unfilled_placeholders(document):
        return read_converted, Job
    if not isinstance(value, dict):
        raise FieldError((), f"not a manifest; it should begin with apiVersion: {API_VERSION}")
    for field, ours in [("apiVersion", API_VERSION), ("kind", KIND)]:
        if not isinstance(value.get(field), str):
            if field not in value and (close := get_close_matches(field, list(value), 1)):
                raise FieldError((close[0],), f"unknown field; did you mean {field}?")
            raise FieldError((field,), f"this field is required; write {field}: {ours}")
    version, kind = value["apiVersion"], value["kind"]
    if (version, kind) not in _READERS:
        _named("unsupported:check")(version, kind, _READERS)
    module, read, model = _READERS.get((version, kind), ("companions", "read", "Companion"))
    return _named(f"{module}:{read}"), _named(f"{module}:{model}")


def _named(name: str) -> Any:
    return resolve_name(f"{__name__}.{name}")
