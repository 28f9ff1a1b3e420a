"""The utility of each size for an autoscaled job. The autoscaler maximizes the sum."""

import math
from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from paceline.api.plan import RolePlan
from paceline.scheduling.autoscaling.rates import Curve, Rates, rate_of
from paceline.scheduling.model import Claim

_SHORT_JOB_BIAS = 0.35  # 0 maximizes throughput; 1 is nearly shortest job first
_MIN_SCALING_EXPONENT = 0.05  # speed must rise at least as size to this power
_HORIZON_SECONDS = 400.0  # how long a new size is expected to last
_LEAST_RESIZES = 2  # a resize counts at least twice, because it moves other jobs too
_FIRST_SECONDS = 600.0  # how long a job that gives no total is expected to run, at first
_PROBE_COSTS = 40  # a smaller size is tried only while the time left is this many resizes


@cache
def _size_steps(per_node: int) -> list[int]:
    """Returns the sizes that are considered: parts of a node, and then whole nodes."""
    counts = {*range(1, 4), *(quarter << power for quarter in (4, 5, 6, 7) for power in range(20))}
    return sorted({n for n in counts if n < per_node} | {n * per_node for n in counts})


class Utility(Protocol):
    def of(self, size: int) -> float: ...

    def step(self, size: int, most: int) -> tuple[float, int] | None:
        """Returns the best gain for each added replica, and the size that gives it."""


class Fulfilment:
    """EDL's rule: the next replica goes to the job that is nearest to its minimum."""

    def __init__(self, least: int, most: int) -> None:
        self._least, self._range = least, most - least

    def of(self, size: int) -> float:
        above = size - self._least
        return above - above * (above - 1) / (2 * self._range)

    def step(self, size: int, most: int) -> tuple[float, int] | None:
        return (1 - (size - self._least) / self._range, size + 1) if size < most else None


@dataclass(eq=False)
class Completion:
    """The utility of a size is its speed-up, with more weight for a job with little work left."""

    plan: RolePlan
    curve: Curve
    left: float  # see `work_left`
    steady: int  # the size that would cost no resize, or 0
    unchanged: float  # for how many seconds it has had that size
    cost: float  # of a resize, in seconds
    per_node: int  # replicas
    weight: float  # of one replica: its largest share of any resource

    def __post_init__(self) -> None:
        work = (self.left / self.curve.unit + self.cost) * self.weight + 1e-9
        self._scale = math.pow(work, 1 - _SHORT_JOB_BIAS)
        self._horizon = max(_HORIZON_SECONDS, self.unchanged)
        self._known: dict[int, float] = {}
        steps, plan = _size_steps(self.per_node), self.plan
        self._sizes = steps[bisect_right(steps, plan.least) : bisect_left(steps, plan.desired)]
        if self.steady and self.steady not in self._sizes:
            insort(self._sizes, self.steady)

    def is_long(self, size: int) -> bool:
        """Returns whether the job will run long enough to repay the cost of an experiment."""
        return self.left / self.curve.at(size) > _PROBE_COSTS * self.cost

    def of(self, size: int) -> float:
        if (utility := self._known.get(size)) is None:
            seconds, cost = self.left / self.curve.at(size) + 1e-9, self.cost
            if size != self.steady:
                seconds += cost * max(seconds / self._horizon, _LEAST_RESIZES)
            utility = self._scale / ((seconds + cost) * size**_MIN_SCALING_EXPONENT)
            self._known[size] = utility
        return utility

    def step(self, size: int, most: int) -> tuple[float, int] | None:
        if size >= most:
            return None
        sizes, here, best = self._sizes, self.of(size), (0.0, size)
        for each in (*sizes[bisect_right(sizes, size) : bisect_left(sizes, most)], most):
            if (gain := (self.of(each) - here) / (each - size)) > best[0]:
                best = gain, each
        return best if best[0] else None


def work_left(claim: Claim, curve: Curve, least: int, rates: Rates, now: float) -> float:
    """Returns the job's remaining work, in the units of the curve."""
    progress = claim.progress
    if progress and progress.total and rates and progress.step <= progress.total:
        trained = now - claim.training_since if claim.training_since is not None else 0
        # A total that would have been reached by now is only an epoch's.
        if trained * rate_of(progress) < 2:
            return 1 - progress.step / progress.total
    # A job that has run for long is likely to run for as long again.
    age = now - claim.grant.admitted if claim.grant.admitted is not None else 0
    doublings = math.ceil(math.log2(1 + 4 * max(age, 0) / _FIRST_SECONDS))
    return curve.at(least) * _FIRST_SECONDS * math.exp2(doublings)
