"""Turns users' documents into native objects and the data that comes with them. Pure."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches

from pydantic import BaseModel

from paceline.api.documents import Document
from paceline.api.manifest import API_VERSION, KIND, Job
from paceline.api.scaling import REQUEST_KIND, ScaleRequest
from paceline.errors import FieldError, InputError
from paceline.formats import companions, data, edl, et_job, et_operator, native, refusals, requests
from paceline.formats.bundle import Bundle, Problems, located
from paceline.formats.flyte import forms, task
from paceline.formats.flyte.placeholders import are_left, read_converted
from paceline.formats.kubeflow import mpi, others, pytorch, tensorflow
from paceline.formats.trainer import models as trainer
from paceline.formats.trainer import runtimes, train_job

_MAX_PROBLEMS = 20
_Reader = Callable[[Document, Bundle], None]
# With the model whose ValidationError each may raise.
_READERS: dict[tuple[str, str], tuple[_Reader, type[BaseModel]]] = {
    (API_VERSION, KIND): (native.read, Job),
    (API_VERSION, REQUEST_KIND): (requests.read, ScaleRequest),
    (et_operator.GROUP_VERSION, "ScaleOut"): (requests.read, et_operator.ScaleOut),
    (et_operator.GROUP_VERSION, "ScaleIn"): (requests.read, et_operator.ScaleIn),
    (et_operator.GROUP_VERSION, "TrainingJob"): (et_job.read, et_job.TrainingJob),
    (edl.GROUP_VERSION, "TrainingJob"): (edl.read, edl.TrainingJob),
    ("kubeflow.org/v1", "PyTorchJob"): (pytorch.read, pytorch.PyTorchJob),
    ("kubeflow.org/v1", "TFJob"): (tensorflow.read, tensorflow.TFJob),
    ("kubeflow.org/v1", "PaddleJob"): (others.read_paddle, others.PaddleJob),
    ("kubeflow.org/v1", "XGBoostJob"): (others.read_xgboost, others.XGBoostJob),
    ("kubeflow.org/v1", "JAXJob"): (others.read_jax, others.JAXJob),
    ("kubeflow.org/v1", "MPIJob"): (mpi.read_v1, mpi.MPIJobV1),
    ("kubeflow.org/v2beta1", "MPIJob"): (mpi.read_v2beta1, mpi.MPIJobV2),
    (trainer.GROUP_VERSION, "TrainJob"): (train_job.read, trainer.TrainJob),
    (trainer.GROUP_VERSION, "TrainingRuntime"): (runtimes.read, trainer.TrainingRuntime),
    (trainer.GROUP_VERSION, "ClusterTrainingRuntime"): (runtimes.read, trainer.TrainingRuntime),
    ("v1", "Secret"): (data.read, data.DataObject),
    ("v1", "ConfigMap"): (data.read, data.DataObject),
}


def read_bundle(
    documents: Sequence[Document],
    command: list[str] | None = None,
    placeholders: Mapping[str, str] | None = None,
    task_type: str | None = None,
) -> Bundle:
    """Raises an InputError that lists every problem found, in any document."""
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
    if forms.is_task(document):
        return task.read, Job
    if are_left(document):
        return read_converted, Job
    value = document.value
    if not isinstance(value, dict):
        raise FieldError((), f"not a manifest; it should begin with apiVersion: {API_VERSION}")
    for field, ours in [("apiVersion", API_VERSION), ("kind", KIND)]:
        if not isinstance(value.get(field), str):
            if field not in value and (close := get_close_matches(field, list(value), 1)):
                raise FieldError((close[0],), f"unknown field; did you mean {field}?")
            raise FieldError((field,), f"this field is required; write {field}: {ours}")
    version, kind = value["apiVersion"], value["kind"]
    if reader := _READERS.get((version, kind)):
        return reader
    refusals.check(version, kind, _READERS)
    return companions.read, companions.Companion
