"""Computes hashes by which ranks compare their states. A hash depends on every bit."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import torch

from ..storage.packing import Packed
from . import dtensor
from .dtensor import KeyPath

_ROW_BYTES = 8 * 1021  # a prime number of words, so that no shape of a tensor lines up with it
_CACHED_BYTES = 1 << 19  # up to this size a second pass costs little
_SCALARS = (type(None), bool, int, float, str)


def _crc(tensor: Any, start: int) -> int:
    if not tensor.numel():
        return start
    buffer = bytearray(tensor.numel() * tensor.element_size())
    torch.frombuffer(buffer, dtype=tensor.dtype).copy_(tensor)
    return zlib.crc32(buffer, start)


def of_tensor(tensor: Any) -> int:
    """Hashes a tensor. It adds up rows first, as a CRC of all bytes is slower than a snapshot."""
    tensor = (tensor.to_local() if dtensor.is_sharded(tensor) else tensor).detach()
    found = zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.is_meta or not tensor.numel():
        return found
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [of_tensor(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return zlib.crc32(repr(parts).encode(), found)
    if tensor.is_quantized:
        return of_tensor(tensor.dequantize())
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        return of_tensor(entries.indices()) ^ of_tensor(entries.values())
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    rows = data.numel() // _ROW_BYTES
    if rows < 3:
        return _crc(data, found)
    rows -= 1 - rows % 2  # an even number of changed signs would add up to no change
    words = data[: rows * _ROW_BYTES].view(torch.int64).view(rows, -1)
    found = _crc(words.sum(0), _crc(data[rows * _ROW_BYTES :], found))
    # Masks and indices may differ only in the rows of their few values. Large weights do not.
    is_weights = tensor.is_floating_point() and data.numel() > _CACHED_BYTES
    return found if is_weights else _crc(words.sum(1), found)


def parts(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the value and all that is nested in it. A list of plain values is one part."""
    yield key_path, value
    for key in _keys(value) or ():
        yield from parts(value[key], (*key_path, key))


def _keys(value: Any) -> list[Any] | None:
    if isinstance(value, dict) and not dtensor.is_marker(value):
        is_plain = all(type(key) in _SCALARS for key in value)
        return list(value) if is_plain else None
    if type(value) in (list, tuple) and any(isinstance(v, (dict, torch.Tensor)) for v in value):
        return list(range(len(value)))
    return None


def is_container(value: Any) -> bool:
    return _keys(value) is not None


def of_part(value: Any) -> int:
    """Hashes one part. For a container, the hash covers only the keys."""
    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    if (keys := _keys(value)) is not None:
        text = f"{type(value).__name__} {sorted(map(repr, keys))}"
    elif type(value) in (set, frozenset):  # each process has an order of its own
        text = f"set {sorted(map(repr, value))}"
    elif is_plain(value) or dtensor.is_marker(value):
        text = repr(value)
    else:
        packed = Packed(value)
        text = f"{zlib.crc32(packed.head)} {[of_tensor(each) for each in packed.tensors]}"
    return zlib.crc32(text.encode(errors="backslashreplace"))


def is_plain(value: Any) -> bool:
    """Returns whether the value is a number or a string, or a list of them."""
    return all(
        type(each) in _SCALARS for each in (value if type(value) in (list, tuple) else [value])
    )
