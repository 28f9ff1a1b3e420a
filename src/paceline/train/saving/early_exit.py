"""Writes the checkpoint of a script that has left its loop early.

The process group may be destroyed by then, and other ranks may not be exiting at all. So this
module uses no collective. Each rank writes its piece, and the last rank publishes the checkpoint.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..messages import log
from ..objects import by_rank, dtensor
from ..storage import disk
from ..storage.packing import Packed
from ..storage.save_id import COMMON, UNSHARDED, Metadata, SaveId, piece_of
from .saver import Content, RankSummary, Saver, metadata_of

# A rank waits for rank 0's fingerprints about as long as it would take to write its whole state.
_BYTES_PER_SECOND, _MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS, _POLL_SECONDS = 1e8, 0.2, 10.0, 0.02

_unwritten: dict[Path, int] = {}  # the last step, where its checkpoint has failed


def note_outcome(directory: Path, step: int, *, is_written: bool) -> None:
    if is_written:
        _unwritten.pop(directory, None)
    else:
        _unwritten[directory] = step


def unsaved_message(directory: Path, step: int) -> str:
    return f"training has ended at step {step}, but that step could not be saved in {directory}"


def fail_if_unwritten() -> None:
    """Exits with code 1 if a last checkpoint is missing. An exit handler has no other way."""
    for directory, step in _unwritten.items():
        log(unsaved_message(directory, step))
    if _unwritten:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


os.register_at_fork(after_in_child=_unwritten.clear)


def save_without_peers(saver: Saver, content: Content) -> bool:
    """Writes this rank's piece. Returns False if that has failed."""
    rank, size = saver.peers.rank, saver.peers.size
    states, shards = dtensor.split(content.states)
    mine = saver.summarize(states, shards, to_disk=True)
    saver.note_health([mine.health], content.step)
    if saver.has_diverged:
        return True
    layout = saver.layout or mine.layout or (UNSHARDED if size > 1 else "")
    save_id = SaveId(saver.round, content.step, saver.serial + 1, size, layout)
    draft = disk.Draft(saver.directory, save_id, "exit")
    rank_specific = [
        key_path
        for key_path in mine.hashes
        if saver.rules.is_rank_specific(key_path, by_rank.part_at(states, key_path))
    ]
    try:
        draft.path.mkdir(parents=True, exist_ok=True)
        _summary_file(draft, rank).with_suffix(".new").write_bytes(
            pickle.dumps((mine, rank_specific))
        )
        _summary_file(draft, rank).with_suffix(".new").replace(_summary_file(draft, rank))
    except OSError as error:
        log(f"cannot write {disk.path_of(saver.directory, save_id)}: {error.strerror}")
        return False
    pieces: dict[str, Callable[[], object]] = {}
    if rank == 0:
        common = saver.common_piece(content.step, states, [content.record])
        pieces[COMMON] = lambda: _on_cpu(common)
    if layout:
        record = {**content.record, "own": _own(draft, states, mine) if rank else []}
        pieces[piece_of(rank)] = lambda: _on_cpu({**shards, by_rank.RECORD: record})

    def metadata() -> Metadata:
        each = [pickle.loads(_summary_file(draft, at).read_bytes()) for at in range(size)]
        different = by_rank.differing([summary.hashes for summary, _ in each])
        key_paths = [key_path for _, some in each for key_path in some if key_path in different]
        return {**metadata_of([summary for summary, _ in each], key_paths), "apart": bool(layout)}

    saver.writer.write(draft, save_id, pieces, metadata)
    if saver.writer.published == save_id:
        path = disk.path_of(saver.directory, save_id)
        for file in path.glob("*.survey"):
            file.unlink(missing_ok=True)
        log(f"the script has left its loop; step {content.step} is saved in {path}")
    return not saver.writer.has_warned


def save_for_all(saver: Saver, content: Content, records: list[Any], *, kept: bool) -> Path | None:
    """Writes a whole checkpoint with a record for each rank, unless another rank is quicker."""
    saver.writer.wait()
    mine = saver.summarize(content.states, {}, to_disk=True)
    saver.note_health([mine.health], content.step)
    save_id = SaveId(saver.round, content.step, saver.serial + 1, len(records), "")
    draft, path = (
        disk.Draft(saver.directory, save_id, "exit"),
        disk.path_of(saver.directory, save_id),
    )
    if saver.has_diverged and not kept:
        return None
    try:
        draft.path.mkdir()
    except OSError:
        return None
    if path.exists() and not kept:
        draft.discard()
        return None
    common = saver.common_piece(content.step, content.states, records)
    metadata = {**metadata_of([mine], []), "byRank": saver.rank_specific, "kept": kept}
    saver.writer.write(draft, save_id, {COMMON: lambda: _on_cpu(common)}, metadata.copy)
    return path if saver.writer.published == save_id else None


def _summary_file(draft: disk.Draft, rank: int) -> Path:
    return draft.path / f"{rank}.survey"


def _own(draft: disk.Draft, states: dict[str, Any], mine: RankSummary) -> by_rank.Own:
    """Returns the parts that differ from rank 0's state, or all parts if rank 0 is late."""
    patience = _MIN_WAIT_SECONDS + Packed(states).size / _BYTES_PER_SECOND
    deadline = time.monotonic() + min(patience, _MAX_WAIT_SECONDS)
    while not _summary_file(draft, 0).exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    try:
        first = pickle.loads(_summary_file(draft, 0).read_bytes())[0].hashes
    except OSError:
        first = {}
    return by_rank.own_parts(states, mine.hashes, by_rank.differing([first, mine.hashes]))


def _on_cpu(value: Any) -> Any:
    return dtensor.mapped(value, lambda v, _: v if dtensor.is_marker(v) else v.detach().cpu())
