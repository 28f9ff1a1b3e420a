"""What a script registers, kept safe through crashes, planned stops and changes of size."""

from __future__ import annotations

import numbers
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import desk, disk, randomness, stopping
from .cadence import Cadence
from .holdings import Holdings
from .memory import Memory, Shelf
from .packing import Packed, unpack
from .peers import Peers
from .progress import Progress
from .restoring import Search
from .rounds import current_job
from .stamps import COMMON, Stamp, piece_of

_PLACES = {"memory": "memory", "peer": "the memory of a peer"}


class State:
    """Restores `objects` if anything was saved, and from then on saves them as steps are committed.

    Every rank makes one, after `init_process_group`, and makes the same calls on it.

    folder: where checkpoints go. On a cluster, a volume that all pods share.
    total: the last step, if known. `Sampler.epochs` works it out.
    keep: how many checkpoints to keep.
    every: seconds between checkpoints. By default 30, or more if they are slow to write.
    objects: each has `state_dict` and `load_state_dict`, or is a dict.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        /,
        *,
        total: int | None = None,
        keep: int = 2,
        every: float | None = None,
        **objects: Any,
    ) -> None:
        if not isinstance(keep, int) or keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep!r}")
        if total is not None and not (isinstance(total, numbers.Integral) and total >= 0):
            raise ValueError(f"total must be a whole number of steps, not {total!r}")
        if "://" in os.fspath(folder):
            raise ValueError(f"{folder} is not a folder; mount the store, and name that path")
        self._holdings = Holdings(objects)
        desk.declare_resumable()
        self._peers = Peers()
        self._cadence = Cadence(self._peers, every)
        self._folder = Path(folder).resolve()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._memory = Memory(self._folder)
        self._writer = disk.Writer(self._folder, keep, self._peers.rank)
        self._step = 0
        self._total: int | None = None if total is None else int(total)
        self._source: str | None = None
        self._random: dict[str, Any] | None = None
        self._written = -1  # the latest step that is known to be on disk
        self._pending: Stamp | None = None  # on its way there
        self._has_snapshot = False

        search = Search(self._peers, self._folder, self._memory, self._holdings.layout())
        if search.stamp:
            self._restore(search, search.stamp)
        else:
            self._peers.tell_user(f"starting at step 0, as nothing is saved in {self._folder}")
        self._round = search.take_over()
        self._arrange_shelves(search)
        self._progress = Progress(self._step, self._holdings.parameters())
        for sampler in self._holdings.samplers:
            sampler._on_start = self._set_random
            sampler._on_total = self._expect if total is None else None
        stopping.listen()
        self._finish_if_done()

    @property
    def step(self) -> int:
        """How many steps have been committed, in this round and before."""
        return self._step

    @property
    def source(self) -> str | None:
        """Where the state came from: "memory", "peer", "disk", or None at a first start."""
        return self._source

    def commit(self, **metrics: Any) -> None:
        """Ends a step. After a planned stop it saves, and raises SystemExit on every rank."""
        for sampler in self._holdings.samplers:
            sampler._advance()
        self._reach(self._step + 1, metrics)

    def save(self) -> Path | None:
        """Writes a checkpoint and waits for it. Returns its path, or None after a warning."""
        stamp = self._snapshot(to_disk=True, writing=False)
        self._await_checkpoint()
        return disk.path_of(self._folder, stamp) if self._written == self._step else None

    def _await_checkpoint(self) -> None:
        """It also keeps each rank until the last has written, which an exit would cut short."""
        if (stamp := self._pending) is None:
            return
        self._writer.wait()
        outcome = [self._writer.published == stamp, self._writer.has_warned]
        is_whole, is_explained = self._peers.highest([*outcome])
        self._pending, self._written = None, stamp.step if is_whole else -1
        if not is_whole:
            disk.Draft(self._folder, stamp).discard()
        if not (is_whole or is_explained):
            self._peers.tell_user(
                f"the checkpoint of step {stamp.step} is not whole; "
                f"if the state is sharded, all ranks must share {self._folder}"
            )

    def _reach(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._step, self._random = step, None
        self._progress.note(step, self._total, metrics)
        if step == self._total:
            self._finish_if_done()
        elif self._cadence.is_due():
            stopping.listen()
            writer = self._writer
            verdict = self._cadence.confer(writing=writer.is_busy, write_seconds=writer.seconds)
            if verdict.stop:
                self._progress.note(step, self._total, {}, now=True)
                self._stop()
            if verdict.checkpoint or (verdict.snapshot and self._memory_lasts):
                self._snapshot(to_disk=verdict.checkpoint, writing=verdict.writing)

    def _stop(self) -> None:
        if self._peers.highest([self._writer.is_busy])[0]:
            # The grace period may end before that checkpoint and this one are both written.
            self._snapshot(to_disk=False, writing=True)
        if path := self.save():
            self._peers.tell_user(f"stopping as asked; step {self._step} is saved in {path}")
        stopping.leave()

    def _expect(self, steps: int) -> None:
        self._total = self._step + steps
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._total is None or self._step < self._total:
            return
        self._progress.note(self._step, self._total, {}, now=True)
        if self._written == self._step or self.save():
            self._common.free()
            self._shards.free()
        stopping.stop_listening()
        if self._peers.highest([stopping.is_asked()])[0]:
            stopping.leave()

    def _restore(self, search: Search, stamp: Stamp) -> None:
        (saved,) = search.fetch(common=True)
        rank, states = self._peers.rank, dict(saved)
        if stamp.ranks == self._peers.size:
            states.update(saved["ranks"][rank]["states"])
        if new := self._holdings.load(states, search.fetch(common=False)):
            self._peers.tell_user(f"nothing was saved of {', '.join(sorted(new))}")
        if rank < stamp.ranks:
            self._random = randomness.detached(saved["ranks"][rank]["random"])
            self._set_random()
        self._step, self._source = stamp.step, search.source
        self._written = stamp.step if search.source == "disk" else -1
        if search.source != "disk" and rank == 0:  # the others may not share its folder
            self._cadence.count_from(search.checkpoint_age())
        where = _PLACES.get(search.source) or disk.path_of(self._folder, stamp)
        self._peers.tell_user(f"resumed at step {stamp.step} from {where}")
        # No rank may free or overwrite what another is still reading.
        self._peers.barrier()

    def _set_random(self) -> None:
        """Again as a loader starts, since it then draws a number that an unbroken run would not."""
        if self._random:
            randomness.restore(self._random)

    def _arrange_shelves(self, search: Search) -> None:
        """Of the ranks that share some memory, the first keeps the common piece for all."""
        rank, ids, spare = self._peers.rank, search.memory_ids, search.files_in_use()
        sharers = [other for other, each in enumerate(ids) if each == self._memory.id]
        self._memory_lasts = any(ids)
        self._keeps_common = rank == (sharers[0] if self._memory.id else 0)
        self._names = {COMMON, *(f"shards-{at}" for at in range(len(sharers)))}
        local = len(sharers) if self._memory.id else int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        # The others will have to wait for this copy, so it may as well use their cores.
        self._common = Shelf(self._memory, COMMON, 1, spare, cores=local)
        self._shards = Shelf(self._memory, f"shards-{sharers.index(rank)}", local, spare)

    def _snapshot(self, *, to_disk: bool, writing: bool) -> Stamp:
        if to_disk:
            self._await_checkpoint()
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # what is queued is no cost of the snapshot's
        began, rank = time.monotonic(), self._peers.rank
        states, shards, private = self._holdings.capture()
        mine = Packed({"random": randomness.capture(), "states": private}).copy()
        waiting = time.monotonic()
        # From here on every rank has finished the last snapshot, so the one before may go.
        ranks = self._peers.gather(mine)
        if not self._has_snapshot and len(set(self._peers.gather(self._holdings.sample()))) > 1:
            self._peers.tell_user("the ranks' weights differ, but only one rank's are saved")
        excused = time.monotonic() - waiting
        layout = (self._holdings.layout() or "other") if shards else ""
        stamp = Stamp(self._round, self._step, 0, self._peers.size, layout)
        facts = {"job": current_job()[0], "kept": False}
        duties = [(self._shards, piece_of(rank), shards, to_disk)] if shards else []
        if self._keeps_common:
            common = {"step": self._step, **states, "ranks": [unpack(memoryview(r)) for r in ranks]}
            duties.append((self._common, COMMON, common, to_disk and rank == 0))
            if self._has_snapshot:
                self._memory.keep_only(self._names)
        pieces: dict[str, Callable[[], object]] = {}
        is_copied = True
        for shelf, piece, value, lend in duties:
            copy = shelf.put(stamp, piece, facts, value, lend=lend, writing=writing)
            excused += shelf.reserving_seconds
            if lend:
                pieces[piece] = value.copy if copy is None else partial(unpack, copy)
                is_copied &= copy is not None
        if pieces:
            self._writer.start(stamp, pieces, facts)
        if not is_copied:
            self._writer.wait()
        self._has_snapshot, self._pending = True, stamp if to_disk else self._pending
        self._cadence.saved(time.monotonic() - began - excused, to_disk=to_disk)
        return stamp
