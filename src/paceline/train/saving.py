"""Takes the snapshots and writes the checkpoints of one round. All ranks make the same calls."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import by_rank, desk, disk, fingerprints, sharding
from .cadence import Cadence
from .finite import Health, Watch
from .holdings import DESCRIPTION, GRADIENTS, Holdings
from .memory import Memory, Shelf
from .packing import Packed, unpack
from .peers import Peers
from .resizing import ResizeRules
from .restoring import Search
from .rounds import current_job
from .stamps import COMMON, UNSHARDED, Facts, Stamp, piece_of
from .write_out import write_out

_MAX_GATHERED_BYTES = 1 << 20  # of a rank's record. A larger one goes into a piece of its own


class Content(NamedTuple):
    """What one rank has to save."""

    step: int
    states: dict[str, Any]
    record: dict[str, Any]  # its generators, and what else is always its own
    shards: dict[str, Any] | None = None  # if `states` has been through `sharding.split` already


class Survey(NamedTuple):
    """What one rank tells the others about its state."""

    prints: dict[Any, int]
    shards: dict[Any, int]  # of tensors that are sharded over only some ranks
    layout: str
    health: Health


def facts_of(surveys: list[Survey], tied: list[sharding.Trail]) -> Facts:
    shards = by_rank.conflicting(each.shards for each in surveys)
    changed = [name[:100] for each in surveys for name in each.health.changed]
    return {
        "job": current_job()[0],
        "kept": False,
        "byRank": by_rank.named([*tied, *(tuple(key.split("/")) for key, _ in shards)]),
        "notFinite": changed[:1],
        "diverged": any(each.health.diverged for each in surveys),
    }


class Saver:
    def __init__(
        self, folder: Path, keep: int, peers: Peers, holdings: Holdings, rules: ResizeRules
    ) -> None:
        """Make it before anything is restored."""
        self.folder, self.peers, self.rules = folder, peers, rules
        self._holdings, self._watch = holdings, Watch(holdings.weights())
        self._others: Watch | None = None
        self.memory = Memory(folder)
        self.writer = disk.Writer(folder, keep, peers.rank)
        self.written = -1  # the latest step that is known to be on disk
        self.pending: Stamp | None = None  # on its way there
        self.has_diverged = False
        self._is_harmed = self._has_snapshot = False
        self.serial = 0

    def begin(self, search: Search, cadence: Cadence, description: dict[str, Any]) -> None:
        """Of the ranks that share some memory, the first keeps the common piece for all."""
        self.round, self._cadence, self.description = search.take_over(), cadence, description
        self.layout = search.layout
        rank, ids, spare = self.peers.rank, search.memory_ids, search.files_in_use()
        sharers = [other for other, each in enumerate(ids) if each == self.memory.id]
        self.memory_lasts = any(ids)
        self._keeps_common = rank == (sharers[0] if self.memory.id else 0)
        self._names = {COMMON, *(f"shards-{at}" for at in range(len(sharers)))}
        local = len(sharers) if self.memory.id else int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        # The others will have to wait for this copy, so it may as well use their cores.
        self._common = Shelf(self.memory, COMMON, 1, spare, cores=local)
        self._shards = Shelf(self.memory, f"shards-{sharers.index(rank)}", local, spare)

    def free(self) -> None:
        self._common.free()
        self._shards.free()

    def survey(self, states: dict[str, Any], shards: dict[str, Any], *, to_disk: bool) -> Survey:
        """`states` and `shards` are as `sharding.split` gives them."""
        health = self._watch.check(self._holdings.weights())
        # Only a checkpoint can take another's place, so a snapshot does without this pass.
        if self._others is None:
            self._others = Watch(self._other_tensors(states, shards))
        elif to_disk:
            health.changed.extend(self._others.check(self._other_tensors(states, shards)).changed)
        layout = (self.layout or "other") if shards else ""
        if self.peers.size == 1:
            return Survey({}, {}, layout, health)
        partly = {
            (key, each["offset"]): fingerprints.of_tensor(each["tensor"])
            for key, each in shards.items()
            if each["ranks"] < self.peers.size
        }
        return Survey(by_rank.prints_of(states), partly, layout, health)

    def _other_tensors(self, states: dict[str, Any], shards: dict[str, Any]) -> list[Any]:
        """Those outside modules, such as an optimizer's. A single number may well be infinite."""
        skipped = {GRADIENTS, *self._holdings.of_kind(torch.nn.Module)}
        found = [(tuple(key.split("/")), each["tensor"]) for key, each in shards.items()]
        found += fingerprints.parts({name: states[name] for name in states.keys() - skipped})
        return [
            (".".join(map(str, trail)), value)
            for trail, value in found
            if isinstance(value, torch.Tensor) and value.dim() and trail[0] not in skipped
        ]

    def await_checkpoint(self) -> None:
        """It also keeps each rank until the last has written, which an exit would cut short."""
        if (stamp := self.pending) is None:
            return
        self.writer.wait()
        outcome = [self.writer.published == stamp, self.writer.has_warned]
        is_whole, is_explained = self.peers.highest([*outcome])
        self.pending, self.written = None, stamp.step if is_whole else -1
        if not is_whole:
            disk.Draft(self.folder, stamp).discard()
        if not (is_whole or is_explained):
            self.peers.tell_user(
                f"the checkpoint of step {stamp.step} is not whole; if the state is sharded, or "
                f"differs between the ranks, all ranks must share {self.folder}"
            )

    def snapshot(
        self, capture: Callable[[], Content], *, to_disk: bool, writing: bool, kept: bool = False
    ) -> Stamp | None:
        """None if the weights have NaN, unless the script itself has asked to keep them."""
        if to_disk:
            self.await_checkpoint()
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # what is queued is no cost of the snapshot's
        began, rank, content = time.monotonic(), self.peers.rank, capture()
        states, shards = content.states, content.shards
        if shards is None:
            states, shards = sharding.split(states)
        mine = self.survey(states, shards, to_disk=to_disk)
        brief = mine._replace(prints=by_rank.digests(mine.prints))
        waiting = time.monotonic()
        # From here on every rank has finished the last snapshot, so the one before may go.
        surveys, packed = zip(*self.peers.gather((brief, Packed(content.record).copy())))
        excused = time.monotonic() - waiting
        self.note_health([each.health for each in surveys], content.step)
        if self.has_diverged and not kept:
            self._write_out_last_finite()
            self._cadence.saved(time.monotonic() - began - excused, to_disk=to_disk)
            return None
        records = [unpack(memoryview(each)) for each in packed]
        tied: list[sharding.Trail] = []
        is_apart = False
        if objects := by_rank.differing([each.prints for each in surveys]):
            own, small, tied = self._compare(states, mine.prints, objects)
            if is_apart := None in small:
                shards = {**shards, by_rank.RECORD: {**content.record, "own": own}}
            for record, each in zip(records, () if is_apart else small):
                record["own"] = unpack(memoryview(each))
        layout = max(each.layout for each in surveys) or (UNSHARDED if is_apart else "")
        self.serial += 2  # the number between is for `leaving`
        stamp = Stamp(self.round, content.step, self.serial, self.peers.size, layout)
        facts = {**facts_of(list(surveys), tied), "kept": kept, "apart": is_apart}
        duties = [(self._shards, piece_of(rank), shards, to_disk)] if layout else []
        if self._keeps_common:
            common = self.common_piece(content.step, states, records)
            duties.append((self._common, COMMON, common, to_disk and rank == 0))
            if self._has_snapshot:
                self.memory.keep_only(self._names)
        excused += self._store(stamp, facts, duties, writing=writing)
        self._has_snapshot, self.pending = True, stamp if to_disk else self.pending
        self._cadence.saved(time.monotonic() - began - excused, to_disk=to_disk)
        return stamp

    def common_piece(self, step: int, states: dict[str, Any], records: list[Any]) -> dict[str, Any]:
        return {"step": step, **states, "ranks": records, DESCRIPTION: self.description}

    def note_health(self, each: list[Health], step: int) -> None:
        harmed = [name for health in each for name in [*health.diverged, *health.harmed]]
        self.has_diverged = any(health.diverged for health in each)
        if bool(harmed) == self._is_harmed:
            return
        self._is_harmed = bool(harmed)
        desk.tell("progress", not_finite={"step": step, "what": harmed[0]} if harmed else None)
        if harmed:
            self.peers.tell_user(
                f"{harmed[0]} is not finite at step {step}; the last finite checkpoint is kept"
                + (", and no state with NaN in its weights is saved" if self.has_diverged else "")
            )

    def _write_out_last_finite(self) -> None:
        """The supervisor tries again if this fails."""
        self.await_checkpoint()
        if self._keeps_common and self.memory.folder:
            with contextlib.suppress(OSError):
                write_out(self.memory.folder)

    def _compare(
        self, states: dict[str, Any], prints: by_rank.Prints, objects: set[str]
    ) -> tuple[by_rank.Own, list[Any], list[sharding.Trail]]:
        """This rank's own parts, every rank's if they are small, and those tied to a rank."""
        prints = {trail: number for trail, number in prints.items() if trail[0] in objects}
        different = by_rank.differing(self.peers.gather(prints))
        own = by_rank.own_parts(states, prints, different)
        tied = [
            trail
            for trail in prints
            if trail in different
            and self.rules.is_tied_to_rank(trail, by_rank.part_at(states, trail))
        ]
        packed = Packed(own)
        small = packed.copy() if packed.size <= _MAX_GATHERED_BYTES else None
        each = self.peers.gather((small, by_rank.first_of_each(tied)))
        return own, [small for small, _ in each], [trail for _, some in each for trail in some]

    def _store(self, stamp: Stamp, facts: Facts, duties: list[Any], *, writing: bool) -> float:
        """Returns the seconds spent on reserving memory, which later snapshots do not need."""
        pieces: dict[str, Callable[[], object]] = {}
        is_copied, reserving = True, 0.0
        for shelf, piece, value, lend in duties:
            copy = shelf.put(stamp, piece, facts, value, lend=lend, writing=writing)
            reserving += shelf.reserving_seconds
            if lend:
                pieces[piece] = value.copy if copy is None else partial(unpack, copy)
                is_copied &= copy is not None
        if pieces:
            self.writer.start(stamp, pieces, facts)
        if not is_copied:
            self.writer.wait()
        return reserving
