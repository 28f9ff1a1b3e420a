"""Waits for conditions, always with a time limit."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")
# Far beyond the longest timeout or back-off of Paceline's, so that a busy machine is not "stuck".
TIMEOUT_SECONDS = 150.0


class Stuck(Exception):
    pass


def until(condition: Callable[[], T | None], what: str, seconds: float = TIMEOUT_SECONDS) -> T:
    """Returns the condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise Stuck(f"waited {seconds:.0f} s for {what}")
        time.sleep(min(0.01 + waited / 20, 0.25))
    return value


def in_background(call: Callable[[], T]) -> Future[T]:
    """Makes a call in a thread that the end of this process does not wait for."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


def call_with_timeout(call: Callable[[], T], what: str) -> T:
    """Makes a call with a time limit, and abandons the call if it does not return."""
    if not wait([outcome := in_background(call)], TIMEOUT_SECONDS).done:
        raise Stuck(f"waited {TIMEOUT_SECONDS:.0f} s for {what}")
    return outcome.result()


def find_leaks(look: Callable[[], list[str]], seconds: float = 60) -> list[str]:
    """Returns the items that still exist after `seconds`. Only those are leaks."""
    try:
        until(lambda: not look(), "", seconds)
    except Stuck:
        return look()
    return []
