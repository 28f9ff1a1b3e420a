"""A job's status: what users read, and all that the lifecycle must remember across a crash."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, PlainSerializer, TypeAdapter
from pydantic.alias_generators import to_camel


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _parse_time(value: Any) -> Any:
    return datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value


Time = Annotated[float, BeforeValidator(_parse_time), PlainSerializer(format_time)]
Kind = Literal["failure", "disruption", "resize"]
Slot = tuple[str, int]  # a role and an index
Ranges = dict[str, str]  # a set of slots, kept small: {"worker": "0-3,5"}


def to_ranges(slots: Iterable[Slot]) -> Ranges:
    runs: dict[str, list[list[int]]] = {}
    for role, index in sorted(slots):
        of_role = runs.setdefault(role, [])
        if of_role and of_role[-1][1] == index - 1:
            of_role[-1][1] = index
        else:
            of_role.append([index, index])
    return {
        role: ",".join(str(low) if low == high else f"{low}-{high}" for low, high in of_role)
        for role, of_role in runs.items()
    }


def from_ranges(ranges: Ranges) -> set[Slot]:
    return set().union(*(_slots_of(role, text) for role, text in ranges.items()))


@functools.lru_cache(maxsize=8)  # one decision asks for the same few many times
def _slots_of(role: str, runs: str) -> frozenset[Slot]:
    return frozenset(
        (role, index)
        for run in runs.split(",")
        for index in range(int(run.partition("-")[0]), int(run.rpartition("-")[2]) + 1)
    )


def slot_name(slot: Slot) -> str:
    return f"{slot[0]}-{slot[1]}"


class Phase(StrEnum):
    QUEUED = "Queued"
    STARTING = "Starting"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SCALING = "Scaling"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


@dataclass(frozen=True)
class Condition:
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    last_transition_time: Time


@dataclass(frozen=True)
class Counts:
    failures: int = 0
    disruptions: int = 0
    resizes: int = 0


@dataclass(frozen=True)
class RoleStatus:
    desired: int = 0
    active: int = 0  # replicas whose ranks are running
    succeeded: int = 0  # in the latest round
    failed: int = 0  # failures blamed on this role, over all rounds


@dataclass(frozen=True)
class Incident:
    kind: Kind
    reason: str
    message: str
    round: int = 0
    time: Time = 0.0
    role: str | None = None
    index: int | None = None
    rank: int | None = None
    exit_code: int | None = None
    cause: str | None = None  # see `diagnosis.causes`
    signature: str | None = None  # equal for errors that are the same
    retry: bool | None = None  # what one of the user's rules says


@dataclass(frozen=True)
class Straggler:
    role: str
    index: int
    rank: int | None = None
    slowdown: float = 1.0
    message: str = ""


@dataclass(frozen=True)
class StartOver:
    """A round began the training anew, instead of resuming it."""

    round: int
    time: Time
    step: int  # its first
    previous_step: int  # the last of the round before
    message: str


@dataclass(frozen=True)
class NotFinite:
    """A loss or a part of the state has become NaN or infinite, and still is."""

    step: int  # at which that was first seen
    message: str


@dataclass(frozen=True)
class Baseline:
    """What a round's first step is compared with: where the job began, and how far it had come."""

    first_step: int
    step: int
    first_epoch: int | None = None
    epoch: int | None = None
    total: int | None = None
    weight: int | None = None
    replicas: int = 0


@dataclass(frozen=True)
class Progress:
    """Of the latest round that has had steps."""

    round: int
    step: int
    time: Time
    first_step: int
    first_time: Time
    total: int | None = None
    epoch: int | None = None
    epochs: int | None = None
    epoch_steps: int | None = None
    stride: int | None = None  # the steps between two reports
    rate: float | None = None  # steps a second, with this many `replicas`
    replicas: int = 0
    resumed_step: int | None = None
    earlier_step: int | None = None  # the furthest of the rounds before
    metrics: dict[str, float] = field(default_factory=dict)
    stragglers: tuple[Straggler, ...] = ()
    started_over: StartOver | None = None  # the latest, which may be of an earlier round
    not_finite: NotFinite | None = None
    first_epoch: int | None = None
    weight: int | None = None  # the kind of count; see `protocol.progress.Confidence`
    baseline: Baseline | None = None
    first_stage: Baseline | None = None  # of a job whose rounds do one piece of work after another


@dataclass(frozen=True)
class SizeFallback:
    """Bounds on the roles' sizes, which keep the job from a size where its script cannot start."""

    asked: dict[str, int]  # the bounds hold while the job asks for these sizes
    restart: str  # and while this is the latest restart request
    min_replicas: dict[str, int] = field(default_factory=dict)
    max_replicas: dict[str, int] = field(default_factory=dict)
    message: str = ""


@dataclass(frozen=True)
class Grant:
    """The scheduler's word. No sizes means that the job is not admitted."""

    sizes: dict[str, int] = field(default_factory=dict)
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by replica
    shortfall: str = ""  # why it has less than it asked for
    skipped: Ranges = field(default_factory=dict)  # holes among a role's indexes
    reason: str = ""  # the shortfall in one word, such as Preempted
    queue: str = ""  # whose quota its replicas count against, until the last has gone
    flavors: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by role
    admitted: Time | None = None
    resized: Time | None = None
    rates: dict[str, float] = field(default_factory=dict)  # that the autoscaler has seen, by size
    timeouts: int = 0  # how many times in a row its replicas have found no nodes
    not_before: Time | None = None  # and so it gets nothing more until then
    nodes: dict[str, str] = field(default_factory=dict)  # by replica: the node of its `devices`

    @staticmethod
    def of(roles: Iterable[str], slots: Collection[Slot]) -> "Grant":
        indexes = {name: {index for role, index in slots if role == name} for name in roles}
        holes = [
            (n, i) for n, own in indexes.items() for i in set(range(max(own, default=0))) - own
        ]
        return Grant({name: len(own) for name, own in indexes.items()}, skipped=to_ranges(holes))

    def slots(self) -> set[Slot]:
        holes = from_ranges(self.skipped)
        ends = {r: size + sum(role == r for role, _ in holes) for r, size in self.sizes.items()}
        return from_ranges({role: f"0-{end - 1}" for role, end in ends.items() if end}) - holes


@dataclass(frozen=True)
class Ending:
    """Why a round or a turn is ending, as far as is known before every member has reported."""

    since: Time
    reason: str
    message: str
    grace: float | None = None  # None: the members have not been told to stop yet
    planned: bool = False
    kind: Kind | None = None  # None: the job is being ended, which is no incident


@dataclass(frozen=True)
class Turn:
    """One stretch of a member's work within a round. Only roles that restart alone have several."""

    version: int  # of the round's membership, when it began
    incarnation: int  # a later incarnation of the member's index is not the member
    since: Time
    standing: Literal["playing", "held", "away", "retired"] = "playing"
    again: bool = False  # the index has had an earlier turn in this round
    young: int = 0  # how many in a row have died young
    not_before: Time | None = None
    ending: Ending | None = None


@functools.lru_cache(maxsize=8)
def _first_turn(incarnation: int, since: float) -> Turn:
    return Turn(0, incarnation, since)


@dataclass(frozen=True)
class Probe:
    """The members have been asked for their ranks' stacks."""

    id: str
    since: Time


@dataclass(frozen=True)
class Group:
    """The open round."""

    members: Ranges  # with those that are away
    incarnation: int  # the latest that had been given out when it opened
    port: int
    since: Time
    running: bool = False  # every member has started its ranks
    finished: Ranges = field(default_factory=dict)
    ending: Ending | None = None
    version: int = 0
    turns: dict[str, Turn] = field(default_factory=dict)  # by replica, but for undisturbed ones
    ports: dict[str, int] = field(default_factory=dict)  # by replica, where not the usual one
    shock: Incident | None = None  # the latest that a member has had alone
    shock_version: int = 0
    first_finish: Time | None = None  # of a member that trains
    probe: Probe | None = None
    suspicion: Incident | None = None  # of a hang, only reported; its time is when silence began

    def turn(self, slot: Slot) -> Turn:
        own = self.turns.get(slot_name(slot)) if self.turns else None
        return own or _first_turn(self.incarnation, self.since)

    def standing(self, *standings: str) -> set[Slot]:
        named = (name.rpartition("-") for name, t in self.turns.items() if t.standing in standings)
        return {(role, int(index)) for role, _, index in named}

    def is_leaving(self, slot: Slot) -> bool:
        ending = self.turn(slot).ending if self.turns else None
        return bool(ending and ending.planned)

    @property
    def present(self) -> set[Slot]:
        """The members that have a replica in the round now."""
        return from_ranges(self.members) - self.standing("away")


@dataclass(frozen=True)
class Stint:
    """How a helper has fared since the job was last admitted."""

    begun: bool = False  # it has run, or failed to, so training may start
    outcome: Literal["", "succeeded", "failed"] = ""  # once it is not to run again
    spent: int = 0  # the latest incarnation whose end has been dealt with
    since: Time | None = None  # running
    young: int = 0
    not_before: Time | None = None
    failures: int = 0
    mishap: str = ""


@dataclass(frozen=True)
class Tally:
    """What the limits of `spec.monitor` are held against."""

    restarts: int = 0  # of the whole group, for failures
    failed: Ranges = field(default_factory=dict)
    began: Time | None = None  # the round that has just closed
    step: int | None = None  # at the latest failure
    errors: dict[str, int] = field(default_factory=dict)  # how often each has come without progress
    bug: str = ""  # the latest of them, if it looks like one
    bugs: int = 0  # in a row
    strikes: tuple[tuple[str, str], ...] = ()  # the latest failures, as node and error
    avoided_after: int = 0  # later incarnations were made to stay off `avoidedNodes`


@dataclass(frozen=True)
class Notice:
    """What the webhook has yet to be told."""

    event: str
    time: Time
    round: int
    reason: str
    message: str
    tries: int = 1  # with the one that is under way


@dataclass(frozen=True)
class Ledger:
    """The lifecycle's own notes. Not a public interface."""

    version: Literal[1] = 1
    incarnation: int = 0  # the latest given out
    interlude: Phase = Phase.STARTING  # the phase until ranks run again
    waiting_since: Time | None = None  # admitted, and not running
    young_rounds: int = 0  # how many in a row have died young
    not_before: Time | None = None
    restart: str = ""  # the latest restart request that was carried out
    stacks: str = ""  # likewise, for stacks
    launch: int = 1  # which of a shell line's torchrun calls the job is at
    accounted: tuple[str, ...] = ()  # dead replicas that have been dealt with
    setbacks: int = 0  # replicas in a row that died while joining a running job
    setback: str = ""
    replace_after: Time | None = None
    ended_alone: Ranges = field(default_factory=dict)  # were not running when the job ended
    helpers: dict[str, Stint] = field(default_factory=dict)  # by role
    tally: Tally = field(default_factory=Tally)
    notices: tuple[Notice, ...] | None = None
    retried_sizes: dict[str, int] | None = None  # those that get a second try at starting
    working_sizes: dict[str, int] | None = None  # of the latest round whose script got started


@dataclass(frozen=True)
class ShardStatus:
    current_pass: int = 1
    passes: int = 1
    total: int = 0  # in one pass
    done: int = 0  # in this pass
    finished: bool = False
    discarded: int = 0  # over all passes
    last_discarded: str | None = None


@dataclass(frozen=True)
class Status:
    __pydantic_config__ = ConfigDict(alias_generator=to_camel)

    phase: Phase = Phase.QUEUED
    reason: str = "Created"
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    round: int = 0
    start_time: Time | None = None
    completion_time: Time | None = None
    exit_code: int | None = None
    counts: Counts = Counts()
    roles: dict[str, RoleStatus] = field(default_factory=dict)
    replicas: int = 0  # that exist, whatever they are doing
    incident: Incident | None = None
    default_backoff_limit: int | None = None  # see `lifecycle.retries`
    size_fallback: SizeFallback | None = None
    avoided_nodes: tuple[str, ...] | None = None
    progress: Progress | None = None
    shards: dict[str, ShardStatus] | None = None  # by queue
    grant: Grant = field(default_factory=Grant)
    group: Group | None = None
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def final(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def is_first_start(self) -> bool:
        """Whether no round has been opened yet, so that no recovery waits for the job."""
        return not self.group and self.ledger.interlude is Phase.STARTING

    def dump(self) -> dict[str, Any]:
        return dict(_ADAPTER.dump_python(self, mode="json", by_alias=True, exclude_none=True))

    @staticmethod
    def load(data: dict[str, Any]) -> "Status":
        return _ADAPTER.validate_python(data)


_ADAPTER = TypeAdapter(Status)
