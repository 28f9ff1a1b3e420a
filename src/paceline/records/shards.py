"""Holds a job's shard queues, and answers the requests of `train/shards.py`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from paceline.api.manifest import Job
from paceline.api.status import ShardStatus, Status, from_ranges
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.records.shard_queue import QueueSettings, ShardQueue, TrainerId

DEFAULT_QUEUE = "default"
# With these limits, the record fits into a ConfigMap.
MAX_QUEUES, MAX_OPEN_SHARDS = 16, 4096

_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,40}$")]
_Seconds = Annotated[float, Field(gt=0, le=2**31)]


class Request(BaseModel):
    """A trainer's request. Any request may be the first, so each can create its queue."""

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
class ShardQueues:
    version: Literal[1] = 1
    queues: dict[str, ShardQueue] = field(default_factory=dict)

    @staticmethod
    def load(stored: Json, now: float) -> "ShardQueues":
        loaded = _ADAPTER.validate_python(stored)
        for queue in loaded.queues.values():
            queue.restart_clocks(now)
        return loaded

    def dump(self) -> Json:
        return dict(_ADAPTER.dump_python(self, mode="json", by_alias=True))

    @property
    def changes(self) -> int:
        return sum(queue.changes for queue in self.queues.values())

    def summary(self) -> dict[str, ShardStatus]:
        return {name: queue.summary() for name, queue in self.queues.items()}

    def release_departed(self, job: Job, status: Status) -> None:
        """Ends the leases of the trainers that no longer run."""
        finished = from_ranges(status.group.finished) if status.group else set()
        working = status.group.present - finished if status.group else set()

        def stays(trainer: TrainerId) -> bool:
            return trainer.slot in working and _is_latest(trainer, status)

        def is_lost(trainer: TrainerId) -> bool:
            return not (trainer.slot in working | finished and _is_latest(trainer, status))

        for queue in self.queues.values():
            queue.release(stays, lambda trainer: _fault(trainer, job, status))
            queue.check_finisher(is_lost)

    def answer(
        self, job: Job, status: Status, trainer: TrainerId, request: Request, now: float
    ) -> Json:
        """Answers a request. Without `shard`, `over` or `chosen`, the trainer asks again."""
        present = status.group.present if status.group else set()
        if trainer.slot not in present or not _is_latest(trainer, status):
            return {}  # it is about to be killed
        queue, holder = self._queue(job, request), request.holder
        if request.verb == "save":
            chosen = request.trained and queue.may_save(holder, trainer, request.seconds, now)
            return {"chosen": chosen}
        if request.verb == "leave":
            queue.leave(holder, now)
            return {}
        answer: Json = {"refused": not queue.report(holder, request.ticket, request.failure)}
        if repeated := _begin_round(queue, trainer, request):
            answer["repeated"] = repeated
        if not request.ticket:
            queue.repeat_last_shard()
        open_shards = sum(len(each.leases) + len(each.retries) for each in self.queues.values())
        # Where trainers outnumber the limit, only the earliest trainers are served.
        crowded = open_shards >= MAX_OPEN_SHARDS and queue.fresh < queue.count and queue.leases
        if (holder in queue.leases or not crowded) and (lease := queue.take(holder, trainer, now)):
            answer |= {"shard": lease.shard, "ticket": lease.ticket}
        elif queue.over or queue.all_discarded:
            answer |= {"over": True, "hopeless": queue.all_discarded}
        return answer | queue.progress(request.heard)

    def _queue(self, job: Job, request: Request) -> ShardQueue:
        name = request.name
        if name not in self.queues and len(self.queues) >= MAX_QUEUES:
            raise PacelineError(f"a job can have {MAX_QUEUES} shard queues; for epochs, use passes")
        queue = self.queues.setdefault(name, ShardQueue(request.count, request.digest, changes=1))
        if (queue.count, queue.digest) != (request.count, request.digest):
            found = f"{request.count}" + " different shards" * (request.count == queue.count)
            raise PacelineError(
                f"the queue {name!r} began with {queue.count} shards, and this trainer has "
                f"{found}; give all trainers the same data in the same order, "
                "or give other data another name="
            )
        written = job.spec.shards.passes if job.spec.shards and name == DEFAULT_QUEUE else None
        passes = written or request.passes
        queue.configure(QueueSettings(passes, request.timeout, request.max_failures))
        return queue


_ADAPTER = TypeAdapter(ShardQueues)


def _begin_round(queue: ShardQueue, trainer: TrainerId, request: Request) -> int:
    """Rewinds the queue in a new round, and returns how many shards must be done again.

    A model is lost with its round, also on parameter servers, and so is the work on its shards.
    """
    if queue.round == trainer.round:
        return 0
    is_this_rounds = not queue.round  # a record that names no round
    before, queue.round = queue.step, trainer.round
    queue.changes += 1
    if request.position is not None or not (request.durable or is_this_rounds):
        queue.rewind(request.position)
    return max(before - queue.step, 0)


def _is_latest(trainer: TrainerId, status: Status) -> bool:
    attempt = status.group.attempt(trainer.slot).version if status.group else None
    return (trainer.round, trainer.attempt) == (status.round, attempt)


def _fault(trainer: TrainerId, job: Job, status: Status) -> str | None:
    """Returns the message of the trainer's failure, if the latest incident is that failure."""
    incident = status.incident
    if not incident or incident.kind != "failure":
        return None
    if (incident.slot, incident.round) != (trainer.slot, trainer.round):
        return None
    # Frameworks with one process a replica may number their trainers differently.
    several = job.spec.roles[trainer.role].processes > 1 and trainer.rank >= 0
    return None if several and incident.rank not in (None, trainer.rank) else incident.message


def shortfall(queues: dict[str, ShardStatus]) -> str:
    """Returns a suffix for the message of a succeeded job, about shards that were not done."""
    discarded = sum(each.discarded for each in queues.values())
    counted = "a shard was" if discarded == 1 else f"{discarded} shards were"
    notes = [f"{counted} discarded"] if discarded else []
    notes += [
        f"the queue {name} stopped in pass {each.current_pass} of {each.passes}, "
        f"with {each.done} of {each.total} shards done"
        for name, each in queues.items()
        if not each.finished
    ]
    return "".join(f"; {note}" for note in notes[:3])
