"""Chooses the jobs to shrink or suspend so that a request fits.

Capacity is taken in this order until the request fits: spares, what the autoscaler has added, what
elastic jobs have above their minimum, and whole jobs. Victims that are not needed are restored.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice, takewhile

from paceline.scheduling.snapshot import Allocation, JobInfo, Request, Snapshot

# After a pass has moved this many allocations with no result, it tries only the first few victims.
_MAX_EFFORT, _FEW_VICTIMS = 2000, 2
_SINGLE_TRIES = 8
_Allowed = Callable[[JobInfo], bool]


class Level(IntEnum):
    SPARES = 0
    AUTOSCALED = 1  # takes back what the autoscaler has added
    SHRINK = 2
    SUSPEND = 3


@dataclass(slots=True)
class _Candidate:
    victim: JobInfo
    level: Level
    allowed: _Allowed  # asked for each allocation: a queue may stop borrowing

    @property
    def rank(self) -> tuple[Level, int]:
        return self.level, self.victim.claim.priority


_Taken = list[tuple[_Candidate, list[Allocation]]]


def _order(job: JobInfo) -> tuple[int, float, float, str]:
    claim = job.claim
    return claim.priority, -job.admitted, -claim.created, claim.key


def _autoscaled_order(job: JobInfo) -> tuple[int, float, float, str]:
    """Puts the largest job first, because it loses least with one replica."""
    claim = job.claim
    return claim.priority, -claim.grant.sizes.get(job.autoscaled_role, 0), -job.admitted, claim.key


def _order_of(level: Level) -> Callable[[JobInfo], tuple[int, float, float, str]]:
    return _autoscaled_order if level is Level.AUTOSCALED else _order


def _always(victim: JobInfo) -> bool:
    return True


class Preemptor:
    def __init__(self, snapshot: Snapshot, jobs: Iterable[JobInfo]) -> None:
        self._snapshot = snapshot
        self._effort = 0
        self._failed: set[object] = set()
        self._lists: dict[tuple[Level, str | None], list[JobInfo]] = {}  # by queue, or of all
        for job in jobs:
            for key in _keys_of(job):
                self._lists.setdefault(key, []).append(job)
        for (level, _), each in self._lists.items():
            each.sort(key=_order_of(level))

    def add_candidate(self, job: JobInfo) -> None:
        """Adds a job that was admitted in this pass to the possible victims."""
        for key in _keys_of(job):
            insort(self._lists.setdefault(key, []), job, key=_order_of(key[0]))

    def make_room(self, request: Request, max_level: Level) -> bool:
        """Preempts jobs so that the request fits, if it can, and sets `borrow_depth`."""
        job = request.job
        # A later job of the same priority is younger, and so has no more victims to choose from.
        equivalence_key = request.equivalence_key, job.claim.priority, max_level
        if equivalence_key in self._failed:
            return False
        depth = len(self._snapshot.quotas.ancestors.get(job.queue, ()))
        for borrow_depth in range(depth + 1):
            attempt = replace(request, borrow_depth=borrow_depth)
            if taken := self._search(attempt, max_level):
                request.borrow_depth = borrow_depth
                for candidate, allocations in taken:
                    self._preempt(candidate, allocations, job)
                self._failed.clear()
                return True
        self._failed.add(equivalence_key)
        return False

    def _preempt(self, candidate: _Candidate, allocations: list[Allocation], by: JobInfo) -> None:
        victim = candidate.victim
        still = _keys_of(victim)
        for key in [(Level.AUTOSCALED, None), *((level, victim.queue) for level in Level)]:
            each, order = self._lists.get(key, []), _order_of(key[0])
            at = bisect_left(each, order(victim), key=order)
            if each[at : at + 1] == [victim] and key not in still:
                del each[at]
        if candidate.level >= Level.SHRINK:
            why = "has a higher priority"
            if by.queue != victim.queue:
                why = f"has the first right to the quota of {by.queue}"
            elif by.claim.priority == victim.claim.priority:
                why = "is older"
            ran = any(each.in_use for each in allocations)
            victim.reason = "Preempted" if ran else "WaitingInLine"
            verb = "is preempted by" if ran else "waits behind"
            victim.shortfall = f"{verb} {by.claim.name}, which {why}"

    def _search(self, request: Request, max_level: Level) -> _Taken:
        snapshot, queue = self._snapshot, request.job.queue
        charges = request.charges()
        for account, amount in charges.items():
            for _ in range(request.borrow_depth):
                account = account.parent or account
            if amount > account.total:
                return []
        at_the_top = request.borrow_depth == len(snapshot.quotas.ancestors.get(queue, ())) > 0
        large = any(amount > account.total for account, amount in charges.items())
        if at_the_top and large and snapshot.queue(queue).preemption.while_borrowing == "Never":
            max_level = Level.AUTOSCALED
        taken = self._take(request, self._candidates(request, max_level))
        has_several = len({candidate.victim for candidate, _ in taken}) > 1
        if has_several and taken[0][0].level is not Level.SPARES and self._effort < _MAX_EFFORT:
            taken = self._prefer_one_victim(request, taken, self._candidates(request, max_level))
        return taken

    def _prefer_one_victim(
        self, request: Request, taken: _Taken, candidates: Iterator[_Candidate]
    ) -> _Taken:
        """Replaces several victims by one, if that victim has no higher priority than they have."""
        rank = max(candidate.rank for candidate, _ in taken)
        self._undo(taken)
        size = sum(each.shape.need[0][1] for _, allocations in taken for each in allocations)
        peers = (
            candidate
            for candidate in islice(candidates, 256)
            if candidate.level == rank[0] and candidate.rank <= rank
        )

        def excess(candidate: _Candidate) -> tuple[bool, float]:
            held = sum(each.shape.need[0][1] for each in candidate.victim.allocations.values())
            return held < size, abs(float(held - size))

        for candidate in sorted(peers, key=excess)[:_SINGLE_TRIES]:
            if single := self._take(request, iter([candidate])):
                return single
        for candidate, allocations in taken:
            self._snapshot.release(candidate.victim, allocations)
        return taken

    def _candidates(self, request: Request, max_level: Level) -> Iterator[_Candidate]:
        claim, queue = request.job.claim, request.job.queue
        policy = self._snapshot.queue(queue).preemption

        def up_to(level: Level, name: str | None, priority: float) -> Iterator[JobInfo]:
            victims = self._lists.get((level, name), ())
            return takewhile(lambda victim: victim.claim.priority <= priority, victims)

        def is_behind(victim: JobInfo) -> bool:
            return (victim.claim.priority, -victim.claim.created) < (claim.priority, -claim.created)

        # Taking a spare is a preemption, which a request with only `AUTOSCALED` has no right to.
        for level in [max_level] if max_level is Level.AUTOSCALED else list(Level)[: max_level + 1]:
            borrowers = []
            for name, reclaims, borrows in self._borrowing_queues(request):
                rule = policy.reclaim if reclaims else policy.while_borrowing
                limit = float("inf") if rule == "Any" else claim.priority - 1
                if not reclaims and policy.max_priority is not None:
                    limit = min(limit, policy.max_priority)
                if level is Level.AUTOSCALED and reclaims:
                    limit = float("inf")
                elif level is Level.AUTOSCALED or rule == "Never":
                    continue
                borrowers.append(_as_candidates(up_to(level, name, limit), level, borrows))
            yield from heapq.merge(
                *borrowers, key=lambda candidate: _order_of(candidate.level)(candidate.victim)
            )
            if level is Level.AUTOSCALED:
                own = up_to(level, None, claim.priority)
            elif policy.within_queue == "LowerOrNewerEqualPriority":
                own = filter(is_behind, up_to(level, queue, claim.priority))
            elif policy.within_queue == "LowerPriority":
                own = up_to(level, queue, claim.priority - 1)
            else:
                continue
            yield from _as_candidates(own, level, _always)

    def _borrowing_queues(self, request: Request) -> Iterator[tuple[str, bool, _Allowed]]:
        """Yields the queues that borrow what is needed, and whether this would reclaim a loan."""
        quotas, queue = self._snapshot.quotas, request.job.queue
        if not (mine := quotas.ancestors.get(queue)):
            return
        needed = {account.key for account in request.charges()}
        for name, theirs in quotas.ancestors.items():
            if name == queue or theirs[-1:] != mine[-1:]:
                continue
            shared = next(cohort for cohort in mine if cohort in theirs)
            levels = theirs.index(shared) + 1

            def borrows(victim: JobInfo, levels: int = levels) -> bool:
                charged = (a for shape in victim.shapes.values() for a, _ in shape.charges)
                return any(account.key in needed and account.borrows(levels) for account in charged)

            accounts = quotas.accounts[name]
            if any(accounts[pair].borrows(levels) for pair in needed if pair in accounts):
                yield name, request.borrow_depth <= mine.index(shared), borrows

    def _take(self, request: Request, candidates: Iterator[_Candidate]) -> _Taken:
        snapshot = self._snapshot
        taken: _Taken = []
        if self._effort >= _MAX_EFFORT:
            candidates = islice(candidates, _FEW_VICTIMS)
        for candidate in candidates:
            is_other_job = candidate.victim.claim is not request.job.claim
            if is_other_job and (allocations := self._release(candidate)):
                taken.append((candidate, allocations))
                if snapshot.fits(request):
                    return self._restore_unneeded(request, taken)
        self._undo(taken)
        return []

    def _release(self, candidate: _Candidate) -> list[Allocation]:
        victim, taken = candidate.victim, []
        if candidate.level is Level.SUSPEND:
            taken = list(victim.allocations.values()) if candidate.allowed(victim) else []
            self._snapshot.release(victim, taken)
            return taken
        for name, role in victim.claim.roles.items():
            is_of_level = (name == victim.autoscaled_role) == (candidate.level is Level.AUTOSCALED)
            surplus = victim.spares(name) if candidate.level is Level.SPARES else []
            if candidate.level is not Level.SPARES and is_of_level:
                count = victim.size(name) - role.least
                surplus = victim.in_release_order(name)[:count] if count > 0 else []
            for allocation in surplus:
                if not candidate.allowed(victim):
                    break
                self._snapshot.release(victim, [allocation])
                taken.append(allocation)
        return taken

    def _restore_unneeded(self, request: Request, taken: _Taken) -> _Taken:
        snapshot = self._snapshot
        needed: _Taken = []
        for candidate, allocations in reversed(taken):
            victim, lost = candidate.victim, []
            is_whole = candidate.level is Level.SUSPEND
            for part in [allocations] if is_whole else [[each] for each in reversed(allocations)]:
                if is_whole or victim.allocations:
                    snapshot.add_each(victim, part)
                    if snapshot.fits(request):
                        self._effort += len(part)
                        continue
                    snapshot.release(victim, part)
                lost += part
            if lost:
                needed.append((candidate, lost))
        return needed[::-1]

    def _undo(self, taken: _Taken) -> None:
        for candidate, allocations in reversed(taken):
            self._snapshot.add_each(candidate.victim, allocations)
            self._effort += len(allocations)


def _keys_of(job: JobInfo) -> list[tuple[Level, str | None]]:
    """Returns the keys of the lists of victims to which the job belongs."""
    keys: list[tuple[Level, str | None]] = [(Level.SUSPEND, job.queue)] if job.allocations else []
    roles = job.claim.roles.items()
    above = {n for n, role in roles if job.size(n) > role.least and role.desired > role.least}
    if any(role.spares and job.size(name) > role.desired for name, role in roles):
        keys.append((Level.SPARES, job.queue))
    if job.autoscaled_role in above:
        keys += [(Level.AUTOSCALED, None), (Level.AUTOSCALED, job.queue)]
    if above - {job.autoscaled_role}:
        keys.append((Level.SHRINK, job.queue))
    return keys


def _as_candidates(
    victims: Iterable[JobInfo], level: Level, allowed: _Allowed
) -> Iterator[_Candidate]:
    return (_Candidate(victim, level, allowed) for victim in victims)
