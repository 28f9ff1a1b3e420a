"""The interfaces that a back end implements, with their contracts.

A back end stores jobs, reports facts about replicas, and carries out actions. It never decides what
happens to a job: `lifecycle` and `scheduling` decide, and the `Reconciler` calls them. Each part of
a back end gets the controller's `JobQueue`, and adds a job to the queue whenever a fact about the
job changes.

All methods run on one event loop. A method that is not `async` must not wait for a network. The
reconciler never works on one job twice at the same time.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.scaling import StoredScaleRequest
from paceline.api.status import Grant, Phase, Slot, Status
from paceline.api.submission import Requests
from paceline.frameworks.contract import RuntimeTraits
from paceline.lifecycle.health.liveness import LivenessLimits, ReplicaState, SupervisorState
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.replica_actions import Create, Dismiss, Forget, Kill
from paceline.protocol.messages import Hello, Order, Setup, Witnesses
from paceline.scheduling.admission.reasons import Obstacle
from paceline.scheduling.admission.start_throttle import StartLimits
from paceline.scheduling.catalog import Catalog
from paceline.scheduling.model import Amounts, ClusterResources, Constraints, Devices, Settings

ReplicaAction = Create | Dismiss | Kill | Forget


@dataclass(frozen=True)
class StoredJob:
    """One version of a job, as the store holds it."""

    uid: str
    created: float
    job: Job
    plan: Plan  # the spec with the user's requests, as this back end can run it
    status: Status
    scale_requests: Sequence[StoredScaleRequest] | None = ()  # oldest first; None if not known yet
    spec_error: str = ""  # why the latest spec is invalid; `job` is then the last valid spec


class Conflict(Exception):
    """The stored job has changed since it was read. The reconciler reads the job again."""


class Records(Protocol):
    """The named documents of one job. They are deleted with the job."""

    seconds_between_writes: float  # the shortest interval for data that changes all the time

    async def load(self, name: str) -> dict[str, Any] | None:
        """Returns the document, or None if there is no document of that name."""

    async def save(self, name: str, body: dict[str, Any]) -> None:
        """Returns when this or a later body is stored. Raises PacelineError if it cannot be."""


class JobStore(Protocol):
    """Holds each job's spec, requests and status, so that they outlive the controller.

    The store calls `JobQueue.remove` when a job no longer needs the controller.
    """

    def phase(self, uid: str) -> Phase | None:
        """Returns the stored phase from memory, or None for an unknown job."""

    async def read(self, uid: str) -> StoredJob | None:
        """Returns the latest known version, or None if the job must not be reconciled now."""

    async def write_status(self, job: StoredJob, status: Status) -> None:
        """Returns when the status would survive a crash of the controller.

        Raises Conflict if another controller may have written a status since `read`. An unchanged
        status is passed too, and must be cheap.
        """

    async def write_requests(self, job: StoredJob, requests: Requests) -> None:
        """Stores the progress of a scale request together with the sizes that it leads to.

        Raises Conflict if the spec or the requests have changed since `read`.
        """

    def check_size(self, job: Job, sizes: dict[str, int]) -> None:
        """Raises InputError if this back end cannot run the job at these sizes."""

    async def delete(self, job: StoredJob) -> None:
        """Deletes a job whose replicas are all gone.

        The store may first give a client time to read the last output. It then enqueues the job.
        """

    def records(self, uid: str) -> Records:
        """Returns the records of a job that `read` has returned."""

    def show_error(self, uid: str, error: str) -> None:
        """Tells the job's user why the controller cannot act on it. An empty text clears that."""

    def reconciled(self, job: StoredJob, replicas: Sequence[Replica]) -> None:
        """Is called at the end of each successful reconcile, with the stored status."""


class Authenticated(NamedTuple):
    """The replica that a supervisor's connection belongs to."""

    supervisor: SupervisorState
    node: str
    # Gets each message first, also after the job was deleted. It returns False to ignore the
    # message, or raises Refusal to make the supervisor kill its ranks.
    accept: Callable[[dict[str, Any]], bool]


class ReplicaRuntime(Protocol):
    """Creates and ends the replicas of jobs, and reports facts about them.

    A runtime inherits from this class, and must implement only the abstract methods. It never
    decides that a replica is lost: `lifecycle.health.liveness` decides that from the facts.
    """

    limits: LivenessLimits = LivenessLimits()
    traits: RuntimeTraits = RuntimeTraits()

    @abstractmethod
    def track(self, job: StoredJob) -> None:
        """Takes the latest version of a job. It is called first in each reconcile."""

    @abstractmethod
    def replicas(self, uid: str) -> Iterable[ReplicaState]:
        """Returns the facts about each replica from `Create` to `Forget`. It changes nothing."""

    @abstractmethod
    def apply(
        self, job: StoredJob, actions: Sequence[ReplicaAction], replicas: list[Replica]
    ) -> None:
        """Starts the actions of a stored decision. Repeating an action must be harmless."""

    @abstractmethod
    def forget(self, uid: str) -> None:
        """Frees the memory that is held for a job."""

    @abstractmethod
    def authenticate(self, hello: Hello) -> Authenticated:
        """Checks a supervisor's token.

        Raises Refusal to make the supervisor stop, or ConnectionError to make it try again.
        """

    @abstractmethod
    def setup(self, uid: str, slot: Slot) -> Setup:
        """Returns what a supervisor gets once on each connection, before its first order."""

    @abstractmethod
    def environment(self, uid: str, slot: Slot) -> Mapping[str, str]:
        """Returns the environment variables that the user has set for the replica's command."""

    @abstractmethod
    def address(self, uid: str, slot: Slot) -> str:
        """Returns the replica's IP address, or an empty text while it has none."""

    def peer_address(self, uid: str, slot: Slot) -> str:
        """Returns the name or address by which the other replicas know this replica."""
        return self.address(uid, slot)

    def rejection(self, uid: str) -> str:
        """Returns why the job's replicas can never be created, or an empty text."""
        return ""

    def shortage(self, count: int) -> str:
        """Returns why `count` more replicas cannot be created now, or an empty text."""
        return ""

    async def prepare(self, job: StoredJob, status: Status) -> None:
        """Finishes whatever a reader of `status` would expect to be finished already."""
        return

    def localize(self, uid: str, slot: Slot, order: Order) -> Order:
        """Returns an order with its paths as the replica sees them."""
        return order

    def deliver(self, uid: str, slot: Slot, order: Order) -> None:
        """Takes the order for a replica of a role that runs without a supervisor."""
        return

    def leaving(self, uid: str) -> Iterable[tuple[Slot, int]]:
        """Returns the slots and incarnations whose supervisors must be told by message to end."""
        return ()

    def witnesses(self, node: str) -> Witnesses | None:
        """Returns the nodes that a supervisor on `node` may ask to extend its lease."""
        return None


ServeConnection = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Listener(Protocol):
    """Accepts the connections of supervisors."""

    needs_heartbeats: bool  # a connection can break without being closed, as on a network
    # When, on the monotonic clock, a caller last had to wait for a free file descriptor.
    starved_at: float

    async def serve(self, handle: ServeConnection) -> None:
        """Runs `handle` for each new connection, until it is cancelled."""


class Admitter(Protocol):
    """Gives each job its grant. A back end uses `AdmissionDriver` with a `ResourceProvider`."""

    def track(self, job: StoredJob) -> None:
        """Takes the latest version of a job. Its stored grant counts from now on."""

    def grant(self, job: StoredJob) -> Grant | None:
        """Returns the job's grant, or None if it is not known yet.

        The admitter enqueues the job when the grant is known, and whenever the grant changes.
        """

    def committed(self, job: StoredJob) -> None:
        """Takes a stored status whose actions have been started.

        Only now may capacity that the job has lost be granted to another job.
        """

    def forget(self, uid: str) -> None:
        """Frees the memory that is held for a job."""


class ExternalAdmitter(Protocol):
    """Another scheduler, which admits some jobs in place of the built-in scheduler."""

    def grant(self, job: StoredJob) -> Grant:
        """Returns what that scheduler allows now. It enqueues the job when that changes."""

    def committed(self, job: StoredJob) -> None:
        """Takes a stored status whose actions have been started."""


AdmitterChoice = ExternalAdmitter | Literal["builtin", "unknown"]


@dataclass(frozen=True)
class Demand:
    """What a job's replicas need on this back end, beyond what the job's plan says."""

    resources: Mapping[str, Amounts] = field(default_factory=dict)  # by role; replaces the plan's
    constraints: Mapping[str, Constraints] = field(default_factory=dict)  # by role
    visible_devices: Mapping[str, Devices] = field(default_factory=dict)  # see `Claim`
    namespace_labels: Mapping[str, str] = field(default_factory=dict)
    node: str = ""  # where every replica runs, if the back end has no choice of nodes


@dataclass(frozen=True)
class Occupancy:
    """The replicas of a job that exist or are being created."""

    devices: Mapping[Slot, Devices]  # has every such replica, also those with no device
    nodes: Mapping[Slot, str] = field(default_factory=dict)
    pending: Mapping[Slot, Obstacle | None] = field(default_factory=dict)  # waiting for a node


class ResourceProvider(Protocol):
    """Reports the nodes, the queues and what jobs use. Inherit from it to get the defaults.

    It calls the driver's `request_pass` when a node changes, and `invalidate` when a queue does.
    """

    # With True, a pass runs in a thread and is followed by a rest, so that a long pass delays no
    # restart. With False, it runs on the event loop at once, so that a short pass delays no start.
    schedules_in_background: bool = False

    @property
    def catalog(self) -> Catalog:
        """The queues, flavors and priority classes."""

    @property
    def settings(self) -> Settings:
        """The scheduler's settings."""

    def resources(self, counted: Set[str]) -> ClusterResources:
        """Returns the nodes and queues. `Node.used` omits the replicas of the `counted` jobs."""

    def demand(self, job: StoredJob) -> Demand:
        """Returns what the job's replicas need. It is called in each reconcile."""

    def occupancy(self, uid: str) -> Occupancy:
        """Returns the replicas of a job, also after the job has been deleted."""

    def is_ready(self) -> bool:
        """Returns whether the nodes and queues are known, and every stored job is tracked."""
        return True

    def choose_admitter(self, job: StoredJob, grant: Grant) -> AdmitterChoice:
        """Returns who admits the job. After "unknown", the provider must call `invalidate`."""
        return "builtin"

    def start_limits(self) -> StartLimits | None:
        """Returns what can be started now, or None if every admitted job may start at once."""
        return None

    def assign(self, uid: str, grant: Grant, nodes: Mapping[Slot, str]) -> None:
        """Takes a grant of the built-in scheduler, and the nodes chosen for its new replicas."""
        return

    def forget(self, job: StoredJob) -> None:
        """Frees what is held for a job."""
        return


@dataclass(frozen=True)
class Backend:
    store: JobStore
    runtime: ReplicaRuntime
    admitter: Admitter
    listener: Listener
