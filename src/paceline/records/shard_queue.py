"""Leases shards to trainers. A shard is only a number here; the trainers have the data.

A request may arrive twice, so every method is idempotent. The size of the state depends on the
number of trainers, not on the number of shards.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from paceline.api.status import ShardStatus, Slot, slot_name

# A process that has left its loop most likely exits soon, and the exit shows who was at fault.
LEFT_SECONDS = 10.0
_MAX_RETRIES = 256  # that wait behind the fresh shards
_MAX_REMEMBERED = 32

_Unstored = Annotated[float, Field(exclude=True)]  # so a new controller restarts the timer


class TrainerId(NamedTuple):
    """Identifies a trainer. All of its leases end with its replica's attempt."""

    role: str
    replica_index: int
    round: int
    attempt: int
    rank: int

    @property
    def slot(self) -> Slot:
        return self.role, self.replica_index


@dataclass(frozen=True)
class QueueSettings:
    passes: int = 1
    timeout: float = 1200
    max_failures: int = 3


@dataclass
class Lease:
    trainer: Annotated[TrainerId, Field(alias="seat")]
    ticket: int
    shard: int
    failures: int
    left: bool = False
    since: _Unstored = 0.0


@dataclass
class Saver:
    holder: str
    trainer: Annotated[TrainerId, Field(alias="seat")]
    seconds: float
    since: _Unstored = 0.0


@dataclass(frozen=True)
class Discard:
    number: int  # from 1, over all passes
    shard: int
    in_pass: int
    why: str


@dataclass
class ShardQueue:
    count: int
    digest: str
    settings: Annotated[QueueSettings, Field(alias="terms")] = QueueSettings()
    current_pass: int = 1
    fresh: int = 0  # the first shard that this pass has not handed out
    done: int = 0  # in this pass
    retries: list[tuple[int, int]] = field(default_factory=list)  # a shard, and its failures
    leases: dict[str, Lease] = field(default_factory=dict)  # by holder
    tickets: int = 0  # the latest given out
    revoked: list[int] = field(default_factory=list)  # the latest tickets that ran out of time
    discards: list[Discard] = field(default_factory=list)  # the latest
    saver: Saver | None = None
    round: int = 0  # whose model has been trained on the shards that are done
    # The pass, the shard and its failures, for each retry that was pending at a rewind.
    earlier_failures: list[tuple[int, int, int]] = field(default_factory=list)
    saved_step: int = 0  # at which a trainer was last chosen to save
    finisher: TrainerId | None = None  # who did the last shard, or has been chosen to save since
    finisher_lost: bool = False
    last_shard: int = 0  # that was done
    changes: int = 0  # counts the changes that must be stored

    @property
    def settled(self) -> int:
        """The shards of this pass that are done or discarded."""
        return self.fresh - len(self.retries) - len(self.leases)

    @property
    def step(self) -> int:
        return (self.current_pass - 1) * self.count + self.settled

    @property
    def position(self) -> int:
        """How many shards, over all passes, come before the first that is not settled."""
        unsettled = [shard for shard, _ in self.retries] + [e.shard for e in self.leases.values()]
        return (self.current_pass - 1) * self.count + min(unsettled, default=self.fresh)

    @property
    def all_discarded(self) -> bool:
        return self.settled == self.count and not self.done

    @property
    def over(self) -> bool:
        last = self.current_pass >= self.settings.passes
        return self.settled == self.count and last and not self.all_discarded

    def configure(self, settings: QueueSettings) -> None:
        if settings != self.settings:
            self.settings = settings
            self._changed()

    def rewind(self, position: int | None) -> None:
        """Moves the queue back to the position of the model's checkpoint, or to the start."""
        failed = [(self.current_pass, shard, count) for shard, count in self.retries if count]
        self.earlier_failures = [*self.earlier_failures, *failed][-_MAX_REMEMBERED:]
        # At least one shard is left, or no trainer could be chosen to save.
        whole_passes, self.fresh = divmod(
            min(position or 0, self.settings.passes * self.count - 1), self.count
        )
        self.current_pass, self.done = whole_passes + 1, self.fresh
        self.retries, self.leases, self.finisher, self.finisher_lost = [], {}, None, False
        if position is not None:
            self.saved_step = 0
        self._changed()

    def repeat_last_shard(self) -> None:
        """Repeats the last shard if its trainer was lost, so that a successor saves the model."""
        if self.over and self.finisher_lost:
            self.retries.append((self.last_shard, 0))
            self.done, self.finisher_lost = self.done - 1, False
            self._changed()

    def report(self, holder: str, ticket: int, failure: str | None) -> bool:
        """Records a shard as done or failed. Returns False if its lease had been revoked."""
        if (lease := self.leases.get(holder)) and lease.ticket == ticket:
            if failure is None:
                del self.leases[holder]
                self.done += 1
                self.finisher, self.last_shard = lease.trainer, lease.shard
                self.finisher_lost = False
                self._changed()
            else:
                self._take_back(holder, failure)
        return ticket not in self.revoked

    def take(self, holder: str, trainer: TrainerId, now: float) -> Lease | None:
        """Returns the holder's lease, or else a new lease if a shard is free."""
        if holder not in self.leases:
            self._skip_discarded()
            if self.fresh == self.count and not self.retries:
                self._revoke_one(now)
            if self.fresh < self.count and len(self.retries) < _MAX_RETRIES:
                earlier = {(at, shard): count for at, shard, count in self.earlier_failures}
                shard, failures = self.fresh, earlier.get((self.current_pass, self.fresh), 0)
                self.fresh += 1
            elif self.retries:
                shard, failures = self.retries.pop(0)
            else:
                return None
            self.tickets += 1
            self.leases[holder] = Lease(trainer, self.tickets, shard, failures)
            self._changed()
        self.leases[holder].since = now
        return self.leases[holder]

    def leave(self, holder: str, now: float) -> None:
        if (lease := self.leases.get(holder)) and not lease.left:
            lease.left, lease.since = True, now
            self._changed()

    def may_save(self, holder: str, trainer: TrainerId, seconds: float, now: float) -> bool:
        saver = self.saver
        if saver and saver.holder != holder and now < saver.since + saver.seconds:
            return False
        # After a rewind, a save would replace a model that had come further.
        if self.step < self.saved_step and not self.over:
            return False
        self.saver = Saver(holder, trainer, seconds, now)
        is_same = saver and (saver.holder, saver.seconds) == (holder, seconds)
        if not is_same or self.saved_step != self.step:
            self.saved_step, self.finisher, self.finisher_lost = self.step, trainer, False
            self._changed()
        return True

    def release(
        self, stays: Callable[[TrainerId], bool], fault: Callable[[TrainerId], str | None]
    ) -> None:
        """Ends the leases of departed trainers. Only a trainer's own fault fails its shard."""
        for holder, lease in list(self.leases.items()):
            if not stays(lease.trainer):
                self._take_back(holder, fault(lease.trainer))
        if self.saver and not stays(self.saver.trainer):
            self.saver = None
            self._changed()

    def check_finisher(self, is_lost: Callable[[TrainerId], bool]) -> None:
        if self.finisher and is_lost(self.finisher):
            self.finisher, self.finisher_lost = None, True
            self._changed()

    def restart_clocks(self, now: float) -> None:
        for timed in (*self.leases.values(), self.saver):
            if timed:
                timed.since = now

    def summary(self) -> ShardStatus:
        last = self.discards[-1] if self.discards else None
        told = f"shard {last.shard}, in pass {last.in_pass}: {last.why}" if last else None
        return ShardStatus(
            current_pass=self.current_pass,
            passes=max(self.settings.passes, self.current_pass),
            total=self.count,
            done=self.done,
            finished=self.over,
            discarded=last.number if last else 0,
            last_discarded=told,
        )

    def progress(self, heard: int) -> dict[str, Any]:
        """Returns the queue's progress, for a trainer that knows of `heard` discards."""
        return {
            "pass": self.current_pass,
            "step": self.step,
            "position": self.position,
            "total": max(self.settings.passes, self.current_pass) * self.count,
            "discards": [vars(each) for each in self.discards if each.number > heard],
        }

    def _skip_discarded(self) -> None:
        """Skips the shards that were discarded before the queue was rewound."""
        discarded = {(each.in_pass, each.shard) for each in self.discards}
        while (self.current_pass, self.fresh) in discarded:
            self.fresh += 1
            self._changed()

    def _revoke_one(self, now: float) -> None:
        """Revokes one expired lease. Until a trainer is idle, the holder may still finish."""
        for holder, lease in self.leases.items():
            # The timeout doubles, or a slow shard would be revoked until it was discarded.
            allowed = self.settings.timeout * 2 ** min(lease.failures, 16)
            if lease.left and now >= lease.since + LEFT_SECONDS:
                why = "left the loop without finishing the shard"
            elif now >= lease.since + allowed:
                why = f"did not finish the shard in {allowed:g} seconds"
            else:
                continue
            self.revoked = [*self.revoked, lease.ticket][-_MAX_REMEMBERED:]
            return self._take_back(holder, f"{slot_name(lease.trainer.slot)} {why}")
        return None

    def _take_back(self, holder: str, failure: str | None) -> None:
        lease = self.leases.pop(holder)
        failures = lease.failures + (failure is not None)
        if failure is None or failures <= self.settings.max_failures:
            self.retries.append((lease.shard, failures))
        else:
            number = self.discards[-1].number + 1 if self.discards else 1
            # The text comes from the job, so it is shortened and made safe for a terminal.
            why = "".join(c if " " <= c <= "~" else "?" for c in " ".join(failure.split())[:200])
            discard = Discard(number, lease.shard, self.current_pass, why)
            self.discards = [*self.discards, discard][-_MAX_REMEMBERED:]
        self._changed()

    def _changed(self) -> None:
        self.changes += 1
        if self.settled == self.count and self.done and self.current_pass < self.settings.passes:
            self.current_pass, self.fresh, self.done = self.current_pass + 1, 0, 0
