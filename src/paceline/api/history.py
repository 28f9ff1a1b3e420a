"""The stored record of a job's history. `records/history.py` writes it."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from paceline.api.status import Kind, Ranges, Stored, Time

RECORD = "history"
VERSION = 1
Activity = Literal[
    "queueing",
    "suspended",
    "starting",
    "setup",
    "training",
    "repeated",
    "hanging",
    "recovering",
    "unrecorded",
]


@dataclass(frozen=True)
class Span:
    """A period that lasts until the next span. `training` covers all time in which ranks ran."""

    since: Time
    activity: Activity
    round: int = 0


@dataclass(frozen=True)
class Round:
    number: int
    start: Time
    sizes: dict[str, int]  # by role, as it began
    # What the time until its first step counts as. The last release stored other activities.
    opening: Activity = "setup"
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
    caught_up: Time | None = None  # when it reached `earlier_step`
    started_over_from: int | None = None  # the step that it should have resumed from


@dataclass(frozen=True)
class Membership:
    """The members of a round, until they change or the round ends."""

    since: Time
    round: int
    members: Ranges


@dataclass(frozen=True)
class Pause:
    """How long an incident within a round has stopped the training, measured from the steps."""

    step: int  # the last step before the incident
    since: Time  # of that step
    rate: float
    seconds: float | None = None  # None until there is a later step


@dataclass(frozen=True)
class Event:
    """An incident, with its number among the job's incidents."""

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
    in_round: bool | None = None  # true if the round went on
    in_place: bool | None = None  # as in `status.Incident`
    pause: Pause | None = None
    fallback: str | None = None  # why the round did not continue in place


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
    began: Time
    opening: Activity  # from the job's creation until then
    spans: tuple[Span, ...]
    version: int = VERSION
    end: Time | None = None
    totals: dict[Activity, float] = field(default_factory=dict)  # from `began` to the first span
    rounds: tuple[Round, ...] = ()
    incidents: tuple[Event, ...] = ()
    samples: tuple[Sample, ...] = ()
    sample_seconds: float = 1.0  # the least time between two samples
    rate: float | None = None  # the latest known; without it, steps cannot be converted to time
    memberships: Annotated[tuple[Membership, ...], Field(alias="lineups")] = ()
