"""The checkpoint of a script that has left its loop early.

The process group may be gone by then, and other ranks may not be leaving at all. So there is no
collective here. Each rank writes its piece, and the last one to do so publishes the checkpoint.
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

from . import by_rank, disk, sharding
from .messages import say
from .packing import Packed
from .saving import Content, Saver, Survey, facts_of
from .stamps import COMMON, UNSHARDED, Facts, Stamp, piece_of

# A rank waits for rank 0's fingerprints about as long as it would take to write its whole state.
_BYTES_PER_SECOND, _MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS, _POLL_SECONDS = 1e8, 0.2, 10.0, 0.02

_unwritten: dict[Path, int] = {}  # the last step, where its checkpoint has failed


def note_outcome(folder: Path, step: int, *, is_written: bool) -> None:
    if is_written:
        _unwritten.pop(folder, None)
    else:
        _unwritten[folder] = step


def complaint(folder: Path, step: int) -> str:
    return f"training has ended at step {step}, but that step could not be saved in {folder}"


def fail_if_unwritten() -> None:
    """For the exit handler, which has no other way to change the exit code."""
    for folder, step in _unwritten.items():
        say(complaint(folder, step))
    if _unwritten:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(1)


os.register_at_fork(after_in_child=_unwritten.clear)


def save_alone(saver: Saver, content: Content) -> bool:
    """False if this rank's part could not be written."""
    rank, size = saver.peers.rank, saver.peers.size
    states, shards = sharding.split(content.states)
    mine = saver.survey(states, shards, to_disk=True)
    saver.note_health([mine.health], content.step)
    if saver.has_diverged:
        return True
    layout = saver.layout or mine.layout or (UNSHARDED if size > 1 else "")
    stamp = Stamp(saver.round, content.step, saver.serial + 1, size, layout)
    draft = disk.Draft(saver.folder, stamp, "exit")
    tied = [
        trail
        for trail in mine.prints
        if saver.rules.is_tied_to_rank(trail, by_rank.part_at(states, trail))
    ]
    try:
        draft.path.mkdir(parents=True, exist_ok=True)
        _survey_file(draft, rank).with_suffix(".new").write_bytes(pickle.dumps((mine, tied)))
        _survey_file(draft, rank).with_suffix(".new").replace(_survey_file(draft, rank))
    except OSError as error:
        say(f"cannot write {disk.path_of(saver.folder, stamp)}: {error.strerror}")
        return False
    pieces: dict[str, Callable[[], object]] = {}
    if rank == 0:
        common = saver.common_piece(content.step, states, [content.record])
        pieces[COMMON] = lambda: _on_cpu(common)
    if layout:
        record = {**content.record, "own": _own(draft, states, mine) if rank else []}
        pieces[piece_of(rank)] = lambda: _on_cpu({**shards, by_rank.RECORD: record})

    def facts() -> Facts:
        each = [pickle.loads(_survey_file(draft, at).read_bytes()) for at in range(size)]
        different = by_rank.differing([survey.prints for survey, _ in each])
        trails = [trail for _, some in each for trail in some if trail in different]
        return {**facts_of([survey for survey, _ in each], trails), "apart": bool(layout)}

    saver.writer.write(draft, stamp, pieces, facts)
    if saver.writer.published == stamp:
        path = disk.path_of(saver.folder, stamp)
        for file in path.glob("*.survey"):
            file.unlink(missing_ok=True)
        say(f"the script has left its loop; step {content.step} is saved in {path}")
    return not saver.writer.has_warned


def _survey_file(draft: disk.Draft, rank: int) -> Path:
    return draft.path / f"{rank}.survey"


def _own(draft: disk.Draft, states: dict[str, Any], mine: Survey) -> by_rank.Own:
    """What differs from rank 0's state. That is everything, if rank 0 is late."""
    patience = _MIN_WAIT_SECONDS + Packed(states).size / _BYTES_PER_SECOND
    deadline = time.monotonic() + min(patience, _MAX_WAIT_SECONDS)
    while not _survey_file(draft, 0).exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    try:
        first = pickle.loads(_survey_file(draft, 0).read_bytes())[0].prints
    except OSError:
        first = {}
    return by_rank.own_parts(states, mine.prints, by_rank.differing([first, mine.prints]))


def _on_cpu(value: Any) -> Any:
    return sharding.mapped(value, lambda v, _: v if sharding.is_marker(v) else v.detach().cpu())
