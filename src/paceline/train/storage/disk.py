"""Writes, lists and prunes checkpoints.

A checkpoint is DIRECTORY/step-S-round-R, with checkpoint.json and a `torch.save` file for each
piece. It is written under another name, and the last rank to finish renames it. So the ranks need
no communication, and a rank that dies leaves nothing that looks complete.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .. import sigterm
from ..messages import log, log_once
from . import checksums
from .rounds import Rounds, check_version
from .save_id import Metadata, SaveId, parse_save_id

_VERSION = 1
_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-([0-9]+)-round-([0-9]+)(\.partial|\.old|\.snapshot|\.exit)?")
_METADATA_KEYS = ("kept", "notFinite", "diverged", "byRank", "apart")


class Checkpoint(NamedTuple):
    path: Path
    save_id: SaveId
    files: dict[str, checksums.Checksum]
    metadata: Metadata

    def damage(self, piece: str) -> str:
        return checksums.damage(self.path / f"{piece}.pt", self.files[f"{piece}.pt"])

    def written(self) -> float:
        try:
            return (self.path / _MANIFEST).stat().st_mtime
        except OSError:
            return 0

    def load(self, piece: str) -> Any:
        import torch  # `write_out` uses the rest of this module without it

        path = str(self.path / f"{piece}.pt")
        # A state may hold any object, so the directory is trusted as the script is.
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)


def path_of(directory: Path, save_id: SaveId) -> Path:
    return directory / f"step-{save_id.step:08}-round-{save_id.round}"


def _entries(directory: Path) -> list[tuple[int, int, bool, Path]]:
    """Returns the round, step, finished flag and path of each checkpoint, newest first."""
    found = (_NAME.fullmatch(name) for name in os.listdir(directory))
    return sorted((int(m[2]), int(m[1]), not m[3], directory / m[0]) for m in found if m)[::-1]


def finish_replacing(directory: Path) -> None:
    """Completes a second save of one step, if a kill came between its two renames."""
    for _, _, _, path in _entries(directory):
        final = path.with_suffix("")
        is_whole = path.suffix in (".partial", ".exit") and (path / _MANIFEST).exists()
        if is_whole and path.with_suffix(".old").exists() and not final.exists():
            with contextlib.suppress(OSError):  # another rank has been quicker
                path.rename(final)


def contents(directory: Path) -> tuple[list[Checkpoint], list[tuple[int, int, Path]]]:
    """Returns the checkpoints, and the round, step and path of each with a broken manifest."""
    whole, broken = [], []
    for round_, step, finished, path in _entries(directory):
        try:
            if finished:
                manifest = json.loads((path / _MANIFEST).read_bytes())
                check_version(manifest, path, _VERSION)
                save_id = parse_save_id({**manifest, "round": round_, "step": step})
                files = {f"{p}.pt": manifest["files"][f"{p}.pt"] for p in save_id.pieces()}
                metadata = {name: manifest[name] for name in _METADATA_KEYS if name in manifest}
                whole.append(Checkpoint(path, save_id, files, metadata))
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            broken.append((round_, step, path))
    return whole, broken


class Draft:
    """A checkpoint that is being written. Each `kind` of writer has its own directory."""

    def __init__(self, directory: Path, save_id: SaveId, kind: str = "partial") -> None:
        self._save_id, self._final = save_id, path_of(directory, save_id)
        self.path = self._final.with_suffix(f".{kind}")

    def has(self, piece: str) -> bool:
        return self._sum(piece).exists()

    def note(self, piece: str, noted: checksums.Checksum) -> None:
        """Records that the file of a piece is complete."""
        (self.path / f"{piece}.new").write_text(json.dumps(noted))
        (self.path / f"{piece}.new").rename(self._sum(piece))

    def withdraw(self, pieces: Iterable[str]) -> None:
        for piece in pieces:
            for path in (self._sum(piece), self.path / f"{piece}.new", self.path / f"{piece}.pt"):
                with contextlib.suppress(OSError):
                    path.unlink()
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def write_manifest(self, metadata: Callable[[], Metadata]) -> bool:
        """Writes the manifest. Returns False if a piece is missing or another rank was first."""
        sums = {f"{piece}.pt": self._sum(piece) for piece in self._save_id.pieces()}
        try:
            files = {name: json.loads(path.read_bytes()) for name, path in sums.items()}
            known = {name: value for name, value in metadata().items() if name in _METADATA_KEYS}
            manifest = {"version": _VERSION, **self._save_id._asdict(), **known, "files": files}
            checksums.write_json(self.path / _MANIFEST, manifest, mode="x")
        except (FileNotFoundError, FileExistsError):
            return False
        for path in sums.values():
            path.unlink()
        checksums.sync(self.path)
        return True

    def publish(self) -> Path:
        if self._final.exists():  # the script has saved twice in one step
            self._final.rename(self._final.with_suffix(".old"))
        self.path.rename(self._final)
        checksums.sync(self._final.parent)
        return self._final

    def _sum(self, piece: str) -> Path:
        """Returns the checksum's path. Its serial keeps two saves of one step apart."""
        return self.path / f"{piece}.{self._save_id.serial}.sum"


def prune(directory: Path, save_id: SaveId, keep: int) -> None:
    """Removes old checkpoints, except those that the script saved and the last finite one."""
    rounds, count, has_finite = Rounds(directory), 0, False
    if rounds.latest > save_id.round:
        return
    known = {each.path: each.metadata for each in contents(directory)[0]}
    for round_, step, finished, path in _entries(directory):
        metadata = known.get(path)
        counts = metadata is not None and not rounds.is_stale(round_, step)
        is_last_finite = counts and not (has_finite or (metadata or {}).get("notFinite"))
        has_finite |= is_last_finite
        # Where a manifest does not say who asked for the checkpoint, it may have been the script.
        if (metadata is not None and metadata.get("kept", True)) or (round_, step) > save_id[:2]:
            continue
        count += counts
        if not (is_last_finite or (counts and count <= keep)):
            # Renamed first, so that a half-removed checkpoint does not look damaged.
            old = path.with_name(f"{path.name}.old") if finished else path
            with contextlib.suppress(OSError):
                shutil.rmtree(path.rename(old))


class Writer:
    """Writes this rank's pieces, one checkpoint at a time."""

    def __init__(self, directory: Path, keep: int, rank: int) -> None:
        self._directory, self._keep, self._rank = directory, keep, rank
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._pid = os.getpid()
        self.seconds = 0.0  # that the last checkpoint took
        self.published: SaveId | None = None  # by this rank
        self.has_warned = False  # about the last checkpoint
        atexit.register(self._at_exit)

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def start(
        self, save_id: SaveId, pieces: dict[str, Callable[[], object]], metadata: Metadata
    ) -> None:
        self.published, self.has_warned = None, False
        # A daemon, or Python would wait for it before `_at_exit` could cancel it.
        work = Draft(self._directory, save_id), save_id, pieces, metadata.copy
        self._thread = threading.Thread(target=self.write, args=work, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            if sigterm.has_crashed():
                self._cancelled.set()
            self.wait()
            self._cancelled.clear()  # a survivor may still save its last step

    def write(
        self,
        draft: Draft,
        save_id: SaveId,
        pieces: dict[str, Callable[[], object]],
        metadata: Callable[[], Metadata],
    ) -> None:
        began, self.has_warned = time.monotonic(), False
        try:
            if self._is_superseded(save_id):
                return
            draft.path.mkdir(parents=True, exist_ok=True)
            if self._rank == 0:
                self._remove_unfinished(save_id)
            for piece, value in pieces.items():
                path = draft.path / f"{piece}.pt"
                draft.note(piece, checksums.save(value(), path, self._cancelled))
            if draft.write_manifest(metadata) and not self._is_superseded(save_id):
                draft.publish()
                self.published = save_id
                prune(self._directory, save_id, self._keep)
        except (OSError, checksums.CancelledError) as error:
            draft.withdraw(pieces)
            if isinstance(error, OSError):
                self.has_warned, path = True, path_of(self._directory, save_id)
                log(f"cannot write {path}: {error.strerror}; earlier checkpoints are kept")
        finally:
            self.seconds = time.monotonic() - began

    def _is_superseded(self, save_id: SaveId) -> bool:
        if is_superseded := Rounds(self._directory).latest > save_id.round:
            self.has_warned = True
            log_once(
                f"another run has taken over {self._directory}, so this run stops saving there"
            )
        return is_superseded

    def _remove_unfinished(self, save_id: SaveId) -> None:
        """Removes unfinished checkpoints before a write, because they may fill the disk."""
        for round_, step, finished, path in _entries(self._directory):
            # Another rank may still be writing its piece of this round's checkpoint before.
            is_in_use = round_ == save_id.round and (
                step >= save_id.step or path.suffix == ".partial"
            )
            if not finished and round_ <= save_id.round and not is_in_use:
                shutil.rmtree(path, ignore_errors=True)
