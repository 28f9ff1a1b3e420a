"""Saves the numbers and tensors that a model or a callback keeps outside its `state_dict`.

Examples are a list of each batch's outputs, a running sum, and the best loss so far.
"""

from __future__ import annotations

import io
import numbers
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdRef

_LIBRARIES = ("paceline", "lightning", "pytorch_lightning", "transformers")
_OF_MODULES = frozenset(vars(torch.nn.Module()))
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
        self._initial = {key: _mark(value) for key, value in self._values().items()}

    def capture(self) -> bytes:
        if not (changed := self._changed()):
            return b""
        torch.save(changed, file := io.BytesIO())
        return file.getvalue()

    def restore(self, saved: bytes, device: Any, *, keep_changed: bool = False) -> None:
        """Restores the attributes. A tensor that was not on the CPU goes to `device`.

        With `keep_changed`, an attribute that this process has already changed keeps its value.
        """

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=device)

        values = torch.load(io.BytesIO(saved), place, weights_only=False) if saved else {}
        kept = self._changed() if keep_changed else {}
        for (owner, name), value in values.items():
            if owner in self._owners and (owner, name) not in kept:
                vars(self._owners[owner])[name] = value

    def _changed(self) -> dict[tuple[str, str], Any]:
        return {
            key: value
            for key, value in self._values().items()
            if _mark(value) != self._initial.get(key) and _is_numeric(value)
        }

    def _values(self) -> dict[tuple[str, str], Any]:
        return {
            (owner, name): value
            for owner, each in self._owners.items()
            for name, value in vars(each).items()
            if name not in _OF_MODULES
        }


def _mark(value: Any, depth: int = 3) -> object:
    """Returns a value that changes when `value` does. It reads no tensor, and no long list."""
    if torch.is_tensor(value):
        return WeakIdRef(value), 0 if value.is_inference() else value._version
    if type(value) in (*_SEQUENCES, dict):
        if not depth or len(value) > _MAX_COMPARED:
            return len(value)
        items = value.values() if type(value) is dict else value
        return [_mark(each, depth - 1) for each in items]
    return value if isinstance(value, numbers.Real) else id(value)


def _is_numeric(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) in (str, int) and _is_numeric(each) for key, each in value.items())
    if type(value) in _SEQUENCES:
        return all(map(_is_numeric, value))
    # A flag often says that something else was set up, which a new process must set up again.
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_array = type(value).__name__ == "ndarray" and not value.dtype.hasobject
    return is_number or is_array or type(value) is torch.Tensor
