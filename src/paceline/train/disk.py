"""Checkpoints: FOLDER/step-S-round-R, with a `torch.save` of each piece and checkpoint.json.

One is written under another name, and renamed by whichever rank is the last to finish its files.
So writing needs no word between ranks, and a rank that dies leaves nothing that looks whole.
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

from . import checksums, stopping
from .messages import say, say_once
from .rounds import Rounds, check_version
from .stamps import Facts, Stamp, stamp_in

_VERSION = 1
_MANIFEST = "checkpoint.json"
_NAME = re.compile(r"step-([0-9]+)-round-([0-9]+)(\.partial|\.old|\.snapshot|\.exit)?")
_FACTS = ("kept", "notFinite", "diverged", "byRank", "apart")


class Checkpoint(NamedTuple):
    path: Path
    stamp: Stamp
    files: dict[str, checksums.Checksum]
    facts: Facts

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
        # A state may hold any object, so the folder is trusted as the script is.
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False)


def path_of(folder: Path, stamp: Stamp) -> Path:
    return folder / f"step-{stamp.step:08}-round-{stamp.round}"


def _entries(folder: Path) -> list[tuple[int, int, bool, Path]]:
    """Newest first: the round, the step, whether it was finished, and the path."""
    found = (_NAME.fullmatch(name) for name in os.listdir(folder))
    return sorted((int(m[2]), int(m[1]), not m[3], folder / m[0]) for m in found if m)[::-1]


def finish_replacing(folder: Path) -> None:
    """A second save of one step takes two renames, and a kill may have come between them."""
    for _, _, _, path in _entries(folder):
        final = path.with_suffix("")
        is_whole = path.suffix in (".partial", ".exit") and (path / _MANIFEST).exists()
        if is_whole and path.with_suffix(".old").exists() and not final.exists():
            with contextlib.suppress(OSError):  # another rank has been quicker
                path.rename(final)


def contents(folder: Path) -> tuple[list[Checkpoint], list[tuple[int, int, Path]]]:
    """The checkpoints, and the round, step and path of those whose manifest is beyond use."""
    whole, broken = [], []
    for round_, step, finished, path in _entries(folder):
        try:
            if finished:
                manifest = json.loads((path / _MANIFEST).read_bytes())
                check_version(manifest, path, _VERSION)
                stamp = stamp_in({**manifest, "round": round_, "step": step})
                files = {f"{p}.pt": manifest["files"][f"{p}.pt"] for p in stamp.pieces()}
                facts = {name: manifest[name] for name in _FACTS if name in manifest}
                whole.append(Checkpoint(path, stamp, files, facts))
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            broken.append((round_, step, path))
    return whole, broken


class Draft:
    """A checkpoint that is being written. Each `kind` of writer has a folder of its own."""

    def __init__(self, folder: Path, stamp: Stamp, kind: str = "partial") -> None:
        self._stamp, self._final = stamp, path_of(folder, stamp)
        self.path = self._final.with_suffix(f".{kind}")

    def has(self, piece: str) -> bool:
        return self._sum(piece).exists()

    def note(self, piece: str, noted: checksums.Checksum) -> None:
        """Says that the piece's file is whole."""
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

    def seal(self, facts: Callable[[], Facts]) -> bool:
        """Whether every piece is there, and this writer was the first to see it."""
        sums = {f"{piece}.pt": self._sum(piece) for piece in self._stamp.pieces()}
        try:
            files = {name: json.loads(path.read_bytes()) for name, path in sums.items()}
            known = {name: value for name, value in facts().items() if name in _FACTS}
            manifest = {"version": _VERSION, **self._stamp._asdict(), **known, "files": files}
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
        """With the serial, so that no piece of one save is taken for another's of the same step."""
        return self.path / f"{piece}.{self._stamp.serial}.sum"


def prune(folder: Path, stamp: Stamp, keep: int) -> None:
    """After `stamp` was published. It spares those that the script saved, and the last finite."""
    rounds, count, has_finite = Rounds(folder), 0, False
    if rounds.latest > stamp.round:
        return
    known = {each.path: each.facts for each in contents(folder)[0]}
    for round_, step, finished, path in _entries(folder):
        facts = known.get(path)
        counts = facts is not None and not rounds.is_void(round_, step)
        is_last_finite = counts and not (has_finite or (facts or {}).get("notFinite"))
        has_finite |= is_last_finite
        # Where a manifest does not say who asked for the checkpoint, it may have been the script.
        if (facts is not None and facts.get("kept", True)) or (round_, step) > stamp[:2]:
            continue
        count += counts
        if not (is_last_finite or (counts and count <= keep)):
            # Renamed first, so that half of one is never mistaken for damage.
            old = path.with_name(f"{path.name}.old") if finished else path
            with contextlib.suppress(OSError):
                shutil.rmtree(path.rename(old))


class Writer:
    """Writes this rank's pieces, one checkpoint at a time."""

    def __init__(self, folder: Path, keep: int, rank: int) -> None:
        self._folder, self._keep, self._rank = folder, keep, rank
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._pid = os.getpid()
        self.seconds = 0.0  # that the last one took
        self.published: Stamp | None = None  # by this rank
        self.has_warned = False  # about the last one
        self.is_superseded = False
        atexit.register(self._at_exit)

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def start(self, stamp: Stamp, pieces: dict[str, Callable[[], object]], facts: Facts) -> None:
        self.published, self.has_warned = None, False
        # A daemon, or Python would wait for it before `_at_exit` could cancel it.
        work = Draft(self._folder, stamp), stamp, pieces, facts.copy
        self._thread = threading.Thread(target=self.write, args=work, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            if stopping.has_crashed():
                self._cancelled.set()
            self.wait()

    def write(
        self,
        draft: Draft,
        stamp: Stamp,
        pieces: dict[str, Callable[[], object]],
        facts: Callable[[], Facts],
    ) -> None:
        began, self.has_warned = time.monotonic(), False
        try:
            if self._is_superseded(stamp):
                return
            draft.path.mkdir(parents=True, exist_ok=True)
            if self._rank == 0:
                self._clear_up(stamp)
            for piece, value in pieces.items():
                path = draft.path / f"{piece}.pt"
                draft.note(piece, checksums.save(value(), path, self._cancelled))
            if draft.seal(facts) and not self._is_superseded(stamp):
                draft.publish()
                self.published = stamp
                prune(self._folder, stamp, self._keep)
        except (OSError, checksums.CancelledError) as error:
            draft.withdraw(pieces)
            if isinstance(error, OSError):
                self.has_warned, path = True, path_of(self._folder, stamp)
                say(f"cannot write {path}: {error.strerror}; earlier checkpoints are kept")
        finally:
            self.seconds = time.monotonic() - began

    def _is_superseded(self, stamp: Stamp) -> bool:
        self.is_superseded = Rounds(self._folder).latest > stamp.round
        if self.is_superseded:
            self.has_warned = True
            say_once(f"another run has taken over {self._folder}, so this one saves no more there")
        return self.is_superseded

    def _clear_up(self, stamp: Stamp) -> None:
        """Before writing, since what a crash has left may be what fills the disk."""
        for round_, step, finished, path in _entries(self._folder):
            # Another rank may still be writing its piece of this round's checkpoint before.
            is_in_use = round_ == stamp.round and (step >= stamp.step or path.suffix == ".partial")
            if not finished and round_ <= stamp.round and not is_in_use:
                shutil.rmtree(path, ignore_errors=True)
