"""Writes the small state that only one rank has to a file, from which the other ranks can read it.

An entry goes only to the page cache. That outlives a killed process, and a network file system
sends the cache to its server when the process's files are closed.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import shutil
import struct
import zlib
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..peers import Peers

_HEADER = struct.Struct("<II")  # an entry's length and checksum
_RECENT = 6  # entries. No rank can be further ahead of another rank
_MAX_TENSOR_BYTES = 8 << 20


class Entry(NamedTuple):
    serial: int  # the number of the moment, which is equal on all ranks
    history: int  # see `at_fault`
    state: bytes
    statistics: bytes


class Journal:
    """This rank's latest entries. All ranks create their journals together."""

    def __init__(self, directory: Path, peers: Peers) -> None:
        self._directory, self._rank = directory / "journal", peers.rank
        if peers.rank == 0:
            shutil.rmtree(self._directory, ignore_errors=True)
        self._name = peers.all_gather(os.urandom(4).hex())[0]
        self._recent: deque[bytes] = deque(maxlen=_RECENT)
        self._descriptor, self._offset = -1, 0

    def write(self, entry: Entry) -> None:
        if self._descriptor < 0:
            self._directory.mkdir(exist_ok=True)
            # Also for reading, or the supervisor would take the file for a checkpoint.
            self._descriptor = os.open(self._path(self._rank), os.O_RDWR | os.O_CREAT, 0o666)
        body = pickle.dumps(tuple(entry))
        self._recent.append(data := _HEADER.pack(len(body), zlib.crc32(body)) + body)
        if self._offset > 4 * sum(map(len, self._recent)):
            self._offset, data = 0, b"".join(self._recent)
        self._offset += os.pwrite(self._descriptor, data, self._offset)

    def flush(self) -> None:
        """Makes the entries visible on other machines."""
        with contextlib.suppress(OSError):
            os.close(os.dup(self._descriptor))

    def read(self, rank: int) -> dict[int, Entry]:
        """Returns a rank's latest entry of each serial, up to the first incomplete entry."""
        found: dict[int, Entry] = {}
        at = 0
        with contextlib.suppress(OSError, struct.error):
            data = self._path(rank).read_bytes()
            while True:
                length, checksum = _HEADER.unpack_from(data, at)
                body = data[at + _HEADER.size : at + _HEADER.size + length]
                if not body or zlib.crc32(body) != checksum:
                    break
                entry, at = Entry(*pickle.loads(body)), at + _HEADER.size + length
                if entry.serial < max(found, default=0):  # from before the file was rewound
                    break
                found[entry.serial] = entry
        return found

    def claim(self, step: int) -> bool:
        """Returns True to only one rank for each step."""
        try:
            (self._directory / f"{self._name}-step-{step}").mkdir(parents=True)
        except FileExistsError:
            return False
        return True

    def close(self, *, remove: bool) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        with contextlib.suppress(OSError):
            os.close(descriptor)
            if remove:
                self._path(self._rank).unlink()
                self._directory.rmdir()

    def _path(self, rank: int) -> Path:
        return self._directory / f"{self._name}-rank-{rank}"


def dumps(value: Any) -> bytes:
    """Pickles a small value. Unlike `torch.save` it is quick, and equal values give equal bytes."""
    size = 0

    def reduce(tensor: Any) -> Any:
        nonlocal size
        if (size := size + tensor.nbytes) > _MAX_TENSOR_BYTES:
            raise ValueError(f"it has more than {_MAX_TENSOR_BYTES >> 20} MB of tensors")
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return _tensor, (data, str(tensor.dtype), tuple(tensor.shape), tensor.device.type)

    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table, pickler.fast = {torch.Tensor: reduce}, True
    pickler.dump(value)
    return file.getvalue()


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...], device: str) -> Any:
    kind = getattr(torch, dtype.partition(".")[2])
    if not data:
        return torch.empty(shape, dtype=kind, device=device)
    return torch.frombuffer(bytearray(data), dtype=kind).view(shape).to(device, copy=True)
