"""How far each of a replica's ranks is, and how fast it goes, as the controller is told."""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from ..supervisor.progress.counter import Count
from ..supervisor.progress.parser import MAX_METRICS, MAX_STEP, Weight, first_not_finite

# Evidence of a steady pace is this many samples, which are at least this far apart.
_LEAST_SAMPLES, _MOST_SAMPLES, _SAMPLE_SECONDS = 16, 120, 0.25
Bounds = tuple[float, float]  # the least and the most that the samples support


@dataclass(frozen=True)
class Trace:
    """One rank in one round. Fields may be added, with a default, but never changed."""

    rank: int | None
    count: Count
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
class Pace:
    round: int
    traces: tuple[Trace, ...]


def _whole(value: Any) -> int | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return int(value) if is_number and 0 <= value <= MAX_STEP else None


def _real(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value)


def _step_and_name(told: Any) -> tuple[int, str] | None:
    step = _whole(told.get("step")) if isinstance(told, dict) else None
    return None if step is None else (step, str(told.get("what", "the state"))[:200])


class Walker:
    """Keeps a `Trace` up to date."""

    def __init__(self, rank: int | None) -> None:
        self._rank = rank
        self._latest: tuple[Count, float] | None = None
        self._first = 0, 0.0
        self._first_epoch: int | None = None
        self._bad_metric: tuple[int, str] | None = None
        self._bad_state: tuple[int, str] | None = None
        self._stride = 0
        self._resumed: int | None = None
        self._steps: deque[tuple[float, int]] = deque(maxlen=_MOST_SAMPLES)
        self._busy: deque[float] = deque(maxlen=_MOST_SAMPLES)

    @property
    def has_begun(self) -> bool:
        return self._latest is not None

    def told(self, body: dict[str, Any], time: float) -> None:
        """Whatever is not a fit number is left out."""
        if (resumed := _whole(body.get("resumed"))) is not None:
            self._resumed = resumed
        if "not_finite" in body:
            self._bad_state = _step_and_name(body["not_finite"])
        if (step := _whole(body.get("step"))) is None or step == self._resumed:
            return
        given = body["metrics"] if isinstance(body.get("metrics"), dict) else {}
        fit = ((name, value) for name, value in given.items() if _real(value))
        metrics = {name[:64]: float(value) for name, value in itertools.islice(fit, MAX_METRICS)}
        bad = first_not_finite({k[:64]: v for k, v in given.items() if isinstance(v, float)})
        if self._latest and not (metrics or bad):
            metrics, bad = self._latest[0].metrics, self._latest[0].not_finite
        total, epoch, epochs = (_whole(body.get(k)) or None for k in ("total", "epoch", "epochs"))
        count = Count(step, total, Weight.TOLD, epoch, epochs, metrics=metrics, not_finite=bad)
        busy = body.get("busy")
        self.add(count, time, busy if _real(busy) and busy is not None and busy >= 0 else None)

    def add(self, count: Count, time: float, busy: float | None = None) -> None:
        since = self._bad_metric or (count.step, count.not_finite)
        self._bad_metric = since if count.not_finite else None
        if self._latest is None:
            self._first, self._first_epoch = (count.step, time), count.epoch
        elif count.step == self._latest[0].step:
            self._latest = count, self._latest[1]
            return
        elif count.step < self._latest[0].step:
            self._steps.clear()
        else:
            self._stride = count.step - self._latest[0].step
        self._latest = count, time
        if not self._steps or time >= self._steps[-1][0] + _SAMPLE_SECONDS:
            self._steps.append((time, count.step))
            if busy is not None:
                self._busy.append(busy)

    def trace(self) -> Trace | None:
        if self._latest is None:
            return None
        (count, time), (first_step, first_time) = self._latest, self._first
        gait = self._stride, self._resumed, self._seconds(), self._own_work()
        bad = self._bad_state or self._bad_metric
        return Trace(self._rank, count, time, first_step, first_time, *gait, self._first_epoch, bad)

    def _seconds(self) -> Bounds | None:
        """One long save moves only the mean, and output that comes in bursts only the median."""
        if len(self._steps) < _LEAST_SAMPLES:
            return None
        each = sorted((b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(self._steps))
        (began, first), (ended, last) = self._steps[0], self._steps[-1]
        low, high = sorted([each[len(each) // 2], (ended - began) / (last - first)])
        return low, high

    def _own_work(self) -> Bounds | None:
        if len(self._busy) < _LEAST_SAMPLES:
            return None
        each = sorted(self._busy)
        return each[len(each) // 4], each[len(each) // 2]
