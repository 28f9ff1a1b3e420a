"""Turns users' documents into native objects and the data that comes with them. Pure."""

from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from unicodedata import normalize

from pydantic import BaseModel, ValidationError

from paceline.api.documents import Document
from paceline.api.manifest import API_VERSION, KIND, Job
from paceline.api.model import problems
from paceline.api.scaling import REQUEST_KIND, ScaleRequest
from paceline.errors import FieldError, InputError
from paceline.formats import data, et_operator, native, requests
from paceline.formats.bundle import Bundle

_MAX_PROBLEMS = 20
_Reader = Callable[[Document, Bundle], None]
# With the model whose ValidationError each may raise.
_READERS: dict[tuple[str, str], tuple[_Reader, type[BaseModel]]] = {
    (API_VERSION, KIND): (native.read, Job),
    (API_VERSION, REQUEST_KIND): (requests.read, ScaleRequest),
    (et_operator.GROUP_VERSION, "ScaleOut"): (requests.read, et_operator.ScaleOut),
    (et_operator.GROUP_VERSION, "ScaleIn"): (requests.read, et_operator.ScaleIn),
    ("v1", "Secret"): (data.read, data.DataObject),
    ("v1", "ConfigMap"): (data.read, data.DataObject),
}


def read_bundle(documents: Sequence[Document], command: list[str] | None = None) -> Bundle:
    """Raises an InputError that lists every problem found, in any document."""
    bundle = Bundle(command)
    found: list[str] = []
    for document in _flatten(documents):
        try:
            read, model = _reader(document)
            read(document, bundle)
        except FieldError as error:
            found.append(document.locate(error.path, error.problem))
        except ValidationError as error:
            found += [document.locate(each.path, each.problem) for each in problems(model, error)]
    if len(found) > _MAX_PROBLEMS:
        found[_MAX_PROBLEMS:] = [f"and {len(found) - _MAX_PROBLEMS} more"]
    if found:
        raise InputError("\n".join(found))
    return bundle


def _flatten(documents: Sequence[Document]) -> Iterator[Document]:
    for document in documents:
        value = document.value
        listed = isinstance(value, dict) and value.get("kind", "List") == "List"
        if listed and isinstance(value.get("items"), list):
            yield from _flatten([document.part(("items", at)) for at in range(len(value["items"]))])
        else:
            yield document


def _reader(document: Document) -> tuple[_Reader, type[BaseModel]]:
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
    for known_version, known_kind in _READERS:
        if kind == known_kind:
            raise FieldError(("apiVersion",), f"a {kind} has {known_version}, not {version}")
    kinds = {known.lower(): known for _, known in _READERS}
    if meant := kinds.get(normalize("NFKC", kind).lower().strip(" .,;")):
        raise FieldError(("kind",), f"{kind!r} is not supported; did you mean {meant}?")
    raise FieldError(
        ("kind",), f"{kind} ({version}) is not supported; write a {KIND} ({API_VERSION})"
    )
