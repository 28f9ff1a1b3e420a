"""Defines how a supervisor reports the position and the speed of its ranks."""

from dataclasses import dataclass, field
from enum import IntEnum

Bounds = tuple[float, float]  # the least and the most that the samples support
MAX_STEP = 2**53  # every reader of JSON can hold it
MAX_METRICS = 16


class Confidence(IntEnum):
    """How certain it is that a count is the training's."""

    EPOCHS = 0
    BAR = 1  # with no label
    NAMED = 2
    WITH_LOSS = 3
    PATTERN = 4
    TOLD = 5


@dataclass(frozen=True)
class StepCount:
    """The position of the training, in steps over all of its epochs."""

    step: int
    total: int | None
    weight: int
    epoch: int | None = None  # from 1
    epochs: int | None = None
    epoch_steps: int | None = None  # where the output counts within an epoch
    metrics: dict[str, float] = field(default_factory=dict)
    anchored: bool = True  # a later round would give the same step the same number
    not_finite: str = ""  # the name of a metric that is NaN or infinite


@dataclass(frozen=True)
class RankProgress:
    """The progress of one rank in one round. Fields may be added, but never changed."""

    rank: int | None
    count: StepCount
    time: float
    first_step: int
    first_time: float
    stride: int = 0  # the steps between its last two reports
    resumed: int | None = None
    seconds: Bounds | None = None  # for each step
    busy: Bounds | None = None  # of those seconds, the part spent on the rank's own work
    first_epoch: int | None = None
    not_finite: tuple[int, str] | None = None  # since which step, and which value


@dataclass(frozen=True)
class ReplicaProgress:
    round: int
    traces: tuple[RankProgress, ...]
