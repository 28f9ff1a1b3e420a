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

from .. import supervisor_client
from ..objects import by_rank, dtensor, fingerprints
from ..objects.by_rank import ResizeRules
from ..objects.finite import FiniteCheck, Health
from ..objects.registry import DESCRIPTION, GRADIENTS, Registry
from ..peers import Peers
from ..resume.search import Search
from ..storage import disk
from ..storage.packing import Packed, unpack
from ..storage.rounds import current_job
from ..storage.save_id import COMMON, UNSHARDED, Metadata, SaveId, piece_of
from ..storage.snapshots import DoubleBuffer, SnapshotDirectory
from ..storage.write_out import write_out
from .schedule import SaveSchedule

_MAX_GATHERED_BYTES = 1 << 20  # of a rank's record. A larger one goes into a piece of its own


class Content(NamedTuple):
    """The state that one rank has to save."""

    step: int
    states: dict[str, Any]
    record: dict[str, Any]  # its generators, and what else is always its own
    shards: dict[str, Any] | None = None  # if `states` has been through `sharding.split` already


class RankSummary(NamedTuple):
    """The summary of its state that one rank sends to the other ranks."""

    hashes: dict[Any, int]
    shards: dict[Any, int]  # of tensors that are sharded over only some ranks
    layout: str
    health: Health


class SaverState(NamedTuple):
    """What one rank's Saver brings into a new group."""

    memory_id: str
    round: int
    serial: int
    written: int
    pending: SaveId | None  # if this rank is its writer
    diverged: bool
    differing: set[dtensor.KeyPath]
    rank_specific: list[str]
    description: dict[str, Any]


def metadata_of(summaries: list[RankSummary], rank_specific: list[dtensor.KeyPath]) -> Metadata:
    shards = by_rank.conflicting(each.shards for each in summaries)
    changed = [name[:100] for each in summaries for name in each.health.changed]
    return {
        "job": current_job()[0],
        "kept": False,
        "byRank": by_rank.named([*rank_specific, *(tuple(key.split("/")) for key, _ in shards)]),
        "notFinite": changed[:1],
        "diverged": any(each.health.diverged for each in summaries),
    }


class Saver:
    """Saves the state of one round, to shared memory and to the disk."""

    _common: DoubleBuffer

    def __init__(
        self, directory: Path, keep: int, peers: Peers, registry: Registry, rules: ResizeRules
    ) -> None:
        """Create it before anything is restored, so that it sees the initial weights."""
        self.directory, self.peers, self.rules = directory, peers, rules
        self._registry, self._finite_check = registry, FiniteCheck(registry.weights())
        self._others: FiniteCheck | None = None
        self.memory = SnapshotDirectory(directory)
        self.writer = disk.Writer(directory, keep, peers.rank)
        self.written = -1  # the latest step that is known to be on disk
        self.pending: SaveId | None = None  # the checkpoint that is being written
        self.has_diverged = False
        self._is_unhealthy = self._has_snapshot = False
        self.round = self.serial = 0
        self.description: dict[str, Any] = {}
        self.layout = ""
        self.differing: set[dtensor.KeyPath] = set()  # between the ranks, at any save of the round
        self.rank_specific: list[str] = []  # at the last save
        self.has_compared = self._keeps_common = False

    def begin(self, search: Search, schedule: SaveSchedule, description: dict[str, Any]) -> None:
        """Starts this round."""
        self.round, self._schedule, self.description = search.take_over(), schedule, description
        self.layout = search.layout
        self._assign_buffers(search.memory_ids, search.files_in_use())

    def state(self) -> SaverState:
        is_writer = self.writer.is_busy or self.writer.published == self.pending
        progress = self.round, self.serial, self.written, self.pending if is_writer else None
        found = self.has_diverged, self.differing, self.rank_specific, self.description
        return SaverState(self.memory.id, *progress, *found)

    def regroup(self, schedule: SaveSchedule, source: SaverState, each: list[SaverState]) -> None:
        """Goes on with the ranks of a new group. `source` is from a rank that has the state."""
        self.round, self.written, self.has_diverged = source.round, source.written, source.diverged
        self.differing, self.rank_specific = source.differing, source.rank_specific
        self.description = source.description
        self.serial = max(one.serial for one in each)
        self.pending = max(filter(None, (one.pending for one in each)), default=None)
        self._schedule, self.has_compared = schedule, True
        kept, newest = self._keeps_common and self._common, sorted(self.memory.contents().items())
        self._assign_buffers([one.memory_id for one in each], {h.path for _, h in newest[-1:]})
        if kept and self._keeps_common:
            self._common = kept
        elif kept:
            kept.unmap()
        else:  # the rank that has kept these files may still be writing a checkpoint from one
            self._common.replace_files()

    def _assign_buffers(self, ids: list[str], in_use: set[Path]) -> None:
        """Among ranks that share memory, the first keeps the common piece."""
        rank = self.peers.rank
        local_ranks = [other for other, each in enumerate(ids) if each == self.memory.id]
        self.memory_lasts = any(ids)
        self._keeps_common = rank == (local_ranks[0] if self.memory.id else 0)
        self._names = {COMMON, *(f"shards-{at}" for at in range(len(local_ranks)))}
        local = len(local_ranks) if self.memory.id else int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        # The others will have to wait for this copy, so it may as well use their cores.
        self._common = DoubleBuffer(self.memory, COMMON, 1, in_use, cores=local)
        self._shards = DoubleBuffer(self.memory, f"shards-{local_ranks.index(rank)}", local, in_use)

    def free(self) -> None:
        self._common.free()
        self._shards.free()

    def summarize(
        self, states: dict[str, Any], shards: dict[str, Any], *, to_disk: bool
    ) -> RankSummary:
        """Summarizes this rank's `states` and `shards`, which come from `dtensor.split`."""
        health = self._finite_check.check(self._registry.weights())
        # Only a checkpoint can take another's place, so a snapshot skips this pass.
        if self._others is None:
            self._others = FiniteCheck(self._other_tensors(states, shards))
        elif to_disk:
            health.changed.extend(self._others.check(self._other_tensors(states, shards)).changed)
        layout = (self.layout or "other") if shards else ""
        if self.peers.size == 1:
            return RankSummary({}, {}, layout, health)
        partly = {
            (key, each["offset"]): fingerprints.of_tensor(each["tensor"])
            for key, each in shards.items()
            if each["ranks"] < self.peers.size
        }
        return RankSummary(by_rank.hashes_of(states), partly, layout, health)

    def _other_tensors(self, states: dict[str, Any], shards: dict[str, Any]) -> list[Any]:
        """Returns the tensors outside modules, without scalars, which may well be infinite."""
        skipped = {GRADIENTS, *self._registry.of_kind(torch.nn.Module)}
        found = [(tuple(key.split("/")), each["tensor"]) for key, each in shards.items()]
        found += fingerprints.parts({name: states[name] for name in states.keys() - skipped})
        return [
            (".".join(map(str, key_path)), value)
            for key_path, value in found
            if isinstance(value, torch.Tensor) and value.dim() and key_path[0] not in skipped
        ]

    def await_checkpoint(self) -> None:
        """Waits until every rank has written its piece, so that no rank exits too early."""
        if (save_id := self.pending) is None:
            return
        self.writer.wait()
        outcome = [self.writer.published == save_id, self.writer.has_warned]
        is_whole, is_explained = self.peers.all_max([*outcome])
        self.pending, self.written = None, save_id.step if is_whole else -1
        if not is_whole:
            disk.Draft(self.directory, save_id).discard()
        if not (is_whole or is_explained):
            self.peers.log_on_rank0(
                f"the checkpoint of step {save_id.step} is incomplete; if the state is sharded, or "
                f"differs between the ranks, all ranks must share {self.directory}"
            )

    def snapshot(
        self, capture: Callable[[], Content], *, to_disk: bool, writing: bool, kept: bool = False
    ) -> SaveId | None:
        """Saves the state. Returns None if the weights have NaN, unless `kept` is set."""
        if to_disk:
            self.await_checkpoint()
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # queued work is not the snapshot's cost
        began, rank, content = time.monotonic(), self.peers.rank, capture()
        states, shards = content.states, content.shards
        if shards is None:
            states, shards = dtensor.split(states)
        mine = self.summarize(states, shards, to_disk=to_disk)
        brief = mine._replace(hashes=by_rank.digests(mine.hashes))
        waiting = time.monotonic()
        # From here on every rank has finished the last snapshot, so the older snapshot may go.
        summaries, packed = zip(*self.peers.all_gather((brief, Packed(content.record).copy())))
        excluded_seconds = time.monotonic() - waiting
        self.note_health([each.health for each in summaries], content.step)
        if self.has_diverged and not kept:
            self._write_out_last_finite()
            self._schedule.saved(time.monotonic() - began - excluded_seconds, to_disk=to_disk)
            return None
        records = [unpack(memoryview(each)) for each in packed]
        rank_specific: list[dtensor.KeyPath] = []
        is_apart = False
        if objects := by_rank.differing([each.hashes for each in summaries]):
            own, small, rank_specific = self._compare(states, mine.hashes, objects)
            if is_apart := None in small:
                shards = {**shards, by_rank.RECORD: {**content.record, "own": own}}
            for record, each in zip(records, () if is_apart else small):
                record["own"] = unpack(memoryview(each))
        layout = max(each.layout for each in summaries) or (UNSHARDED if is_apart else "")
        self.serial += 2  # the number between is for `early_exit`
        save_id = SaveId(self.round, content.step, self.serial, self.peers.size, layout)
        metadata = {**metadata_of(list(summaries), rank_specific), "kept": kept, "apart": is_apart}
        self.rank_specific, self.has_compared = metadata["byRank"], True
        writes = [(self._shards, piece_of(rank), shards, to_disk)] if layout else []
        if self._keeps_common:
            common = self.common_piece(content.step, states, records)
            writes.append((self._common, COMMON, common, to_disk and rank == 0))
            if self._has_snapshot:
                self.memory.keep_only(self._names)
        excluded_seconds += self._store(save_id, metadata, writes, writing=writing)
        self._has_snapshot, self.pending = True, save_id if to_disk else self.pending
        self._schedule.saved(time.monotonic() - began - excluded_seconds, to_disk=to_disk)
        return save_id

    def common_piece(self, step: int, states: dict[str, Any], records: list[Any]) -> dict[str, Any]:
        return {"step": step, **states, "ranks": records, DESCRIPTION: self.description}

    def note_health(self, each: list[Health], step: int) -> None:
        unhealthy = [name for health in each for name in [*health.diverged, *health.unhealthy]]
        self.has_diverged = any(health.diverged for health in each)
        if bool(unhealthy) == self._is_unhealthy:
            return
        self._is_unhealthy = bool(unhealthy)
        supervisor_client.tell(
            "progress", not_finite={"step": step, "what": unhealthy[0]} if unhealthy else None
        )
        if unhealthy:
            self.peers.log_on_rank0(
                f"{unhealthy[0]} is not finite at step {step}; the last finite checkpoint is kept"
                + (", and no state with NaN in its weights is saved" if self.has_diverged else "")
            )

    def _write_out_last_finite(self) -> None:
        """Writes the last finite snapshot to the disk. If that fails, the supervisor retries."""
        self.await_checkpoint()
        if self._keeps_common and self.memory.directory:
            with contextlib.suppress(OSError):
                write_out(self.memory.directory)

    def _compare(
        self, states: dict[str, Any], hashes: by_rank.Hashes, objects: set[str]
    ) -> tuple[by_rank.Own, list[Any], list[dtensor.KeyPath]]:
        """Returns this rank's own parts, every rank's small parts, and the rank-specific paths."""
        hashes = {key_path: number for key_path, number in hashes.items() if key_path[0] in objects}
        different = by_rank.differing(self.peers.all_gather(hashes))
        own = by_rank.own_parts(states, hashes, different)
        self.differing.update(key_path for key_path, _ in own)
        rank_specific = [
            key_path
            for key_path in hashes
            if key_path in different
            and self.rules.is_rank_specific(key_path, by_rank.part_at(states, key_path))
        ]
        packed = Packed(own)
        small = packed.copy() if packed.size <= _MAX_GATHERED_BYTES else None
        each = self.peers.all_gather((small, by_rank.first_of_each(rank_specific)))
        return (
            own,
            [small for small, _ in each],
            [key_path for _, some in each for key_path in some],
        )

    def _store(
        self, save_id: SaveId, metadata: Metadata, writes: list[Any], *, writing: bool
    ) -> float:
        """Copies the pieces. Returns the seconds spent on allocation, which happens only once."""
        pieces: dict[str, Callable[[], object]] = {}
        is_copied, reserving = True, 0.0
        for buffer, piece, value, for_writer in writes:
            copy = buffer.put(
                save_id, piece, metadata, value, for_writer=for_writer, writing=writing
            )
            reserving += buffer.reserving_seconds
            if for_writer:
                pieces[piece] = value.copy if copy is None else partial(unpack, copy)
                is_copied &= copy is not None
        if pieces:
            self.writer.start(save_id, pieces, metadata)
        if not is_copied:
            self.writer.wait()
        return reserving
