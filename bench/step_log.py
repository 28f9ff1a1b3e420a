"""Writes and reads steps.log, which has a line "time pid rank world step" for each rank's step."""

import itertools
import os
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PACE_STEPS = 10
_PAUSE_STEPS = 2  # the step under way may still finish, so a pause can lie in the next step
_KILL_STEPS = 3  # a void step logs the number of the step that it fails to make, at most the second
STEPS_AFTER_PAUSE = _KILL_STEPS + PACE_STEPS


class Step(NamedTuple):
    time: float
    pid: int
    rank: int
    world: int
    number: int


class Pause(NamedTuple):
    """The time that an event has cost, and the seconds of a step before and after the event."""

    seconds: float
    pace_before: float
    pace_after: float


def append(folder: Path, rank: int, world: int, number: int) -> None:
    with (folder / "steps.log").open("a") as log:
        log.write(f"{time.time():.4f} {os.getpid()} {rank} {world} {number}\n")


class Reader:
    """Reads each whole line once."""

    def __init__(self, folder: Path) -> None:
        self._path, self._offset = folder / "steps.log", 0

    def new_steps(self) -> list[Step]:
        text = self._path.read_bytes()[self._offset :] if self._path.exists() else b""
        self._offset += text.rfind(b"\n") + 1
        rows = map(bytes.split, text.split(b"\n")[:-1])
        return sorted(Step(float(when), *map(int, rest)) for when, *rest in rows)


def progress(steps: Iterable[Step]) -> list[float]:
    """Returns the times at which the job got a step further. A repeated step does not."""
    times, furthest = [], 0
    for step in steps:
        if step.number > furthest:
            times.append(step.time)
            furthest = step.number
    return times


def pace(times: Iterable[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def pause_at_kill(steps: Iterable[Step], killed: float) -> Pause:
    """Returns the time until the job is three steps further, less three steps at the later pace."""
    return _pause(progress(steps), killed, 0, _KILL_STEPS)


def pause_at_change(steps: Iterable[Step], first: Step) -> Pause:
    """Returns the pause around a join or a resize. `first` is the first line of the new group."""
    times = progress(steps)
    pace_after = pace([each for each in times if each >= first.time][:PACE_STEPS])
    # The new group cannot have made a step that ended more than half a step before its first line.
    # The old group's last steps are included, because a rank may wait inside their commits.
    return _pause(times, first.time - pace_after / 2, _PAUSE_STEPS, _PAUSE_STEPS)


def _pause(times: list[float], moment: float, steps_before: int, steps_after: int) -> Pause:
    last = sum(each <= moment for each in times) - 1
    begin, end = last - steps_before, last + steps_after
    before = pace(times[: begin + 1][-PACE_STEPS - 1 :])
    after = pace(times[end : end + PACE_STEPS + 1])
    expected = steps_before * before + steps_after * after
    return Pause(times[end] - times[begin] - expected, before, after)
