"""Snapshots, in the folder of shared memory that Paceline names in PACELINE_MEMORY and later frees.

Two files take turns, so that a crash in the middle of one snapshot leaves the one before. A file
is a page with a label, which is written last, and then a packed value. Without such a folder the
memory is the process's own: it serves only to write checkpoints in the background, and cannot leak.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import mmap
import os
import stat
import time
from pathlib import Path
from typing import Any

import torch

from .headroom import headroom
from .messages import say_once
from .packing import Packed
from .snapshot_files import LABEL_BYTES, LABEL_LENGTH, VERSION, Label, labels
from .stamps import Facts, Stamp

_SLACK_BYTES = 1 << 16  # what is not a tensor grows and shrinks a little
_PORTABLE = 1  # cudaHostRegisterPortable


class Memory:
    """What some ranks share: those of a pod, or of a local job."""

    def __init__(self, checkpoints: Path) -> None:
        self.folder: Path | None = None
        self.id = ""
        if not (root := os.environ.get("PACELINE_MEMORY")):
            return
        folder = Path(root, hashlib.sha256(os.fsencode(checkpoints)).hexdigest()[:16])
        try:
            if not os.path.ismount(root):  # a pod's volume is root's, and for that pod alone
                _make_private(Path(root))
            _make_private(folder)
            with contextlib.suppress(FileExistsError):
                (folder / "id").symlink_to(os.urandom(8).hex())
            with contextlib.suppress(FileExistsError):
                (folder / "folder").symlink_to(checkpoints)  # for `write_out`
            self.folder, self.id = folder, os.readlink(folder / "id")
        except OSError as error:
            say_once(f"cannot keep snapshots in {root}: {error.strerror}; only the disk is used")

    def contents(self) -> dict[tuple[Stamp, str], Label]:
        """Each whole snapshot, by its stamp and piece."""
        found = labels(self.folder) if self.folder else []
        return {(label.stamp, label.piece): label for label in found}

    def keep_only(self, names: set[str]) -> None:
        """Frees what ranks of a larger round have left."""
        for path in self.folder.glob("*.[01]") if self.folder else ():
            if path.stem not in names:
                path.unlink(missing_ok=True)


def _make_private(folder: Path) -> None:
    """A snapshot is a pickle, so whoever could plant one could run code as this user."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if found.st_uid != os.geteuid():
        raise PermissionError(errno.EPERM, "it belongs to another user")
    if not stat.S_ISDIR(found.st_mode):
        raise NotADirectoryError(errno.ENOTDIR, "it is not a folder")
    if stat.S_IMODE(found.st_mode) != 0o700:
        folder.chmod(0o700)


def read(path: Path) -> memoryview:
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0))[LABEL_BYTES:]


class _Slot:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._buffer = memoryview(b"")
        self._pinned = 0  # the address, once CUDA knows it

    def reserve(self, packed: Packed, sharers: int) -> None:
        """Now, as touching shared memory that is not there would end the process with SIGBUS."""
        size = LABEL_BYTES + packed.size
        if size <= len(self._buffer):
            return
        self._unmap()
        has = self.path.stat().st_size if self.path and self.path.exists() else 0
        size = has if size <= has else size + _SLACK_BYTES
        if size > has and (size - has) * sharers > headroom() / 2:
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

    def fill(self, stamp: Stamp, piece: str, facts: Facts, packed: Packed) -> memoryview:
        told = {"stamp": stamp._asdict(), "piece": piece, "bytes": packed.size, "facts": facts}
        label = json.dumps({"version": VERSION, **told}).encode()
        LABEL_LENGTH.pack_into(self._buffer, 0, 0)
        packed.copy_into(self._buffer[LABEL_BYTES:])
        self._buffer[LABEL_LENGTH.size : LABEL_LENGTH.size + len(label)] = label
        LABEL_LENGTH.pack_into(self._buffer, 0, len(label))
        return self._buffer[LABEL_BYTES:]

    def free(self) -> None:
        self._unmap()
        if self.path:
            self.path.unlink(missing_ok=True)

    def _pin(self, gpu: Any) -> None:
        """A GPU copies straight into pinned memory, and several times as fast."""
        address = torch.frombuffer(self._buffer, dtype=torch.uint8).data_ptr()
        with torch.cuda.device(gpu):
            if not int(torch.cuda.cudart().cudaHostRegister(address, len(self._buffer), _PORTABLE)):
                self._pinned = address
                return
            # CUDA keeps the error for the next kernel, which must not be one of the script's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=gpu)
        say_once("cannot pin the memory for snapshots, so they will take longer")

    def _unmap(self) -> None:
        """The mapping itself goes with the last tensor that lies in it."""
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned)
        self._buffer, self._pinned = memoryview(b""), 0


class Shelf:
    """Where one rank keeps one piece of its snapshots."""

    def __init__(
        self, memory: Memory, name: str, sharers: int, spare: set[Path], cores: int = 1
    ) -> None:
        """`sharers` ranks make such a shelf at once. Files in `spare` are overwritten last."""
        paths = [memory.folder / f"{name}.{at}" for at in (0, 1)] if memory.folder else []
        self._slots = [_Slot(each) for each in sorted(paths, key=spare.__contains__)] or [
            _Slot(None)
        ]
        self._sharers, self._cores = sharers, cores
        self._lent: _Slot | None = None
        self.reserving_seconds = 0.0  # of the last snapshot, which later ones will not need

    def put(
        self, stamp: Stamp, piece: str, facts: Facts, value: object, *, lend: bool, writing: bool
    ) -> memoryview | None:
        """Returns the copy, if one was made. One that is lent is left alone while `writing`."""
        packed, self.reserving_seconds = Packed(value, self._cores), 0
        while True:
            idle = [slot for slot in self._slots if not (writing and slot is self._lent)]
            if not idle or not (idle[0].path or lend):
                return None
            slot, began = idle[0], time.monotonic()
            try:
                slot.reserve(packed, self._sharers)
                break
            except OSError as error:
                self._do_without(slot, f"{packed.size / 1e6:.0f} MB ({error.strerror})")
            finally:
                self.reserving_seconds += time.monotonic() - began
        self._slots.remove(slot)
        self._slots.append(slot)
        if lend:
            self._lent = slot
        return slot.fill(stamp, piece, facts, packed)

    def free(self) -> None:
        for slot in self._slots:
            slot.free()

    def _do_without(self, slot: _Slot, what: str) -> None:
        slot.free()
        self._slots.remove(slot)
        if slot.path is None:
            say_once(f"no memory for a copy of {what}; training will wait for each checkpoint")
        elif not self._slots:
            say_once(f"no shared memory for a snapshot of {what}; a crash resumes from the disk")
            self._slots = [_Slot(None)]
        elif (other := self._slots[0].path) and other.exists():
            say_once(
                f"no shared memory for a second snapshot of {what}; "
                "a crash during a snapshot resumes from the disk"
            )
