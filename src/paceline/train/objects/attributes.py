"""Saves the plain values and tensors that a model or a callback keeps outside its `state_dict`.

Examples are a list of each batch's outputs, the best loss so far, the name of a phase, and which
layers are frozen.
"""

from __future__ import annotations

import functools
import io
import numbers
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdRef

from ..resume import experiment

_TRAINERS = ("lightning", "pytorch_lightning", "lightning_fabric")
_LIBRARIES = ("paceline", "transformers", *_TRAINERS)
_MODES = ("training", "requires_grad")
_OF_MODULES = frozenset(vars(torch.nn.Module())) - {*_MODES}
# A new process must set itself up again, and must not stop because the last process had to.
_OF_PROCESS = re.compile(
    r"set_?up|compil|regist|hook|patch|open|connect|seeded|stop|exit|preempt|interrupt|signal"
)
_PART, _UNSAVED = "/", "<hooks and caches>"  # the prefix of a submodule or a parameter, and a key
_MAX_OF_PART = 1 << 16  # values. A larger tensor in a submodule is an activation or a cache
_SEQUENCES = (list, tuple, deque)
_MAX_COMPARED = 64  # items. A longer list may be a data set


class Attributes:
    """The attributes that have changed since this object was created."""

    def __init__(self, model: Any, callbacks: Iterable[Any]) -> None:
        # The libraries' own callbacks save what they need.
        own = [each for each in callbacks if type(each).__module__.split(".")[0] not in _LIBRARIES]
        self._owners: dict[str, Any] = {"": model}
        for each in own:
            name = type(each).__name__
            self._owners[f"{name}.{sum(key.startswith(f'{name}.') for key in self._owners)}"] = each
        if isinstance(model, torch.nn.Module):
            for name, part in (*model.named_modules(), *model.named_parameters()):
                if name and not hasattr(type(part), "_sync_dist"):  # a metric has a state
                    self._owners[_PART + name] = part
        self._hooks: dict[str, int] = {}
        self._initial = {key: _mark(value) for key, value in self._values(self._owners).items()}
        self._mode_keys = [key for key in self._initial if key[0][:1] == _PART and key[1] in _MODES]
        self._mode_owners = [self._owners[owner] for owner, _ in self._mode_keys]
        self._mode_names = [name for _, name in self._mode_keys]
        self._modes: tuple[list[Any], dict[tuple[str, str], Any]] = [], {}  # all, and the changed
        self._active = {name: each for name, each in self._owners.items() if name[:1] != _PART}

    def capture(self) -> dict[tuple[str, str], Any]:
        """Returns the values for `encode`. Of most submodules it reads only the mode."""
        if (now := list(map(getattr, self._mode_owners, self._mode_names))) != self._modes[0]:
            pairs = zip(self._mode_keys, now)
            self._modes = now, {key: mode for key, mode in pairs if mode != self._initial[key]}
        return {**self._modes[1], **self._changed(self._active)}

    def scan(self) -> object:
        """Finds the submodules that change. The result differs when it has found something new."""
        for (owner, name), value in self._values(self._owners).items():
            if name not in _MODES and _mark(value) != self._initial.get((owner, name)):
                self._active[owner] = self._owners[owner]
        return len(self._active), sum(self._hooks.values())

    def restore(self, saved: bytes, device: Any, *, keep_changed: bool = False) -> None:
        """Restores the attributes. A tensor that was not on the CPU goes to `device`.

        With `keep_changed`, an attribute that this process has already changed keeps its value.
        A path always does, such as the directory of this round's log.
        """

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=device)

        values = torch.load(io.BytesIO(saved), place, weights_only=False) if saved else {}
        changed = self._changed(self._owners) if values else {}
        for (owner, name), value in values.items():
            is_kept = (owner, name) in changed and (keep_changed or _is_path(name, value))
            if owner in self._owners and not is_kept:
                object.__setattr__(self._owners[owner], name, value)

    def _changed(self, owners: dict[str, Any]) -> dict[tuple[str, str], Any]:
        changed: dict[str, dict[str, Any]] = defaultdict(dict)
        for (owner, name), value in self._values(owners).items():
            if _mark(value) != self._initial.get((owner, name)):
                changed[owner][name] = value
        return {
            (owner, name): values[name]
            for owner, values in changed.items()
            for name in self._restorable(owner, values)
        }

    def _restorable(self, owner: str, changed: dict[str, Any]) -> list[str]:
        """Returns the changed attributes that are right in a new process."""
        kind: Any = type(self._owners[owner])
        own = {name: value for name, value in changed.items() if name not in _of_library(kind)}
        modes = [name for name in changed if name in _MODES]
        # A flag or a length may describe an object, a hook or a cache, which a new process lacks.
        is_whole = all(name != _UNSAVED and _is_plain(value) for name, value in own.items())
        if owner.startswith(_PART):
            is_small = all(v.numel() <= _MAX_OF_PART for v in own.values() if torch.is_tensor(v))
            return modes + (list(own) if is_whole and is_small else [])
        return modes + [
            name
            for name, value in changed.items()
            if name != _UNSAVED
            if _is_numeric(value)
            or (name in own and _is_plain(value) and is_whole and not _OF_PROCESS.search(name))
        ]

    def _values(self, owners: dict[str, Any]) -> dict[tuple[str, str], Any]:
        found = {}
        for owner, each in owners.items():
            if torch.is_tensor(each):
                found[owner, "requires_grad"] = each.requires_grad
                continue
            found.update({(owner, k): v for k, v in vars(each).items() if k not in _OF_MODULES})
            if isinstance(each, torch.nn.Module):
                self._hooks[owner] = len(each._forward_hooks) + len(each._forward_pre_hooks)
                caches = [each._buffers.get(name) for name in each._non_persistent_buffers_set]
                found[owner, _UNSAVED] = caches
        return {**found, ("", _UNSAVED): [sum(self._hooks.values()), found.get(("", _UNSAVED))]}


def encode(changed: dict[tuple[str, str], Any]) -> bytes:
    if not changed:
        return b""
    torch.save(changed, file := io.BytesIO())
    return file.getvalue()


@functools.cache
def _of_library(kind: Any) -> frozenset[str]:
    """Returns the attributes that a trainer's base class keeps for itself."""
    bases = [each for each in kind.__mro__ if each.__module__.split(".")[0] in _TRAINERS]
    codes = [getattr(vars(each).get("__init__"), "__code__", None) for each in bases]
    return frozenset(_MODES).union(*(each.co_names for each in codes if each))


def _is_path(name: str, value: Any) -> bool:
    return isinstance(value, str) and ("/" in value or experiment.is_operational(name))


def _mark(value: Any, depth: int = 3) -> object:
    """Returns a value that changes when `value` does. It reads no tensor, and no long list."""
    if torch.is_tensor(value):
        return WeakIdRef(value), 0 if value.is_inference() else value._version
    if type(value) in (*_SEQUENCES, dict):
        if not depth or len(value) > _MAX_COMPARED:
            return len(value)
        items = value.values() if type(value) is dict else value
        return [_mark(each, depth - 1) for each in items]
    if type(value) is set:
        return len(value)
    return value if isinstance(value, (numbers.Real, str)) else id(value)


def _is_plain(value: Any, others: tuple[type, ...] = (bool, str, type(None))) -> bool:
    if type(value) is dict:
        return all(type(k) in (str, int) and _is_plain(each, others) for k, each in value.items())
    if type(value) in (*_SEQUENCES, set):
        return all(_is_plain(each, others) for each in value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_array = type(value).__name__ == "ndarray" and not value.dtype.hasobject
    return is_number or is_array or type(value) in (torch.Tensor, *others)


def _is_numeric(value: Any) -> bool:
    return _is_plain(value, ())
