"""A job's status: what users read, and all that the lifecycle must remember across a crash.

Stored keys never change. Where a field has another name than its key, an alias gives the key.
"""

import base64
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, TypeAdapter
from pydantic.alias_generators import to_camel

# Built late, since a command often waits for the controller to start.
_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class Stored:
    """The base of the dataclasses that are kept as JSON."""

    __pydantic_config__ = ConfigDict(alias_generator=to_camel)

    def dump(self) -> dict[str, Any]:
        adapter = _adapter(self.__class__)
        return dict(adapter.dump_python(self, mode="json", by_alias=True, exclude_none=True))

    @classmethod
    def load(cls, data: Any) -> Self:
        loaded: Self = _adapter(cls).validate_python(data)
        return loaded


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _parse_time(value: Any) -> Any:
    return datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value


Time = Annotated[float, BeforeValidator(_parse_time), PlainSerializer(format_time)]
Kind = Literal["failure", "disruption", "resize"]
Slot = tuple[str, int]  # a role and an index
Ranges = dict[str, str]  # a set of slots, kept small: {"worker": "0-3,5"}
_FEW_SLOTS = 32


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


@functools.lru_cache(maxsize=8)  # one decision decodes the same ranges many times
def _slots_of(role: str, runs: str) -> frozenset[Slot]:
    return frozenset((role, index) for run in runs.split(",") for index in _indexes(run))


def to_runs(slots: Iterable[Slot]) -> tuple[str, ...]:
    """Encodes a sequence of slots and keeps its order: ("master:0-0", "worker:0-3")."""
    runs: list[tuple[str, int, int]] = []
    for role, index in slots:
        continues = runs and runs[-1][0] == role and runs[-1][2] == index - 1
        runs.append((role, runs.pop()[1] if continues else index, index))
    return tuple(f"{role}:{low}-{high}" for role, low, high in runs)


def from_runs(runs: Iterable[str]) -> list[Slot]:
    parts = (run.rpartition(":") for run in runs)
    return [(role, index) for role, _, indexes in parts for index in _indexes(indexes)]


def _indexes(run: str) -> range:
    return range(int(run.partition("-")[0]), int(run.rpartition("-")[2]) + 1)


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
class SpareStatus:
    desired: int = 0
    ready: int = 0  # can take a lost replica's place
    hot: int = 0  # are ready, and have also run the script's set-up
    indexes: str = ""  # of the spares that are granted, such as "1,4-5"


@dataclass(frozen=True)
class RoleStatus:
    desired: int = 0
    active: int = 0  # replicas whose ranks are running
    succeeded: int = 0  # in the latest round
    failed: int = 0  # failures blamed on this role, over all rounds
    spares: SpareStatus | None = None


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
    retry: bool | None = None  # what a rule in `monitor.rules` says
    in_place: bool | None = None  # the other ranks kept running
    fallback: str | None = None  # why the round restarted, and did not continue in place

    @property
    def slot(self) -> Slot | None:
        """The culprit's replica, if there is a culprit."""
        return None if self.role is None or self.index is None else (self.role, self.index)

    @property
    def error_id(self) -> str:
        """A value that is equal for incidents with the same error."""
        return self.signature or f"{self.reason} {self.exit_code}"


@dataclass(frozen=True)
class Straggler:
    role: str
    index: int
    rank: int | None = None
    slowdown: float = 1.0
    message: str = ""


@dataclass(frozen=True)
class StartOver:
    """A round started the training from the beginning and did not resume it."""

    round: int
    time: Time
    step: int  # the round's first step
    previous_step: int  # the last step of the previous round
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
    """The training progress of the latest round that has made steps."""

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
    earlier_step: int | None = None  # the highest step of the earlier rounds
    metrics: dict[str, float] = field(default_factory=dict)
    stragglers: tuple[Straggler, ...] = ()
    started_over: StartOver | None = None  # the latest, which may be of an earlier round
    not_finite: NotFinite | None = None
    first_epoch: int | None = None
    weight: int | None = None  # the kind of count; see `protocol.progress.Confidence`
    baseline: Baseline | None = None
    first_stage: Baseline | None = None  # if the job's rounds run several stages in sequence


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
    """What the scheduler has given a job. A job without sizes is not admitted."""

    sizes: dict[str, int] = field(default_factory=dict)
    devices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by replica
    shortfall: str = ""  # why the job has less than it asked for
    skipped: Ranges = field(default_factory=dict)  # holes among a role's indexes
    reason: str = ""  # the shortfall in one word, such as Preempted
    queue: str = ""  # whose quota its replicas count against, until the last has gone
    flavors: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by role
    admitted: Time | None = None
    resized: Time | None = None
    rates: dict[str, float] = field(default_factory=dict)  # that the autoscaler has seen, by size
    timeouts: int = 0  # how many times in a row its replicas have found no nodes
    not_before: Time | None = None  # the end of the back-off after such a timeout
    nodes: dict[str, str] = field(default_factory=dict)  # by replica: the node of its `devices`

    @staticmethod
    def of(roles: Iterable[str], slots: Collection[Slot]) -> "Grant":
        indexes = {name: {index for role, index in slots if role == name} for name in roles}
        holes = [
            (n, i) for n, own in indexes.items() for i in set(range(max(own, default=0))) - own
        ]
        return Grant({name: len(own) for name, own in indexes.items()}, skipped=to_ranges(holes))

    def slots(self) -> set[Slot]:
        # For a small job this is quickest. For a large job, the cache of `from_ranges` is quicker.
        if not self.skipped and sum(self.sizes.values()) < _FEW_SLOTS:
            return {(role, index) for role, size in self.sizes.items() for index in range(size)}
        holes = from_ranges(self.skipped)
        ends = {r: size + sum(role == r for role, _ in holes) for r, size in self.sizes.items()}
        return from_ranges({role: f"0-{end - 1}" for role, end in ends.items() if end}) - holes


@dataclass(frozen=True)
class Ending:
    """Why a round or an attempt is ending, as far as is known before all members report."""

    since: Time
    reason: str
    message: str
    grace: float | None = None  # None: the members have not been told to stop yet
    planned: bool = False
    kind: Kind | None = None  # None: the job is being ended, which is no incident


class MemberState(StrEnum):
    ACTIVE = "playing"
    HELD = "held"  # started, but a scale request keeps it out of the training
    ABSENT = "away"  # between two attempts, or removed from the round
    DROPPED = "retired"  # failed and cannot be retried; the round continues without it
    SPARE = "spare"  # not a member, but it runs the script's set-up


@dataclass(frozen=True)
class RankAttempt:
    """One run of a rank that has been replaced in place, or that started as a joiner."""

    number: int
    since: Time  # when it started, or when it joined
    joined: int | None = None  # the membership version; None while it is not a member
    failures: int = 0  # in a row, before it had joined or soon after
    not_before: Time | None = None  # when the next attempt starts; None until this attempt ends


@dataclass(frozen=True)
class Attempt:
    """One run of a member within a round. It has several if it restarts alone or in place."""

    version: int  # the round's membership version when the attempt began
    incarnation: int  # a later incarnation of the member's index is not the member
    since: Time
    state: Annotated[MemberState, Field(alias="standing")] = MemberState.ACTIVE
    rejoined: Annotated[bool, Field(alias="again")] = False  # it is not the index's first attempt
    fast_failures: Annotated[int, Field(alias="young")] = 0  # in a row
    not_before: Time | None = None
    ending: Ending | None = None
    ranks: dict[int, RankAttempt] | None = None  # an undisturbed rank has no entry

    @property
    def outside(self) -> Collection[int]:
        """The ranks that are not in the membership."""
        return [rank for rank, it in self.ranks.items() if not it.joined] if self.ranks else ()


@functools.lru_cache(maxsize=8)
def _first_attempt(incarnation: int, since: float) -> Attempt:
    return Attempt(0, incarnation, since)


@dataclass(frozen=True)
class StackRequest:
    """The members have been asked for their ranks' stacks."""

    id: str
    since: Time


@dataclass(frozen=True)
class SpareFailures:
    """The back-off of spares that keep failing."""

    count: int  # in a row
    not_before: Time
    message: str  # of the latest failure


@dataclass(frozen=True)
class InPlace:
    """The state of a round that may recover in place. Its ranks are in `Attempt.ranks`."""

    nccl: bool = False  # the user has allowed it for NCCL too
    since: Time | None = None  # when the membership version last advanced
    enough: bool = True  # the members may train without the absent ranks
    # The membership version that followed the latest incident, until a step has been committed.
    incident_version: int | None = None
    broken_since: Time | None = None  # a collective has failed, and no rank is known to be lost
    waiting_since: Time | None = None  # the members cannot train without the absent ranks
    fallback: str | None = None  # why the round is restarting
    spare_failures: SpareFailures | None = None  # of the script's set-up in spares
    spare_refused: bool | None = None  # a spare could not take the ranks that are absent now


@dataclass(frozen=True)
class Group:
    """The open round."""

    members: Ranges  # including absent members that are expected back
    incarnation: int  # the latest incarnation when the round opened
    port: int
    since: Time
    running: bool = False  # every member has started its ranks
    finished: Ranges = field(default_factory=dict)
    ending: Ending | None = None
    version: int = 0
    # By replica name. A member that is in its first attempt, undisturbed, has no entry.
    attempts: Annotated[dict[str, Attempt], Field(alias="turns")] = field(default_factory=dict)
    ports: dict[str, int] = field(default_factory=dict)  # by replica, if not the role's port
    # The latest incident of a member that restarts alone, and `version` at that time.
    replica_incident: Annotated[Incident | None, Field(alias="shock")] = None
    replica_incident_version: Annotated[int, Field(alias="shockVersion")] = 0
    first_finish: Time | None = None  # when the first member that trains finished
    stack_request: Annotated[StackRequest | None, Field(alias="probe")] = None
    # It is only reported. Its time is when the ranks stopped making progress.
    suspected_hang: Annotated[Incident | None, Field(alias="suspicion")] = None
    rank_order: tuple[str, ...] = ()  # the slots by group rank; see `to_runs`
    node_names: str | None = None  # one for each slot of `rank_order`; see `with_placement`
    in_place: InPlace | None = None

    def attempt(self, slot: Slot) -> Attempt:
        own = self.attempts.get(slot_name(slot)) if self.attempts else None
        return own or _first_attempt(self.incarnation, self.since)

    def is_leaving(self, slot: Slot) -> bool:
        """Whether a resize is removing the member."""
        ending = self.attempt(slot).ending if self.attempts else None
        return bool(ending and ending.planned)

    def with_placement(self, order: Sequence[Slot], nodes: dict[Slot, str]) -> "Group":
        """Stores the rank order and the nodes. Uncompressed, 10,000 names could take 500 KB."""
        names = " ".join(nodes.get(slot, "") for slot in order).encode()
        packed = base64.b64encode(zlib.compress(names)).decode() if nodes else None
        return replace(self, rank_order=to_runs(order), node_names=packed)

    def nodes(self) -> dict[Slot, str]:
        """Returns the last known node of each member that has had a node."""
        if not self.node_names:
            return {}
        names = zlib.decompress(base64.b64decode(self.node_names)).decode().split(" ")
        pairs = zip(from_runs(self.rank_order), names, strict=False)
        return {slot: name for slot, name in pairs if name}

    @property
    def slots(self) -> set[Slot]:
        return from_ranges(self.members)

    @property
    def present(self) -> set[Slot]:
        """The members that have a replica in the round now."""
        return self.slots - self.absent

    @property
    def held(self) -> set[Slot]:
        return self._in_state(MemberState.HELD)

    @property
    def absent(self) -> set[Slot]:
        return self._in_state(MemberState.ABSENT)

    @property
    def dropped(self) -> set[Slot]:
        return self._in_state(MemberState.DROPPED)

    @property
    def spares(self) -> set[Slot]:
        """The spares that run the script's set-up, or have run it."""
        return self._in_state(MemberState.SPARE)

    def _in_state(self, state: MemberState) -> set[Slot]:
        names = (name.rpartition("-") for name, it in self.attempts.items() if it.state == state)
        return {(role, int(index)) for role, _, index in names}


@dataclass(frozen=True)
class HelperStatus:
    """The state of a helper role since the job was last admitted."""

    started: Annotated[bool, Field(alias="begun")] = False  # or failed to; training may start
    outcome: Literal["", "succeeded", "failed"] = ""  # set when it will not run again
    # The latest incarnation whose exit has been handled.
    handled_incarnation: Annotated[int, Field(alias="spent")] = 0
    since: Time | None = None  # when it started running
    fast_failures: Annotated[int, Field(alias="young")] = 0  # in a row
    not_before: Time | None = None
    failures: int = 0
    last_error: Annotated[str, Field(alias="mishap")] = ""


@dataclass(frozen=True)
class FailureCounts:
    """The counters that the limits of `spec.monitor` apply to."""

    restarts: int = 0  # of the whole group, after failures
    failed: Ranges = field(default_factory=dict)
    last_round_start: Annotated[Time | None, Field(alias="began")] = None
    step: int | None = None  # at the latest failure
    errors: dict[str, int] = field(default_factory=dict)  # repeats of each error without progress
    bug: str = ""  # the latest error, if it looks like a bug
    bugs: int = 0  # repeats of that bug in a row
    # The node and the error of the latest failures.
    node_failures: Annotated[tuple[tuple[str, str], ...], Field(alias="strikes")] = ()
    avoided_after: int = 0  # later incarnations were created to avoid `avoidedNodes`


@dataclass(frozen=True)
class Notice:
    """An event that has not been delivered to the webhook yet."""

    event: str
    time: Time
    round: int
    reason: str
    message: str
    tries: int = 1  # including the current try


@dataclass(frozen=True)
class Rejections:
    """The back-off of replicas that their nodes keep rejecting."""

    slots: Ranges
    count: int  # in a row
    incarnation: int  # the latest that has been counted
    not_before: Time


@dataclass(frozen=True)
class InternalStatus:
    """The state that only the lifecycle reads. It is not a public interface."""

    version: Literal[1] = 1
    incarnation: int = 0  # the latest that was assigned
    # The job's phase until its ranks run again.
    pending_phase: Annotated[Phase, Field(alias="interlude")] = Phase.STARTING
    waiting_since: Time | None = None  # admitted, and not running
    fast_failures: Annotated[int, Field(alias="youngRounds")] = 0  # of rounds, in a row
    not_before: Time | None = None
    restart: str = ""  # the latest restart request that was carried out
    stacks: str = ""  # the latest request for stacks that was carried out
    launch: int = 1  # which of a shell line's torchrun calls the job is at
    handled_exits: Annotated[tuple[str, ...], Field(alias="accounted")] = ()  # `Replica.identity`
    # How many replicas in a row died while they were joining a running job, and the last error.
    join_failures: Annotated[int, Field(alias="setbacks")] = 0
    join_failure_message: Annotated[str, Field(alias="setback")] = ""
    replace_after: Time | None = None
    rejections: Rejections | None = None
    ended_alone: Ranges = field(default_factory=dict)  # had exited before the job ended
    helpers: dict[str, HelperStatus] = field(default_factory=dict)  # by role
    failure_counts: Annotated[FailureCounts, Field(alias="tally")] = field(
        default_factory=FailureCounts
    )
    notices: tuple[Notice, ...] | None = None
    retried_sizes: dict[str, int] | None = None  # sizes that get a second try at starting
    working_sizes: dict[str, int] | None = None  # of the latest round whose script started
    positions: dict[str, dict[int, int]] | None = None  # by role; see `RolePlan.moved`
    spare_failures: SpareFailures | None = None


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
class Status(Stored):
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
    replicas: int = 0  # that exist, in any state
    incident: Incident | None = None
    default_backoff_limit: int | None = None  # see `lifecycle.failures.failure_policy`
    size_fallback: SizeFallback | None = None
    avoided_nodes: tuple[str, ...] | None = None
    progress: Progress | None = None
    shards: dict[str, ShardStatus] | None = None  # by queue
    grant: Grant = field(default_factory=Grant)
    group: Group | None = None
    internal: Annotated[InternalStatus, Field(alias="ledger")] = field(
        default_factory=InternalStatus
    )

    @property
    def final(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)

    @property
    def is_first_start(self) -> bool:
        """Whether no round has been opened yet, so that no recovery waits for the job."""
        return not self.group and self.internal.pending_phase is Phase.STARTING

    def with_internal(self, **changes: Any) -> "Status":
        return replace(self, internal=replace(self.internal, **changes))
