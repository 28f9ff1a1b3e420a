"""Applies `--set PATH=VALUE` to the jobs of a file, before they are parsed as jobs."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from paceline.api.documents import OVERRIDDEN, Document, Path, flatten, read_documents
from paceline.api.model import MAX_DEPTH, TOO_DEEP
from paceline.errors import InputError, spell

_STEP = re.compile(r"((?:\\.|[^.\[\]\\])+)((?:\[[0-9]{1,9}\])*)(?:\.(?=.)|$)")
# The keys of these are the user's own, and may hold dots.
_NAMED = ("labels", "annotations", "nodeSelector", "limits", "requests")
_TEXT_WITHIN = ("env", "envs", "labels", "annotations", "nodeSelector", "command", "args")
_TEXT = ("name", "generateName", "namespace", "image", "queue", "value", "workingDir")


@dataclass(frozen=True)
class _RawText:
    """A value from a command line. Only its field tells whether 0.1 is a number or text."""

    text: str


@dataclass(frozen=True)
class Override:
    path: Path
    value: Any

    @staticmethod
    def of(path: str, value: Any) -> "Override":
        if len(steps := _path(path)) > MAX_DEPTH:
            raise InputError(f"--set: the path is {TOO_DEEP}")
        return Override(steps, value)

    @staticmethod
    def parse(word: str) -> "Override":
        if re.search("[\ud800-\udfff]", word):
            raise InputError(f"--set {word!a}: is not UTF-8 text")
        path, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"--set {word}: write PATH=VALUE, as in spec.roles.worker.replicas=4")
        return Override.of(path.strip(), _RawText(text))


def overridden(documents: Sequence[Document], overrides: Sequence[Override]) -> list[Document]:
    """Changes every job, or the only document if there is no job."""
    if not overrides:
        return list(documents)
    documents = list(flatten(documents))
    chosen = [_is_job(each.value) or len(documents) == 1 for each in documents]
    if documents and not any(chosen):
        raise InputError("--set changes jobs, or a file's only object, and there is no job here")
    return [
        _changed(each, overrides) if is_chosen else each
        for each, is_chosen in zip(documents, chosen, strict=True)
    ]


def _is_job(value: Any) -> bool:
    """Returns whether a document is a job. A Flyte task is a job without a kind."""
    is_job = isinstance(value, dict) and str(value.get("kind", "Job")).endswith("Job")
    return is_job and not str(value.get("apiVersion")).startswith("batch/")


def _changed(document: Document, overrides: Sequence[Override]) -> Document:
    value, lines = document.value, dict(document.lines)
    for override in overrides:
        try:
            value, at = _set(value, (), override.path, override.value)
        except ValueError as error:
            raise InputError(f"--set: {spell(override.path)}: {error}") from None
        lines = {path: line for path, line in lines.items() if path[: len(at)] != at}
        for length in range(len(at), 0, -1):
            if lines.setdefault(at[:length], OVERRIDDEN) != OVERRIDDEN:
                break
    return replace(document, value=value, lines=lines)


def _path(text: str) -> Path:
    path: list[str | int] = []
    at = int(text.startswith("."))
    while at < len(text) or not path:
        rest = text[at:]
        is_resource = "/" in rest and not rest.startswith(("limits.", "requests."))
        if path and (path[-1] in _NAMED or (path[-1] == "resources" and is_resource)):
            return (*path, rest.replace("\\.", "."))
        if not (step := _STEP.match(text, at)):
            raise InputError(
                f"--set: {text!r} is not a path; write it like spec.roles.worker.env.LR"
            )
        path += [re.sub(r"\\(.)", r"\1", step[1]), *map(int, re.findall(r"\d+", step[2]))]
        at = step.end()
    return tuple(path)


def _set(node: Any, at: Path, rest: Path, value: Any) -> tuple[Any, Path]:
    """Returns a changed copy, because YAML aliases share values, and the path that changed."""
    if not rest:
        return _converted(value, at, node), at
    key, rest = rest[0], rest[1:]
    # Only our own roles have their variables as a mapping.
    if node is None and (isinstance(key, int) or (at[-1:] == ("env",) and not _is_ours(at))):
        node = []
    if isinstance(node, list):
        return _set_item(list(node), at, key, rest, value)
    if not isinstance(node, dict | None) or isinstance(key, int):
        raise ValueError(
            f"{spell(at)} is {'not a list' if isinstance(key, int) else 'not a mapping'}"
        )
    node = dict(node or {})
    if key not in node and not (at and at[-1] in (*_NAMED, *_TEXT_WITHIN)):
        key = next((each for each in node if each.lower() == key.lower()), key)
    node[key], changed = _set(node.get(key), (*at, key), rest, value)
    if node[key] is None:
        del node[key]
    return node, changed


def _is_ours(at: Path) -> bool:
    return at[-3:-2] == ("roles",) or at[-2:-1] == ("knownAs",)


def _set_item(
    items: list[Any], at: Path, key: str | int, rest: Path, value: Any
) -> tuple[Any, Path]:
    """Sets a list item by position, or by name as for containers and environment variables."""
    names = [each.get("name") if isinstance(each, dict) else None for each in items]
    if isinstance(key, str) and at[-1:] == ("env",) and not rest:
        place = names.index(key) if key in names else len(items)
        text = _converted(value, (*at, key), None)
        items[place : place + 1] = [] if text is None else [{"name": key, "value": text}]
        return items, (*at, place)
    if isinstance(key, str):
        if key not in names:
            choices = ", ".join(filter(None, names)) or f"{at[-1]}[0]"
            raise ValueError(f"the list {spell(at)} has no item named {key}; use {choices}")
        key = names.index(key)
    if key > len(items):
        raise ValueError(f"{spell(at)} has {len(items)} items; [{len(items)}] would add one")
    new, changed = _set(items[key] if key < len(items) else None, (*at, key), rest, value)
    items[key : key + 1] = [] if new is None else [new]
    return items, changed


def _wants_text(at: Path) -> bool:
    return at[-1] in _TEXT or (len(at) > 1 and at[-2] in _TEXT_WITHIN)


def _converted(value: Any, at: Path, old: Any) -> Any:
    if isinstance(value, _RawText):
        return _read(value.text, at, old)
    if isinstance(value, dict):
        return {key: _converted(inner, (*at, key), None) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_converted(inner, (*at, place), None) for place, inner in enumerate(value)]
    return str(value) if value is not None and _wants_text(at) else value


def _read(text: str, at: Path, old: Any) -> Any:
    if text == "null":
        return None
    if re.fullmatch(r'"(?:[^"\\\0-\x1f]|\\["\\nt])*"', text):
        return json.loads(text)
    if _wants_text(at):
        return text
    if text.startswith(("[", "{")) and not isinstance(old, str):
        read_documents("--set", text.encode(errors="replace"))  # for its limits and its errors
        try:
            return _of_node(yaml.compose(text, yaml.SafeLoader), at)
        except yaml.YAMLError:
            raise ValueError("is not one value") from None
    if not re.fullmatch(r"[-+.]?\w[-+.\w]*", text):
        return text
    return next((each.value for each in read_documents("--set", text.encode())), None)


def _of_node(node: Any, at: Path) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key.value: _of_node(inner, (*at, key.value)) for key, inner in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_of_node(inner, (*at, place)) for place, inner in enumerate(node.value)]
    return node.value if getattr(node, "style", None) else _read(node.value, at, None)
