"""Turns the documents of users' files into native jobs and the data that comes with them. Pure."""

from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches

from pydantic import ValidationError

from paceline.api.documents import Document
from paceline.api.manifest import API_VERSION, KIND
from paceline.api.model import problems
from paceline.errors import FieldError, InputError
from paceline.formats import data, native
from paceline.formats.bundle import Bundle

_MAX_PROBLEMS = 20
_READERS: dict[tuple[str, str], Callable[[Document, Bundle], None]] = {
    (API_VERSION, KIND): native.read,
    ("v1", "Secret"): data.read,
    ("v1", "ConfigMap"): data.read,
}


def read_bundle(documents: Sequence[Document], command: list[str] | None = None) -> Bundle:
    """Raises an InputError that lists every problem found, in any document."""
    bundle = Bundle(command)
    found: list[str] = []
    for document in _flatten(documents):
        try:
            _reader(document)(document, bundle)
        except FieldError as error:
            found.append(document.locate(error.path, error.problem))
        except ValidationError as error:
            model = native.Job if document.value["kind"] == KIND else data.DataObject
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


def _reader(document: Document) -> Callable[[Document, Bundle], None]:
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
    raise FieldError(
        ("kind",), f"{kind} ({version}) is not supported; write a {KIND} ({API_VERSION})"
    )
