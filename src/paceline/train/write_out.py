"""Turns the newest snapshot into a checkpoint, before its memory is freed.

The supervisor and the local controller run this once the ranks are gone, so it needs only the
standard library. Each pod writes the pieces that it has, and the last one publishes the checkpoint.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import struct
from pathlib import Path

from . import checksums, disk, snapshot_files
from .rounds import Rounds
from .snapshot_files import Label


def write_out(memory: Path) -> Path | None:
    """`memory` holds the snapshots of one State. Returns the checkpoint, if this call made it."""
    found = [
        label
        for label in snapshot_files.labels(memory)
        if label.version == snapshot_files.VERSION and not label.facts.get("diverged")
    ]
    if not found:
        return None
    folder = Path(os.readlink(memory / "folder"))
    # A crash may have left the newest with only some ranks, so the one before is tried as well.
    for stamp in sorted({label.stamp for label in found}, reverse=True):
        pieces = [label for label in found if label.stamp == stamp]
        if not _is_wanted(folder, pieces[0]):
            continue
        draft = disk.Draft(folder, stamp, "snapshot")
        draft.path.mkdir(exist_ok=True)
        with (draft.path / "lock").open("a") as lock:
            with contextlib.suppress(OSError):  # without locks, two pods write the same bytes
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_wanted(folder, pieces[0]):
                draft.discard()
                continue
            try:
                for label in pieces:
                    _add(draft, label)
            except OSError:
                draft.discard()  # the disk may be full
                raise
            facts = {**pieces[0].facts, "kept": False}
            if draft.seal(facts.copy):
                (draft.path / "lock").unlink()
                path = draft.publish()
                for earlier in folder.glob("step-*.snapshot"):
                    if earlier.name < path.name:
                        shutil.rmtree(earlier, ignore_errors=True)
                return path
    return None


def _is_wanted(folder: Path, label: Label) -> bool:
    stamp, rounds = label.stamp, Rounds(folder)
    # Otherwise the user has removed the directory since, and it may be another run's by now.
    if not rounds.knows(stamp.round, label.facts["job"]) or rounds.is_void(*stamp[:2]):
        return False
    usable = [each for each in disk.contents(folder)[0] if not rounds.is_void(*each.stamp[:2])]
    is_behind = any(
        each.stamp[:2] >= stamp[:2] and not each.facts.get("diverged") for each in usable
    )
    return not (is_behind or disk.path_of(folder, stamp).exists())


def _add(draft: disk.Draft, label: Label) -> None:
    if draft.has(label.piece):
        return
    path = draft.path / f"{label.piece}.{os.urandom(4).hex()}"
    try:
        with contextlib.suppress(ValueError, struct.error):
            snapshot_files.convert(label.path, path)
            # A rank that still runs may have started to write the next snapshot into this file.
            if snapshot_files.label_of(label.path) == label:
                checksums.sync(path)
                noted = checksums.checksum(path)
                path.replace(draft.path / f"{label.piece}.pt")
                draft.note(label.piece, noted)
    finally:
        path.unlink(missing_ok=True)


def write_out_all(root: Path) -> tuple[list[str], bool]:
    """For every State of a job. Returns what to tell the user, and whether nothing has failed."""
    told, is_done = [], True
    for link in root.glob("*/folder"):
        try:
            if link.lstat().st_uid == os.geteuid() and (path := write_out(link.parent)):
                told.append(f"wrote the last snapshot to {path}")
        except (OSError, RuntimeError) as error:
            told.append(f"cannot write the last snapshot to {link.resolve()}: {error}")
            is_done = False
    return told, is_done


def main(root: str) -> None:
    told, is_done = write_out_all(Path(root))
    print(*told, sep="\n")
    raise SystemExit(0 if is_done else 1)
