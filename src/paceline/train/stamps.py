"""What a snapshot or a checkpoint is known by."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# The piece that every rank needs. With sharded tensors, or much that differs between the ranks,
# there is also one for each rank.
COMMON = "state"
UNSHARDED = "own"  # the layout of such pieces where no tensor is sharded
# What a manifest or a label says besides the stamp. docs/guides/train.md lists the names.
Facts = dict[str, Any]


class Stamp(NamedTuple):
    """The greater is the newer."""

    round: int
    step: int
    serial: int  # tells apart two saves of one step
    ranks: int
    layout: str  # equal where tensors are sharded alike, and empty where one piece holds all

    def pieces(self) -> list[str]:
        return [COMMON, *(piece_of(rank) for rank in range(self.ranks if self.layout else 0))]


def stamp_in(stored: Mapping[str, Any]) -> Stamp:
    serial = stored.get("serial", 0)
    return Stamp(stored["round"], stored["step"], serial, stored["ranks"], stored["layout"])


def piece_of(rank: int) -> str:
    return f"rank-{rank}"
