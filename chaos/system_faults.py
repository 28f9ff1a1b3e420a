"""System faults: each one affects all jobs at once, and must cost them nothing.

Each is a generator. The part before its first `yield` runs before the job faults, the part before
its second `yield` runs during them, and the rest runs when the jobs are stable again.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import psutil

from chaos import processes
from chaos.backend import Backend
from chaos.disk import DiskFiller
from chaos.results import Results
from chaos.waiting import until
from chaos.wrapper import FAILPOINTS

SystemFault = Callable[[Backend, Results, Random], Iterator[None]]
_CLOCK_STEPS = (2, 20, 600, 3600, 86400)


def _controller(backend: Backend) -> psutil.Process:
    return until(backend.wrapper.controller, "a wrapped controller to send orders")


def _random_delay(rng: Random) -> None:
    time.sleep(rng.uniform(0, 1))


def kill_controller(backend: Backend, results: Results, rng: Random) -> Iterator[None]:
    yield
    _random_delay(rng)
    controller = _controller(backend)
    with backend.wrapper.restart_blocked():
        processes.end(controller)
        results.count_fault("kill the controller")
        time.sleep(rng.choice([0, 0, 1, 3]))
    yield


def pause_controller(
    backend: Backend, results: Results, rng: Random, seconds: float = 3
) -> Iterator[None]:
    yield
    _random_delay(rng)
    with processes.frozen(_controller(backend)):
        results.count_fault(f"stop the controller for up to {seconds} s")
        time.sleep(rng.uniform(0.7, 1) * seconds)
    yield


def kill_at_failpoint(
    point: str, backend: Backend, results: Results, rng: Random
) -> Iterator[None]:
    backend.wrapper.set_failpoint(
        point, passes=rng.randrange(2 if point == "between-actions" else 6)
    )
    yield
    yield
    if backend.wrapper.clear_failpoint(point):
        results.count_fault(f"kill the controller {point.replace('-', ' ')}")


def fill_disk(backend: Backend, results: Results, rng: Random) -> Iterator[None]:
    filler = DiskFiller(backend.disk)
    if rng.random() < 0.5:
        filler.fill()
    yield
    _random_delay(rng)
    try:
        filler.fill()
        results.count_fault("fill the disk")
        for _ in range(rng.randrange(20, 60)):
            time.sleep(0.05)
            filler.fill()  # whatever was removed meanwhile has made room
    finally:
        filler.remove()
    yield


def step_clock(sign: int, backend: Backend, results: Results, rng: Random) -> Iterator[None]:
    yield
    _random_delay(rng)
    backend.wrapper.step_clock(seconds := sign * rng.choice(_CLOCK_STEPS))
    results.write("", f"the clock is stepped by {seconds} s")
    yield
    if backend.wrapper.has_read_clock():
        results.count_fault(f"step the clock {'forward' if sign > 0 else 'back'}")


QUICK_FAULTS: list[SystemFault] = [
    kill_controller,
    pause_controller,
    fill_disk,
    *(partial(kill_at_failpoint, point) for point in FAILPOINTS),
    *(partial(step_clock, sign) for sign in (1, -1)),
]
# For longer than a Lease lasts, and than a supervisor is given to stop its ranks after a failure.
LONG_PAUSE: SystemFault = partial(pause_controller, seconds=18)
