"""Calls all recorders of one job, for the reconciler and for the supervisor server."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from paceline.api.status import Status
from paceline.controller.backend import Records
from paceline.controller.recorders.base import Recorder, Sender, StatusChange
from paceline.controller.recorders.caches import CacheBudget, CacheRecorder
from paceline.controller.recorders.code import CodeRecorder
from paceline.controller.recorders.findings import FindingsRecorder
from paceline.controller.recorders.history import HistoryRecorder
from paceline.controller.recorders.progress import ProgressRecorder
from paceline.controller.recorders.shards import ShardRecorder
from paceline.controller.supervisors.sessions import Session
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.protocol import caches
from paceline.protocol.messages import RankRequest, RankResponse

log = logging.getLogger(__name__)
_MAX_OPEN_QUESTIONS = 20_000


class JobRecorders:
    def __init__(self, records: Records, enqueue: Callable[[], None], budget: CacheBudget) -> None:
        self.history = HistoryRecorder(records)
        # By the topic of the questions that each recorder answers.
        self.by_topic: dict[str, Recorder] = {
            "progress": ProgressRecorder(records, enqueue),
            "history": self.history,
            "shards": ShardRecorder(records, enqueue),
            "why": FindingsRecorder(records),
            "code": CodeRecorder(records),
            caches.TOPIC: CacheRecorder(budget),
        }
        self._answering: set[asyncio.Task[None]] = set()
        self._has_warned = False

    def before_decision(self, status: Status) -> Status:
        for recorder in self.by_topic.values():
            status = recorder.before_decision(status)
        return status

    def before_store(self, change: StatusChange) -> Status:
        for recorder in self.by_topic.values():
            change = replace(change, status=recorder.before_store(change))
        return change.status

    def after_store(self, change: StatusChange) -> None:
        for recorder in self.by_topic.values():
            recorder.after_store(change)

    def on_message(self, sender: Sender, message: Json, session: Session) -> None:
        for recorder in self.by_topic.values():
            recorder.on_message(sender, message)
        if question := message.get("question"):
            if len(self._answering) >= _MAX_OPEN_QUESTIONS:
                raise ValueError("too many questions")
            task = asyncio.create_task(self._answer(sender, question, session))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    def close(self) -> None:
        for task in self._answering:
            task.cancel()
        for recorder in self.by_topic.values():
            recorder.close()

    async def _answer(self, sender: Sender, question: RankRequest, session: Session) -> None:
        answer = RankResponse(id=question["id"])
        try:
            answer["body"] = await self.by_topic[question["topic"]].answer(sender, question)
        except PacelineError as error:
            answer["error"] = str(error)
        except Exception as error:
            if not self._has_warned:  # once, or a script could fill the log
                log.warning("cannot answer a question: %s", type(error).__name__)
            self._has_warned = True
            answer["error"] = "the controller does not understand this question"
        session.send({"answer": answer})
