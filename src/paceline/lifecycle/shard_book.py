"""A job's shard queues, as they are stored, and their answers to `train/shards.py`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from paceline.api.manifest import Job
from paceline.api.status import ShardStatus, Status, from_ranges
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.lifecycle.shards import Queue, Seat, Terms

DEFAULT_QUEUE = "default"
# With these, the record fits into a ConfigMap.
MAX_QUEUES, MAX_OPEN_SHARDS = 16, 4096

_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,40}$")]
_Seconds = Annotated[float, Field(gt=0, le=2**31)]


class Request(BaseModel):
    """Each holds all that is needed to make its queue, since any may be the first."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)

    verb: Literal["next", "leave", "save"]
    name: _Word
    holder: _Word
    count: int = Field(ge=1, le=2**53)
    digest: _Word
    passes: int = Field(ge=1, le=2**31)
    timeout: _Seconds
    max_failures: int = Field(ge=0, le=2**31)
    ticket: int = 0  # of the shard that the holder has last been given
    failure: str | None = None  # of that shard
    heard: int = 0  # how many discards it knows of
    seconds: _Seconds = 1  # for which it wants to be the one that saves
    trained: bool = True  # whether its process has trained on a shard of this queue
    durable: bool = False  # the work on a shard outlives the round
    position: int | None = Field(default=None, ge=0)  # of the checkpoint that it has loaded


@dataclass
class Book:
    version: Literal[1] = 1
    queues: dict[str, Queue] = field(default_factory=dict)

    @staticmethod
    def load(stored: Json, now: float) -> "Book":
        book = _ADAPTER.validate_python(stored)
        for queue in book.queues.values():
            queue.restart_clocks(now)
        return book

    def dump(self) -> Json:
        return dict(_ADAPTER.dump_python(self, mode="json"))

    @property
    def changes(self) -> int:
        return sum(queue.changes for queue in self.queues.values())

    def summary(self) -> dict[str, ShardStatus]:
        return {name: queue.summary() for name, queue in self.queues.items()}

    def follow(self, job: Job, status: Status) -> None:
        finished = from_ranges(status.group.finished) if status.group else set()
        working = status.group.present - finished if status.group else set()

        def stays(seat: Seat) -> bool:
            return seat[:2] in working and _is_latest(seat, status)

        def is_lost(seat: Seat) -> bool:
            return not (seat[:2] in working | finished and _is_latest(seat, status))

        for queue in self.queues.values():
            queue.release(stays, lambda seat: _fault(seat, job, status))
            queue.miss_finisher(is_lost)

    def answer(self, job: Job, status: Status, seat: Seat, request: Request, now: float) -> Json:
        """With neither `shard`, `over` nor `chosen`, the trainer is to ask the same again."""
        if not _is_latest(seat, status) or not status.group or seat[:2] not in status.group.present:
            return {}  # it is about to be killed
        queue, holder = self._queue(job, request), request.holder
        if request.verb == "save":
            chosen = request.trained and queue.may_save(holder, seat, request.seconds, now)
            return {"chosen": chosen}
        if request.verb == "leave":
            queue.leave(holder, now)
            return {}
        answer: Json = {"refused": not queue.report(holder, request.ticket, request.failure)}
        if repeated := _begin_round(queue, seat, request):
            answer["repeated"] = repeated
        if not request.ticket:
            queue.repeat_last_shard()
        open_shards = sum(len(each.leases) + len(each.retries) for each in self.queues.values())
        # Where trainers outnumber the limit, only the first of them are served.
        crowded = open_shards >= MAX_OPEN_SHARDS and queue.fresh < queue.count and queue.leases
        if (holder in queue.leases or not crowded) and (lease := queue.take(holder, seat, now)):
            answer |= {"shard": lease.shard, "ticket": lease.ticket}
        elif queue.over or queue.hopeless:
            answer |= {"over": True, "hopeless": queue.hopeless}
        return answer | queue.news(request.heard)

    def _queue(self, job: Job, request: Request) -> Queue:
        name = request.name
        if name not in self.queues and len(self.queues) >= MAX_QUEUES:
            raise PacelineError(f"a job can have {MAX_QUEUES} shard queues; for epochs, use passes")
        queue = self.queues.setdefault(name, Queue(request.count, request.digest, changes=1))
        if (queue.count, queue.digest) != (request.count, request.digest):
            found = f"{request.count}" + " other ones" * (request.count == queue.count)
            raise PacelineError(
                f"the queue {name!r} began with {queue.count} shards, and this trainer has "
                f"{found}; give all trainers the same data in the same order, "
                "or give other data another name="
            )
        written = job.spec.shards.passes if job.spec.shards and name == DEFAULT_QUEUE else None
        queue.agree(Terms(written or request.passes, request.timeout, request.max_failures))
        return queue


_ADAPTER = TypeAdapter(Book)


def _begin_round(queue: Queue, seat: Seat, request: Request) -> int:
    """A model lasts as long as its round, also on parameter servers, and so does a done shard.

    Returns how many shards are to be done again.
    """
    if queue.round == seat.round:
        return 0
    is_this_rounds = not queue.round  # a record that names no round
    before, queue.round = queue.step, seat.round
    queue.changes += 1
    if request.position is not None or not (request.durable or is_this_rounds):
        queue.go_back(request.position)
    return max(before - queue.step, 0)


def _is_latest(seat: Seat, status: Status) -> bool:
    turn = status.group.turn((seat.role, seat.at)).version if status.group else None
    return (seat.round, seat.turn) == (status.round, turn)


def _fault(seat: Seat, job: Job, status: Status) -> str | None:
    """A turn ends in the same decision that stores its incident."""
    incident = status.incident
    if not incident or incident.kind != "failure":
        return None
    if (incident.role, incident.index, incident.round) != (seat.role, seat.at, seat.round):
        return None
    # Frameworks with one process a replica may number their trainers in a way of their own.
    several = job.spec.roles[seat.role].processes > 1 and seat.rank >= 0
    return None if several and incident.rank not in (None, seat.rank) else incident.message


def shortfall(queues: dict[str, ShardStatus]) -> str:
    """What a job that has succeeded has not trained on, to go after its message."""
    discarded = sum(each.discarded for each in queues.values())
    counted = "a shard was" if discarded == 1 else f"{discarded} shards were"
    notes = [f"{counted} discarded"] if discarded else []
    notes += [
        f"the queue {name} was left in pass {each.current_pass} of {each.passes}, "
        f"with {each.done} of {each.total} shards done"
        for name, each in queues.items()
        if not each.finished
    ]
    return "".join(f"; {note}" for note in notes[:3])
