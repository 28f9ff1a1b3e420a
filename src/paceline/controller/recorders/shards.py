"""Serves a job's shard queues. No trainer is told anything that has not been stored."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from pydantic import ValidationError

from paceline.api.status import Phase, Status
from paceline.controller.backend import Records
from paceline.controller.recorders.base import Recorder, Sender, StatusChange
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.protocol.messages import RankRequest
from paceline.records.shard_queue import TrainerId
from paceline.records.shards import Request, ShardQueues, shortfall

_RECORD = "shards"
_WRITE_SECONDS = 0.05  # the shortest interval; the changes in one interval share a write


class _RecordUnavailable(Exception):
    """The record cannot be read or written just now."""


class ShardRecorder(Recorder):
    def __init__(self, records: Records, enqueue: Callable[[], None]) -> None:
        self._records, self._enqueue = records, enqueue
        self._queues: ShardQueues | None = None  # read when it is first asked for
        self._latest: StatusChange | None = None
        self._lock = asyncio.Lock()
        self._stored, self._stored_at = 0, 0.0
        self._status_timer: asyncio.TimerHandle | None = None
        self._status_due = False

    def before_store(self, change: StatusChange) -> Status:
        status, changed = change.status, change.status != change.before
        if self._queues and self._queues.queues and (self._status_due or changed):
            status, self._status_due = replace(status, shards=self._queues.summary()), False
        if status.shards and status.phase == Phase.SUCCEEDED and not change.before.final:
            status = replace(status, message=status.message + shortfall(status.shards))
        return status

    def after_store(self, change: StatusChange) -> None:
        self._latest = change
        if self._queues:
            self._queues.release_departed(change.job, change.status)
            self._publish(self._queues)

    async def answer(self, sender: Sender, question: RankRequest) -> Json:
        request = _read(question)
        turn, rank = question.get("turn", 0), max(min(question["rank"], 2**31), -1)
        trainer = TrainerId(*sender.slot, question["round"], turn, rank)
        if self._latest is None:
            return {}
        try:
            queues = self._queues or await self._load()
            job, status = self._latest.job, self._latest.status
            answer = queues.answer(job, status, trainer, request, time.monotonic())
            await self._store(queues)
        except _RecordUnavailable as error:
            return {"trouble": str(error)}
        # The job may end as soon as its trainers hear this, so its status must not be behind.
        if not self._publish(queues, at_once="over" in answer):
            answer.pop("over", None)
        return answer

    def close(self) -> None:
        if self._status_timer:
            self._status_timer.cancel()

    async def _load(self) -> ShardQueues:
        async with self._lock:
            if self._queues:
                return self._queues
            try:
                stored = await self._records.load(_RECORD)
            except PacelineError as error:
                raise _RecordUnavailable(error) from None
            try:
                queues = self._queues = ShardQueues.load(stored or {}, time.monotonic())
            except ValidationError:
                problem = "is from a newer Paceline, or was edited; it is left as it is"
                raise PacelineError(f"the record of the job's shards {problem}") from None
            assert self._latest
            self._stored = queues.changes
            queues.release_departed(self._latest.job, self._latest.status)
            return queues

    async def _store(self, queues: ShardQueues) -> None:
        needed = queues.changes
        if needed <= self._stored:
            return
        async with self._lock:
            if queues is not self._queues:
                raise _RecordUnavailable("the last write has failed")
            if needed <= self._stored:
                return
            await asyncio.sleep(self._stored_at + _WRITE_SECONDS - time.monotonic())
            changes, self._stored_at = queues.changes, time.monotonic()
            try:
                await self._records.save(_RECORD, queues.dump())
            except PacelineError as error:
                # Nobody has been told of these changes, and another leader may have made others.
                self._queues = None
                raise _RecordUnavailable(error) from None
            self._stored = changes

    def _publish(self, queues: ShardQueues, *, at_once: bool = False) -> bool:
        """Returns whether the stored status is up to date, and asks for a write if it is not."""
        assert self._latest
        if queues.summary() == (self._latest.status.shards or {}):
            return True
        if at_once:
            self._update_status()
        elif not self._status_timer:
            delay = self._records.seconds_between_writes
            self._status_timer = asyncio.get_running_loop().call_later(delay, self._update_status)
        return False

    def _update_status(self) -> None:
        self.close()
        self._status_timer, self._status_due = None, True
        self._enqueue()


def _read(question: RankRequest) -> Request:
    try:
        return Request.model_validate(question["body"])
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "the question"
        raise PacelineError(f"the shard queue cannot take {field}: {first['msg']}") from None
