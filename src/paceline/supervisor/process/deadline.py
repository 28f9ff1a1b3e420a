"""Decides when the grace period of a stop is over.

After a failure the grace period is short, so that the job recovers quickly. But a process that
outlives SIGTERM has a handler, which may save its work. It gets 30 s, as it does under torchrun.
"""

import asyncio
from collections.abc import Callable

from .children import Children

_CHECKS, _CHECK_SECONDS = 120, 0.25


class Deadline:
    """Calls `expire` after the grace period. After a failure, it first waits while `is_busy`."""

    def __init__(
        self, children: Children, is_busy: Callable[[], bool], expire: Callable[[], None]
    ) -> None:
        self._children, self._is_busy, self._expire = children, is_busy, expire
        self._end = float("inf")

    def shorten(self, grace: float) -> None:
        loop = asyncio.get_running_loop()
        if not grace or loop.time() + grace < self._end:
            self._end = loop.time() + grace
            is_failure = 0 < grace < 1  # a job's own grace period has whole seconds
            loop.call_later(grace, self._check, _CHECKS if is_failure else 0, 0)

    def _check(self, checks: int, spare: int) -> None:
        """`spare` checks may find nothing, because a save can be between two files."""
        if is_busy := bool(checks) and self._is_busy():
            self._children.on_saving()
        if is_busy or (checks and spare):
            left = checks - 1, 2 if is_busy else spare - 1
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check, *left)
        else:
            self._expire()
