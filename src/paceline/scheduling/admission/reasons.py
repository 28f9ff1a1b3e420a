"""Says why a job waits, in words that follow "the job".

Grants store these texts, so they avoid numbers and names that change often.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property

from paceline.api.model import GPU
from paceline.api.quantities import format_quantity
from paceline.api.status import Grant, slot_name
from paceline.scheduling.admission.quotas import PLANNED, ZERO, Account
from paceline.scheduling.model import LOCALHOST, PODS
from paceline.scheduling.placement.node_index import NodeIndex, NodeInfo
from paceline.scheduling.snapshot import Allocation, JobInfo, Request, Snapshot

AWAITING = "waits for replicas of"
_MAX_NAMES = 5


@dataclass(frozen=True)
class Obstacle:
    """Why a granted replica has no node, as the back end reports it."""

    message: str
    is_refusal: bool = False  # the replica could not be created, as when a ResourceQuota is full


def explain(grant: Grant, previous: Grant, stored: Grant, obstacle: Obstacle | None) -> Grant:
    """Adds to the scheduler's grant what the scheduler no longer knows, or never knew."""
    if previous.reason == "Preempted" and grant.sizes == previous.sizes != stored.sizes:
        # Only one pass names the preempting job, and the next pass may come before a reconcile.
        return replace(grant, reason=previous.reason, shortfall=previous.shortfall)
    if grant.reason != "PlacementTimeout" or not obstacle:
        return grant
    if obstacle.is_refusal:
        # No event tells when a ResourceQuota is raised, so the back-off must not grow.
        why = f"released its capacity, and will retry: {obstacle.message}"
        return replace(grant, shortfall=why, timeouts=0)
    return replace(grant, shortfall=f"{grant.shortfall}: {obstacle.message}")


class WaitReasons:
    def __init__(self, snapshot: Snapshot, jobs: Sequence[JobInfo]) -> None:
        self._snapshot, self._jobs = snapshot, jobs
        self._could_fit: dict[object, bool] = {}
        self._holders: dict[str, list[str]] = {}

    @cached_property
    def _empty(self) -> Snapshot:
        claims = (job.claim for job in self._jobs)
        return Snapshot(self._snapshot.cluster, self._snapshot.settings, claims, empty=True)

    def could_fit(self, request: Request) -> bool:
        """Returns whether the request would fit if nothing else were running."""
        if (equivalence_key := request.equivalence_key) not in self._could_fit:
            self._could_fit[equivalence_key] = self._empty.fits(self._on_empty(request))
        return self._could_fit[equivalence_key]

    def why_never_fits(self, job: JobInfo) -> str:
        """Returns why the job could not start even if nothing else ran, or an empty text."""
        claim, queue = job.claim, self._snapshot.queue(job.queue)
        requests = [request for _, request in self._snapshot.choices(job)]
        if any(map(self.could_fit, requests)):
            return ""
        if not requests:
            if queue.exhaustive:
                covered = {key[1] for key in self._snapshot.quotas.accounts[job.queue]}
                asked = (r for role in claim.roles.values() for r, n in role.resources.items() if n)
                if missing := next((r for r in asked if r not in covered), None):
                    return f"needs {missing}, for which the queue {job.queue} has no quota"
            return f"has selectors or tolerations that match no flavor of the queue {job.queue}"
        emptied = [self._on_empty(request) for request in requests]
        request = next((each for each in emptied if each.within_quota(-1)), emptied[0])
        for account, amount in request.charges().items():
            if amount > (most := account.room()):
                needs = f"needs {_of_account(amount, account)}"
                return f"{needs}, but the queue {job.queue} allows {format_quantity(most)}"
        node_index = self._empty.node_index
        if host := _only_node(request, node_index):
            node = host.node
            for resource, amount in _needs(request).items():
                limit = _free(host, request, resource)
                if amount > limit:
                    name = "this machine" if node.name == LOCALHOST else f"the node {node.name}"
                    hidden = resource == GPU and limit < len(node.devices or ())
                    has = "CUDA_VISIBLE_DEVICES allows" if hidden else f"{name} has"
                    return f"needs {_amount(amount, resource)}, but {has} {format_quantity(limit)}"
        return _against_nodes(request, node_index, "even when nothing else runs")

    def why_waiting(self, request: Request) -> tuple[str, str]:
        """Returns the reason and the shortfall of a request that does not fit now."""
        job, node_index = request.job, self._snapshot.node_index
        who = ""
        if job.allocations:
            who = "".join(f"{slot_name(slots[0])} " for slots in request.slots.values())
        for account, amount in request.charges().items():
            if amount > account.room():
                unused = account.total - account.used[PLANNED]
                lent = unused >= amount and account.room(borrow_depth=0) < unused
                why = "has lent its quota to other queues" if lent else "has too little quota left"
                needs = f"{who}needs {_of_account(amount, account)}"
                return "WaitingForQuota", f"{needs}, and the queue {job.queue} {why}"
        if not (host := _only_node(request, node_index)):
            return "WaitingForCapacity", who + _against_nodes(request, node_index, "now")
        for resource, amount in _needs(request).items():
            if amount > (free := _free(host, request, resource)):
                names = [name for name in self._holding(resource) if name != job.claim.name]
                by = f" (in use by {', '.join(names[:_MAX_NAMES])})" if names else ""
                left = f"with {format_quantity(max(free, ZERO))} free{by}"
                return "WaitingForCapacity", f"{who}needs {_amount(amount, resource)}, {left}"
        if host.free[PODS] < sum(map(len, request.slots.values())):
            return "WaitingForCapacity", who + _against_nodes(request, node_index, "now")
        return "WaitingForCapacity", f"{who}waits for capacity that other jobs are releasing"

    def why_promised(self, job: JobInfo) -> str:
        """Returns the shortfall of a job whose promised capacity is still in use."""
        names = {job.claim.name} if job.leaving else set()
        for place in _places(each for each in job.allocations.values() if each.promised):
            names.update(self._leaving.get(place, ()))
        return f"{AWAITING} {', '.join(sorted(names)[:_MAX_NAMES]) or 'other jobs'} to stop"

    @cached_property
    def _leaving(self) -> dict[NodeInfo | Account, list[str]]:
        """The names of a few jobs that are leaving each node and each quota."""
        leaving: dict[NodeInfo | Account, list[str]] = {}
        for job in self._jobs:
            for place in _places(job.leaving.values()):
                if len(names := leaving.setdefault(place, [])) < _MAX_NAMES:
                    names += {job.claim.name}.difference(names)
        return leaving

    def _holding(self, resource: str) -> list[str]:
        if resource not in self._holders:
            names = {
                job.claim.name
                for job in self._jobs
                for role, _ in (*job.allocations, *job.leaving)
                if job.claim.roles[role].resources.get(resource)
            }
            self._holders[resource] = sorted(names)[: _MAX_NAMES + 1]
        return self._holders[resource]

    def _on_empty(self, request: Request) -> Request:
        claim, queue = request.job.claim, request.job.queue
        shapes = {
            role: self._empty.shape(claim, role, queue, request.shapes[role].flavors)
            for role in request.slots
        }
        job = JobInfo(claim, queue, 0)
        return Request(job, request.slots, shapes, quota_only=request.quota_only)


def _places(allocations: Iterable[Allocation]) -> Iterator[NodeInfo | Account]:
    for each in allocations:
        yield from filter(None, [each.host, *(account.root for account, _ in each.shape.charges)])


def _only_node(request: Request, node_index: NodeIndex) -> NodeInfo | None:
    """Returns the node if there is only one and the job may use it. Sums then explain a wait."""
    shapes = (request.shapes[role] for role in request.slots)
    is_usable = len(node_index.hosts) == 1 and all(map(node_index.eligible, shapes))
    return node_index.hosts[0] if is_usable else None


def _free(host: NodeInfo, request: Request, resource: str) -> Decimal:
    if resource == GPU and host.node.devices is not None:
        return Decimal(len(host.free_devices(next(iter(request.shapes.values())))))
    return host.free.get(resource, ZERO)


def _needs(request: Request) -> dict[str, Decimal]:
    needs: dict[str, Decimal] = {}
    for role, slots in request.slots.items():
        for resource, amount in request.shapes[role].need[:-1]:
            needs[resource] = needs.get(resource, ZERO) + amount * len(slots)
    return needs


def _against_nodes(request: Request, node_index: NodeIndex, when: str) -> str:
    roles = list(request.slots)
    for role in roles:
        if not node_index.eligible(request.shapes[role]):
            return (
                f"needs a node for {role}, but no ready node matches its selectors and tolerations"
            )
    short = (r for r in roles if not node_index.find(request.shapes[r], len(request.slots[r])))
    if len(roles) > 1 and not (roles := list(short)[:1]):
        return f"needs {_listed(_needs(request).items())} in total, and the nodes lack room {when}"
    count, shape = len(request.slots[roles[0]]), request.shapes[roles[0]]
    needs = _listed(shape.need[:-1] or shape.need)
    each = f" for each of {count} replicas" if count > 1 else ""
    return f"needs {needs}{each}, and the nodes that it may use lack room {when}"


def _listed(amounts: Iterable[tuple[str, Decimal]]) -> str:
    return " and ".join(_amount(amount, resource) for resource, amount in amounts) or "its pods"


def _of_account(amount: Decimal, account: Account) -> str:
    flavor, resource = account.key
    return _amount(amount, resource) + (f" of the flavor {flavor}" if flavor else "")


def _amount(amount: Decimal, resource: str) -> str:
    unit = {GPU: "GPUs", PODS: PODS}.get(resource)
    return f"{format_quantity(amount)} {unit[: -1 if amount == 1 else None] if unit else resource}"
