"""The Secrets and credentials of this replica, which are masked in all that it reports.

They are kept for the whole process, so that no source of text can be wired up without them. Mask a
text before cutting it: a small part of a value cannot be recognized.
"""

import base64
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from .credentials import credentials_of, names_credential_file
from .masking import Mask
from .protocol import Exit, Frame, Outcome, Setup, Stack

# A pod gets each Secret of its `envFrom` a second time under this prefix. That shows which
# variables came from a Secret, whose keys the operator does not know.
COPY_PREFIX = "PACELINE_MASKED_"
_MAX_FILE_BYTES = 1 << 20  # as of a Secret

_mask = Mask()
_values: set[str] = set()
_in_variables: set[str] = set()
_paths: set[str] = set()
_stamps: dict[str, tuple[int, int, int]] = {}


def learn_secrets(setup: Setup) -> None:
    told: Any = dict(setup).get("secrets", {})
    env = setup["main"]["env"]
    for name in [name for name in env if name.startswith(COPY_PREFIX)]:
        _in_variables.add(env.pop(name))
        os.environ.pop(name, None)
    _in_variables.update(env[name] for name in told.get("variables", ()) if name in env)
    _paths.update(told.get("paths", ()))
    add_secrets(os.fsdecode(base64.b64decode(value)) for value in told.get("values", ()))
    for container in (setup["main"], *setup["helpers"]):
        learn_credentials(container["env"], container["command"])


def learn_credentials(env: Mapping[str, str], command: list[str]) -> None:
    named = {value for name, value in env.items() if names_credential_file(name)}
    files = {path for path in named if os.path.isabs(path) and os.path.isfile(path)}
    _paths.update(files)
    _in_variables.update(set(credentials_of(env, command)) - files)
    add_secrets(_in_variables)


def add_secrets(values: Iterable[str]) -> None:
    new = set(values) - _values
    _values.update(new)
    _mask.add(new)


def known_secrets(*, only_variables: bool = False) -> list[str]:
    _read_files()
    return sorted(_in_variables if only_variables else _values)


def masked(text: str) -> str:
    _read_files()
    return _mask.text(text)


def masked_data(data: bytes) -> bytes:
    _read_files()
    return _mask.data(data)


def masked_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Of a `Report`. Its other fields are ours, and the controller acts on their exact values."""
    texts = fields.keys() & {"waiting_for", "exits", "broken", "errand", "stacks"}
    if texts:
        _read_files()
    return fields | {name: _masked(fields[name]) for name in texts}


def _masked(value: object) -> object:
    match value:
        case str():
            return _mask.text(value)
        case tuple():
            return tuple(map(_masked, value))
        case Exit():
            return _with_masked(value, "tail", "printed")
        case Outcome():
            return _with_masked(value, "tail")
        case Stack():
            return _with_masked(value, "frames", "threads", "note")
        case Frame():
            return _with_masked(value, "file", "code")
    return value


def _with_masked(value: Any, *names: str) -> object:
    return replace(value, **{name: _masked(getattr(value, name)) for name in names})


def _read_files() -> None:
    """Each time, as the kubelet rewrites a mounted Secret that has changed. Old values stay."""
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
