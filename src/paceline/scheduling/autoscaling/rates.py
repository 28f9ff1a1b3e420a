"""Learns a job's speed at the sizes that it has had, and estimates its speed at other sizes."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import lru_cache

from paceline.scheduling.model import JobProgress

Rates = dict[str, float]  # by size: the share of the job that is done each second, or else steps

_MAX_SIZES = 12
_MIN_DISTANCE = 0.48  # in doublings; between closer sizes, a slope is mostly noise
_CHANGED, _SIMILAR, _OTHER_UNITS = 1.1, 1.12, 10.0  # ratios of measured to expected rates
# Speed is modelled as size to a power. This is the power if nothing has been measured.
PRIOR = 0.75
# Above the largest size seen, the power is moved toward an optimistic value, so that more is tried.
_OPTIMISTIC, _OPTIMISM = 0.9, 0.3
_DECAY = 0.75  # the power is multiplied by this with each doubling
_CONCAVITY = 0.03  # between two measured sizes, the first replicas help more than the last


def rate_of(progress: JobProgress) -> float:
    """Returns the share of the job per second if its total is known, or else steps per second."""
    rate = progress.rate / progress.total if progress.total else progress.rate
    return rate if 0 < rate < math.inf else 0.0


def learn(rates: Rates, size: int, rate: float, *, first: bool) -> Rates:
    """Adds a measurement. Returns the same object for a small change, because rates are stored.

    The `first` measurement after a resize describes the size. A later change describes the job.
    """
    if rates:
        expected = rates.get(str(size)) or curve_of(rates).at(size)
        ratio = max(rate / expected, expected / rate)
        known = str(size) in rates
        if known and ratio < _CHANGED:
            return rates
        if ratio > _OTHER_UNITS ** (1 if known else 2):  # as when a total becomes known
            rates = {}
        elif known and not first:
            rate = math.sqrt(rate * expected)
            rates = {each: old * rate / expected for each, old in rates.items()}
    rates = rates | {str(size): rate}
    # The smallest size is always kept, or it would be tried again.
    smallest = min(rates, key=int)
    nearest = sorted(rates, key=lambda n: (n != smallest, abs(math.log(int(n) / size))))
    del nearest[_MAX_SIZES:]
    return {each: float(f"{rates[each]:.3g}") for each in sorted(nearest, key=int)}


def inherit(rates: Rates, similar: Iterable[Rates]) -> Rates:
    """Completes a job's only rate with the rates of a similar job that was as fast there."""
    ((size, rate),) = rates.items()
    alike = [
        each for each in similar if size in each and 1 / _SIMILAR < each[size] / rate < _SIMILAR
    ]
    return max(alike, key=len) | rates if alike else rates


def curve_of(rates: Rates, per_node: int = 0) -> "Curve":
    """Returns a cached curve. Rates seldom change, so most passes reuse the last curves."""
    return _curve(tuple(rates.items()), per_node)


@lru_cache(maxsize=4096)
def _curve(rates: tuple[tuple[str, float], ...], per_node: int) -> "Curve":
    return Curve(dict(rates), per_node)


class Curve:
    """A rate for every size. Its points are logarithms, of a size and of a rate."""

    def __init__(self, rates: Mapping[str, float], per_node: int = 0) -> None:
        """Rates that were measured across nodes say little about sizes within one node."""
        within = {size: rate for size, rate in rates.items() if int(size) <= per_node}
        if 0 < len(within) < len(rates) and str(per_node) not in within:
            rates = {**rates, str(per_node): Curve(within).at(per_node)}
        points = sorted((math.log2(int(size)), math.log2(rate)) for size, rate in rates.items())
        self._points = points
        self._known: dict[int, float] = {}
        self.unit = 1.0  # the rate of one replica, judged by the smallest size alone
        if points:
            first, last = points[0], points[-1]
            limit = math.log2(per_node) if within and per_node > 1 else math.inf
            above = [each for each in points if first[0] + _MIN_DISTANCE <= each[0] <= limit]
            below = [each for each in points if each[0] + _MIN_DISTANCE <= last[0]]
            self._low = _power(first, above[0]) if above else PRIOR
            seen = _power(last, below[-1]) if below else _OPTIMISTIC
            self._high = seen + _OPTIMISM * (_OPTIMISTIC - seen)
            self.unit = 2 ** (first[1] - PRIOR * first[0])

    def at(self, size: int) -> float:
        if (rate := self._known.get(size)) is None:
            rate = self._known[size] = 2 ** self._estimate(math.log2(size))
        return rate

    def _estimate(self, x: float) -> float:
        if not (points := self._points):
            return PRIOR * x
        if x <= points[0][0]:
            return points[0][1] - self._low * (points[0][0] - x)
        if x >= points[-1][0]:
            doublings = _DECAY * (1 - math.pow(_DECAY, x - points[-1][0])) / (1 - _DECAY)
            return points[-1][1] + self._high * doublings
        (x0, y0), (x1, y1) = points[(at := bisect_left(points, (x,))) - 1 : at + 1]
        return y0 + (y1 - y0) * (x - x0) / (x1 - x0) + _CONCAVITY * (x - x0) * (x1 - x)


def _power(one: tuple[float, float], other: tuple[float, float]) -> float:
    return min(max((one[1] - other[1]) / (one[0] - other[0]), 0.0), 1.0)
