"""Defines what recovery in place adds to the messages: the states of ranks, and their membership.

    rank: {"watch": "membership", "rank": N, "round": N, "body": fields of RankReport}
    supervisor, to the rank: RankMembership, at once and after each change
    controller, to the supervisor: {"membership": Membership}, before the order that depends on it

The controller sends no membership to the first ranks of a round until that membership changes.
"""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

IN_PLACE_VARIABLE = "PACELINE_IN_PLACE"  # "1", or "nccl" if NCCL may recover in place too
JOIN_VARIABLE = "PACELINE_JOIN"  # "1" in a rank that joins a running group, or "spare"

Stage = Literal["setup", "ready", "training", "done"]
Member = tuple[int, str, int]  # a rank, and the host and port of its store


@dataclass(frozen=True)
class RankReport:
    """The state of one rank. The supervisor sets the first three fields, and the rank the rest."""

    rank: int
    attempt: int = 0  # from `Order.joiners`; 0 for a rank that started with its round
    exited: bool = False
    stage: Stage = "setup"  # a joiner is `ready` while it waits for a membership that includes it
    port: int = 0  # of its store
    key: str = field(default="", repr=False)  # of the values in the round's stores; never stored
    version: int = 0  # the latest membership version in which it has formed the group
    committed: int = 0  # the latest membership version in which it has committed a step
    broken: bool = False  # a collective has failed, and it waits for the next version
    waiting: bool = False  # it cannot train without the absent ranks
    # Each of these is empty, or a reason.
    obstacle: str = ""  # the job cannot recover in place
    fixed: str = ""  # the job cannot change its size in place
    fallback: str = ""  # the round must restart
    rerun: str = ""  # a spare cannot take the rank that it was given


class Membership(TypedDict):
    """The ranks that must form the group. One version always has the same members and size."""

    round: int
    version: int
    world_size: int  # as in `Place`; absent ranks count, and new ranks count once they have joined
    group_size: int
    members: list[Member]
    leaving: list[int]  # former members that train until the end of the current step
    enough: bool  # the members may train without the absent ranks
    key: str  # from the members' reports


class RankMembership(TypedDict):
    """A `Membership`, as one rank gets it."""

    version: int
    size: int
    members: list[Member]
    rank: int | None  # None unless the receiver is a member
    leaving: list[int]
    enough: bool
    key: str
    ending: bool  # a rank that is blocked cannot see the SIGTERM that follows
    address: str  # where the receiver's store must listen
