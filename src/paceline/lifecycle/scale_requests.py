"""Serves a job's scale requests, one at a time and oldest first.

Until its new replicas are warm and its script has succeeded, a request changes only the plan, so
a failed request leaves nothing to undo. Then one write changes the sizes and records that change.
The next request begins only when the previous request's own status is final, so no request is
served twice.

The caller runs `decide`, calls `advance`, stores the result, and repeats. `status_of` depends only
on stored data, so its result can be copied to the request at any time.

A request works with positions, because a spare may be promoted meanwhile; see `lifecycle.spares`.
"""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from paceline.api import rules
from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.scaling import RequestStatus, ScaleProgress, StoredScaleRequest
from paceline.api.status import Grant, Phase, Slot, Status, from_ranges, slot_name, to_ranges
from paceline.api.submission import Requests
from paceline.errors import InputError
from paceline.frameworks import plan_of
from paceline.frameworks.contract import host_name
from paceline.lifecycle.desired_state import desired_spares, waiting_for
from paceline.lifecycle.failures.failure_policy import backoff_delay
from paceline.lifecycle.failures.size_fallback import REVERTED
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers
from paceline.lifecycle.replica_actions import OVERDUE_SECONDS
from paceline.lifecycle.rounds.membership import active, is_finishing, saves_the_model
from paceline.lifecycle.rounds.ranks import peers_of_round
from paceline.protocol.messages import Hook

_TENTATIVE = ("preparing", "script", "pausing")
_MAX_OUTPUT = 300  # characters of a script's output in a message
_MAX_NAMES = 8

CheckSizes = Callable[[Job, dict[str, int]], None]  # raises InputError if a back end refuses them


def plan_with_request(plan: Plan, queue: Sequence[StoredScaleRequest] | None) -> Plan:
    """Adds the current request's new replicas and script. `queue` is None if it is not known."""
    progress = plan.requests.scaling
    if not progress or progress.stage not in _TENTATIVE:
        return plan
    stored = _current(progress, queue or ())
    (name,), before, after = progress.before, *map(from_ranges, (progress.before, progress.after))
    if (queue is not None and not stored) or _slots(plan, name) != before:
        return plan
    if held := frozenset(after - before):
        role = plan.roles[name]
        role = replace(role, desired=len(after), vacant=role.vacant - {index for _, index in held})
        plan = replace(plan, roles=plan.roles | {name: role}, held_positions=held)
    if stored and progress.stage == "script":
        spec = stored.request.spec
        hook = Hook(
            id=_hook_id(progress),
            line=f"{(spec.script or '').strip()} {shlex.quote(progress.hosts)}",
            env=spec.env,
            timeout=spec.timeout_seconds,
        )
        plan = replace(plan, hook=hook)
    return plan


def advance(
    job: Job,
    plan: Plan,
    status: Status,
    replicas: list[Replica],
    queue: Sequence[StoredScaleRequest],
    now: float,
    *,
    check_sizes: CheckSizes = lambda job, sizes: None,
) -> tuple[Requests, float | None]:
    """Takes the current request one step further. Returns what to store and when to call again."""
    plan = plan.with_positions(status)
    inputs = DecisionInput(plan, {replica.slot: replica for replica in replicas}, now)
    timers, requests, progress = Timers(now), plan.requests, plan.requests.scaling
    oldest = next((each for each in queue if not each.status.final), None)
    stored = _current(progress, queue) if progress else oldest
    if stored is None:
        return replace(requests, scaling=None), None
    handler = _RequestHandler(job, inputs, timers, status, stored, check_sizes)
    if progress:
        requests = handler.resume(progress)
    # A request that began and whose progress was lost may have resized the job already.
    elif not status.final and stored.status.phase == "Pending":
        requests = handler.begin()
    return requests, timers.earliest


def status_of(
    stored: StoredScaleRequest,
    queue: Sequence[StoredScaleRequest],
    job: Status,
    progress: ScaleProgress | None,
    now: float,
) -> RequestStatus:
    """Returns the status that a request should have now."""
    name = stored.request.spec.job
    if stored.status.final:
        return stored.status
    if progress and progress.request == stored.uid:
        return progress.status
    if stored.status.phase == "Scaling":
        why = f"{name} has lost its record of this request, which may or may not have resized it"
        return stored.status.ended("Failed", "Interrupted", why, now)
    if job.final:
        return refused(stored.created, "JobEnded", f"{name} has {job.phase}", now)
    waiting = [each for each in queue if not each.status.final]
    ahead = (progress and _current(progress, waiting)) or waiting[0]
    if ahead.uid != stored.uid:
        return pending(stored.created, "Queued", f"waiting for the request {ahead.request.name}")
    return pending(stored.created, "WaitingForJob", f"waiting for {name} to be training")


def pending(created: float, reason: str = "Created", message: str = "") -> RequestStatus:
    status = RequestStatus().with_condition("Created", "Created", "the request is stored", created)
    return replace(status, reason=reason, message=message)


def refused(created: float, reason: str, message: str, now: float) -> RequestStatus:
    return pending(created).ended("Failed", reason, message, now)


def _current(
    progress: ScaleProgress, queue: Sequence[StoredScaleRequest]
) -> StoredScaleRequest | None:
    """Returns the request that `progress` is about, unless it is deleted or final."""
    return next((f for f in queue if f.uid == progress.request and not f.status.final), None)


def _slots(plan: Plan, role: str) -> set[Slot]:
    return {slot for slot in plan.desired if slot[0] == role}


def _hook_id(progress: ScaleProgress) -> str:
    return f"{progress.request}.{progress.tries}"


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")


class _Refusal(Exception):
    """Its arguments are the reason and the message."""


@dataclass
class _RequestHandler:
    _job: Job
    _inputs: DecisionInput
    _timers: Timers
    _status: Status
    _stored: StoredScaleRequest
    _check_sizes: CheckSizes

    def __post_init__(self) -> None:
        self._spec, self._requests = self._stored.request.spec, self._inputs.plan.requests
        self._script, self._now = (self._spec.script or "").strip(), self._inputs.now

    def begin(self) -> Requests:
        try:
            role = self._role()
            before = self._asked(role)
            after, remark = self._target(role, before)
            self._check(role, len(after))
            if self._is_too_late(grows=after > before):
                problem = f"a replica of {self._job.name} has finished, so it is too late to resize"
                raise _Refusal("Finishing", problem)
        except _Refusal as refusal:
            status = refused(self._stored.created, refusal.args[0], refusal.args[1], self._now)
            return self._store(ScaleProgress(self._stored.uid, status, "over", self._now, {}, {}))
        if not self._may_proceed(grows=after > before):
            return self._requests
        status = replace(
            pending(self._stored.created),
            phase="Scaling",
            start_time=self._now,
            added=self._names(after - before),
            removed=self._names(before - after),
        )
        moved = [slot_name(slot) for slot in sorted(self._at(before ^ after))]
        plan = f"{'adding' if after > before else 'removing'} {_listed(moved) or 'nothing'}{remark}"
        status = status.with_condition("Scaling", "Scaling", plan, self._now)
        deadline = self._now + self._spec.timeout_seconds
        sets = to_ranges(before), to_ranges(after)
        return self._store(ScaleProgress(self._stored.uid, status, "preparing", deadline, *sets))

    def resume(self, progress: ScaleProgress) -> Requests:
        if progress.stage == "over":
            return self._requests
        if progress.stage == "failing":
            # A decision has passed, so whoever sees the failure finds the job at its old size.
            last = progress.status
            failed = last.ended("Failed", last.reason, last.message, self._now)
            return self._store(progress, stage="over", status=failed)
        (role,) = progress.before
        before, after = from_ranges(progress.before), from_ranges(progress.after)
        if progress.stage == "settling":
            return self._await_resize(progress, role, before, after)
        try:
            if self._status.final:
                raise _Refusal("JobEnded", f"{self._job.name} has {self._status.phase}")
            self._check(role, len(after))
            if self._asked(role) != before:
                raise _Refusal("Superseded", f"{self._job.name} was resized by something else")
            if progress.stage == "preparing":
                return self._prepare(progress, before, after)
            if progress.stage == "script":
                return self._await_script(progress)
        except _Refusal as refusal:
            status = replace(progress.status, reason=refusal.args[0], message=refusal.args[1])
            return self._store(progress, stage="failing", status=status)
        if self._timers.wait_until(progress.deadline):
            deadline = self._now + self._spec.timeout_seconds
            return self._store(progress, stage="preparing", deadline=deadline)
        return self._requests

    def _role(self) -> str:
        try:
            return rules.role_named(self._job, self._spec.role)
        except InputError as error:
            raise _Refusal("NoSuchRole", str(error)) from None

    def _asked(self, role: str) -> set[Slot]:
        """Returns the role's replicas by the stored sizes."""
        return _slots(plan_of(self._job, self._requests), role)

    def _at_size(self, role: str, before: set[Slot], size: int) -> set[Slot]:
        """Removes dropped replicas first. Fills holes last, to stay below maxReplicas."""
        dropped = self._status.group.dropped if self._status.group else set()
        top = max(before)[1] + 1
        indexes = chain(range(top, self._job.spec.roles[role].most), range(top))
        fresh = ((role, index) for index in indexes if (role, index) not in before)
        kept = sorted(before, key=lambda slot: (slot in dropped, slot))
        return set(islice(chain(kept, fresh), size))

    def _target(self, role: str, before: set[Slot]) -> tuple[set[Slot], str]:
        spec = self._spec
        if not spec.remove_names:
            size = spec.replicas or len(before) + (spec.add or 0) - (spec.remove or 0)
            self._check(role, size)
            return self._at_size(role, before, size), ""
        position = self._inputs.plan.roles[role].position
        indexes = {
            name: rules.index_named(self._job.name, role, name) for name in spec.remove_names
        }
        slots = {n: (role, None if i is None else position(i)) for n, i in indexes.items()}
        unknown = _listed([repr(name[:80]) for name, slot in slots.items() if slot not in before])
        after = before.difference(slots.values())
        if after == before:
            known = _listed(self._names(before))
            raise _Refusal("NoSuchReplica", f"there is no replica {unknown}; there are {known}")
        if saves_the_model(self._inputs, self._status, first := min(before)) and first not in after:
            why = f"{slot_name(first)} is the first trainer, and no other would save the model"
            raise _Refusal("SavesTheModel", f"{why}; remove another replica")
        return after, unknown and f"; skipped {unknown}, which {self._job.name} does not have"

    def _check(self, role: str, size: int) -> None:
        try:
            rules.role_to_scale(self._job, role, size)
            self._check_sizes(self._job, self._requests.sizes | {role: size})
        except InputError as error:
            reason = "Autoscaled" if self._job.spec.autoscale else "OutOfRange"
            raise _Refusal(reason, str(error)) from None
        name, first = next(iter(self._inputs.plan.roles.items()))
        if self._script and not first.supervised:
            raise _Refusal("NoCommand", f"no script can run in {name}, which has no `command`")

    def _is_too_late(self, *, grows: bool) -> bool:
        group, policy = self._status.group, self._inputs.plan.roles[self._role()].policy
        finishing = group and not group.ending and is_finishing(self._inputs, group)
        return bool(finishing) and (grows or not policy.dynamic)

    def _may_proceed(self, *, grows: bool) -> bool:
        group, phase = self._status.group, self._status.phase
        if self._is_too_late(grows=grows):
            return False
        if phase is Phase.RESTARTING:
            # The replica to be removed may be the replica that keeps the job from training.
            return not (grows or self._script)
        return phase is Phase.RUNNING and bool(group and not group.ending)

    def _prepare(self, progress: ScaleProgress, before: set[Slot], after: set[Slot]) -> Requests:
        if self._may_proceed(grows=after > before) and all(
            map(self._is_warm, self._at(after - before))
        ):
            if not self._script or before == after:
                return self._commit(progress)
            status = replace(progress.status, reason="RunningScript")
            return self._store(
                progress,
                stage="script",
                status=status,
                # The supervisor enforces the timeout. This applies if no supervisor answers.
                deadline=self._now + self._spec.timeout_seconds + 3 * OVERDUE_SECONDS,
                tries=progress.tries + 1,
                hosts=self._hosts(before ^ after),
            )
        if self._timers.wait_until(progress.deadline):
            job = self._status
            why = f"{self._job.name} is {job.phase}: {job.message}"
            if job.phase is Phase.RUNNING and after > before:
                why = job.grant.shortfall or waiting_for(self._inputs, job)
            raise _Refusal("TimedOut", f"timed out after {self._spec.timeout_seconds} s: {why}")
        return self._requests

    def _is_warm(self, slot: Slot) -> bool:
        group, policy = self._status.group, self._inputs.role_policy(slot)
        assert group
        if policy.dynamic and policy.duty == "host":
            # Only as a member of the round does it have a name, and can the script reach it.
            member = self._inputs.members(group).get(slot)
            runs = member and not member.gone and member.state_in(self._status.round) == "running"
            return bool(runs) and not group.attempt(slot).ending
        return slot in self._inputs.replicas and self._inputs.replicas[slot].usable

    def _await_script(self, progress: ScaleProgress) -> Requests:
        outcomes = (replica.report.errand for replica in self._inputs.replicas.values())
        outcome = next((o for o in outcomes if o and o.id == _hook_id(progress)), None)
        if outcome is None and not self._timers.wait_until(progress.deadline):
            return self._requests
        if outcome and not (outcome.code or outcome.timed_out):
            done = f"the script succeeded with {_listed(progress.hosts.split(','))}"
            reason = "ScriptExecuted"
            status = progress.status.with_condition(reason, reason, done, self._now)
            return self._commit(replace(progress, status=status))
        reason, why = "TimedOut", f"the script did not end within {self._spec.timeout_seconds} s"
        if outcome and not outcome.timed_out:
            reason, why = "ScriptFailed", f"the script exited with code {outcome.code}"
        why += f" on try {progress.tries}" if self._spec.backoff_limit else ""
        if outcome and (output := " ".join(outcome.tail.split())):
            why += f": {output[-_MAX_OUTPUT:]}"
        if progress.tries > self._spec.backoff_limit:
            raise _Refusal(reason, why)
        status = replace(progress.status, reason="BackOff", message=why)
        deadline = self._now + backoff_delay(progress.tries + 1)
        return self._store(progress, stage="pausing", status=status, deadline=deadline)

    def _commit(self, progress: ScaleProgress) -> Requests:
        before, after = from_ranges(progress.before), from_ranges(progress.after)
        grant = Grant.of(progress.after, after)
        holes = from_ranges(grant.skipped)
        if self._spec.remove_names and self._inputs.plan.has_spares:
            holes |= before - after  # otherwise the named replica could stay as a spare
        vacant = {r: text for r, text in self._requests.vacant.items() if r not in progress.after}
        # Removed replicas get the grace period to drain, and again to stop.
        timeout = self._spec.timeout_seconds + 2 * self._inputs.plan.policy.grace_period_seconds
        status = replace(progress.status, reason="Resizing", message=_intent(progress))
        return replace(
            self._store(progress, stage="settling", status=status, deadline=self._now + timeout),
            sizes=self._requests.sizes | grant.sizes,
            vacant=vacant | to_ranges(holes),
        )

    def _await_resize(
        self, progress: ScaleProgress, role: str, before: set[Slot], after: set[Slot]
    ) -> Requests:
        """Ends the request when the job runs at its new size, which is already stored."""
        status, replicas = self._status, self._inputs.replicas
        if status.size_fallback and self._inputs.plan.falls_back:
            why = f"{self._job.name} {status.size_fallback.message}"
            failed = progress.status.ended("Failed", REVERTED, why, self._now)
            return self._store(progress, stage="over", status=failed)
        removed = self._at(before - after) & replicas.keys()
        is_visible = (
            status.phase is Phase.RUNNING
            and self._at(after - before) <= active(self._inputs, status)
            and all(replicas[slot].gone for slot in removed - desired_spares(self._inputs, status))
        )
        is_obsolete = status.final or self._inputs.plan.policy.suspend or self._asked(role) != after
        if not (is_visible or is_obsolete or self._timers.wait_until(progress.deadline)):
            return self._requests
        message = f"resized {role} from {len(before)} to {len(after)} by {_intent(progress)}"
        message += "" if is_visible else f"; {self._job.name} is {status.phase}: {status.message}"
        ended = progress.status.ended("Succeeded", "Resized", message, self._now)
        return self._store(progress, stage="over", status=ended)

    def _at(self, positions: set[Slot]) -> set[Slot]:
        return self._inputs.plan.at(positions)

    def _names(self, slots: set[Slot]) -> tuple[str, ...]:
        return tuple(f"{self._job.name}-{slot_name(slot)}" for slot in sorted(self._at(slots)))

    def _hosts(self, slots: set[Slot]) -> str:
        """Returns the script's argument. A launcher's hosts are named as in its hostfile."""
        known = peers_of_round(self._inputs, self._status, lambda slot: "")
        entries = []
        for slot, name in zip(sorted(self._at(slots)), self._names(slots), strict=True):
            if slot in known and self._inputs.role_policy(slot).duty == "host":
                name = host_name(self._job.name, known[slot])
            entries.append(f"{name}:{self._inputs.plan.roles[slot[0]].processes}")
        return ",".join(entries)

    def _store(self, progress: ScaleProgress, **changes: Any) -> Requests:
        return replace(self._requests, scaling=replace(progress, **changes))


def _intent(progress: ScaleProgress) -> str:
    return next(each.message for each in progress.status.conditions if each.type == "Scaling")
