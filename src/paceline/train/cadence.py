"""When the ranks confer, and what they then agree to do. Every interval follows a measured cost."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from . import stopping
from .peers import Peers

# Ranks confer this often, unless that would take more than this share of their time. The share
# is judged by the quickest exchange, and a usual one takes a few times as long.
_CONFER_SECONDS, _CONFER_SHARE, _MAX_CONFER_SECONDS = 0.25, 1 / 200, 2.0
_MAX_STRIDE = 64  # steps may suddenly get much slower, and a stop must still be noticed
_STALL_SHARE, _WRITING_SHARE = 1 / 50, 1 / 20
_MIN_CALM_SECONDS, _MAX_CALM_SECONDS = 20.0, 3600.0
_DISK_SECONDS, _DISK_ONLY_SECONDS = 30.0, 5.0  # at least, with snapshots and without


class Verdict(NamedTuple):
    """The same on every rank."""

    stop: bool
    snapshot: bool
    checkpoint: bool
    writing: bool  # some rank is still writing the last checkpoint
    is_early: bool  # some rank is at a point from which a run does not resume exactly


def snapshot_interval(stall: float, calm: float) -> float:
    """Young's optimum, if the next crash is as far off as this round is old."""
    expected = min(max(calm, _MIN_CALM_SECONDS), _MAX_CALM_SECONDS)
    return max(math.sqrt(2 * stall * expected), stall / _STALL_SHARE)


def checkpoint_interval(stall: float, writing: float) -> float:
    return max(_DISK_SECONDS, stall / _STALL_SHARE, writing / _WRITING_SHARE)


class Cadence:
    def __init__(self, peers: Peers, every: float | None, *, snapshots: bool = True) -> None:
        if every is not None and not (isinstance(every, (int, float)) and every >= 0):
            raise ValueError(f"every is a number of seconds, and cannot be {every!r}")
        self._peers, self._every, self._has_snapshots = peers, every, snapshots
        self._stalls: list[float] = []
        self._began = self._conferred = self._snapshot = self._checkpoint = time.monotonic()
        self._latency = math.inf
        self._stride, self._steps = 1, 0

    def count_from(self, age: float) -> None:
        """The last checkpoint's, or a job whose rounds are all short would never write one."""
        self._checkpoint = time.monotonic() - age

    def hurry(self) -> None:
        """Makes a snapshot and a checkpoint due."""
        self._snapshot = self._checkpoint = -math.inf

    def is_due(self) -> bool:
        """Counts a step. Clocks differ between ranks, so only such a count says when to confer."""
        self._steps += 1
        if self._peers.size > 1:
            return self._steps >= self._stride
        is_time = time.monotonic() - self._conferred >= _CONFER_SECONDS
        return is_time or self._steps >= self._stride or stopping.is_asked()

    def saved(self, stall: float, *, to_disk: bool) -> None:
        self._stalls = [*self._stalls[-2:], stall]
        self._conferred = self._snapshot = time.monotonic()
        if to_disk:
            self._checkpoint = self._snapshot

    def confer(
        self, *, writing: bool = False, write_seconds: float = 0, is_early: bool = False
    ) -> Verdict:
        now = time.monotonic()
        # The least of a few, since a single slow copy says little about the next.
        costs = [min(self._stalls, default=0.0), write_seconds]
        ages = [now - since for since in (self._began, self._snapshot, self._checkpoint)]
        pace = (now - self._conferred) / max(self._steps, 1)
        # The last rank to arrive waits for nothing but the exchange itself.
        mine = [stopping.is_asked(), writing, is_early, *costs, *ages, pace, -self._latency]
        stop, busy, early, *times = self._peers.highest(mine)
        stall, write, calm, unsaved, unwritten, pace, quickest = times
        self._conferred = time.monotonic()
        self._latency = min(self._latency, self._conferred - now)
        period = min(max(_CONFER_SECONDS, -quickest / _CONFER_SHARE), _MAX_CONFER_SECONDS)
        fitting = int(period / max(pace, 1e-9))
        self._stride, self._steps = max(1, min(fitting, 2 * self._stride, _MAX_STRIDE)), 0
        if self._every is not None:
            every = self._every
        elif self._has_snapshots:
            every = checkpoint_interval(stall, write)
        else:
            every = max(_DISK_ONLY_SECONDS, snapshot_interval(stall, calm))
        # Rounded to the nearest chance to act.
        snapshot = unsaved + pace * self._stride / 2 >= snapshot_interval(stall, calm)
        return Verdict(
            bool(stop), snapshot, unwritten >= every and not busy, bool(busy), bool(early)
        )
