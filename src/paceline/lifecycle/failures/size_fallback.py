"""Takes a job back to the size that worked when its script cannot start at a new size."""

from collections import Counter
from dataclasses import replace

from paceline.api.plan import Plan
from paceline.api.status import Group, Incident, SizeFallback, Status
from paceline.lifecycle.desired_state import desired_spares
from paceline.lifecycle.failures.failure_policy import is_transient
from paceline.lifecycle.inputs import DecisionInput, Timers
from paceline.lifecycle.rounds.membership import staying

REVERTED = "ResizeReverted"
# A script that shows no steps is taken to have started once its round has lasted this long.
_STARTUP_SECONDS = 60.0

Sizes = dict[str, int]


def with_fallback(plan: Plan, status: Status) -> Plan:
    """Limits the plan to the fallback's bounds, until the user resizes or restarts the job."""
    fallback = status.size_fallback
    if plan.falls_back or not fallback:
        return plan
    if (fallback.asked, fallback.restart) != (_desired(plan), plan.requests.restart):
        return plan
    roles = dict(plan.roles)
    for name, role in plan.roles.items():
        low, high = fallback.min_replicas.get(name, 0), fallback.max_replicas.get(name)
        least, desired = (max(low, min(size, high or size)) for size in (role.least, role.desired))
        roles[name] = replace(role, least=least, desired=desired)
    return replace(plan, roles=roles, falls_back=True)


def forget_lifted_fallback(plan: Plan, status: Status) -> Status:
    """Drops a fallback that `with_fallback` no longer applies."""
    is_lifted = status.size_fallback and not plan.falls_back
    return replace(status, size_fallback=None) if is_lifted else status


def awaits_grant(inputs: DecisionInput, status: Status) -> bool:
    """Whether the plan or the grant is still that of the size which has just failed."""
    if not (fallback := status.size_fallback):
        return False
    roles = inputs.plan.roles
    sizes = Counter(status.grant.sizes) - Counter(
        role for role, _ in desired_spares(inputs, status)
    )
    too_few = any(roles[name].least < least for name, least in fallback.min_replicas.items())
    return too_few or any(sizes.get(name, 0) > n for name, n in fallback.max_replicas.items())


def check_size(
    inputs: DecisionInput, timers: Timers, status: Status, group: Group, incident: Incident
) -> tuple[Status, Incident]:
    """Records whether the size of the round that `incident` has ended works.

    If it does not, the job falls back, and the incident counts as a resize, not as a failure.
    """
    sizes, worked = _sizes(inputs, group), status.internal.working_sizes
    has_started = _has_started(inputs, status, group)
    if worked and worked != sizes and not has_started and _may_be_about_size(incident):
        if is_transient(incident) and status.internal.retried_sizes != sizes:
            # A transient error must not rule out a size.
            message = f"trying once more to start with {_replicas(sizes)}, after {incident.message}"
            retry = replace(incident, kind="resize", reason="Resized", message=message, cause=None)
            return status.with_internal(retried_sizes=sizes), retry
        timers.requeue()  # the scheduler must get the new bounds
        return _fall_back(inputs, status.with_internal(retried_sizes=None), sizes, worked, incident)
    # Without steps, a size counts as working if the script did not fail at that size.
    ran = group.running and incident.kind != "failure" and not (worked and status.progress)
    if has_started or ran:
        status = status.with_internal(working_sizes=sizes, retried_sizes=None)
    return status, incident


def _fall_back(
    inputs: DecisionInput, status: Status, failed: Sizes, worked: Sizes, failure: Incident
) -> tuple[Status, Incident]:
    plan = inputs.plan
    known = status.size_fallback or SizeFallback(_desired(plan), plan.requests.restart)
    too_few = {name: size for name, size in worked.items() if failed.get(name, 0) < size}
    too_many = {name: size for name, size in worked.items() if failed.get(name, 0) > size}
    message = (
        f"returned to {_replicas(worked)}, because the script could not start with "
        f"{_replicas(failed)}: {failure.message}"
    )
    fallback = replace(
        known,
        min_replicas=known.min_replicas | too_few,
        max_replicas=known.max_replicas | too_many,
        message=message,
    )
    incident = replace(failure, kind="resize", reason=REVERTED, message=message, cause=None)
    return replace(status, size_fallback=fallback), incident


def _has_started(inputs: DecisionInput, status: Status, group: Group) -> bool:
    if (progress := status.progress) is None:
        ended = group.ending.since if group.ending else inputs.now
        return group.running and ended - group.since >= _STARTUP_SECONDS
    # Many scripts print the step that they begin with before they have made it.
    has_stepped = progress.step > progress.first_step or progress.resumed_step is not None
    return progress.round == status.round and has_stepped


def _may_be_about_size(incident: Incident) -> bool:
    """A rank that somebody has killed says nothing about the size."""
    is_killed = incident.reason == "Killed" and incident.exit_code in (128 + 9, 128 + 15)
    return incident.kind == "failure" and not is_killed


def _sizes(inputs: DecisionInput, group: Group) -> Sizes:
    """Returns the sizes of the roles whose resize starts the script again."""
    members = staying(group) if group.in_place else group.slots
    return dict(Counter(slot[0] for slot in members if not inputs.role_policy(slot).dynamic))


def _desired(plan: Plan) -> Sizes:
    return {name: role.desired for name, role in plan.training.items()}


def _replicas(sizes: Sizes) -> str:
    count = sum(sizes.values())
    return f"{count} replica{'s' * (count != 1)}"
