"""How far each of a replica's ranks is, and how fast it goes, as the controller is told."""

from dataclasses import dataclass, field
from enum import IntEnum

Bounds = tuple[float, float]  # the least and the most that the samples support
MAX_STEP = 2**53  # every reader of JSON can hold it
MAX_METRICS = 16


class Confidence(IntEnum):
    """How sure it is that a count is the training's."""

    EPOCHS = 0
    BAR = 1  # with no label
    NAMED = 2
    WITH_LOSS = 3
    PATTERN = 4
    TOLD = 5


@dataclass(frozen=True)
class StepCount:
    """Where the training is, in steps over all of its epochs."""

    step: int
    total: int | None
    weight: int
    epoch: int | None = None  # from 1
    epochs: int | None = None
    epoch_steps: int | None = None  # where the output counts within an epoch
    metrics: dict[str, float] = field(default_factory=dict)
    anchored: bool = True  # a later round would give the same step the same number
    not_finite: str = ""  # see `Reading`


@dataclass(frozen=True)
class RankProgress:
    """One rank in one round. Fields may be added, with a default, but never changed."""

    rank: int | None
    count: StepCount
    time: float
    first_step: int
    first_time: float
    stride: int = 0  # the steps between its last two reports
    resumed: int | None = None
    seconds: Bounds | None = None  # that a step takes
    busy: Bounds | None = None  # of those, on its own work
    first_epoch: int | None = None
    not_finite: tuple[int, str] | None = None  # since which step, and what


@dataclass(frozen=True)
class ReplicaProgress:
    round: int
    traces: tuple[RankProgress, ...]
