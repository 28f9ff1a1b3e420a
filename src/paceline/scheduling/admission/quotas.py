"""Quotas as Kueue counts them: a tree of accounts for each resource of each flavor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from paceline.scheduling.model import ClusterResources, Cohort, Quota, ResourceGroup

ZERO = Decimal(0)
# Two views of usage: after the leaving replicas have gone, and until then.
PLANNED, PRESENT = 0, 1
FlavorResource = tuple[str, str]  # a flavor and a resource


@dataclass(eq=False, slots=True)
class Account:
    """The quota and usage of one queue or cohort, for one resource of one flavor."""

    key: FlavorResource
    quota: Quota
    parent: "Account | None" = None
    total: Decimal = ZERO  # its own quota, and what its members lend
    kept: Decimal = ZERO  # the part of that which it does not lend
    used: list[Decimal] = field(default_factory=lambda: [ZERO, ZERO])

    def __post_init__(self) -> None:
        self._add_quota(self.quota.nominal)

    def _add_quota(self, amount: Decimal) -> None:
        lent = self.total - self.kept
        self.total += amount
        if self.quota.lending_limit is not None:
            self.kept = max(self.total - self.quota.lending_limit, ZERO)
        if self.parent:
            self.parent._add_quota(self.total - self.kept - lent)

    def add(self, view: int, amount: Decimal) -> None:
        before = self.used[view]
        self.used[view] = after = before + amount
        if self.parent:
            kept = self.kept
            self.parent.add(view, max(after, kept) - max(before, kept) if kept else amount)

    def room(self, view: int = PLANNED, borrow_depth: int = -1) -> Decimal:
        """Returns what is left. It borrows from `borrow_depth` cohorts, or from all if negative."""
        used = self.used[view]
        if not self.parent:
            return self.total - used
        if (room := self.parent.room(view, borrow_depth - 1)) < ZERO:
            room = ZERO
        if used < self.kept:
            room += self.kept - used
        limit = self.quota.borrowing_limit if borrow_depth else ZERO
        return room if limit is None else min(room, self.total + limit - used)

    def borrows(self, levels: int) -> bool:
        """Returns whether the first `levels` accounts, from here upwards, exceed their quota."""
        over = self.used[PLANNED] > self.total
        return over and (levels <= 1 or not self.parent or self.parent.borrows(levels - 1))

    @property
    def overdrawn(self) -> bool:
        used, limit = self.used[PLANNED], self.quota.borrowing_limit
        if not self.parent:
            return used > self.total
        beyond = limit is not None and used > self.total + limit
        return beyond or (used > self.total and self.parent.overdrawn)

    @property
    def root(self) -> "Account":
        return self.parent.root if self.parent else self


class Quotas:
    def __init__(self, cluster: ClusterResources) -> None:
        self.accounts: dict[str, dict[FlavorResource, Account]] = {}  # by queue
        self.ancestors: dict[str, list[str]] = {}  # each queue's cohorts, the nearest first
        self.errors: dict[str, str] = {}  # why a queue admits nothing
        self._cluster = cluster
        self._shared: dict[tuple[str, FlavorResource], Account] = {}
        for name, queue in cluster.queues.items():
            ancestors = self.ancestors[name] = self._cohorts_above(name)
            self.accounts[name] = {}
            for key, quota in _quotas(queue.groups).items():
                self.accounts[name][key] = Account(key, quota, self._of_cohort(ancestors, key))
                if key[0] and key[0] not in cluster.flavors:
                    self.errors[name] = f"names the flavor {key[0]}, which does not exist"

    def _cohorts_above(self, queue: str) -> list[str]:
        ancestors: list[str] = []
        name = self._cluster.queues[queue].cohort
        while name:
            if name in ancestors:
                self.errors[queue] = f"is in the cohort {name}, which is its own ancestor"
                return []
            ancestors.append(name)
            name = self._cluster.cohorts.get(name, Cohort()).parent
        return ancestors

    def _of_cohort(self, ancestors: list[str], key: FlavorResource) -> Account | None:
        if not ancestors:
            return None
        if (ancestors[0], key) not in self._shared:
            groups = self._cluster.cohorts.get(ancestors[0], Cohort()).groups
            quota = _quotas(groups).get(key, Quota(ZERO))
            parent = self._of_cohort(ancestors[1:], key)
            self._shared[ancestors[0], key] = Account(key, quota, parent)
        return self._shared[ancestors[0], key]


def _quotas(groups: Sequence[ResourceGroup]) -> dict[FlavorResource, Quota]:
    return {
        (flavor, resource): quota
        for group in groups
        for flavor, quotas in group.items()
        for resource, quota in quotas.items()
    }
