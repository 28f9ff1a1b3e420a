"""Reads scale requests from files and from a cluster: ours, and et-operator's two kinds."""

import contextlib
from typing import Any

from pydantic import Field, ValidationError

from paceline.api.documents import Document
from paceline.api.manifest import API_VERSION, Count
from paceline.api.model import NonNegative, Positive, Text, VariableName, load
from paceline.api.scaling import REQUEST_KIND, ObjectName, RequestStatus, ScaleRequest
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, check_name, validated
from paceline.formats.foreign import Foreign, Source
from paceline.json_types import Json

_NATIVE_STATUS = "asScaleRequest"  # the field of their status that holds our own

_CONDITIONS = {"Succeeded": "ScaleSucceeded", "Failed": "ScaleFailed"}
# A field of the status: the object's first resourceVersion. Its time of creation is in seconds.
_ARRIVAL = "arrival"


class _Selector(Foreign):
    name: ObjectName


class _Variable(Foreign):
    name: VariableName
    value: Text = ""


class _ToAdd(Foreign):
    count: Count


class _ToDelete(Foreign):
    count: int = Field(default=0, ge=0, le=100_000)
    pod_names: list[Text] = Field(default_factory=list)


class _Spec(Foreign):
    selector: _Selector
    script: Text = ""
    env: list[_Variable] = Field(default_factory=list)
    timeout: Positive = 60
    backoff_limit: NonNegative = 0


class _OutSpec(_Spec):
    to_add: _ToAdd


class _InSpec(_Spec):
    to_delete: _ToDelete


class ScaleOut(Source):
    spec: _OutSpec


class ScaleIn(Source):
    spec: _InSpec


ET_KINDS: dict[str, type[ScaleOut | ScaleIn]] = {"ScaleOut": ScaleOut, "ScaleIn": ScaleIn}


def _translate(source: ScaleOut | ScaleIn) -> tuple[ScaleRequest, list[FieldError]]:
    """Returns the ScaleRequest and warnings. Raises FieldError."""
    spec, warnings = source.spec, list(source.warnings())
    change: Json
    if isinstance(spec, _OutSpec):
        change = {"add": spec.to_add.count}
    elif spec.to_delete.pod_names:
        change = {"removeNames": spec.to_delete.pod_names}
        if spec.to_delete.count:
            at = ("spec", "toDelete", "count")
            warnings.append(FieldError(at, "changes nothing, because podNames is given"))
    elif spec.to_delete.count:
        change = {"remove": spec.to_delete.count}
    else:
        raise FieldError(("spec", "toDelete"), "give a count of at least 1, or podNames")
    native = {
        "apiVersion": API_VERSION,
        "kind": REQUEST_KIND,
        "metadata": source.kept_metadata(),
        "spec": {
            "job": spec.selector.name,
            **change,
            # `script` is a file for sh, which need not be executable, and perhaps its arguments.
            "script": f"sh {spec.script.strip()}" if spec.script.strip() else None,
            "env": {variable.name: variable.value for variable in spec.env},
            "timeoutSeconds": spec.timeout,
            "backoffLimit": spec.backoff_limit,
        },
    }
    return load(ScaleRequest, native), warnings


def _et_status(kind: str, status: RequestStatus) -> Json:
    native, way = status.dump(), kind.removeprefix("Scale")
    reasons = {"Scaling": "ScalingStart"} | {end: f"Scaling{way}{end}" for end in _CONDITIONS}
    conditions = [
        each
        | {
            "type": _CONDITIONS.get(each["type"], each["type"]),
            "reason": reasons.get(each["type"], each["reason"]),
            "lastUpdateTime": each["lastTransitionTime"],
        }
        for each in native["conditions"]
    ]
    return {
        "phase": conditions[-1]["type"],
        "conditions": conditions,
        **{key: native[key] for key in ("message", "startTime", "completionTime") if key in native},
        **({"addPods": native["added"]} if way == "Out" else {"toDeletePods": native["removed"]}),
        _NATIVE_STATUS: native,
    }


def read(document: Document, bundle: Bundle) -> None:
    if model := ET_KINDS.get(document.value["kind"]):
        request, warnings = _translate(validated(model, document))
        bundle.warn(document, warnings)
    else:
        request = validated(ScaleRequest, document)
    check_name(request, bundle.requests, "scale request")
    bundle.requests.append((request, document))


def request_in(stored: Json) -> ScaleRequest:
    """Returns the request of a stored object. Raises FieldError."""
    metadata = stored["metadata"]
    written = {key: stored.get(key) for key in ("apiVersion", "kind", "spec")} | {
        "metadata": {key: metadata.get(key) for key in ("name", "namespace", "labels")}
    }
    if model := ET_KINDS.get(stored["kind"]):
        source: Any = load(model, written)
        return _translate(source)[0]
    return load(ScaleRequest, written)


def job_in(stored: Json) -> str:
    """Returns the name of the request's job, even if the request is otherwise invalid."""
    spec = stored.get("spec", {})
    native = stored["kind"] == REQUEST_KIND
    return str(spec.get("job", "") if native else spec.get("selector", {}).get("name", ""))


def status_in(stored: Json) -> RequestStatus | None:
    """Returns the status that Paceline has written, or None."""
    status = stored.get("status")
    if status and stored["kind"] != REQUEST_KIND:
        status = status.get(_NATIVE_STATUS)
    with contextlib.suppress(ValidationError):
        return RequestStatus.load(status) if status else None
    return None


def status_for(stored: Json, status: RequestStatus) -> Json:
    kind = stored["kind"]
    body = status.dump() if kind == REQUEST_KIND else _et_status(kind, status)
    return body | {_ARRIVAL: age_of(stored)[1]}


def age_of(stored: Json) -> tuple[str, int]:
    """Returns a key that sorts the oldest request first."""
    metadata, noted = stored["metadata"], stored.get("status", {}).get(_ARRIVAL)
    return metadata["creationTimestamp"], noted or int(metadata["resourceVersion"])
