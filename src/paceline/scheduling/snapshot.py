"""The allocations during one pass. Every change can be undone, so callers can try alternatives."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice, product

from paceline.api.model import GPU
from paceline.api.status import Slot
from paceline.scheduling.admission.quotas import PLANNED, PRESENT, ZERO, Account, Quotas
from paceline.scheduling.model import (
    PODS,
    Claim,
    ClusterResources,
    Constraints,
    Devices,
    Queue,
    Settings,
)
from paceline.scheduling.placement.matching import flavor_matches, with_flavor
from paceline.scheduling.placement.node_index import Layout, NodeIndex, NodeInfo, Shape

Flavors = dict[str, tuple[str, ...]]  # by role
_ANYWHERE = Constraints()
_MAX_CHOICES = 256  # of flavors for all of a job's roles


@dataclass(eq=False, slots=True)
class Allocation:
    """The quota, node and devices of one replica."""

    slot: Slot
    shape: Shape
    host: NodeInfo | None = None
    devices: Devices = ()
    in_use: bool = False  # a replica may use it, so its release frees it only in a later pass
    promised: bool = False  # a leaving replica still uses this capacity


@dataclass(eq=False, slots=True)
class JobInfo:
    """A job during one pass."""

    claim: Claim
    queue: str
    admitted: float
    flavors: Flavors = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)  # by role
    allocations: dict[Slot, Allocation] = field(default_factory=dict)
    granted: Set[Slot] = frozenset()  # before this pass
    leaving: dict[Slot, Allocation] = field(default_factory=dict)
    promised: bool = False  # a part of its minimum is only promised, so it is granted nothing yet
    autoscaled_role: str = ""  # the autoscaler picks this role's size
    reason: str = ""
    shortfall: str = ""
    timeouts: int = 0
    choices: "list[tuple[Flavors, Request]] | None" = None  # of `Snapshot.choices`
    not_before: float | None = None
    rates: dict[str, float] = field(default_factory=dict)

    def size(self, role: str) -> int:
        if len(self.claim.roles) == 1:
            return len(self.allocations)
        return sum(slot[0] == role for slot in self.allocations)

    def in_release_order(self, role: str) -> list[Allocation]:
        """Returns the allocations of a role, in the order in which they should be released."""
        own = [each for slot, each in self.allocations.items() if slot[0] == role]
        if role != self.autoscaled_role or len({each.host for each in own}) < 2:
            position = self.claim.roles[role].position
            return sorted(own, key=lambda s: (s.in_use and bool(s.host), -position(s.slot[1])))
        # Node by node, so that the remaining replicas stay together and whole nodes become free.
        counts = Counter(each.host for each in own)
        firsts = {each.host: each.slot[1] for each in sorted(own, key=lambda s: -s.slot[1])}
        return sorted(
            own,
            key=lambda s: (s.in_use and bool(s.host), counts[s.host], -firsts[s.host], -s.slot[1]),
        )

    def spares(self, role: str) -> list[Allocation]:
        """Returns what a role holds beyond its desired size, the highest position first."""
        plan = self.claim.roles[role]
        if not plan.spares or (count := self.size(role) - plan.desired) <= 0:
            return []
        own = (each for slot, each in self.allocations.items() if slot[0] == role)
        return sorted(own, key=lambda each: -plan.position(each.slot[1]))[:count]

    def missing_slots(self, role: str, size: int) -> list[Slot]:
        """Returns the slots that would bring the role to `size`."""
        plan = self.claim.roles[role]
        count = min(size + len(self.leaving), max(size, plan.desired))
        indexes = plan.indexes(count) if plan.vacant or plan.moved else range(count)
        slots = [slot for index in indexes if (slot := (role, index)) not in self.allocations]
        if self.leaving:
            slots.sort(key=lambda slot: slot not in self.leaving)
        return slots[: max(size - self.size(role), 0)]

    def set_reason(self, reason: str, shortfall: str) -> None:
        """Records why the job has less than it asks for, unless it has a reason already."""
        if not self.reason:
            self.reason, self.shortfall = reason, shortfall


@dataclass(slots=True)
class Request:
    """More allocations for a job. It gets all of them or none."""

    job: JobInfo
    slots: Mapping[str, Sequence[Slot]]  # by role
    shapes: Mapping[str, Shape]
    borrow_depth: int = -1  # see `Account.room`
    quota_only: bool = False  # it is granted even if no node has room
    on_one_node: bool = False  # wherever the job's other replicas are
    _charges: dict[Account, Decimal] | None = None

    @property
    def equivalence_key(self) -> tuple[object, ...]:
        """Is equal for two requests that would get the same answer."""
        parts = ((self.shapes[role], len(slots)) for role, slots in self.slots.items())
        return self.job.queue, self.job if self.job.leaving else None, *parts

    def charges(self) -> dict[Account, Decimal]:
        if (charges := self._charges) is None:
            charges = self._charges = {}
            for role, slots in self.slots.items():
                for account, amount in self.shapes[role].charges:
                    charges[account] = charges.get(account, ZERO) + amount * len(slots)
        return charges

    def within_quota(self, borrow_depth: int) -> bool:
        for account, amount in self.charges().items():
            if account.room(PLANNED, borrow_depth) < amount:
                return False
        return True


_Plan = tuple[list[Allocation], list[tuple[Shape, list[Slot], Layout, list[Devices]]]]


class Snapshot:
    def __init__(
        self,
        cluster: ClusterResources,
        settings: Settings,
        claims: Iterable[Claim],
        now: float = 0,
        *,
        empty: bool = False,
    ) -> None:
        self.cluster, self.settings, self.now = cluster, settings, now
        self.wake_times: list[float] = []  # when to schedule again even if nothing happens
        self.node_index = NodeIndex(cluster, claims, empty=empty)
        self.quotas = Quotas(cluster)
        self._leaving = 0
        self._shapes: dict[object, Shape] = {}
        self._options: dict[object, list[tuple[str, ...]]] = {}

    def queue(self, name: str) -> Queue:
        return self.cluster.queues.get(name, self.settings.default_queue)

    def shape(self, claim: Claim, role: str, queue: str, flavors: tuple[str, ...]) -> Shape:
        resources = claim.roles[role].resources
        constraints = claim.constraints.get(role, _ANYWHERE)
        visible = claim.visible_devices
        key = (*resources.items(), queue, flavors, constraints, claim.avoid, *visible.items())
        if shape := self._shapes.get(key):
            return shape
        asked = {**resources, PODS: Decimal(1)}
        charges = tuple(
            (account, asked[resource])
            for (flavor, resource), account in self.quotas.accounts.get(queue, {}).items()
            if (flavor in flavors or not flavor) and asked.get(resource)
        )
        for name in flavors:
            if name in self.cluster.flavors:
                constraints = with_flavor(constraints, self.cluster.flavors[name])
        gpus = int(resources.get(GPU, 0)) if self.node_index.has_devices else 0
        need = self.node_index.need_of(resources)
        shape = Shape(need, charges, constraints, claim.avoid, gpus, visible, flavors)
        return self._shapes.setdefault(key, shape)

    def options(self, claim: Claim, role: str, queue: str) -> list[tuple[str, ...]]:
        """Returns the combinations of flavors for a role, with one flavor from each group."""
        asked = (PODS, *(name for name, amount in claim.roles[role].resources.items() if amount))
        constraints = claim.constraints.get(role, _ANYWHERE)
        if (known := self._options.get(key := (queue, asked, constraints))) is not None:
            return known
        flavors = self.cluster.flavors
        groups = [
            [n for n in group if n not in flavors or flavor_matches(flavors[n], constraints)]
            for group in self.queue(queue).groups
            if any(resource in quotas for quotas in group.values() for resource in asked)
        ]
        covered = {PODS, *(resource for _, resource in self.quotas.accounts.get(queue, ()))}
        if self.queue(queue).exhaustive and not covered.issuperset(asked):
            groups = [[]]
        picks = islice(product(*groups), _MAX_CHOICES)
        return self._options.setdefault(key, [tuple(filter(None, pick)) for pick in picks])

    def choices(self, job: JobInfo) -> list[tuple[Flavors, Request]]:
        """Returns the ways to admit a job at its minimum, in the order in which they are tried."""
        if job.choices is None:
            claim, queue, job.choices = job.claim, job.queue, []
            slots = {
                name: job.missing_slots(name, role.least) for name, role in claim.roles.items()
            }
            options = [self.options(claim, role, queue) for role in slots]
            for picks in islice(product(*options), _MAX_CHOICES):
                flavors = dict(zip(slots, picks, strict=True))
                shapes = {role: self.shape(claim, role, queue, flavors[role]) for role in slots}
                request = Request(job, slots, shapes, quota_only=self.settings.quota_only)
                job.choices.append((flavors, request))
        return job.choices

    def add_batch(self, job: JobInfo, allocations: Sequence[Allocation]) -> None:
        """Adds allocations of one shape that are not leaving. It is faster than `add_each`."""
        counts: dict[NodeInfo, int] = {}
        for allocation in allocations:
            job.allocations[allocation.slot] = allocation
            if host := allocation.host:
                counts[host] = counts.get(host, 0) + 1
                if allocation.devices:
                    host.taken_devices.update(allocation.devices)
        shape = allocations[0].shape
        for host, count in counts.items():
            self.node_index.take(host, shape.need, count)
        for account, amount in shape.charges:
            account.add(PLANNED, amount * len(allocations))
            account.add(PRESENT, amount * len(allocations))

    def add_each(self, job: JobInfo, allocations: Iterable[Allocation]) -> None:
        """Adds allocations to a job. It undoes `release`."""
        for allocation in allocations:
            job.allocations[allocation.slot] = allocation
            self._count(allocation, 1)
            if allocation.in_use:
                del job.leaving[allocation.slot]

    def release(self, job: JobInfo, allocations: Iterable[Allocation]) -> None:
        for allocation in list(allocations):
            del job.allocations[allocation.slot]
            self._count(allocation, -1)
            if allocation.in_use:
                job.leaving[allocation.slot] = allocation

    def fits(self, request: Request) -> bool:
        return request.within_quota(request.borrow_depth) and (
            request.quota_only or self._plan(request, at_once=False) is not None
        )

    def take(self, request: Request) -> list[Allocation] | None:
        """Allocates what is requested, or returns None if it does not fit."""
        if not request.within_quota(request.borrow_depth):
            return None
        plan = self._plan(request, at_once=False)
        if plan and self._leaving and any(h.leaving for each in plan[1] for h, _ in each[2]):
            plan = self._plan(request, at_once=True) or plan
        if plan is None:
            if not request.quota_only:
                return None
            plan = [], [(request.shapes[r], list(own), [], []) for r, own in request.slots.items()]
        job, (allocations, fresh) = request.job, plan
        self.add_each(job, allocations)
        for shape, slots, layout, devices in fresh:
            hosts = (host for host, count in layout for _ in range(count))
            new = [Allocation(slot, shape, next(hosts, None)) for slot in slots]
            for allocation, own in zip(new, devices, strict=False):
                allocation.devices = own
            if not self._leaving:
                self.add_batch(job, new)
            for allocation in new if self._leaving else ():
                is_in_use = allocation.slot in job.leaving or not self._is_free_now(allocation)
                allocation.promised = is_in_use
                self.add_each(job, [allocation])
            allocations += new
        return allocations

    def in_placing_order(self, shapes: Mapping[str, Shape]) -> list[str]:
        """Sorts roles so that the fewest eligible nodes come first, and then the largest."""

        def order(role: str) -> tuple[int, list[tuple[bool, Decimal]]]:
            size = [("/" not in resource, -amount) for resource, amount in shapes[role].need]
            return len(self.node_index.eligible(shapes[role])), size

        return sorted(shapes, key=order)

    def _count(self, allocation: Allocation, sign: int) -> None:
        host, shape = allocation.host, allocation.shape
        self._leaving -= sign * allocation.in_use
        if host:
            self.node_index.take(host, shape.need, sign)
            for resource, amount in shape.need if allocation.in_use else ():
                host.leaving[resource] = host.leaving.get(resource, ZERO) - amount * sign
            if allocation.devices:
                host.mark_devices(allocation.devices, taken=sign > 0, in_use=allocation.in_use)
        for account, amount in shape.charges:
            account.add(PLANNED, amount * sign)
            if not allocation.in_use:
                account.add(PRESENT, amount * sign)

    def _is_free_now(self, allocation: Allocation) -> bool:
        """Returns whether the allocation needs nothing that a leaving replica still uses."""
        host, shape = allocation.host, allocation.shape
        if host and not host.leaving_devices.isdisjoint(allocation.devices):
            return False
        if host and not host.room(shape, at_once=True):
            return False
        return all(account.room(PRESENT) >= amount for account, amount in shape.charges)

    def _plan(self, request: Request, *, at_once: bool) -> _Plan | None:
        roles = [role for role, slots in request.slots.items() if slots]
        if len(roles) == 1:
            return self._plan_in_order(request, roles, at_once)
        roles = self.in_placing_order({role: request.shapes[role] for role in roles})
        plan = self._plan_in_order(request, roles, at_once)
        return plan or self._plan_in_order(request, roles[::-1], at_once)

    def _plan_in_order(self, request: Request, roles: list[str], at_once: bool) -> _Plan | None:
        node_index, job = self.node_index, request.job
        plan: _Plan = [], []
        reserved: list[tuple[NodeInfo, Shape, int, Sequence[str]]] = []

        def reserve(host: NodeInfo, shape: Shape, count: int, devices: Sequence[str]) -> None:
            node_index.take(host, shape.need, count)
            host.taken_devices.update(devices)
            reserved.append((host, shape, count, devices))

        # A replica that was told to leave but is still there can keep its allocation.
        staying = set()
        for slot in (s for role in roles for s in request.slots[role]) if job.leaving else ():
            old = job.leaving.get(slot)
            if old and old.shape is request.shapes[slot[0]]:
                if host := old.host:
                    if not (host.room(old.shape) and host.taken_devices.isdisjoint(old.devices)):
                        continue
                    reserve(host, old.shape, 1, old.devices)
                plan[0].append(old)
                staying.add(slot)
        placed = () if request.on_one_node else job.allocations.values()
        near = list(dict.fromkeys(each.host for each in placed if each.host))
        try:
            for role in roles:
                shape = request.shapes[role]
                if not (slots := [slot for slot in request.slots[role] if slot not in staying]):
                    continue
                layout = node_index.find(shape, len(slots), near, at_once=at_once)
                if layout is None or (request.on_one_node and layout[1:]):
                    return None
                devices: list[Devices] = []  # of each replica
                plan[1].append((shape, slots, layout, devices))
                for host, count in layout if shape.gpus or role != roles[-1] else ():
                    given = host.free_devices(shape)[: count * shape.gpus] if shape.gpus else []
                    devices += [tuple(given[n * shape.gpus :][: shape.gpus]) for n in range(count)]
                    if role != roles[-1]:
                        reserve(host, shape, count, given)
            return plan
        finally:
            for host, shape, count, names in reserved:
                node_index.take(host, shape.need, -count)
                host.taken_devices.difference_update(names)
