"""Finds the newest state that all ranks can get, and brings each rank the pieces that it needs.

The ranks exchange lists of what they can see, and then all compute the same plan.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..peers import Peers
from ..storage import disk
from ..storage.packing import Packed, unpack
from ..storage.rounds import Rounds
from ..storage.save_id import COMMON, UNSHARDED, Metadata, SaveId, piece_of
from ..storage.snapshots import SnapshotDirectory, read


class _Inventory(NamedTuple):
    """The snapshots and checkpoints that one rank can see."""

    memory_id: str
    snapshots: list[tuple[SaveId, str]]
    checkpoints: list[SaveId]
    broken: list[tuple[int, int, Path]]
    rounds: Rounds | None
    layout: str
    metadata: dict[SaveId, Metadata]


class _Transfer(NamedTuple):
    piece: str
    sender: int
    receiver: int
    from_disk: bool


class Search:
    """Chooses the snapshot or checkpoint to resume, and plans its transfer."""

    def __init__(
        self, peers: Peers, directory: Path, memory: SnapshotDirectory, layout: str
    ) -> None:
        self._peers, self._directory = peers, directory
        self._snapshots = memory.contents()
        disk.finish_replacing(directory)
        checkpoints, broken = disk.contents(directory)
        self._checkpoints = {each.save_id: each for each in checkpoints}
        rounds = Rounds(directory) if peers.rank == 0 else None
        metadata = {each.save_id: each.metadata for each in self._snapshots.values()}
        metadata.update({each.save_id: each.metadata for each in checkpoints})
        held = list(self._snapshots), list(self._checkpoints)
        self._inventories: list[_Inventory] = peers.all_gather(
            _Inventory(memory.id, *held, broken, rounds, layout, metadata)
        )
        self.layout = max(inventory.layout for inventory in self._inventories)
        self._metadata = {
            save_id: each
            for inventory in self._inventories
            for save_id, each in inventory.metadata.items()
        }
        assert self._inventories[0].rounds
        self._rounds = self._inventories[0].rounds
        self._rounds.check_turn()
        self.memory_ids = [inventory.memory_id for inventory in self._inventories]
        self._save_ids = {
            save_id for inventory in self._inventories for save_id, _ in inventory.snapshots
        }
        self._save_ids |= {
            save_id for inventory in self._inventories for save_id in inventory.checkpoints
        }
        self._plan: list[_Transfer] = []
        self.save_id = self._choose()
        self.metadata = self._metadata[self.save_id] if self.save_id else {}

    @property
    def source(self) -> str:
        """The slowest place from which any rank has to read."""
        if any(transfer.from_disk for transfer in self._plan):
            return "disk"
        return "peer" if any(each.sender != each.receiver for each in self._plan) else "memory"

    def checkpoint_age(self) -> float:
        """Returns the age of the newest valid checkpoint in seconds, or a very large number."""
        counted = [c for s, c in self._checkpoints.items() if not self._rounds.is_stale(*s[:2])]
        return max(time.time() - max((each.written() for each in counted), default=0), 0)

    def files_in_use(self) -> set[Path]:
        return {
            header.path for header in self._snapshots.values() if header.save_id == self.save_id
        }

    def take_over(self) -> int:
        """Records that this round now uses the directory. Returns the number of this round."""
        seen = [save_id.round for save_id in self._save_ids]
        seen += [round_ for inventory in self._inventories for round_, _, _ in inventory.broken]
        step = self.save_id.step if self.save_id else 0
        return self._rounds.take_over(seen, step, record=self._peers.rank == 0)

    def fetch(self, *, common: bool) -> Iterator[tuple[int, Any]]:
        """Yields each piece with the rank that saved it.

        Exhaust it, because it also sends pieces.
        """
        assert self.save_id
        rank = self._peers.rank
        for piece, sender, receiver, from_disk in self._plan:
            if (piece == COMMON) != common or rank not in (sender, receiver):
                continue
            author = int(piece.partition("-")[2] or 0)
            if rank != sender:
                yield author, unpack(self._peers.receive(sender))
            elif from_disk:
                value = self._checkpoints[self.save_id].load(piece)
                if rank == receiver:
                    yield author, value
                else:
                    self._peers.send(memoryview(Packed(value).copy()), receiver)
            elif rank == receiver:
                yield author, unpack(read(self._snapshots[self.save_id, piece].path))
            else:
                self._peers.send(read(self._snapshots[self.save_id, piece].path), receiver)

    def _choose(self) -> SaveId | None:
        is_stale = self._rounds.is_stale
        damaged = {
            (round_, step): f"{path} is damaged: its checkpoint.json cannot be read"
            for inventory in self._inventories
            for round_, step, path in inventory.broken
            if not is_stale(round_, step)
        }
        chosen = None
        for save_id in sorted(self._save_ids, reverse=True):
            is_unfit = is_stale(save_id.round, save_id.step) or self._metadata[save_id].get(
                "diverged"
            )
            if is_unfit or not (plan := self._plan_for(save_id)):
                continue
            if not (damage := self._verify(save_id, plan)):
                chosen, self._plan = save_id, plan
                break
            path = disk.path_of(self._directory, save_id)
            damaged[save_id.round, save_id.step] = f"{path} is damaged: {damage}"
        for when, message in sorted(damaged.items(), reverse=True):
            if chosen is None or when > chosen[:2]:
                self._peers.log_on_rank0(message)
        if damaged and chosen is None:
            raise RuntimeError(
                f"no checkpoint in {self._directory} is intact; move them away to start from step 0"
            )
        self._report_skipped(chosen.step if chosen else 0)
        return chosen

    def _report_skipped(self, step: int) -> None:
        """Reports newer checkpoints that are skipped. The user may have put them there."""
        on_disk = {save_id for inventory in self._inventories for save_id in inventory.checkpoints}
        for save_id in [each for each in sorted(on_disk) if self._metadata[each].get("diverged")]:
            on_disk.remove(save_id)
            if save_id.step > step:
                path = disk.path_of(self._directory, save_id)
                self._peers.log_on_rank0(f"{path} is skipped, because its weights have NaN")
        stale = [s for s in on_disk if s.step > step and self._rounds.is_stale(s.round, s.step)]
        if not stale:
            return
        newest = max(stale)
        ended = self._rounds.ended_at(newest.round)
        text = (
            f"{disk.path_of(self._directory, newest)} is skipped, because a later round continued "
            f"from step {ended}; to use it, remove rounds.json from the same directory"
        )
        if ended and not step:
            raise RuntimeError(f"{text}; to start from step 0, move it away")
        self._peers.log_on_rank0(text)

    def has_same_layout(self, save_id: SaveId) -> bool:
        """Returns whether each rank can take the place of the saved rank with its number."""
        return save_id.ranks == self._peers.size and save_id.layout in (
            "",
            UNSHARDED,
            self.layout,
            "other",
        )

    def _needs(self, save_id: SaveId, rank: int) -> list[str]:
        is_enough = self.has_same_layout(save_id) and save_id.layout not in ("", "other")
        return [COMMON, piece_of(rank)] if is_enough else save_id.pieces()

    def _plan_for(self, save_id: SaveId) -> list[_Transfer]:
        """Returns the transfers that restore this save, or none if a piece is missing."""
        in_memory: dict[str, list[int]] = {}
        for rank, inventory in enumerate(self._inventories):
            for piece in (piece for each, piece in inventory.snapshots if each == save_id):
                in_memory.setdefault(piece, []).append(rank)
        on_disk = [
            rank
            for rank, inventory in enumerate(self._inventories)
            if save_id in inventory.checkpoints
        ]
        plan = []
        for receiver in range(self._peers.size):
            for piece in self._needs(save_id, receiver):
                if not (senders := in_memory.get(piece) or on_disk):
                    return []
                sender = receiver if receiver in senders else senders[receiver % len(senders)]
                plan.append(_Transfer(piece, sender, receiver, piece not in in_memory))
        return plan

    def _verify(self, save_id: SaveId, plan: list[_Transfer]) -> str:
        """Returns the first damage found. Each file is checked by one of the ranks that read it."""
        readers: dict[str, list[int]] = {}
        for transfer in plan:
            if transfer.from_disk:
                readers.setdefault(transfer.piece, []).append(transfer.sender)
        if not readers:
            return ""
        found = [
            self._checkpoints[save_id].damage(piece)
            for at, (piece, ranks) in enumerate(readers.items())
            if ranks[at % len(ranks)] == self._peers.rank
        ]
        return next((text for each in self._peers.all_gather(found) for text in each if text), "")
