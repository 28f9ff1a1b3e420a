"""Finds the ranks that are steadily slower than their peers."""

from collections.abc import Iterator
from statistics import median, median_low

from paceline.api.status import Slot, Straggler, slot_name
from paceline.protocol.progress import RankProgress

_SLOWDOWN = 1.3
_LEAST_SHARE = 0.1  # of a step's time, that a rank must cost its peers
_LAG_SECONDS = 2.0  # by which the reports of two replicas may differ in age
_MOST_NAMED = 3


def stragglers(traces: list[tuple[Slot, RankProgress]]) -> tuple[Straggler, ...]:
    """Returns the stragglers, slowest first. Each rank is compared within its role.

    The usual time is the lower median, so that one of two ranks can be a straggler.
    """
    found: list[Straggler] = []
    for role in sorted({slot[0] for slot, _ in traces}):
        peers = [each for each in traces if each[0][0] == role]
        found += [*_by_own_work(peers)] or [*_by_steps(peers)]
    return tuple(sorted(found, key=lambda each: -each.slowdown)[:_MOST_NAMED])


def _by_own_work(peers: list[tuple[Slot, RankProgress]]) -> Iterator[Straggler]:
    """For synchronous training, where all steps end together and the slow rank never waits."""
    timed = [(slot, trace, trace.busy) for slot, trace in peers if trace.busy]
    usual = median_low([busy[1] for _, _, busy in timed]) if timed else 0
    for slot, trace, (least, _) in timed if usual > 0 else ():
        step = trace.seconds[0] if trace.seconds else least
        if least > _SLOWDOWN * usual and least - usual > _LEAST_SHARE * step:
            yield _named(slot, trace, least / usual, "for its own part of a step")


def _by_steps(peers: list[tuple[Slot, RankProgress]]) -> Iterator[Straggler]:
    """For asynchronous training, where a slow rank also falls behind in steps."""
    timed = [(slot, trace, trace.seconds) for slot, trace in peers if trace.seconds]
    usual = median_low([seconds[1] for _, _, seconds in timed]) if timed else 0
    if usual <= 0:
        return
    ahead = median(t.count.step for _, t, seconds in timed if seconds[1] <= usual)
    for slot, trace, (least, _) in timed:
        slack = 2 * trace.stride + _LAG_SECONDS / least if least else 0
        if least > _SLOWDOWN * usual and trace.count.step + slack < ahead:
            yield _named(slot, trace, least / usual, "for a step")


def _named(slot: Slot, trace: RankProgress, slowdown: float, what: str) -> Straggler:
    slowdown = round(min(slowdown, 1e6), 1)
    who = slot_name(slot) if trace.rank is None else f"rank {trace.rank} ({slot_name(slot)})"
    message = f"{who} takes {slowdown:g} times as long as its peers {what}"
    return Straggler(*slot, trace.rank, slowdown, message)
