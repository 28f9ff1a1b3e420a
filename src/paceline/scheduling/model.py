"""The scheduler's inputs and results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

from paceline.api.plan import RolePlan
from paceline.api.status import Grant, Slot

Amounts = Mapping[str, Decimal]  # by resource
Devices = tuple[str, ...]
Labels = tuple[tuple[str, str], ...]
PODS = "pods"  # every replica takes one, where a node or a queue counts them
LOCALHOST = "localhost"  # the name of the node that the controller itself runs on


@dataclass(frozen=True)
class Taint:
    key: str
    value: str = ""
    effect: str = "NoSchedule"


@dataclass(frozen=True)
class Toleration:
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


@dataclass(frozen=True)
class Requirement:
    """A condition on a node's label, as in node affinity. The key `metadata.name` is its name."""

    key: str
    operator: str
    values: tuple[str, ...] = ()


@dataclass(frozen=True)
class Constraints:
    """Which nodes a pod may use."""

    selector: Labels = ()
    terms: tuple[tuple[Requirement, ...], ...] = ()  # all of any one term must hold
    tolerations: tuple[Toleration, ...] = ()


@dataclass(frozen=True)
class Node:
    """A machine. It has none of a resource that `amounts` omits, but `pods` is then unlimited."""

    name: str
    amounts: Amounts  # allocatable
    used: Amounts = field(default_factory=dict)  # by pods that belong to no claim
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    ready: bool = True  # False while it is cordoned or lost; it then gets no new replica
    # The names of its GPUs, which the scheduler counts and assigns. With None, `amounts` counts
    # the GPUs, and the node itself assigns them.
    devices: Devices | None = None


@dataclass(frozen=True)
class UnmanagedPod:
    """A pending pod that belongs to no claim. Autoscaled jobs shrink to make room for it."""

    amounts: Amounts
    constraints: Constraints = Constraints()


@dataclass(frozen=True)
class Flavor:
    labels: Labels = ()  # of its nodes
    taints: tuple[Taint, ...] = ()  # a job must tolerate these to get the flavor
    tolerations: tuple[Toleration, ...] = ()  # a job gets these with the flavor


@dataclass(frozen=True)
class Quota:
    nominal: Decimal
    borrowing_limit: Decimal | None = None
    lending_limit: Decimal | None = None


# By flavor, in the order in which they are tried, and then by resource. Each role takes all of a
# group's resources from one flavor. The flavor "" needs no definition and means any node.
ResourceGroup = Mapping[str, Mapping[str, Quota]]


@dataclass(frozen=True)
class Preemption:
    """Which jobs a queue's jobs may shrink or suspend. The values and defaults are Kueue's."""

    within_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"] = "Never"
    reclaim: Literal["Never", "LowerPriority", "Any"] = "Never"
    while_borrowing: Literal["Never", "LowerPriority"] = "Never"
    max_priority: int | None = None  # of a victim of `while_borrowing`


@dataclass(frozen=True)
class Queue:
    groups: Sequence[ResourceGroup] = ()
    cohort: str = ""  # a cohort needs no definition
    strict: bool = False  # a job that does not fit blocks the jobs behind it
    stop: Literal["None", "Hold", "HoldAndDrain"] = "None"
    preemption: Preemption = Preemption()
    when_can_borrow: Literal["MayStopSearch", "TryNextFlavor"] = "MayStopSearch"
    when_can_preempt: Literal["MayStopSearch", "TryNextFlavor"] = "TryNextFlavor"
    exhaustive: bool = False  # as in Kueue, a resource with no quota is refused, and not free


@dataclass(frozen=True)
class Cohort:
    parent: str = ""
    groups: Sequence[ResourceGroup] = ()  # its own quota, in addition to what its members lend


@dataclass(frozen=True)
class ClusterResources:
    """The nodes and the queues that jobs share. Flavors, queues and cohorts are by name."""

    nodes: Sequence[Node] = ()
    unmanaged_pods: Sequence[UnmanagedPod] = ()
    flavors: Mapping[str, Flavor] = field(default_factory=dict)
    queues: Mapping[str, Queue] = field(default_factory=dict)
    cohorts: Mapping[str, Cohort] = field(default_factory=dict)
    ignores_unlisted: bool = False  # a resource that no node lists is unlimited, and not absent


@dataclass(frozen=True)
class Settings:
    quota_only: bool = False  # ignores nodes, so that pending pods can trigger a node autoscaler
    placement_seconds: float = 300  # how long a replica may wait for a node
    overtake_seconds: float = 600  # how long later jobs may overtake a waiting job
    autoscaler: Literal["learning", "edl"] = "learning"
    max_load: float = 0.97
    resize_seconds: float = 30  # the training time that a resize is assumed to cost
    settle_seconds: float = 15  # how long a job trains at a size before its rate counts
    # For jobs that name no queue, and for all jobs while no queue is defined.
    default_queue: Queue = Queue(preemption=Preemption("LowerPriority"))


@dataclass(frozen=True)
class JobProgress:
    """A job's latest progress."""

    rate: float  # steps a second; 0 if not known
    step: float = 0
    total: float | None = None


@dataclass(frozen=True)
class Claim:
    """What one job asks for and holds. An inactive job has a claim as long as it has replicas."""

    key: str
    name: str
    roles: Mapping[str, RolePlan]  # under `autoscale`, `desired` is the most
    priority: int = 0
    created: float = 0.0
    active: bool = True  # False once suspended or finished
    grant: Grant = field(default_factory=Grant)  # as stored
    alive: Mapping[Slot, Devices] = field(default_factory=dict)  # replicas that are not yet gone

    queue: str = ""  # a key of `ClusterResources.queues`
    held: str = ""  # why it may not be admitted or grow, as in "the job {held}"
    drained: bool = False  # for the same reason, it must release what it has

    nodes: Mapping[Slot, str] = field(default_factory=dict)  # for each replica that has a node
    unplaced: Mapping[Slot, float] = field(default_factory=dict)  # since when each pod is pending
    constraints: Mapping[str, Constraints] = field(default_factory=dict)  # by role; no flavors
    avoid: frozenset[str] = frozenset()  # nodes
    # By node, the only GPUs that the job may be given there. It may use any GPU of another node.
    visible_devices: Mapping[str, Devices] = field(default_factory=dict)

    autoscale: bool = False
    training_since: float | None = None  # at its granted size, in this round; None while it is not
    progress: JobProgress | None = None
    time_limit: float | None = None  # the seconds that it may still run, for estimates only


@dataclass(frozen=True)
class QuotaUsage:
    """How much one queue uses of one resource of one flavor."""

    flavor: str
    resource: str
    used: Decimal  # with replicas that are still leaving
    quota: Quota

    @property
    def borrowed(self) -> Decimal:
        return max(self.used - self.quota.nominal, Decimal(0))


@dataclass(frozen=True)
class QueueStatus:
    """A queue, as `paceline queue` shows it. A grant's `shortfall` says why its job waits."""

    use: Sequence[QuotaUsage]  # for the default queue "", what all jobs use of the whole capacity
    admitted: Sequence[str]  # keys of claims
    waiting: Sequence[str]  # the job that is served next comes first


@dataclass(frozen=True)
class ScheduleResult:
    grants: dict[str, Grant]  # for every claim; equal to the claim's grant if nothing has changed
    wake: float | None = None  # when to schedule again even if nothing happens
    # The node that was chosen for each granted replica that has no node yet. The accounting is only
    # right if the replicas go there, so pass the node on, at least as a preference.
    nodes: dict[str, dict[Slot, str]] = field(default_factory=dict)
    queues: dict[str, QueueStatus] = field(default_factory=dict)
