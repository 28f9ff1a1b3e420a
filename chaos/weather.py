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
from chaos.disk import Ballast
from chaos.rig import POINTS
from chaos.site import Site
from chaos.tally import Tally
from chaos.waiting import until

Weather = Callable[[Site, Tally, Random], Iterator[None]]
_CLOCK_STEPS = (2, 20, 600, 3600, 86400)


def _controller(site: Site) -> psutil.Process:
    return until(site.rig.controller, "a wrapped controller to send orders")


def _at_some_moment(dice: Random) -> None:
    time.sleep(dice.uniform(0, 1))


def kill_controller(site: Site, tally: Tally, dice: Random) -> Iterator[None]:
    yield
    _at_some_moment(dice)
    controller = _controller(site)
    with site.rig.no_successor():
        processes.end(controller)
        tally.landed("kill the controller")
        time.sleep(dice.choice([0, 0, 1, 3]))
    yield


def pause_controller(site: Site, tally: Tally, dice: Random, seconds: float = 3) -> Iterator[None]:
    yield
    _at_some_moment(dice)
    with processes.frozen(_controller(site)):
        tally.landed(f"stop the controller for up to {seconds} s")
        time.sleep(dice.uniform(0.7, 1) * seconds)
    yield


def trap_controller(point: str, site: Site, tally: Tally, dice: Random) -> Iterator[None]:
    site.rig.set_trap(point, passes=dice.randrange(2 if point == "amid-actions" else 6))
    yield
    yield
    if site.rig.clear_trap(point):
        tally.landed(f"kill the controller {point.replace('-', ' ')}")


def fill_disk(site: Site, tally: Tally, dice: Random) -> Iterator[None]:
    ballast = Ballast(site.disk)
    if dice.random() < 0.5:
        ballast.top_up()
    yield
    _at_some_moment(dice)
    try:
        ballast.top_up()
        tally.landed("fill the disk")
        for _ in range(dice.randrange(20, 60)):
            time.sleep(0.05)
            ballast.top_up()  # whatever was removed meanwhile has made room
    finally:
        ballast.drop()
    yield


def step_clock(sign: int, site: Site, tally: Tally, dice: Random) -> Iterator[None]:
    yield
    _at_some_moment(dice)
    site.rig.step_clock(seconds := sign * dice.choice(_CLOCK_STEPS))
    tally.write("", f"the clock is stepped by {seconds} s")
    yield
    if site.rig.has_read_clock():
        tally.landed(f"step the clock {'forward' if sign > 0 else 'back'}")


DECK: list[Weather] = [
    kill_controller,
    pause_controller,
    fill_disk,
    *(partial(trap_controller, point) for point in POINTS),
    *(partial(step_clock, sign) for sign in (1, -1)),
]
# For longer than a Lease lasts, and than a supervisor is given to stop its ranks after a failure.
LONG_PAUSE: Weather = partial(pause_controller, seconds=18)
