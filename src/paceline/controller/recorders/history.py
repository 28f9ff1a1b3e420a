"""Keeps a job's history. Statuses are queued, and added to the record a moment later."""

import asyncio
import contextlib
import logging
from collections import deque
from dataclasses import replace

from pydantic import ValidationError

from paceline.api.history import RECORD, VERSION, History
from paceline.api.status import Status
from paceline.controller.backend import Records
from paceline.controller.recorders.base import Recorder, StatusChange
from paceline.errors import PacelineError
from paceline.records.history import update_history

log = logging.getLogger(__name__)
_BACKLOG = 512
_LONGEST_PAUSE_SECONDS = 60.0


def _stable_part(history: History | None) -> object:
    """Returns the history without the open round's latest step, which is in the status."""
    if history is None or not history.rounds or history.rounds[-1].end is not None:
        return history
    latest = replace(history.rounds[-1], last_step=None, last_time=None, stride=None)
    return replace(history, rounds=(*history.rounds[:-1], latest), rate=None)


class HistoryRecorder(Recorder):
    def __init__(self, records: Records) -> None:
        self._records = records
        self._name = ""  # of the job, after its first decision
        self._waiting: deque[Status] = deque(maxlen=_BACKLOG)
        self._history: History | None = None
        self._saved: object = None
        self._is_newer_format = False
        self._has_ended = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    def after_store(self, change: StatusChange) -> None:
        before, status = change.before, change.status
        if before.final or self._is_newer_format or change.plan.requests.delete:
            return
        if not self._name and before.conditions:
            self._waiting.append(before)
        self._name = change.job.name
        if status != before:
            self._waiting.append(status)
        if status.final:
            self._has_ended.set()
        if self._waiting and (self._writer is None or self._writer.done()):
            self._writer = asyncio.create_task(self._write())

    def latest(self) -> History | None:
        history = self._history
        for waiting in self._waiting:
            history = update_history(history, waiting)
        return history

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()

    async def _write(self) -> None:
        usual = pause = self._records.seconds_between_writes / 10
        while self._waiting or _stable_part(self._history) != self._saved:
            if pause > usual:
                await asyncio.sleep(pause)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_ended.wait(), usual)
            try:
                await self._catch_up()
                pause = usual
            except PacelineError as error:
                if pause == usual:
                    log.warning("%s: cannot store its history: %s", self._name, error)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if self._has_ended.is_set():
            self._history = self._saved = None

    async def _catch_up(self) -> None:
        if self._history is None and (record := await self._records.load(RECORD)):
            if record.get("version") != VERSION:  # from a newer Paceline, which may return
                self._is_newer_format = True
                return self._waiting.clear()
            with contextlib.suppress(ValidationError):
                self._history = History.load(record)
                self._saved = _stable_part(self._history)
        while self._waiting:
            self._history = update_history(self._history, self._waiting.popleft())
        if (history := self._history) and (stable := _stable_part(history)) != self._saved:
            await self._records.save(RECORD, history.dump())
            self._saved = stable
        return None
