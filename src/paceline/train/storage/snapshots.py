"""Keeps snapshots in the shared memory that Paceline names in PACELINE_MEMORY and later frees.

Two files alternate, so that a crash during a snapshot leaves the previous snapshot intact. Without
PACELINE_MEMORY, the memory is private to the process. It is then only used to write checkpoints in
the background, and cannot leak.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import math
import mmap
import os
import re
import stat
import time
from pathlib import Path
from typing import Any

import torch

from ..messages import log_once
from .packing import Packed
from .save_id import Metadata, SaveId
from .snapshot_format import HEADER_BYTES, HEADER_LENGTH, VERSION, Header, headers

_SLACK_BYTES = 1 << 16  # what is not a tensor grows and shrinks a little
_PORTABLE = 1  # cudaHostRegisterPortable
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The files for the limit, the use and the page cache, by controller. cgroup v2 has no name here.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        r"^total_(?:in)?active_file (\d+)",
    ),
}


class SnapshotDirectory:
    """The directory in shared memory that the ranks of a pod, or of a local job, have in common."""

    def __init__(self, checkpoints: Path) -> None:
        self.directory: Path | None = None
        self.id = ""
        if not (root := os.environ.get("PACELINE_MEMORY")):
            return
        directory = Path(root, hashlib.sha256(os.fsencode(checkpoints)).hexdigest()[:16])
        try:
            if not os.path.ismount(root):  # a pod's volume is root's, and for that pod alone
                _make_private(Path(root))
            _make_private(directory)
            with contextlib.suppress(FileExistsError):
                (directory / "id").symlink_to(os.urandom(8).hex())
            with contextlib.suppress(FileExistsError):
                (directory / "folder").symlink_to(checkpoints)  # for `write_out`
            self.directory, self.id = directory, os.readlink(directory / "id")
        except OSError as error:
            log_once(f"cannot keep snapshots in {root}: {error.strerror}; only the disk is used")

    def contents(self) -> dict[tuple[SaveId, str], Header]:
        """Returns the header of each complete snapshot, by its save and piece."""
        found = headers(self.directory) if self.directory else []
        return {(header.save_id, header.piece): header for header in found}

    def keep_only(self, names: set[str]) -> None:
        """Frees the files that ranks of a larger round have left."""
        for path in self.directory.glob("*.[01]") if self.directory else ():
            if path.stem not in names:
                path.unlink(missing_ok=True)


def _make_private(directory: Path) -> None:
    """Creates a directory for this user alone. A snapshot is a pickle, so it can run code."""
    with contextlib.suppress(FileExistsError):
        directory.mkdir(0o700)
    found = directory.lstat()
    if found.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it belongs to another user")
    if not stat.S_ISDIR(found.st_mode):
        raise NotADirectoryError(errno.ENOTDIR, "it is not a directory")
    if stat.S_IMODE(found.st_mode) != 0o700:
        directory.chmod(0o700)


def read(path: Path) -> memoryview:
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))[HEADER_BYTES:]


class _Slot:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._buffer = memoryview(b"")
        self._pinned = 0  # the address, once CUDA knows it
        self.is_mapped_elsewhere = False  # so the file is replaced, and not overwritten

    def reserve(self, packed: Packed, local_ranks: int) -> None:
        """Allocates the memory now, because a write to missing shared memory raises SIGBUS."""
        size = HEADER_BYTES + packed.size
        if size <= len(self._buffer):
            return
        self.unmap()
        if self.is_mapped_elsewhere:
            self.is_mapped_elsewhere = False
            self.free()
        has = self.path.stat().st_size if self.path and self.path.exists() else 0
        size = has if size <= has else size + _SLACK_BYTES
        if size > has and (size - has) * local_ranks > available_memory() / 2:
            raise OSError(errno.ENOMEM, "it would take over half of the memory that is left")
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        if self.path is None:
            self._buffer = memoryview(mmap.mmap(-1, size, flags))
        else:
            with self.path.open("a+b") as file:
                if size > has and hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                file.truncate(size)
                self._buffer = memoryview(mmap.mmap(file.fileno(), size, flags))
        if packed.gpus:
            self._pin(next(iter(packed.gpus)))

    def fill(self, save_id: SaveId, piece: str, metadata: Metadata, packed: Packed) -> memoryview:
        told = {"stamp": save_id._asdict(), "piece": piece, "bytes": packed.size, "facts": metadata}
        header = json.dumps({"version": VERSION, **told}).encode()
        HEADER_LENGTH.pack_into(self._buffer, 0, 0)
        packed.copy_into(self._buffer[HEADER_BYTES:])
        self._buffer[HEADER_LENGTH.size : HEADER_LENGTH.size + len(header)] = header
        HEADER_LENGTH.pack_into(self._buffer, 0, len(header))
        return self._buffer[HEADER_BYTES:]

    def free(self) -> None:
        self.unmap()
        if self.path:
            self.path.unlink(missing_ok=True)

    def _pin(self, gpu: Any) -> None:
        """Pins the memory, which makes a copy from a GPU several times as fast."""
        address = torch.frombuffer(self._buffer, dtype=torch.uint8).data_ptr()
        with torch.cuda.device(gpu):
            if not int(torch.cuda.cudart().cudaHostRegister(address, len(self._buffer), _PORTABLE)):
                self._pinned = address
                return
            # CUDA keeps the error for the next kernel, which must not be one of the script's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=gpu)
        log_once("cannot pin the memory for snapshots, so they will take longer")

    def unmap(self) -> None:
        """Drops the buffer. The mapping is freed with the last tensor that uses it."""
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned)
        self._buffer, self._pinned = memoryview(b""), 0


class DoubleBuffer:
    """The two buffers in which one rank keeps one piece of its snapshots."""

    def __init__(
        self,
        memory: SnapshotDirectory,
        name: str,
        local_ranks: int,
        in_use: set[Path],
        cores: int = 1,
    ) -> None:
        """`local_ranks` ranks allocate at the same time. `in_use` files are overwritten last."""
        paths = [memory.directory / f"{name}.{at}" for at in (0, 1)] if memory.directory else []
        paths.sort(key=in_use.__contains__)
        self._slots = [_Slot(each) for each in paths] or [_Slot(None)]
        self._local_ranks, self._cores = local_ranks, cores
        self._in_writer: _Slot | None = None
        self.reserving_seconds = 0.0  # of the last snapshot, which later snapshots do not need

    def put(
        self,
        save_id: SaveId,
        piece: str,
        metadata: Metadata,
        value: object,
        *,
        for_writer: bool,
        writing: bool,
    ) -> memoryview | None:
        """Copies a value and returns the copy, or None if no buffer is free.

        The checkpoint writer reads a copy `for_writer`, so that copy is kept while `writing`.
        """
        packed, self.reserving_seconds = Packed(value, self._cores), 0
        while True:
            idle = [slot for slot in self._slots if not (writing and slot is self._in_writer)]
            if not idle or not (idle[0].path or for_writer):
                return None
            slot, began = idle[0], time.monotonic()
            try:
                slot.reserve(packed, self._local_ranks)
                break
            except OSError as error:
                self._do_without(slot, f"{packed.size / 1e6:.0f} MB ({error.strerror})")
            finally:
                self.reserving_seconds += time.monotonic() - began
        self._slots.remove(slot)
        self._slots.append(slot)
        if for_writer:
            self._in_writer = slot
        return slot.fill(save_id, piece, metadata, packed)

    def free(self) -> None:
        for slot in self._slots:
            slot.free()

    def unmap(self) -> None:
        """Leaves the files to another rank."""
        for slot in self._slots:
            slot.unmap()

    def replace_files(self) -> None:
        for slot in self._slots:
            slot.is_mapped_elsewhere = True

    def _do_without(self, slot: _Slot, what: str) -> None:
        slot.free()
        self._slots.remove(slot)
        if slot.path is None:
            log_once(f"no memory for a copy of {what}; training will wait for each checkpoint")
        elif not self._slots:
            log_once(f"no shared memory for a snapshot of {what}; a crash resumes from the disk")
            self._slots = [_Slot(None)]
        elif (other := self._slots[0].path) and other.exists():
            log_once(
                f"no shared memory for a second snapshot of {what}; "
                "a crash during a snapshot resumes from the disk"
            )


def available_memory() -> float:
    """Returns how many more bytes this process may take. Shared memory counts against a cgroup."""
    found = [math.inf]
    with contextlib.suppress(OSError):
        available = re.findall(r"^MemAvailable: +(\d+)", Path("/proc/meminfo").read_text(), re.M)
        found += [1024 * int(each) for each in available]
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents) if controller in _CGROUP_FILES else ():
                found.append(
                    _left_in(_CGROUP_ROOT / controller / group, *_CGROUP_FILES[controller])
                )
    return min(found)


def _left_in(group: Path, limit: str, used: str, cached: str) -> float:
    try:
        left = int((group / limit).read_text()) - int((group / used).read_text())
        return left + sum(map(int, re.findall(cached, (group / "memory.stat").read_text(), re.M)))
    except (OSError, ValueError):  # it has no limit, or is not visible from here
        return math.inf
