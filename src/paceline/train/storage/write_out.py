"""Turns the newest snapshot into a checkpoint, before its memory is freed.

The supervisor and the local controller run this once the ranks are gone, so it needs only the
standard library. Each pod writes the pieces that it has, and the last pod publishes the checkpoint.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import struct
from pathlib import Path

from . import checksums, disk, snapshot_format
from .rounds import Rounds
from .snapshot_format import Header


def write_out(memory: Path) -> Path | None:
    """Writes the newest snapshot of one State. Returns the checkpoint, if this call made it."""
    found = [
        header
        for header in snapshot_format.headers(memory)
        if header.version == snapshot_format.VERSION and not header.metadata.get("diverged")
    ]
    if not found:
        return None
    directory = Path(os.readlink(memory / "folder"))
    # A crash may have left the newest with only some ranks, so the older save is tried too.
    for save_id in sorted({header.save_id for header in found}, reverse=True):
        pieces = [header for header in found if header.save_id == save_id]
        if not _is_wanted(directory, pieces[0]):
            continue
        draft = disk.Draft(directory, save_id, "snapshot")
        draft.path.mkdir(exist_ok=True)
        with (draft.path / "lock").open("a") as lock:
            with contextlib.suppress(OSError):  # without locks, two pods write the same bytes
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_wanted(directory, pieces[0]):
                draft.discard()
                continue
            try:
                for header in pieces:
                    _add(draft, header)
            except OSError:
                draft.discard()  # the disk may be full
                raise
            metadata = {**pieces[0].metadata, "kept": False}
            if draft.write_manifest(metadata.copy):
                (draft.path / "lock").unlink()
                path = draft.publish()
                for earlier in directory.glob("step-*.snapshot"):
                    if earlier.name < path.name:
                        shutil.rmtree(earlier, ignore_errors=True)
                return path
    return None


def _is_wanted(directory: Path, header: Header) -> bool:
    save_id, rounds = header.save_id, Rounds(directory)
    # Otherwise the user has removed the directory since, and it may be another run's by now.
    if not rounds.knows(save_id.round, header.metadata["job"]) or rounds.is_stale(*save_id[:2]):
        return False
    usable = [
        each for each in disk.contents(directory)[0] if not rounds.is_stale(*each.save_id[:2])
    ]
    is_behind = any(
        each.save_id[:2] >= save_id[:2] and not each.metadata.get("diverged") for each in usable
    )
    return not (is_behind or disk.path_of(directory, save_id).exists())


def _add(draft: disk.Draft, header: Header) -> None:
    if draft.has(header.piece):
        return
    path = draft.path / f"{header.piece}.{os.urandom(4).hex()}"
    try:
        with contextlib.suppress(ValueError, struct.error):
            snapshot_format.convert(header.path, path)
            # A rank that still runs may have started to write the next snapshot into this file.
            if snapshot_format.read_header(header.path) == header:
                checksums.sync(path)
                noted = checksums.checksum(path)
                path.replace(draft.path / f"{header.piece}.pt")
                draft.note(header.piece, noted)
    finally:
        path.unlink(missing_ok=True)


def write_out_all(root: Path) -> tuple[list[str], bool]:
    """Writes the snapshots of a job. Returns messages, and whether all have succeeded."""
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
