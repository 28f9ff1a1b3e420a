"""Decides when the ranks synchronize, and whether they then stop or save.

Every interval is computed from a measured cost.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from .. import sigterm
from ..peers import Peers

# Ranks synchronize this often, unless that would take more than this share of their time. The
# share is computed from the quickest exchange. A usual exchange takes a few times as long.
_SYNC_SECONDS, _SYNC_SHARE, _MAX_SYNC_SECONDS = 0.25, 1 / 200, 2.0
_MAX_STRIDE = 64  # steps may suddenly get much slower, and a stop must still be noticed
_STALL_SHARE, _WRITING_SHARE = 1 / 50, 1 / 20
_IN_PLACE_FACTOR = 8
_MIN_UPTIME_SECONDS, _MAX_UPTIME_SECONDS = 20.0, 3600.0
_DISK_SECONDS, _DISK_ONLY_SECONDS = 30.0, 5.0  # at least, with snapshots and without


class Decision(NamedTuple):
    """What to do after this step. It is the same on every rank."""

    stop: bool
    snapshot: bool
    checkpoint: bool
    writing: bool  # some rank is still writing the last checkpoint
    must_wait: bool  # some rank is at a point from which a run does not resume exactly
    version: int = 0  # the newest version of the membership that some rank has seen


def snapshot_interval(stall: float, uptime: float) -> float:
    """Returns Young's optimal interval, taking the round's age as the time between failures."""
    expected = min(max(uptime, _MIN_UPTIME_SECONDS), _MAX_UPTIME_SECONDS)
    return max(math.sqrt(2 * stall * expected), stall / _STALL_SHARE)


def checkpoint_interval(stall: float, writing: float) -> float:
    return max(_DISK_SECONDS, stall / _STALL_SHARE, writing / _WRITING_SHARE)


class SaveSchedule:
    """Measures the cost of saves, and tells all ranks when the next save is due."""

    def __init__(self, peers: Peers, every: float | None, *, snapshots: bool = True) -> None:
        if every is not None and not (isinstance(every, (int, float)) and every >= 0):
            raise ValueError(f"every is a number of seconds, and cannot be {every!r}")
        self._peers, self._every, self._has_snapshots = peers, every, snapshots
        self._stalls: list[float] = []
        self._began = self._synced_at = self._snapshot = self._checkpoint = time.monotonic()
        self._latency = math.inf
        self._stride, self._steps = 1, 0
        self._is_requested, self._requested = False, -math.inf
        self.recovers_in_place = False  # so a fault seldom needs a snapshot

    def count_from(self, age: float) -> None:
        """Sets the age of the last checkpoint, so that short rounds still write checkpoints."""
        self._checkpoint = time.monotonic() - age

    def restart(self, *, is_new: bool) -> None:
        """Lets the ranks of a new group count their steps alike. A new rank has saved nothing."""
        self._stride, self._steps, self._synced_at = 1, 0, time.monotonic()
        if is_new:
            self._began = self._snapshot = self._checkpoint = self._synced_at

    def make_due(self) -> None:
        """Makes a snapshot and a checkpoint due."""
        self._snapshot = self._checkpoint = -math.inf

    def request_save(self) -> None:
        """Makes the cheapest kind of save due at this step, unless such saves cost too much."""
        self._is_requested = True

    def is_due(self) -> bool:
        """Counts a step, and returns whether to synchronize. Only a count is equal on all ranks."""
        self._steps += 1
        if self._is_requested:
            return True
        if self._peers.size > 1:
            return self._steps >= self._stride
        is_time = time.monotonic() - self._synced_at >= _SYNC_SECONDS
        return is_time or self._steps >= self._stride or sigterm.is_received()

    def saved(self, stall: float, *, to_disk: bool) -> None:
        self._stalls = [*self._stalls[-2:], stall]
        self._synced_at = self._snapshot = time.monotonic()
        if to_disk:
            self._checkpoint = self._snapshot

    def sync(
        self,
        *,
        writing: bool = False,
        write_seconds: float = 0,
        must_wait: bool = False,
        version: int = 0,
    ) -> Decision:
        now = time.monotonic()
        # The least of a few, since a single slow copy says little about the next.
        costs = [min(self._stalls, default=0.0), write_seconds]
        moments = self._began, self._snapshot, self._checkpoint, self._requested
        ages = [now - since for since in moments]
        step_seconds = (now - self._synced_at) / max(self._steps, 1)
        # The last rank to arrive waits for nothing but the exchange itself.
        mine = [
            sigterm.is_received(),
            writing,
            must_wait,
            version,
            not self.recovers_in_place,
            *costs,
            *ages,
            step_seconds,
            -self._latency,
        ]
        stop, busy, early, newest, needs_snapshots, *times = self._peers.all_max(mine)
        stall, write, uptime, unsaved, unwritten, since_request, step_seconds, quickest = times
        self._synced_at = time.monotonic()
        self._latency = min(self._latency, self._synced_at - now)
        period = min(max(_SYNC_SECONDS, -quickest / _SYNC_SHARE), _MAX_SYNC_SECONDS)
        fitting = int(period / max(step_seconds, 1e-9))
        self._stride, self._steps = max(1, min(fitting, 2 * self._stride, _MAX_STRIDE)), 0
        if self._every is not None:
            every = self._every
        elif self._has_snapshots:
            every = checkpoint_interval(stall, write)
        else:
            every = max(_DISK_ONLY_SECONDS, snapshot_interval(stall, uptime))
        interval = snapshot_interval(stall, uptime) * (1 if needs_snapshots else _IN_PLACE_FACTOR)
        # Rounded to the nearest chance to act.
        snapshot = unsaved + step_seconds * self._stride / 2 >= interval
        if self._is_requested and since_request >= stall / _STALL_SHARE:
            self._requested, snapshot = now, True
            every = every if self._has_snapshots or self._every is not None else 0
        self._is_requested = False
        checkpoint = unwritten >= every and not busy
        return Decision(bool(stop), snapshot, checkpoint, bool(busy), bool(early), int(newest))
