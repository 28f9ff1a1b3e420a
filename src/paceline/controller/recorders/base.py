"""What a controller keeps for a job besides its status. The same on either back end.

A clerk has one subject. It is told of each decision and each message, keeps a record, and may
answer the ranks. Nothing that it does may hold up a decision.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.status import Slot, Status
from paceline.lifecycle.observations import Replica
from paceline.supervisor.protocol import Question

Json = dict[str, Any]


class Records(Protocol):
    """A job's named documents, which last as long as it does. Each has a "version", and a cap."""

    seconds_between_writes: float  # of what changes all the time, to these or to the status

    async def load(self, name: str) -> Json | None: ...

    async def save(self, name: str, body: Json) -> None:
        """Returns once it is stored, or a later one is. Raises PacelineError if it cannot be."""


@dataclass(frozen=True)
class Sender:
    slot: Slot
    incarnation: int


@dataclass(frozen=True)
class Decided:
    job: Job
    plan: Plan
    before: Status
    status: Status
    replicas: list[Replica]
    now: float


class Clerk:
    def __init__(self, records: Records, touch: Callable[[], None]) -> None:
        """`touch` asks for a decision, after which `amend` and `follow` are called."""
        self.records, self.touch = records, touch

    def inform(self, status: Status) -> Status:
        """Adds its part to a status from which a decision is about to be made."""
        return status

    def amend(self, decided: Decided) -> Status:
        """Adds its part to a status that is about to be stored."""
        return decided.status

    def follow(self, decided: Decided) -> None:
        """After the status has been stored and the orders have been sent."""

    def hear(self, sender: Sender, message: Json) -> None:
        """Every message of the job's supervisors."""

    async def answer(self, sender: Sender, question: Question) -> Any:
        """The text of a PacelineError reaches the script."""
        raise LookupError(question["topic"])

    def close(self) -> None:
        """The job has been deleted."""
