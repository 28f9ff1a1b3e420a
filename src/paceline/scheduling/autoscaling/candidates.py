"""Computes the sizes that each autoscaled job may have in this pass, and the utility of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.api.plan import RolePlan
from paceline.scheduling.admission.existing import hold_reason
from paceline.scheduling.autoscaling.policies import Completion, Fulfilment, Utility, work_left
from paceline.scheduling.autoscaling.rates import (
    PRIOR,
    Curve,
    Rates,
    curve_of,
    inherit,
    learn,
    rate_of,
)
from paceline.scheduling.placement.node_index import Shape
from paceline.scheduling.snapshot import JobInfo, Request, Snapshot

_REVIEW_SETTLES = 4  # how often a steady job's rate is looked at
_MAX_GROWTH = 4  # times the largest size seen, while a wrong guess would cost other jobs
_NEXT_RATE_SETTLES = 40  # how long a resized job may take to report a rate again
_FIRST_RATE_SETTLES = 12  # how long after admission a job may take to show its first rate
_MIN_SPEEDUP = 1.05
_MAX_SIMILAR = 16
_Similar = dict[object, list[Rates]]
_SPLITS_WELL = 0.85  # of its rate on one full node, with one more replica on another


@dataclass(eq=False, slots=True)
class Candidate:
    info: JobInfo
    role: RolePlan  # the autoscaled role
    granted: int  # that role's size before this pass
    shape: Shape
    utility: Utility
    least: int  # in this pass
    most: int
    together: int = 0  # up to this size, it grows only so that one node holds it
    weight: float = 1.0  # of one replica
    is_new: bool = False  # it has just started, and has not reported a rate yet
    target: int = 0

    @property
    def size(self) -> int:
        return self.info.size(self.info.autoscaled_role)

    def request(self, size: int, *, on_one_node: bool = False) -> Request:
        info, role = self.info, self.info.autoscaled_role
        slots = {role: info.missing_slots(role, size)}
        return Request(info, slots, info.shapes, on_one_node=on_one_node)

    def precedence(self) -> tuple[bool, int]:
        borrows = any(account.borrows(1) for account, _ in self.shape.charges)
        return not borrows, self.info.claim.priority


def candidates_of(infos: Sequence[JobInfo], snapshot: Snapshot) -> list[Candidate]:
    similar: _Similar = {}
    for info in infos:
        if len(info.rates) > 1 and (kind := _similarity_key(info)):
            similar.setdefault(kind, []).append(info.rates)
    needs = [info.shapes[info.autoscaled_role].need[0] for info in infos]
    idle = {resource: snapshot.node_index.totals(resource)[1] for resource in dict(needs)}
    candidates = []
    for info, (resource, amount) in zip(infos, needs, strict=True):
        # A new job need not start small if its largest size fits in the idle capacity.
        has_enough_idle = idle[resource] >= amount * info.claim.roles[info.autoscaled_role].desired
        has_competitors = len(infos) > 1 and (bool(info.granted) or not has_enough_idle)
        candidates.append(_candidate(info, snapshot, similar, has_competitors))
    return candidates


def _similarity_key(info: JobInfo) -> object:
    """Is equal for the runs of one sweep: what a replica needs, and the number of steps."""
    total = info.claim.progress.total if info.claim.progress else None
    return (info.shapes[info.autoscaled_role].need, total) if total else None


def _candidate(
    info: JobInfo, snapshot: Snapshot, similar: _Similar, has_competitors: bool
) -> Candidate:
    claim, settings, now, name = info.claim, snapshot.settings, snapshot.now, info.autoscaled_role
    role, grant, size = claim.roles[name], claim.grant, info.size(name)
    steady = size if grant.sizes.get(name) == size else 0
    since = claim.training_since
    if since is None:
        since = (grant.resized or info.admitted) + settings.resize_seconds
    settled = max(since, grant.resized or since) + settings.settle_seconds
    review = _REVIEW_SETTLES * settings.settle_seconds or 1
    has_rate = claim.training_since is not None and claim.progress and rate_of(claim.progress)
    if settings.autoscaler == "learning" and not has_rate and now < settled + review:
        review /= _REVIEW_SETTLES  # its steps are slow, and it cannot grow until one is timed
    # All jobs use the same grid of times, so that one pass reviews them all.
    snapshot.wake_times.append(settled if now < settled else (now // review + 1) * review)
    granted, utility = grant.sizes.get(name, 0), Fulfilment(role.least, role.desired)
    candidate = Candidate(info, role, granted, info.shapes[name], utility, role.least, role.desired)
    if settings.autoscaler == "learning":
        _learn(candidate, snapshot, now - settled, similar)
        _set_utility(candidate, snapshot, now - settled, has_competitors)
    # Without this wait, a job that starts slowly would be resized before it is ever measured.
    rate_wait = _NEXT_RATE_SETTLES * settings.settle_seconds if info.rates and not has_rate else 0
    if steady and now < settled + rate_wait and grant.resized is not None:
        candidate.most = size  # until its rate at this size is known
        # A job that moves to another node keeps its old replicas until the new ones train.
        if settings.autoscaler == "edl" or (candidate.together and claim.training_since is None):
            candidate.least = size
    if info.reason in ("Preempted", "PlacementTimeout") or hold_reason(info, snapshot):
        candidate.most = min(candidate.most, size)
    return candidate


def _counts_by_node(candidate: Candidate, per_node: int) -> list[int]:
    """Returns its replicas on each node, if it spans nodes but would fit on one node."""
    claim, name = candidate.info.claim, candidate.info.autoscaled_role
    if candidate.granted > per_node:
        return []
    nodes = {slot: claim.nodes.get(slot) for slot in candidate.info.granted if slot[0] == name}
    counts = Counter(filter(None, nodes.values()))
    return list(counts.values()) if len(counts) > 1 else []


def _learn(candidate: Candidate, snapshot: Snapshot, settled: float, similar: _Similar) -> None:
    """Records the job's rate. `settled` is the seconds since the rate counts, or negative."""
    info, claim, granted = candidate.info, candidate.info.claim, candidate.granted
    per_node = snapshot.node_index.per_node(candidate.shape)
    trains = claim.training_since is not None and settled >= 0
    if granted and trains and claim.progress and (rate := rate_of(claim.progress)):
        # Sizes up to `per_node` mean one node. A split job measures the first size above that.
        size = per_node + 1 if _counts_by_node(candidate, per_node) else granted
        first = settled < snapshot.settings.settle_seconds
        info.rates = learn(info.rates, size, rate * (size / granted) ** PRIOR, first=first)
        if len(info.rates) == 1:
            info.rates = inherit(info.rates, similar.get(_similarity_key(info), [])[:_MAX_SIMILAR])


def _set_utility(
    candidate: Candidate, snapshot: Snapshot, settled: float, has_competitors: bool
) -> None:
    info, settings, now = candidate.info, snapshot.settings, snapshot.now
    claim, per_node = info.claim, snapshot.node_index.per_node(candidate.shape)
    role, granted = candidate.role, candidate.granted
    steady = granted if granted == candidate.size else 0
    rates, curve = info.rates, curve_of(info.rates, per_node)
    left = work_left(claim, curve, role.least, rates, now)
    candidate.weight = snapshot.node_index.weight(candidate.shape)
    utility = candidate.utility = Completion(
        role, curve, left, steady, settled, settings.resize_seconds, per_node, candidate.weight
    )
    if not rates:
        rate_due = info.admitted + _FIRST_RATE_SETTLES * settings.settle_seconds
        if has_competitors and settled < 0 and claim.grant.resized is None:
            # Many jobs end before a resize would be worth its cost.
            candidate.most, candidate.is_new = min(max(role.least, granted), candidate.most), True
        elif has_competitors and now < rate_due:
            # Its steps may only be slow, and its length is a guess until it shows a rate.
            candidate.most = min(max(_MAX_GROWTH * role.least, granted), candidate.most)
        return
    sizes = sorted(map(int, rates))
    if has_competitors:
        candidate.most = min(max(_MAX_GROWTH * sizes[-1], granted, role.least), candidate.most)
    if per_node > 1 and curve.at(per_node + 1) < _SPLITS_WELL * curve.at(per_node):
        candidate.together = per_node
        if steady and (counts := _counts_by_node(candidate, per_node)):
            candidate.most = max(*counts, role.least)
    elif steady > max(role.least, per_node) and utility.is_long(steady):
        # Only a smaller size can show that some of its replicas do not help.
        if sizes[0] > per_node + 1 and per_node >= max(role.least, 2):
            candidate.most = per_node
        elif sizes == [steady] or (not has_competitors and _may_be_too_large(steady, sizes, curve)):
            # Competing jobs shrink a job anyway, which measures the smaller sizes.
            candidate.most = max(steady // 2, role.least)


def _may_be_too_large(size: int, sizes: list[int], curve: Curve) -> bool:
    """Returns whether half the size is untried, and twice the size was no faster."""
    if size not in sizes or any(size // 2 <= each < size for each in sizes):
        return False
    return sizes[-1] >= 2 * size and curve.at(sizes[-1]) < _MIN_SPEEDUP * curve.at(size)
