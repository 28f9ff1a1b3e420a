"""Collects the steps that supervisors report, and adds them to the status at a limited rate."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from pydantic import ConfigDict, TypeAdapter, ValidationError

from paceline.api.reports import LAST_TIME
from paceline.api.status import Slot, Status
from paceline.controller.backend import Records
from paceline.controller.recorders.base import Recorder, Sender, StatusChange
from paceline.json_types import Json
from paceline.protocol.progress import MAX_STEP, RankProgress, ReplicaProgress
from paceline.records.progress import measure

_PROGRESS = TypeAdapter(
    tuple[ReplicaProgress], config=ConfigDict(allow_inf_nan=False, defer_build=True)
)


def _is_valid(trace: RankProgress) -> bool:
    count = trace.count
    numbers = count.step, count.total, count.epoch, count.epochs, count.epoch_steps
    numbers_too = [trace.rank, trace.first_step, trace.stride, trace.resumed, trace.first_epoch]
    numbers_too += [count.weight, trace.not_finite[0] if trace.not_finite else 0]
    return all(0 <= (number or 0) <= MAX_STEP for number in (*numbers, *numbers_too)) and all(
        0 < each < LAST_TIME for each in (trace.time, trace.first_time)
    )


class ProgressRecorder(Recorder):
    def __init__(self, records: Records, enqueue: Callable[[], None]) -> None:
        self._records, self._enqueue = records, enqueue
        self._round = 0  # the latest round that has had steps
        self._by_slot: dict[Slot, ReplicaProgress] = {}
        self._is_stored = True  # whether the status has all reported steps
        self._due = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def on_message(self, sender: Sender, message: Json) -> None:
        if "progress" not in message:
            return
        # Invalid progress is ignored, because a dropped connection would delay the orders.
        with contextlib.suppress(ValidationError):
            (progress,) = _PROGRESS.validate_python([message["progress"]])
            if progress.round >= self._round and all(map(_is_valid, progress.traces)):
                self._note(sender.slot, progress)

    def before_decision(self, status: Status) -> Status:
        if self._round > status.round:
            self._round, self._by_slot = status.round, {}
        if self._is_stored:
            return status
        return replace(status, progress=measure(status, self._by_slot))

    def before_store(self, change: StatusChange) -> Status:
        """Keeps the old status if only the progress has changed, until a write is due."""
        before, status = change.before, change.status
        if status.progress is before.progress or time.monotonic() >= self._due:
            return status
        return before if replace(status, progress=before.progress) == before else status

    def after_store(self, change: StatusChange) -> None:
        if change.status.progress != change.before.progress:
            self._due = time.monotonic() + self._records.seconds_between_writes
        if not self._is_stored:
            self._is_stored = measure(change.status, self._by_slot) == change.status.progress
            self.close()
        if not self._is_stored:
            self._request_write()
        elif change.status.final and not change.status.replicas:
            self._by_slot = {}

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _note(self, slot: Slot, progress: ReplicaProgress) -> None:
        if progress.round > self._round:
            self._round, self._by_slot, self._due = progress.round, {}, -math.inf
            self.close()
        self._by_slot[slot], self._is_stored = progress, False
        self._request_write()

    def _request_write(self) -> None:
        if self._timer is None:
            delay = max(self._due - time.monotonic(), 0) + 0.001
            self._timer = asyncio.get_running_loop().call_later(delay, self._enqueue)
