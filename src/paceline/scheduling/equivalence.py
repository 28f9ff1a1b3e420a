"""Schedules a thousand equal waiting jobs at about the cost of a few.

Among jobs that ask for the same, the oldest is served first, and after one is refused, all later
jobs are refused too. So a pass needs only the first few jobs of each equivalence class. The other
jobs get a message that stays the same while they move up.
"""

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from paceline.api.model import GPU
from paceline.api.status import Grant
from paceline.scheduling.admission.reasons import AWAITING
from paceline.scheduling.model import Claim, ClusterResources, QueueStatus, ScheduleResult

_BEHIND = Grant(
    reason="WaitingInLine", shortfall="waits behind earlier jobs that ask for the same resources"
)
_EXPLAINED = 4  # how many refused jobs of a class are told what they lack, and who holds it


def _age(claim: Claim) -> tuple[float, str]:
    return claim.created, claim.key


@dataclass
class _Class:
    claims: list[Claim] = field(default_factory=list)  # oldest first
    front: int = _EXPLAINED  # how many claims the scheduler sees
    rest: Grant = _BEHIND  # the answer for the other claims


@dataclass(frozen=True)
class PassResult:
    """The result of one pass. It does not change when the claims change."""

    scheduled: ScheduleResult  # for the claims that the scheduler has seen
    grants: dict[str, Grant]  # for each claim that is new, or whose grant may have changed
    _claims: Mapping[str, Claim]
    _skipped: Sequence[tuple[str, Sequence[Claim]]]  # each after the key of the claim before them

    @property
    def claims(self) -> list[Claim]:
        return list(self._claims.values())

    @cached_property
    def queues(self) -> dict[str, QueueStatus]:
        """The status of each queue, as a pass over all claims would give it."""
        queues = {}
        for name, queue in self.scheduled.queues.items():
            seen = {*queue.admitted, *queue.waiting}
            ahead = {key: key for key in queue.waiting}
            ahead |= {c.key: last for last, rest in self._skipped if last in seen for c in rest}
            order = {}
            for key, last in ahead.items():
                claim, reason = self._claims[key], self.scheduled.grants[last].reason
                order[key] = reason == "NeverFits", -claim.priority, _age(claim)
            queues[name] = replace(queue, waiting=sorted(order, key=order.__getitem__))
        return queues


class ClaimSet:
    """The claims of all jobs, kept from one pass to the next."""

    def __init__(self) -> None:
        self._claims: dict[str, Claim] = {}
        self._single: dict[str, Claim] = {}  # the claims that every pass must see
        self._classes: dict[str, _Class] = {}
        self._class_of: dict[str, str] = {}
        self._unanswered: set[str] = set()  # new, or scheduled in the last pass

    def put(self, claim: Claim) -> None:
        claim, key = without_message(claim), claim.key
        self._unanswered.add(key)
        if self._claims.get(key) == claim:
            return
        is_single = _is_single(claim)
        if not (is_single and key in self._single):
            self.remove(key)
        self._claims[key] = claim
        if is_single:
            self._single[key] = claim
        else:
            anonymous = replace(claim, key="", name="", created=0, grant=_BEHIND)
            name = self._class_of[key] = repr(anonymous)
            bisect.insort(self._classes.setdefault(name, _Class()).claims, claim, key=_age)

    def remove(self, key: str) -> None:
        claim = self._claims.pop(key, None)
        self._single.pop(key, None)
        if claim and (name := self._class_of.pop(key, None)):
            waiting = self._classes[name].claims
            del waiting[bisect.bisect_left(waiting, _age(claim), key=_age)]
            if not waiting:
                del self._classes[name]

    def run_pass(
        self, cluster: ClusterResources, schedule: Callable[[Sequence[Claim]], ScheduleResult]
    ) -> PassResult:
        classes = self._classes.values()
        while True:
            fronts = (claim for each in classes for claim in each.claims[: each.front])
            result = schedule([*self._single.values(), *fronts])
            # Otherwise a lower job would get the capacity to which a skipped job has a right.
            short = [each for each in classes if _may_admit_more(each, result, cluster)]
            if not short:
                break
            for each in short:
                each.front *= 2
        keys, self._unanswered, skipped = self._unanswered, set(result.grants), []
        for each in classes:
            front = [claim.key for claim in each.claims[: each.front]]
            skipped.append((front[-1], each.claims[each.front :]))
            last = result.grants[front[-1]]
            is_stuck = last.reason in ("Held", "NeverFits")
            rest = Grant(reason=last.reason, shortfall=last.shortfall) if is_stuck else _BEHIND
            if rest != each.rest:
                keys.update(claim.key for claim in each.claims)
            counted = front if _is_limited(each.claims[0], cluster) else []
            each.front = _EXPLAINED + sum(_is_served(result.grants[key]) for key in counted)
            each.rest = rest
        grants = {
            key: replace(self._classes[name].rest, rates=self._claims[key].grant.rates)
            for key in keys - result.grants.keys()
            if (name := self._class_of.get(key))
        }
        return PassResult(result, grants | result.grants, dict(self._claims), skipped)


def without_message(claim: Claim) -> Claim:
    """Removes the last message of a job that holds nothing, because no pass depends on it."""
    grant = claim.grant
    if claim.alive or grant.sizes or not grant.reason:
        return claim
    return replace(claim, grant=replace(grant, reason="", shortfall=""))


def _is_single(claim: Claim) -> bool:
    """Returns whether the job holds something, or has a back-off of its own."""
    grant = claim.grant
    return bool(
        claim.alive or grant.sizes or grant.timeouts or grant.not_before or not claim.active
    )


def _may_admit_more(each: _Class, result: ScheduleResult, cluster: ClusterResources) -> bool:
    if len(each.claims) <= each.front or not _is_limited(each.claims[0], cluster):
        return False
    return _is_served(result.grants[each.claims[each.front - 1].key])


def _is_served(grant: Grant) -> bool:
    """Returns whether the job is admitted, or is promised capacity that others are leaving."""
    return bool(grant.sizes) or grant.shortfall.startswith(AWAITING)


def _is_limited(claim: Claim, cluster: ClusterResources) -> bool:
    """Returns whether the job competes for anything.

    If it does not, it harms no job by waiting for a later pass, which follows each admission.
    """
    if not cluster.ignores_unlisted or claim.queue in cluster.queues:
        return True
    limited = {GPU, *(resource for node in cluster.nodes for resource in node.amounts)}
    return any(limited.intersection(role.resources) for role in claim.roles.values())
