"""Identifies a snapshot or a checkpoint, and names its pieces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# The piece that every rank needs. With sharded tensors, or much that differs between the ranks,
# there is also a piece for each rank.
COMMON = "state"
UNSHARDED = "own"  # the layout of such pieces where no tensor is sharded
# The other fields of a checkpoint's manifest or a snapshot's header. The manual lists them.
Metadata = dict[str, Any]


class SaveId(NamedTuple):
    """Identifies one save. A newer save compares greater. The field names are stored."""

    round: int
    step: int
    serial: int  # tells apart two saves of one step
    ranks: int
    layout: str  # equal where tensors are sharded alike, and empty where one piece holds all

    def pieces(self) -> list[str]:
        return [COMMON, *(piece_of(rank) for rank in range(self.ranks if self.layout else 0))]


def parse_save_id(stored: Mapping[str, Any]) -> SaveId:
    serial = stored.get("serial", 0)
    return SaveId(stored["round"], stored["step"], serial, stored["ranks"], stored["layout"])


def piece_of(rank: int) -> str:
    return f"rank-{rank}"
