"""Serializes a value into one buffer, from which tensors can be used without a copy.

`snapshot_format` describes the layout, and converts such a buffer into a file for `torch.load`.
"""

from __future__ import annotations

import contextlib
import io
import json
import math
import pickle
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from .snapshot_format import LENGTH, aligned

_BYTES_PER_THREAD = 8 << 20  # at least, or starting the thread costs more than it gains
_MAX_THREADS = 4  # memory has no bandwidth for more
# As `torch.save` names them. Newer types, such as float8, have none.
_STORAGES = {
    dtype: getattr(torch, name)
    for dtype, name in torch.storage._dtype_to_storage_type_map().items()
}
_VERSION_1_TENSOR = "paceline.train.packing", "_tensor"  # as such a snapshot spells it
_Layout = tuple[int, Any, tuple[int, ...], tuple[int, ...]]  # offset, dtype, shape and strides


def _view(data: memoryview, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    """Returns a tensor in `data`. It has its own storage, so `torch.save` writes only its bytes."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=dtype, count=count, offset=offset)
    return flat.as_strided(shape, strides)


def _copy(tensors: Iterable[tuple[Any, _Layout]], data: memoryview) -> None:
    with torch.no_grad():
        for tensor, layout in tensors:
            # On the current stream, so after the optimizer's step and before the next.
            _view(data, *layout).copy_(tensor, non_blocking=tensor.is_cuda)


class _Storage:
    """Refers to the bytes of a tensor. `torch.load` finds them by the key."""

    def __init__(self, kind: Any, key: str, length: int) -> None:
        self.id = "storage", kind, key, "cpu", length


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, protocol: int) -> None:
        super().__init__(file, protocol=protocol)
        self.tensors: dict[object, tuple[Any, _Layout]] = {}
        self.table: dict[str, tuple[int, int]] = {}
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        return value.id if type(value) is _Storage else None

    def reducer_override(self, value: Any) -> Any:
        # Any other kind of tensor is pickled its own way, mostly in terms of plain tensors.
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return NotImplemented
        if value.layout != torch.strided or value.is_quantized or value.is_meta:
            return NotImplemented
        shape, strides = tuple(value.shape), value.stride()
        key = (value.device, value.data_ptr(), value.dtype, shape, strides)  # tied weights
        if key not in self.tensors:
            if not value.is_contiguous():
                strides = torch.empty_like(value, device="meta").stride()
            self.tensors[key] = value, (self.size, value.dtype, shape, strides)
            self.size += aligned(value.numel() * value.element_size())
        offset, dtype, _, strides = self.tensors[key][1]
        size = value.numel() * value.element_size()
        name = f"{offset}-{size}-{dtype}"
        self.table[name] = offset, size
        view: tuple[Any, ...] = 0, shape, strides, False, OrderedDict()
        if kind := _STORAGES.get(dtype):
            return torch._utils._rebuild_tensor_v2, (_Storage(kind, name, value.numel()), *view)
        storage = _Storage(torch.UntypedStorage, name, size)
        return torch._utils._rebuild_tensor_v3, (storage, *view, dtype)


class _Unpickler(pickle.Unpickler):
    data: memoryview

    def persistent_load(self, saved: Any) -> tuple[int, Any]:
        offset, _, dtype = saved[2].split("-")
        return int(offset), getattr(torch, dtype.partition(".")[2])

    def find_class(self, module: str, name: str) -> Any:
        data = self.data

        def rebuild(storage: Any, *rest: Any) -> Any:
            if not isinstance(storage, tuple):  # of a tensor that was pickled its own way
                return getattr(torch._utils, name)(storage, *rest)
            return _view(data, storage[0], storage[1], rest[1], rest[2])

        if (module, name) == _VERSION_1_TENSOR:
            return lambda *layout: _view(data, *layout)
        is_tensor = name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3")
        return rebuild if is_tensor else super().find_class(module, name)


def _pickled(value: object, protocol: int) -> tuple[_Pickler, bytes]:
    file = io.BytesIO()
    pickler = _Pickler(file, protocol)
    pickler.dump(value)
    return pickler, file.getvalue()


class Packed:
    """A pickled value. It refers to the original tensors until `copy_into` copies them."""

    def __init__(self, value: object, cores: int = 1) -> None:
        """`cores` is the number of cores that are idle during the copy."""
        try:
            pickler, pickled = _pickled(value, 3)  # `weights_only` reads no later protocol
        except OverflowError:  # an array of over 4 GB
            pickler, pickled = _pickled(value, 4)
        table = json.dumps(pickler.table).encode()
        length = LENGTH.pack(len(pickled) + len(table) + LENGTH.size)
        self.head = b"".join([length, pickled, table, LENGTH.pack(len(table))])
        self._tensors = list(pickler.tensors.values())
        self.tensors = [tensor for tensor, _ in self._tensors]
        self.tensor_bytes = pickler.size
        self.size = aligned(len(self.head)) + pickler.size
        self.gpus = {tensor.device for tensor, _ in self._tensors if tensor.is_cuda}
        # Another thread has other streams, and PyTorch's own threads share each copy out anyway.
        can_share = torch.get_num_threads() == 1 and all(t.is_cpu for t, _ in self._tensors)
        most = min(cores, _MAX_THREADS, pickler.size // _BYTES_PER_THREAD)
        self._helpers = max(most - 1, 0) if can_share else 0

    def copy_into(self, buffer: memoryview) -> None:
        buffer[: len(self.head)] = self.head
        if not self._tensors:
            return
        data = buffer[aligned(len(self.head)) :]
        left = iter(self._tensors)
        helpers: list[Future[None]] = []
        # No thread outlives the copy, since the script may fork.
        with ThreadPoolExecutor(_MAX_THREADS) as pool:
            with contextlib.suppress(RuntimeError):  # none can start in an `atexit` handler
                helpers.extend(pool.submit(_copy, left, data) for _ in range(self._helpers))
            _copy(left, data)
            for each in helpers:
                each.result()
        for gpu in self.gpus:
            torch.cuda.current_stream(gpu).synchronize()

    def copy(self) -> bytearray:
        buffer = bytearray(self.size)
        self.copy_into(memoryview(buffer))
        return buffer


def unpack(buffer: memoryview) -> Any:
    """Returns the packed value. Its tensors are views of `buffer`."""
    end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
    unpickler = _Unpickler(io.BytesIO(buffer[LENGTH.size : end]))
    unpickler.data = buffer[aligned(end) :]
    return unpickler.load()
