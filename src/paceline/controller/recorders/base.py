"""The base class of recorders, which keep what does not fit in a job's status.

A recorder has one subject. It is told of each decision and each message, keeps a record, and may
answer the ranks. A recorder must never delay a decision.
"""

import math
from dataclasses import dataclass
from typing import Any

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.status import Slot, Status
from paceline.json_types import Json
from paceline.lifecycle.inputs import Replica
from paceline.protocol.messages import RankRequest


@dataclass(frozen=True)
class Sender:
    slot: Slot
    incarnation: int


@dataclass(frozen=True)
class StatusChange:
    """The status before and after one decision, and what the decision was made from."""

    job: Job
    plan: Plan
    before: Status
    status: Status
    replicas: list[Replica]
    now: float
    created: float = math.inf  # when the job was submitted


class Recorder:
    """Some recorders get an `enqueue` function, which asks for a reconcile of their job."""

    def before_decision(self, status: Status) -> Status:
        """Adds the recorder's part to a status from which a decision is about to be made."""
        return status

    def before_store(self, change: StatusChange) -> Status:
        """Adds the recorder's part to a status that is about to be stored."""
        return change.status

    def after_store(self, change: StatusChange) -> None:
        """Takes a status that has been stored, after the orders have been sent."""

    def on_message(self, sender: Sender, message: Json) -> None:
        """Takes each message from the job's supervisors."""

    async def answer(self, sender: Sender, question: RankRequest) -> Any:
        """Answers a rank's question. The text of a PacelineError reaches the script."""
        raise LookupError(question["topic"])

    def close(self) -> None:
        """Stops the recorder's work, because the job has been deleted."""
