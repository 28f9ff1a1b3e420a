"""Decides whether a restarted rank resumed from a state that it had before. Pure.

The steps are those that the supervisor's `drill_probe.py` prints. The first state after a restart
is compared with the earlier states, and no later one, so a script need not be deterministic.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from paceline.client.drill.trials import Comparison
from paceline.json_types import Json

# Enough for a checkpoint in bfloat16.
_EXACT, _ROUNDED = 1e-6, 1e-2
_UNSEEN_STEPS = 20  # whose lines may be lost with a pod
_RATE_STEPS, _RATE_TOLERANCE = 3, 1e-3
BATCHES, _LEAST_BATCHES = 12, 3  # in a row, which are compared
_EMPTY_OPTIMIZER = "its optimizer has lost its state"


def compare_states(earlier: Sequence[Json], new: Sequence[Json]) -> tuple[Comparison, int]:
    """Also returns how many of the `earlier` steps the `new` steps build on."""
    first, is_resized = new[0], new[0]["ranks"] != earlier[-1]["ranks"]
    if is_resized and (first["sharded"] or first["rank"]):
        return Comparison(), 0
    # Each state with the number of steps before it. A script may change weights between steps.
    states = [(at, step["before"]) for at, step in enumerate(earlier)]
    states += [(at + 1, step["after"]) for at, step in enumerate(earlier)]
    weights = first["before"]["weights"]
    if not all(map(math.isfinite, weights)):
        return Comparison(), 0
    same = [each for each in states if _near(weights, each[1]["weights"], _EXACT)]
    if same and not any(at for at, _ in same):
        return Comparison(lost="its weights are those of the first step again"), 0
    if not same:
        return _compare_inexact(earlier, first["before"], [state for _, state in states])
    # Weights that have stopped changing fit many steps, and any of those may be the right one.
    same.sort(key=lambda each: -each[0])
    for at, state in same:
        if not _fault(earlier, at, state, new, is_resized):
            return Comparison(("weights", "optimizer")), at
    return Comparison(lost=_fault(earlier, *same[0], new, is_resized)), same[0][0]


def _near(values: Sequence[float], others: Sequence[float], tolerance: float) -> bool:
    return len(values) == len(others) and all(
        math.isclose(value, other, rel_tol=tolerance, abs_tol=1e-12)
        for value, other in zip(values, others, strict=True)
    )


def _compare_inexact(
    earlier: Sequence[Json], state: Json, states: Sequence[Json]
) -> tuple[Comparison, int]:
    weights, initial = state["weights"], earlier[0]["before"]["weights"]
    last, recent = earlier[-1]["after"], earlier[-_UNSEEN_STEPS:][0]["before"]
    if not len(weights) == len(initial) == len(last["weights"]):
        return Comparison(), 0
    trained = [at for at, value in enumerate(initial) if last["weights"][at] != value]
    fresh = [at for at in trained if weights[at] == initial[at]]
    seen = [at for at in trained if any(weights[at] == each["weights"][at] for each in states)]
    if fresh or 0 < len(seen) < len(trained):
        is_lost = fresh or not any(_near(weights, each["weights"], _ROUNDED) for each in states)
        if is_lost:
            return Comparison(lost="only some of its weights were restored"), 0
    is_further = len(earlier) > _UNSEEN_STEPS and all(
        abs(now - then) <= abs(then - before) + _ROUNDED * then
        for now, then, before in zip(weights, last["weights"], recent["weights"], strict=True)
    )
    if not (is_further or any(_near(weights, each["weights"], _ROUNDED) for each in states)):
        return Comparison(lost="its weights are not those of any earlier step"), 0
    is_empty = last["moments"] and not state["moments"] and not _renews_optimizer(earlier)
    return Comparison(lost=_EMPTY_OPTIMIZER) if is_empty else Comparison(("weights",)), 0


def _renews_optimizer(steps: Sequence[Json]) -> bool:
    return any(
        step["life"] == later["life"]
        and step["after"]["moments"]
        and not later["before"]["moments"]
        for step, later in pairwise(steps)
    )


def _fault(
    earlier: Sequence[Json], at: int, state: Json, new: Sequence[Json], is_resized: bool
) -> str:
    """What differs, if the new steps follow the first `at` earlier steps and their `state`."""
    moments = new[0]["before"]["moments"]
    if not _near(moments, state["moments"], _ROUNDED) and not _renews_optimizer(earlier):
        return _EMPTY_OPTIMIZER
    if is_resized:  # a script may scale its learning rate, and each rank has other samples
        return ""
    for then, now in zip(earlier[at : at + _RATE_STEPS], new, strict=False):
        if not _near(now["rates"], then["rates"], _RATE_TOLERANCE):
            return f"its learning rate is {now['rates'][0]:g} where it was {then['rates'][0]:g}"
    if _has_lost_position([step["batch"] for step in earlier], at, [step["batch"] for step in new]):
        return "it has lost its position in the data, and repeats the batches of other steps"
    return ""


def _has_lost_position(earlier: list[int | None], at: int, new: list[int | None]) -> bool:
    """Only batches that are known from another place count, since batches may be random."""
    count = min(BATCHES, len(earlier), len(new))
    run = new[:count]
    if count < _LEAST_BATCHES or None in run or len(set(run)) == 1:
        return False
    places = [start for start in range(len(earlier)) if earlier[start : start + count] == run]
    if not places:
        return False
    if at < len(earlier):
        return earlier[at] != new[0]
    # No step was repeated. Data that is not shuffled comes again after the same batch.
    if any(start and earlier[start - 1] == earlier[-1] for start in places):
        return False
    return new[at : at + 1] != new[:1]  # equal if the first epoch has just ended
