"""Saves sharded tensors, such as those of FSDP, in one layout and loads them in another.

In the common piece such a tensor is {"sharded": key, "shape": …, "dtype": …}. Each rank's own piece
has {key: {"offset": …, "tensor": …}}.
"""

from __future__ import annotations

import copy
import hashlib
import sys
from collections.abc import Callable
from typing import Any

import torch

KeyPath = tuple[Any, ...]  # the keys that lead to a value
_MARKER = {"sharded", "shape", "dtype"}


def _library() -> Any:
    """Returns the DTensor module, or None if the script has not imported it. It is slow to load."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(value: object) -> bool:
    return bool(_library()) and isinstance(value, _library().DTensor)


def is_marker(value: object) -> bool:
    return type(value) is dict and value.keys() == _MARKER


def mapped(
    value: Any,
    change: Callable[[Any, KeyPath], Any],
    other: Callable[[Any], Any] = lambda value: value,
    key_path: KeyPath = (),
) -> Any:
    """Copies nested dicts, lists and tuples. It calls `change` for tensors and markers."""
    if isinstance(value, torch.Tensor) or is_marker(value):
        return change(value, key_path)
    if isinstance(value, dict):
        result = copy.copy(value)  # a module's state has its versions in an attribute
        for key, inner in value.items():
            result[key] = mapped(inner, change, other, (*key_path, key))
        return result
    if type(value) in (list, tuple):
        return type(value)(mapped(v, change, other, (*key_path, at)) for at, v in enumerate(value))
    return other(value)


def layout(tensors: list[Any]) -> str:
    ways = {(t.device_mesh, t.placements) for t in tensors if is_sharded(t)}
    words = sorted(f"{mesh.mesh.shape} {placements}" for mesh, placements in ways)
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:8] if words else ""


def _region(shape: Any, like: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shape and offset of this rank's part of a tensor that is sharded like `like`."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    size, offset = compute_local_shape_and_global_offset(shape, like.device_mesh, like.placements)
    return tuple(size), tuple(offset)


def split(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a state into the common piece and this rank's shards."""
    own: dict[str, Any] = {}

    def take(tensor: Any, key_path: KeyPath) -> Any:
        if not is_sharded(tensor):
            return tensor
        key = "/".join(map(str, key_path))
        if any(placement.is_partial() for placement in tensor.placements):
            raise ValueError(f"{key} is a partial sum, and cannot be saved until it is reduced")
        offset, ranks = _region(tensor.shape, tensor)[1], tensor.device_mesh.size()
        own[key] = {"offset": offset, "tensor": tensor.to_local(), "ranks": ranks}
        return {"sharded": key, "shape": tuple(tensor.shape), "dtype": tensor.dtype}

    with torch.no_grad():
        return (mapped(state, take) if _library() else state), own


class Assembly:
    """Makes this rank's tensors, and fills them from the pieces of the ranks that saved them."""

    def __init__(self) -> None:
        self._wanted: dict[str, tuple[Any, tuple[int, ...]]] = {}
        self._filled: dict[str, dict[tuple[int, ...], int]] = {}

    def make(self, saved: Any, like: Any) -> Any:
        """Creates the tensor for a marker or a whole saved tensor, with the sharding of `like`."""
        shape, dtype = (
            (saved["shape"], saved["dtype"]) if is_marker(saved) else (saved.shape, saved.dtype)
        )
        size, offset = _region(shape, like) if is_sharded(like) else (shape, (0,) * len(shape))
        device = like.device if isinstance(like, torch.Tensor) else "cpu"
        local = torch.empty(size, dtype=dtype, device=device)
        if is_marker(saved):
            self._wanted[saved["sharded"]] = local, offset
        else:
            _copy_overlap(saved, (0,) * len(shape), local, offset)
        if not is_sharded(like):
            return local
        whole = torch.empty(shape, device="meta")
        return _library().DTensor.from_local(
            local, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
        )

    def fill(self, piece: dict[str, Any]) -> None:
        for key in self._wanted.keys() & piece.keys():
            tensor, offset = piece[key]["tensor"], tuple(piece[key]["offset"])
            if count := _copy_overlap(tensor, offset, *self._wanted[key]):
                # By offset, because ranks that replicate a shard have each saved it.
                self._filled.setdefault(key, {})[offset] = count

    def check(self) -> None:
        for key, (local, _) in self._wanted.items():
            if sum(self._filled.get(key, {}).values()) != local.numel():
                raise RuntimeError(f"the saved shards of {key} do not cover this rank's part")


def _copy_overlap(source: Any, source_at: Any, target: Any, target_at: Any) -> int:
    for axis, (theirs, ours) in enumerate(zip(source_at, target_at)):
        start = max(theirs, ours)
        length = min(theirs + source.shape[axis], ours + target.shape[axis]) - start
        if length <= 0:
            return 0
        source = source.narrow(axis, start - theirs, length)
        target = target.narrow(axis, start - ours, length)
    target.copy_(source)
    return int(target.numel())
