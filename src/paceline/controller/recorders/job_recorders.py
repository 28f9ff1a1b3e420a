"""One job's clerks, as the loops and the endpoints see them."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from paceline.api.status import Status
from paceline.controller.recorders.base import Clerk, Decided, Json, Records, Sender
from paceline.controller.recorders.code import CodeClerk
from paceline.controller.recorders.findings import Findings
from paceline.controller.recorders.history import HistoryClerk
from paceline.controller.recorders.progress import ProgressClerk
from paceline.controller.recorders.shards import ShardClerk
from paceline.controller.supervisors.sessions import Session
from paceline.errors import PacelineError
from paceline.supervisor.protocol import Answer, Question

log = logging.getLogger(__name__)
_MAX_OPEN_QUESTIONS = 20_000

# By the topic of the questions that each gets.
_CLERKS: dict[str, type[Clerk]] = {
    "progress": ProgressClerk,
    "history": HistoryClerk,
    "shards": ShardClerk,
    "why": Findings,
    "code": CodeClerk,
}


class Office:
    def __init__(self, records: Records, touch: Callable[[], None]) -> None:
        self.clerks = {topic: clerk(records, touch) for topic, clerk in _CLERKS.items()}
        self._answering: set[asyncio.Task[None]] = set()
        self._has_complained = False

    def inform(self, status: Status) -> Status:
        for clerk in self.clerks.values():
            status = clerk.inform(status)
        return status

    def amend(self, decided: Decided) -> Status:
        for clerk in self.clerks.values():
            decided = replace(decided, status=clerk.amend(decided))
        return decided.status

    def follow(self, decided: Decided) -> None:
        for clerk in self.clerks.values():
            clerk.follow(decided)

    def hear(self, sender: Sender, message: Json, session: Session) -> None:
        for clerk in self.clerks.values():
            clerk.hear(sender, message)
        if question := message.get("question"):
            if len(self._answering) >= _MAX_OPEN_QUESTIONS:
                raise ValueError("too many questions")
            task = asyncio.create_task(self._answer(sender, question, session))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    def close(self) -> None:
        for task in self._answering:
            task.cancel()
        for clerk in self.clerks.values():
            clerk.close()

    async def _answer(self, sender: Sender, question: Question, session: Session) -> None:
        answer = Answer(id=question["id"])
        try:
            answer["body"] = await self.clerks[question["topic"]].answer(sender, question)
        except PacelineError as error:
            answer["error"] = str(error)
        except Exception as error:
            if not self._has_complained:  # once, or a script could fill the log
                log.warning("cannot answer a question: %s", type(error).__name__)
            self._has_complained = True
            answer["error"] = "the controller does not understand this question; is it older?"
        session.send({"answer": answer})
