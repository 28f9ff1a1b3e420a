"""What a job has been through, as it is kept in its record. `lifecycle/history.py` writes it."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from paceline.api.status import Kind, Ranges, Time
from paceline.api.stored import Stored

RECORD = "history"
VERSION = 1
Activity = Literal[
    "queueing",
    "suspended",
    "starting",
    "training",
    "repeated",
    "hanging",
    "recovering",
    "unrecorded",
]


@dataclass(frozen=True)
class Span:
    """It lasts until the next. `training` stands for all the time in which ranks ran."""

    since: Time
    activity: Activity
    round: int = 0


@dataclass(frozen=True)
class Round:
    number: int
    start: Time
    sizes: dict[str, int]  # by role, as it began
    opening: Activity = "starting"  # what the time until its first step counts as
    end: Time | None = None
    reason: str = ""  # why it ended
    broke: bool = False  # it ended by a fault, which may have been noticed late
    silent_since: Time | None = None  # from when it hung
    first_step: int | None = None
    first_time: Time | None = None
    last_step: int | None = None
    last_time: Time | None = None
    stride: int | None = None
    resumed_step: int | None = None
    earlier_step: int | None = None
    caught_up: Time | None = None  # when it reached that
    started_over_from: int | None = None  # the step that it should have resumed from


@dataclass(frozen=True)
class Lineup:
    """The members of a round, until its next lineup or its end."""

    since: Time
    round: int
    members: Ranges


@dataclass(frozen=True)
class Event:
    """An incident, and which of the job's it was."""

    number: int
    time: Time
    round: int
    kind: Kind
    reason: str
    message: str
    cause: str | None = None
    role: str | None = None
    index: int | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Sample:
    time: Time
    round: int
    step: int
    replicas: int
    rate: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class History(Stored):
    __pydantic_config__ = ConfigDict(alias_generator=to_camel)

    began: Time
    opening: Activity  # from the job's creation until then
    spans: tuple[Span, ...]
    version: int = VERSION
    end: Time | None = None
    totals: dict[Activity, float] = field(default_factory=dict)  # from `began` to the first span
    rounds: tuple[Round, ...] = ()
    incidents: tuple[Event, ...] = ()
    samples: tuple[Sample, ...] = ()
    sample_seconds: float = 1.0  # the least time between two
    rate: float | None = None  # the latest known; with none, steps tell nothing about time
    lineups: tuple[Lineup, ...] = ()
