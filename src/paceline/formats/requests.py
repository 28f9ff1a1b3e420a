"""Reads scale requests of every kind, from users' files and as a cluster stores them."""

import contextlib
from typing import Any

from pydantic import ValidationError

from paceline.api.documents import Document
from paceline.api.model import load
from paceline.api.scaling import REQUEST_KIND, RequestStatus, ScaleRequest
from paceline.formats.bundle import Bundle, check_name, validated
from paceline.formats.et_operator import scale
from paceline.json_types import Json

# A field of the status: the object's first resourceVersion. Its time of creation is in seconds.
_ARRIVAL = "arrival"


def read(document: Document, bundle: Bundle) -> None:
    if model := scale.KINDS.get(document.value["kind"]):
        request, warnings = scale.translate(validated(model, document))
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
    if model := scale.KINDS.get(stored["kind"]):
        source: Any = load(model, written)
        return scale.translate(source)[0]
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
        status = status.get(scale.NATIVE_STATUS)
    with contextlib.suppress(ValidationError):
        return RequestStatus.load(status) if status else None
    return None


def status_for(stored: Json, status: RequestStatus) -> Json:
    kind = stored["kind"]
    body = status.dump() if kind == REQUEST_KIND else scale.status_for(kind, status)
    return body | {_ARRIVAL: age_of(stored)[1]}


def age_of(stored: Json) -> tuple[str, int]:
    """Returns a key that sorts the oldest request first."""
    metadata, noted = stored["metadata"], stored.get("status", {}).get(_ARRIVAL)
    return metadata["creationTimestamp"], noted or int(metadata["resourceVersion"])
