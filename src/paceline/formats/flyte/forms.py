"""Recognizes the forms of a saved task: by itself, wrapped, or only its plugin's message."""

import re
from typing import Any

from paceline.api.documents import Document, Path
from paceline.api.model import field_names
from paceline.errors import FieldError
from paceline.formats.flyte.messages import PLUGINS, normalized
from paceline.json_types import Json

# From a TaskSpec, and from what Flyte's server returns, down to the template.
_WRAPPERS = ("closure", "compiledtask", "template")
_OF_A_TASK = {"custom", "container", "k8spod", "tasktypeversion"}
_FIELDS = {
    kind: {normalized(name) for model in models for name in field_names(model)}
    for kind, models in PLUGINS.items()
}
_OF_A_PLUGIN = set.union(*_FIELDS.values())
_ONLY_IN_VERSION_0 = {"workers", "numworkers", "numlauncherreplicas"}


def is_task(document: Document) -> bool:
    if not isinstance(document.value, dict) or {"apiversion", "kind"} & _keys(document.value):
        return False
    keys = _keys(_unwrapped(document).value)
    return bool(keys & (_OF_A_TASK | _OF_A_PLUGIN - {"runpolicy"})) or keys >= {"id", "type"}


def template_in(document: Document) -> Document:
    """Returns the task template. Its errors spell each field as the file does."""
    document = _unwrapped(document)
    spellings = {tuple(map(_camel, path)): path for path in document.lines}
    return document.translated(document.value, spellings)


def is_bare(document: Document) -> bool:
    return not _keys(document.value) & {"type", *_OF_A_TASK}


def wrap_message(document: Document, kind: str | None) -> Document:
    """Returns a task whose `custom` is the document."""
    message = document.value
    fitting = [each for each in PLUGINS if _keys(message) & _OF_A_PLUGIN <= _FIELDS[each]]
    if not kind and len(fitting) != 1:
        choices = " or ".join(fitting or PLUGINS)
        raise FieldError((), f"its fields do not show the task's type; pass --task-type {choices}")
    has_specs = any(
        isinstance(message[key], dict) for key in message if "replicas" in normalized(key)
    )
    version = int(has_specs and not _keys(message) & _ONLY_IN_VERSION_0)
    name = re.sub(r".*/|\.\w+$", "", document.source)
    task = {"id": {"name": name}, "type": kind or fitting[0], "taskTypeVersion": version}
    origins: dict[Path, Path] = {("custom",): (), ("container",): (), ("id",): ()}
    return document.translated(task | {"custom": message}, origins)


def _unwrapped(document: Document) -> Document:
    for wrapper in _WRAPPERS:
        for key, inner in document.value.items():
            if normalized(key) == wrapper and isinstance(inner, dict):
                document = document.part((key,))
                break
    return document


def _keys(value: Json) -> set[str]:
    return set(map(normalized, value))


def _camel(key: Any) -> Any:
    return re.sub(r"_(.)", lambda m: m[1].upper(), key) if isinstance(key, str) else key
