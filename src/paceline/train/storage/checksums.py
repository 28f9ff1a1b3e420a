"""Records the size and CRC-32 of a file as it is written, and checks them before it is read."""

from __future__ import annotations

import json
import os
import threading
import zlib
from pathlib import Path
from typing import Any, BinaryIO

_BLOCK_BYTES = 1 << 20
Checksum = dict[str, int]


class CancelledError(Exception):
    """The file is no longer wanted."""


class _ChecksumWriter:
    """Computes the checksum. It keeps an error for later, as `torch.save` would hide it."""

    def __init__(self, file: BinaryIO, cancelled: threading.Event) -> None:
        self._file, self._cancelled = file, cancelled
        self.size = self.crc = 0
        self.error: Exception | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            for at in range(0, 0 if self.error else len(view), 16 * _BLOCK_BYTES):
                if self._cancelled.is_set():
                    raise CancelledError
                block = view[at : at + 16 * _BLOCK_BYTES]
                self.crc = zlib.crc32(block, self.crc)
                self.size += self._file.write(block)
        except (OSError, CancelledError) as error:
            self.error = error
        return len(view)

    def flush(self) -> None:
        pass


def save(value: object, path: Path, cancelled: threading.Event) -> Checksum:
    import torch  # `write_out` uses the rest of this module without it

    with path.open("wb") as file:
        writer = _ChecksumWriter(file, cancelled)
        torch.save(value, writer)
        if writer.error:
            raise writer.error
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": writer.size, "crc32": writer.crc}


def write_json(path: Path, document: object, mode: str = "w") -> None:
    with path.open(mode) as file:
        json.dump(document, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def checksum(path: Path) -> Checksum:
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}


def damage(path: Path, noted: Checksum) -> str:
    """Returns what is wrong with the file, or "". A temporary error is raised instead."""
    try:
        if (size := path.stat().st_size) != noted["bytes"]:
            return f"{path.name} has {size} of its {noted['bytes']} bytes"
        return "" if checksum(path) == noted else f"{path.name} does not match its checksum"
    except FileNotFoundError:
        return f"{path.name} is missing"
