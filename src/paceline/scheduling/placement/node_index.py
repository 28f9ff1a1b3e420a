"""The free capacity of each node, indexed so that a search does not visit every node."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

from paceline.api.model import GPU
from paceline.api.status import slot_name
from paceline.scheduling.admission.quotas import ZERO, Account
from paceline.scheduling.model import (
    PODS,
    Amounts,
    Claim,
    ClusterResources,
    Constraints,
    Devices,
    Node,
)
from paceline.scheduling.placement.matching import node_matches

Need = tuple[tuple[str, Decimal], ...]
Layout = list[tuple["NodeInfo", int]]  # how many replicas go where
_MANY = Decimal(10**9)
_TIGHT_TRIES = 16
_MAX_MISSES = 64


@dataclass(eq=False, slots=True)
class Shape:
    """What one replica needs, and where it may run. Equal shapes are one object."""

    need: Need  # from its node
    charges: tuple[tuple[Account, Decimal], ...] = ()
    constraints: Constraints = Constraints()  # noqa: RUF009
    avoid: frozenset[str] = frozenset()
    gpus: int = 0  # how many devices it gets on a node that names them; 0 if no node does
    visible_devices: Mapping[str, Devices] = field(default_factory=dict)
    flavors: tuple[str, ...] = ()
    # `NodeIndex` computes these on first use.
    hosts: frozenset[int] | None = None
    per_node: int = 0
    weight: float = 0


@dataclass(eq=False, slots=True)
class NodeInfo:
    """A node, and what is free on it during one pass."""

    number: int
    node: Node
    free: dict[str, Decimal]  # after the leaving replicas have gone
    leaving: dict[str, Decimal] = field(default_factory=dict)  # what they hold until then
    taken_devices: set[str] = field(default_factory=set)
    leaving_devices: set[str] = field(default_factory=set)

    def room(self, shape: Shape, *, at_once: bool = False) -> int:
        """Returns how many such replicas fit. With `at_once`, leaving replicas still count."""
        most, free = _MANY, self.free
        for resource, amount in shape.need:
            left = free.get(resource, ZERO)
            if at_once:
                left -= self.leaving.get(resource, ZERO)
            if left < amount:
                return 0
            if left < most * amount:
                most = left // amount
        if shape.gpus and self.node.devices is not None:
            return min(int(most), len(self.free_devices(shape)) // shape.gpus)
        return int(most)

    def mark_devices(self, devices: Devices, *, taken: bool, in_use: bool) -> None:
        """Takes or releases devices. Devices that are released while `in_use` are leaving."""
        if taken:
            self.taken_devices.update(devices)
            self.leaving_devices.difference_update(devices if in_use else ())
        else:
            self.taken_devices.difference_update(devices)
            self.leaving_devices.update(devices if in_use else ())

    def free_devices(self, shape: Shape) -> list[str]:
        """Returns the devices that such a replica could be given, the idle devices first."""
        if self.node.devices is None:
            return []
        visible = shape.visible_devices.get(self.node.name, self.node.devices)
        free = (device for device in visible if device not in self.taken_devices)
        return sorted(free, key=self.leaving_devices.__contains__)


def _empty(node: Node, amounts: Amounts) -> NodeInfo:
    return NodeInfo(0, node, {PODS: _MANY, **amounts})


def _counting_devices(nodes: Sequence[Node], claims: Iterable[Claim]) -> list[Node]:
    """Sets the amount of GPUs of each node that names its devices.

    The devices that claims name count too. A node's own list has no MIG devices, and it may have
    been shortened while jobs were running.
    """
    known = {node.name: set(node.devices) for node in nodes if node.devices is not None}
    for claim in claims:
        for name in claim.visible_devices.keys() & known.keys():
            known[name].update(claim.visible_devices[name])
        for slot, name in claim.nodes.items():
            if name in known:
                granted = claim.grant.devices.get(slot_name(slot), ())
                known[name].update(claim.alive.get(slot, ()), granted)
    return [
        replace(node, amounts={**node.amounts, GPU: Decimal(len(known[node.name]))})
        if node.name in known
        else node
        for node in nodes
    ]


class NodeIndex:
    def __init__(
        self, cluster: ClusterResources, claims: Iterable[Claim], *, empty: bool = False
    ) -> None:
        """With `empty`, unmanaged pods are left out, and every node counts as ready."""
        nodes = cluster.nodes
        self.has_devices = any(node.devices is not None for node in nodes)
        if self.has_devices:
            nodes = _counting_devices(nodes, claims)
        self.hosts = [
            NodeInfo(n, node, {PODS: _MANY, **node.amounts}) for n, node in enumerate(nodes)
        ]
        for host in [] if empty else self.hosts:
            for resource, amount in host.node.used.items():
                host.free[resource] = host.free.get(resource, ZERO) - amount
        self.by_name = {host.node.name: host for host in self.hosts}
        self.ready = [host for host in self.hosts if empty or host.node.ready]
        self._limited = (
            {name for node in nodes for name in node.amounts} if cluster.ignores_unlisted else None
        )
        self._eligible: dict[Constraints, frozenset[int]] = {}
        self._misses = 0  # nodes that had enough of one resource, but not of another
        self._totals: dict[str, Decimal] = {}
        self._kinds: dict[Constraints, list[NodeInfo]] = {}  # an empty node of each size
        self._sorted: dict[str, list[tuple[Decimal, int]]] = {}
        self._stale: dict[str, dict[int, Decimal]] = {}  # the outdated amounts in `_sorted`

    def need_of(self, resources: Amounts) -> Need:
        """Returns the limited resources. Devices come first, because packing them matters most."""
        need = [
            (resource, amount)
            for resource, amount in resources.items()
            if amount and (self._limited is None or resource in self._limited)
        ]
        return (*sorted(need, key=lambda each: ("/" not in each[0], each[0])), (PODS, Decimal(1)))

    def eligible(self, shape: Shape) -> frozenset[int]:
        if shape.hosts is None:
            if (hosts := self._eligible.get(shape.constraints)) is None:
                hosts = self._eligible[shape.constraints] = frozenset(
                    h.number for h in self.ready if node_matches(h.node, shape.constraints)
                )
            avoided = {self.by_name[name].number for name in shape.avoid if name in self.by_name}
            shape.hosts = hosts - avoided if avoided else hosts
        return shape.hosts

    def per_node(self, shape: Shape) -> int:
        """Returns how many such replicas fit on the largest node that they may use."""
        if shape.per_node or len(self.hosts) == 1:  # with one node, no size is spread over nodes
            return shape.per_node or 1
        if (kinds := self._kinds.get(shape.constraints)) is None:
            numbers = self.eligible(Shape(shape.need, (), shape.constraints))
            nodes = {tuple((n := self.hosts[at].node).amounts.items()): n for at in numbers}
            kinds = [_empty(node, node.amounts) for node in nodes.values()]
            self._kinds[shape.constraints] = kinds
        shape.per_node = max([1, *(host.room(shape) for host in kinds)])
        return shape.per_node

    def weight(self, shape: Shape) -> float:
        """Returns the largest share of any resource that one such replica takes."""
        if not shape.weight:
            shares = [a / total for name, a in shape.need[:-1] if (total := self._total(name))]
            shape.weight = float(max(shares, default=1))
        return shape.weight

    def _total(self, resource: str) -> Decimal:
        if resource not in self._totals:
            amounts = (host.node.amounts.get(resource, ZERO) for host in self.ready)
            self._totals[resource] = sum(amounts, ZERO)
        return self._totals[resource]

    def take(self, host: NodeInfo, need: Need, count: int) -> None:
        """Subtracts the need of `count` replicas from a node. A negative count adds it back."""
        free = host.free
        for resource, amount in need:
            before = free.get(resource, ZERO)
            free[resource] = before - amount * count
            if resource in self._stale:
                self._stale[resource].setdefault(host.number, before)

    def find(
        self, shape: Shape, count: int, near: Sequence[NodeInfo] = (), *, at_once: bool = False
    ) -> Layout | None:
        """Returns nodes for `count` replicas: few nodes, and so that whole nodes stay free."""
        need, eligible = shape.need, self.eligible(shape)
        layout: Layout = []
        for host in near:
            if host.number in eligible and (room := host.room(shape, at_once=at_once)):
                layout.append((host, min(room, count)))
                if (count := count - room) <= 0:
                    return layout
        filled = {host.number for host in near}
        order, amount, bottom = self._scarcest(need)
        top, shorter = len(order), True
        while top > bottom:
            if shorter:
                start = bisect_left(order, (amount * count, -1), bottom, top)
                for _, number in order[start : min(start + _TIGHT_TRIES, top)]:
                    host = self.hosts[number]
                    usable = number in eligible and number not in filled
                    if usable and host.room(shape, at_once=at_once) >= count:
                        return [*layout, (host, count)]
            top, shorter = top - 1, False
            if (number := order[top][1]) in eligible and number not in filled:
                host = self.hosts[number]
                if room := host.room(shape, at_once=at_once):
                    layout.append((host, min(room, count)))
                    if (count := count - room) <= 0:
                        return layout
                    shorter = True
                elif not at_once:
                    self._misses += 1
        return None

    def nearest_to_free(self, shape: Shape, count: int) -> Layout | None:
        """Returns where the replicas would fit soonest if jobs ended and no job started."""

        def readiness(number: int) -> tuple[Decimal, int]:
            free = self.hosts[number].free
            return -min(free.get(name, ZERO) / amount for name, amount in shape.need), number

        layout: Layout = []
        for number in sorted(self.eligible(shape), key=readiness):
            node = self.hosts[number].node
            whole = {name: each - node.used.get(name, ZERO) for name, each in node.amounts.items()}
            if room := _empty(node, whole).room(shape):
                layout.append((self.hosts[number], min(room, count)))
                if (count := count - room) <= 0:
                    return layout
        return None

    def totals(self, resource: str) -> tuple[Decimal, Decimal]:
        """Returns how much the ready nodes have, and how much of that is free."""
        free = sum([host.free.get(resource, ZERO) for host in self.ready], ZERO)
        return self._total(resource), free

    def _scarcest(self, need: Need) -> tuple[list[tuple[Decimal, int]], Decimal, int]:
        """Returns the nodes sorted by the scarcest resource, and the first node that has enough."""
        best = None
        # Each sorted list costs time, so only the first is used until it causes many misses.
        for resource, amount in (need[:-1] or need) if self._misses > _MAX_MISSES else need[:1]:
            order = self._by_free(resource)
            bottom = bisect_left(order, (amount, -1))
            if best is None or bottom > best[2]:
                best = order, amount, bottom
            if bottom == len(order):
                break
        assert best
        return best

    def _by_free(self, resource: str) -> list[tuple[Decimal, int]]:
        if (order := self._sorted.get(resource)) is None:
            order = sorted((host.free.get(resource, ZERO), host.number) for host in self.ready)
            self._sorted[resource], self._stale[resource] = order, {}
        stale = self._stale[resource]
        for number, before in stale.items():
            if (after := self.hosts[number].free[resource]) != before:
                at = bisect_left(order, (before, number))
                if at < len(order) and order[at][1] == number:  # a node that is not ready is absent
                    del order[at]
                    insort(order, (after, number))
        stale.clear()
        return order
