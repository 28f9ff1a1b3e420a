"""Finds the newest state that all ranks can have, and brings each the pieces that it needs.

The ranks pool what each can see, and then all work out the same plan from that.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import disk
from .memory import Memory, read
from .packing import Packed, unpack
from .peers import Peers
from .rounds import Rounds
from .stamps import COMMON, UNSHARDED, Facts, Stamp, piece_of


class _View(NamedTuple):
    """What one rank can see."""

    memory_id: str
    snapshots: list[tuple[Stamp, str]]
    checkpoints: list[Stamp]
    broken: list[tuple[int, int, Path]]
    rounds: Rounds | None
    layout: str
    facts: dict[Stamp, Facts]


class _Delivery(NamedTuple):
    piece: str
    holder: int
    taker: int
    from_disk: bool


class Search:
    def __init__(self, peers: Peers, folder: Path, memory: Memory, layout: str) -> None:
        self._peers, self._folder = peers, folder
        self._snapshots = memory.contents()
        disk.finish_replacing(folder)
        checkpoints, broken = disk.contents(folder)
        self._checkpoints = {each.stamp: each for each in checkpoints}
        rounds = Rounds(folder) if peers.rank == 0 else None
        facts = {each.stamp: each.facts for each in self._snapshots.values()}
        facts.update({each.stamp: each.facts for each in checkpoints})
        held = list(self._snapshots), list(self._checkpoints)
        self._views: list[_View] = peers.gather(
            _View(memory.id, *held, broken, rounds, layout, facts)
        )
        self.layout = max(view.layout for view in self._views)
        self._facts = {stamp: each for view in self._views for stamp, each in view.facts.items()}
        assert self._views[0].rounds
        self._rounds = self._views[0].rounds
        self._rounds.check_turn()
        self.memory_ids = [view.memory_id for view in self._views]
        self._stamps = {stamp for view in self._views for stamp, _ in view.snapshots}
        self._stamps |= {stamp for view in self._views for stamp in view.checkpoints}
        self._plan: list[_Delivery] = []
        self.stamp = self._choose()
        self.facts = self._facts[self.stamp] if self.stamp else {}

    @property
    def source(self) -> str:
        """The farthest that any rank has to go."""
        if any(delivery.from_disk for delivery in self._plan):
            return "disk"
        return "peer" if any(each.holder != each.taker for each in self._plan) else "memory"

    def checkpoint_age(self) -> float:
        """Seconds since the newest that counts was written; very many if there is none."""
        counted = [c for s, c in self._checkpoints.items() if not self._rounds.is_void(*s[:2])]
        return max(time.time() - max((each.written() for each in counted), default=0), 0)

    def files_in_use(self) -> set[Path]:
        return {label.path for label in self._snapshots.values() if label.stamp == self.stamp}

    def take_over(self) -> int:
        """Returns the number of this round."""
        seen = [stamp.round for stamp in self._stamps]
        seen += [round_ for view in self._views for round_, _, _ in view.broken]
        step = self.stamp.step if self.stamp else 0
        return self._rounds.take_over(seen, step, record=self._peers.rank == 0)

    def fetch(self, *, common: bool) -> Iterator[tuple[int, Any]]:
        """Each piece, after the rank that saved it. Run it to its end, as it also serves others."""
        assert self.stamp
        rank = self._peers.rank
        for piece, holder, taker, from_disk in self._plan:
            if (piece == COMMON) != common or rank not in (holder, taker):
                continue
            author = int(piece.partition("-")[2] or 0)
            if rank != holder:
                yield author, unpack(self._peers.receive(holder))
            elif from_disk:
                value = self._checkpoints[self.stamp].load(piece)
                if rank == taker:
                    yield author, value
                else:
                    self._peers.send(memoryview(Packed(value).copy()), taker)
            elif rank == taker:
                yield author, unpack(read(self._snapshots[self.stamp, piece].path))
            else:
                self._peers.send(read(self._snapshots[self.stamp, piece].path), taker)

    def _choose(self) -> Stamp | None:
        is_void = self._rounds.is_void
        damaged = {
            (round_, step): f"{path} is damaged: its checkpoint.json cannot be read"
            for view in self._views
            for round_, step, path in view.broken
            if not is_void(round_, step)
        }
        chosen = None
        for stamp in sorted(self._stamps, reverse=True):
            is_unfit = is_void(stamp.round, stamp.step) or self._facts[stamp].get("diverged")
            if is_unfit or not (plan := self._plan_for(stamp)):
                continue
            if not (damage := self._verify(stamp, plan)):
                chosen, self._plan = stamp, plan
                break
            path = disk.path_of(self._folder, stamp)
            damaged[stamp.round, stamp.step] = f"{path} is damaged: {damage}"
        for when, complaint in sorted(damaged.items(), reverse=True):
            if chosen is None or when > chosen[:2]:
                self._peers.tell_user(complaint)
        if damaged and chosen is None:
            raise RuntimeError(
                f"no checkpoint in {self._folder} is whole; move them away to start from step 0"
            )
        self._account_for_void(chosen.step if chosen else 0)
        return chosen

    def _account_for_void(self, step: int) -> None:
        """The user may have put such a checkpoint there, and it is about to be removed."""
        on_disk = {stamp for view in self._views for stamp in view.checkpoints}
        for stamp in [each for each in sorted(on_disk) if self._facts[each].get("diverged")]:
            on_disk.remove(stamp)
            if stamp.step > step:
                path = disk.path_of(self._folder, stamp)
                self._peers.tell_user(f"{path} is passed over, since its weights have NaN")
        void = [s for s in on_disk if s.step > step and self._rounds.is_void(s.round, s.step)]
        if not void:
            return
        newest = max(void)
        ended = self._rounds.ended_at(newest.round)
        text = (
            f"{disk.path_of(self._folder, newest)} is passed over, since a later round went on "
            f"from step {ended}; to use it, remove rounds.json beside it"
        )
        if ended and not step:
            raise RuntimeError(f"{text}; to start from step 0, move it away")
        self._peers.tell_user(text)

    def is_alike(self, stamp: Stamp) -> bool:
        """Whether each rank can take the place of the rank that had its number."""
        return stamp.ranks == self._peers.size and stamp.layout in (
            "",
            UNSHARDED,
            self.layout,
            "other",
        )

    def _needs(self, stamp: Stamp, rank: int) -> list[str]:
        is_enough = self.is_alike(stamp) and stamp.layout not in ("", "other")
        return [COMMON, piece_of(rank)] if is_enough else stamp.pieces()

    def _plan_for(self, stamp: Stamp) -> list[_Delivery]:
        """Empty if some piece is nowhere."""
        in_memory: dict[str, list[int]] = {}
        for rank, view in enumerate(self._views):
            for piece in (piece for each, piece in view.snapshots if each == stamp):
                in_memory.setdefault(piece, []).append(rank)
        on_disk = [rank for rank, view in enumerate(self._views) if stamp in view.checkpoints]
        plan = []
        for taker in range(self._peers.size):
            for piece in self._needs(stamp, taker):
                if not (holders := in_memory.get(piece) or on_disk):
                    return []
                holder = taker if taker in holders else holders[taker % len(holders)]
                plan.append(_Delivery(piece, holder, taker, piece not in in_memory))
        return plan

    def _verify(self, stamp: Stamp, plan: list[_Delivery]) -> str:
        """Each file is checked once, and the work is spread over those who will read it."""
        readers: dict[str, list[int]] = {}
        for delivery in plan:
            if delivery.from_disk:
                readers.setdefault(delivery.piece, []).append(delivery.holder)
        if not readers:
            return ""
        found = [
            self._checkpoints[stamp].damage(piece)
            for at, (piece, ranks) in enumerate(readers.items())
            if ranks[at % len(ranks)] == self._peers.rank
        ]
        return next((text for each in self._peers.gather(found) for text in each if text), "")
