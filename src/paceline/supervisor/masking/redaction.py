"""Remembers this replica's Secrets and credentials, and masks them in all that it reports.

They are kept for the whole process, so that no source of text can be wired up without them. Mask a
text before cutting it: a small part of a value cannot be recognized.
"""

import base64
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

from paceline.protocol.messages import Exit, Frame, HookResult, Setup, Stack
from paceline.protocol.progress import RankProgress, StepCount

from .mask import Mask, credentials_of, names_credential_file

# A pod gets each Secret of its `envFrom` a second time under this prefix. That shows which
# variables came from a Secret, whose keys the operator does not know.
COPY_PREFIX = "PACELINE_MASKED_"
MARGIN_BYTES = 8 << 10  # masked beyond a cut, for a value that lies across it
_MAX_FILE_BYTES = 1 << 20  # as of a Secret
_NAME_CHARACTERS = 64  # that are kept of a metric's name
_TEXT_FIELDS = {
    Exit: ("tail", "printed"),
    HookResult: ("tail",),
    Stack: ("frames", "threads", "note"),
    Frame: ("file", "code"),
    RankProgress: ("count", "not_finite"),
    StepCount: ("metrics", "not_finite"),
}
_Value = TypeVar("_Value")

_mask = Mask()
_in_variables: set[str] = set()
_paths: set[str] = set()
_stamps: dict[str, tuple[int, int, int]] = {}


class Tail:
    """The end of a stream. It is masked only when it is read, which is rare."""

    def __init__(self, size: int) -> None:
        self._size, self._unmasked = size, b""

    @property
    def tail(self) -> bytes:
        return masked_data(self._unmasked)[-self._size :]

    @tail.setter
    def tail(self, data: bytes) -> None:
        self._unmasked = data

    def append(self, data: bytes) -> None:
        self._unmasked = (self._unmasked + data)[-self._size - MARGIN_BYTES :]


def learn_secrets(setup: Setup) -> None:
    named, env = setup.get("secrets", {}), setup["main"]["env"]
    for name in [name for name in env if name.startswith(COPY_PREFIX)]:
        _in_variables.add(env.pop(name))
        os.environ.pop(name, None)
    _in_variables.update(env[name] for name in named.get("variables", ()) if name in env)
    _paths.update(named.get("paths", ()))
    add_secrets(os.fsdecode(base64.b64decode(value)) for value in named.get("values", ()))
    for container in (setup["main"], *setup["helpers"]):
        learn_credentials(container["env"], container["command"])


def learn_credentials(env: Mapping[str, str], command: list[str]) -> None:
    named = {value for name, value in env.items() if names_credential_file(name)}
    files = {path for path in named if os.path.isabs(path) and os.path.isfile(path)}
    _paths.update(files)
    _in_variables.update(set(credentials_of(env, command)) - files)
    add_secrets(_in_variables)


def add_secrets(values: Iterable[str]) -> None:
    _mask.add(values)


def known_secrets(*, only_variables: bool = False) -> list[str]:
    _read_files()
    return sorted(_in_variables if only_variables else _mask.values)


def masked(value: _Value) -> _Value:
    """Masks a text, or the texts in a part of a report, including the names of metrics."""
    _read_files()
    return cast(_Value, _masked(value))


def masked_data(data: bytes) -> bytes:
    return masked(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def masked_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Masks the text fields of a `Report`. The controller needs the exact values of the others."""
    texts = fields.keys() & {"waiting_for", "exits", "broken", "errand", "stacks"}
    return fields | {name: masked(fields[name]) for name in texts}


def masked_body(body: Any) -> Any:
    """Masks a rank's message: why a shard has failed, and a metric's name that will be cut."""
    match body:
        case {"failure": str(failure)}:
            return body | {"failure": masked(failure)}
        case {"metrics": dict(metrics)} if any(len(name) > _NAME_CHARACTERS for name in metrics):
            return body | {"metrics": {masked(name): value for name, value in metrics.items()}}
    return body


def _masked(value: Any) -> Any:
    match value:
        case str():
            return _mask.text(value)
        case tuple():
            return tuple(map(_masked, value))
        case dict():  # metrics, whose values are numbers
            return {_mask.text(name): number for name, number in value.items()}
    if names := _TEXT_FIELDS.get(type(value)):
        return replace(value, **{name: _masked(getattr(value, name)) for name in names})
    return value


def _read_files() -> None:
    """Rereads changed files, as the kubelet rewrites a mounted Secret. Old values stay masked."""
    for path in _files():
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
            if _stamps.get(path) != stamp:
                with open(path, "rb") as file:
                    add_secrets([os.fsdecode(file.read(_MAX_FILE_BYTES))])
                _stamps[path] = stamp


def _files() -> Iterator[str]:
    for path in _paths:
        below = (os.path.join(at, name) for at, _, names in os.walk(path) for name in names)
        yield from filter(os.path.isfile, (path, *below))
