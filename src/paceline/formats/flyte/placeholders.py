"""Fills placeholders such as `{{.outputPrefix}}`, which Flyte fills when it launches a task."""

import re
from collections.abc import Collection
from typing import Any

from paceline.api.documents import Document, Path
from paceline.api.manifest import KIND
from paceline.formats.bundle import Bundle, read_job

# On a converted job, the names that are not filled yet. In any other job, such text is literal.
ANNOTATION = "paceline.dev/placeholders"
_PLACEHOLDER = re.compile(r"\{\{\s*[.$]([\w.-]+)\s*\}\}")
_FIELDS = ("command", "args", "worker_spec_command")


def _key(name: str) -> str:
    """Returns the name in lower case, except for the name of an input."""
    first, dot, rest = name.partition(".")
    return first.lower() + dot + rest


class PlaceholderValues:
    """Fills the placeholders of one document, and remembers those that have no value."""

    def __init__(self, bundle: Bundle, only: Collection[str] | None = None) -> None:
        self._values = {_key(name): text for name, text in bundle.placeholders.items()}
        self._only = None if only is None else set(map(_key, only))
        self._left: dict[str, tuple[str, Path]] = {}

    def fill(self, value: Any, at: Path = ()) -> Any:
        if isinstance(value, dict):
            return {key: self.fill(inner, (*at, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.fill(inner, (*at, index)) for index, inner in enumerate(value)]
        if isinstance(value, str) and any(str(key).lower() in _FIELDS for key in at[-2:]):
            return _PLACEHOLDER.sub(lambda found: self._value(found, at), value)
        return value

    def _value(self, found: re.Match[str], at: Path) -> str:
        key = _key(found[1])
        if self._only is not None and key not in self._only:
            return found[0]
        if key not in self._values:
            self._left.setdefault(key, (found[1], at))
        return self._values.get(key, found[0])

    def annotations(self) -> dict[str, str]:
        names = ",".join(name for name, _ in self._left.values())
        return {ANNOTATION: names} if names else {}

    def report(self, document: Document, bundle: Bundle) -> None:
        for name, at in self._left.values():
            problem = f"{{{{.{name}}}}} is not filled; pass --placeholder {name}=VALUE"
            bundle.unfilled.append(document.locate(at, problem))


def has_unfilled_placeholders(document: Document) -> bool:
    """Returns whether this is a job that `convert` has printed with unfilled placeholders."""
    try:
        names = document.value["metadata"]["annotations"][ANNOTATION]
    except (KeyError, TypeError):
        return False
    return isinstance(names, str) and document.value.get("kind") == KIND


def read_converted(document: Document, bundle: Bundle) -> None:
    notes = dict(document.value["metadata"]["annotations"])
    values = PlaceholderValues(bundle, only=notes.pop(ANNOTATION).split(","))
    job = values.fill(document.value)
    job["metadata"]["annotations"] = notes | values.annotations()
    read_job(document.translated(job, {}), bundle)
    values.report(document, bundle)
