"""Reads an object that a cluster stores, with the reader for files of its kind."""

import re
from dataclasses import dataclass, field

from paceline.api.documents import Document
from paceline.api.manifest import Job
from paceline.api.model import check_depth, load
from paceline.errors import FieldError, InputError
from paceline.formats import read_bundle
from paceline.formats.foreign import in_any_case
from paceline.formats.integrations.kinds import (
    EDL,
    RUNTIME_KINDS,
    TRAINER,
    WRITTEN_AS,
    Kind,
    kind_of,
)
from paceline.formats.kubeflow.aimaster_status import RESTART
from paceline.formats.kueue import MULTI_KUEUE
from paceline.json_types import Json

RECORD = "replicaSpec"  # in each of EDL's roles, where the controller writes it
_OWN, _RUNTIME = "job", "runtime"  # in place of the names of files


@dataclass(frozen=True)
class ReadResult:
    job: Job | None = None
    problem: str = ""  # why there is no job
    lacks_runtime: bool = False
    warnings: list[str] = field(default_factory=list)
    companions: list[Json] = field(default_factory=list)
    document: Document | None = None

    def describe_error(self, error: FieldError) -> str:
        """Describes an error in the native job by the field of the object that caused it."""
        assert self.document
        return _plain(self.document.locate(error.path, error.problem))


def as_written(stored: Json) -> Json:
    """Returns the object without what the API server and the operator have added."""
    kind, metadata, spec = kind_of(stored), stored["metadata"], stored.get("spec") or {}
    assert kind
    if kind.group == EDL:
        spec = {
            name: {k: v for k, v in part.items() if k != RECORD} if isinstance(part, dict) else part
            for name, part in spec.items()
        }
    notes = metadata.get("annotations") or {}
    kept = {key: metadata[key] for key in ("name", "namespace", "labels") if metadata.get(key)}
    kept["annotations"] = {
        key: text
        for key, text in notes.items()
        if key != RESTART and not key.startswith("kubectl.kubernetes.io/")
    }
    version = stored.get(WRITTEN_AS) or stored["apiVersion"].partition("/")[2]
    head = {"apiVersion": f"{kind.group}/{version}", "kind": kind.name}
    return head | {"metadata": kept, "spec": spec}


def read(written: Json, runtime: Json | None = None) -> ReadResult:
    """Converts an object. `runtime` is the runtime that a TrainJob names, if the cluster has it."""
    sources = {_OWN: written} | ({_RUNTIME: runtime} if runtime else {})
    try:
        documents = [Document(name, check_depth(value), {(): 1}) for name, value in sources.items()]
        bundle = read_bundle(documents)
    except InputError as error:
        return ReadResult(problem="; ".join(map(_plain, str(error).splitlines())))
    if not bundle.jobs:
        wanted = runtime_named(written)
        assert wanted
        problem = f"there is no {wanted[0].name} {wanted[1]}; the job starts when it exists"
        return ReadResult(problem=f"spec.runtimeRef: {problem}", lacks_runtime=True)
    ((job, document),) = bundle.jobs
    warnings, companions = map(_plain, bundle.warnings), [each.value for each in bundle.companions]
    return ReadResult(job, warnings=list(warnings), companions=companions, document=document)


def runtime_named(written: Json) -> tuple[Kind, str] | None:
    if not written["apiVersion"].startswith(TRAINER):
        return None
    from paceline.formats.trainer.models import RuntimeRef  # slow to import

    try:
        wanted = load(RuntimeRef, in_any_case(written["spec"], ["runtimeRef"]).get("runtimeRef"))
    except FieldError:
        return None  # its reader says what is wrong
    return next(kind for kind in RUNTIME_KINDS if kind.name == wanted.kind), wanted.name


def is_managed_elsewhere(stored: Json) -> bool:
    """Returns whether MultiKueue runs this job on another cluster, and writes its status here."""
    spec = stored.get("spec") or {}
    places = (each for each in (spec, spec.get("runPolicy")) if isinstance(each, dict))
    return any(each.get("managedBy") == MULTI_KUEUE for each in places)


def _plain(located: str) -> str:
    text = re.sub(f"^{_OWN}:1: ", "", located)
    return re.sub(f"^{_RUNTIME}:1: ", "in its runtime, ", text)
