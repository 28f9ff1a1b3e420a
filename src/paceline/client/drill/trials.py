"""Judges the outcome of one fault from `status.progress` before and after it. Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from paceline.client.base import seconds_of
from paceline.json_types import Json

Outcome = Literal[
    "resumed", "went-on", "started-over", "lost-state", "failed", "unknown", "skipped"
]
FAULTS = ("kill", "freeze", "preempt", "resize")
_MARGIN = 1.25


@dataclass(frozen=True)
class Trial:
    fault: str
    outcome: Outcome
    message: str = ""
    seconds: float | None = None  # without training
    steps_lost: int | None = None
    step_before: int | None = None
    step_after: int | None = None  # the first that was seen
    round: int | None = None  # the new one, if training continued in it
    compared: tuple[str, ...] = ()  # besides the step numbers


@dataclass(frozen=True)
class Comparison:
    """The comparison of the results before and after a restart."""

    compared: tuple[str, ...] = ()
    lost: str = ""  # what shows that a part of the state is gone
    doubt: str = ""


def with_results(trial: Trial, comparison: Comparison) -> Trial:
    """Adds the comparison of results to a trial whose step counter has resumed."""
    if why := comparison.lost or comparison.doubt:
        said = f"it resumed at step {trial.step_after}, but {why}"
        trial = replace(trial, outcome="lost-state" if comparison.lost else "unknown", message=said)
    return replace(trial, compared=comparison.compared)


def judge(fault: str, at: float, origin: Json, before: Json, after: Json) -> Trial:
    """Judges a fault at the time `at` that ended a round. `origin` is from the first round."""
    last, first, stride = before["step"], after["firstStep"], before.get("stride", 1)
    if before.get("epochSteps") and after.get("epochSteps"):
        # At another size an epoch has another number of steps.
        last = last * after["epochSteps"] // before["epochSteps"]
    # A job trains on while it prepares to grow.
    seconds = round(max(seconds_of(after["firstTime"]) - max(at, seconds_of(before["time"])), 0), 2)
    if before.get("epochSteps") and "epoch" not in before:
        why = "its count starts again in each epoch, and it does not print the epoch"
        return Trial(fault, "unknown", why, seconds)
    lost = max(last - after.get("resumedStep", max(first - stride, 0)), 0)
    # Output that is timed, as a bar's is, does not begin at the same step twice.
    slack = min(2 * stride, (last - origin["firstStep"]) // 4)
    is_back = first <= origin["firstStep"] + slack
    if is_back and after.get("resumedStep", 0) <= origin.get("resumedStep", 0):
        said = f"it was at step {last}, and began again at step {first}"
        return Trial(fault, "started-over", said, seconds, lost, last, first)
    said = f"it was at step {last}, and resumed at step {first}"
    return Trial(fault, "resumed", said, seconds, lost, last, first)


def judge_in_round(
    fault: str, origin: Json, before: Json, after: Json, *, has_peers: bool
) -> Trial:
    """Judges a fault after which only one replica restarted. The job's step is the highest step."""
    last, now = before["step"], after["step"]
    # Its first step is not known, so it has to be further than it could have come from the start.
    reach = before.get("rate", math.inf) * (seconds_of(after["time"]) - seconds_of(before["time"]))
    if now < last or not (has_peers or now > origin["firstStep"] + _MARGIN * reach):
        why = f"a replica restarted by itself at step {last}, and was next seen at {now}"
        return Trial(fault, "unknown", why, None, None, last, now)
    return Trial(fault, "went-on", "training continued in the same round", None, None, last, now)


def verdict_of(trials: Sequence[Trial]) -> Literal["safe", "unsafe", "unknown"]:
    outcomes = {trial.outcome for trial in trials} - {"skipped"}
    if outcomes & {"started-over", "lost-state", "failed"}:
        return "unsafe"
    return "safe" if outcomes and "unknown" not in outcomes else "unknown"
