"""Puts the state of a job into words: its phase, its conditions and its counts by role."""

from dataclasses import replace

from paceline.api.status import Condition, Phase, RoleStatus, Status, from_ranges, slot_name
from paceline.lifecycle.helpers import is_running, mishap, stint_of
from paceline.lifecycle.observations import World
from paceline.lifecycle.roster import active, idling, is_finishing, is_stalled
from paceline.lifecycle.stopping import COMPLETED
from paceline.lifecycle.wishes import trouble, waiting_for, wanted

_CONDITIONS = (Phase.RUNNING, Phase.RESTARTING, Phase.SUSPENDED, Phase.SUCCEEDED, Phase.FAILED)


def describe(world: World, status: Status) -> Status:
    alive = sum(not replica.gone for replica in world.replicas.values())
    status = replace(status, roles=_roles(world, status), replicas=alive)
    if not status.final:
        phase, reason, message = _phase(world, status)
        status = replace(status, phase=phase, reason=reason, message=message)
    return replace(status, conditions=_conditions(world, status))


def _roles(world: World, status: Status) -> dict[str, RoleStatus]:
    running = [role for role, _ in active(world, status)]
    finished = [role for role, _ in from_ranges(status.group.finished)] if status.group else []
    roles = {}
    for name, plan in world.plan.training.items():
        known = status.roles.get(name, RoleStatus())
        succeeded = known.succeeded if status.final else finished.count(name)
        roles[name] = RoleStatus(plan.desired, running.count(name), succeeded, known.failed)
    for name in world.plan.helpers:
        stint, runs = stint_of(status, name), is_running(world, name)
        roles[name] = RoleStatus(1, int(runs), int(stint.outcome == "succeeded"), stint.failures)
    return roles


def _phase(world: World, status: Status) -> tuple[Phase, str, str]:
    group, ledger = status.group, status.ledger
    runs = any(status.roles[name].active for name in world.plan.training)
    if group and (ending := group.ending):
        if ending.kind is None or not wanted(world, status):
            phase = Phase.RUNNING if runs and ending.planned else Phase.RESTARTING
            if ending.reason == COMPLETED:
                return phase, "Finishing", f"{ending.message}; the rest are on their way out"
            return phase, "Stopping", f"stopping the ranks: {ending.message}"
        phase = Phase.SCALING if ending.kind == "resize" else Phase.RESTARTING
        return phase, ending.reason, ending.message
    if group and group.running and is_stalled(world, status):
        cause = f"{group.shock.message}; " if group.shock else ""
        return Phase.RESTARTING, "WaitingForReplicas", cause + waiting_for(world, status)
    if group and group.running and (why := idling(world, status)):
        return Phase.STARTING, "WaitingForRanks", why
    if group and group.running and runs:
        return Phase.RUNNING, *_while_running(world, status)
    if world.plan.policy.suspend:
        if world.plan.requests.rebooted:
            return Phase.SUSPENDED, "Rebooted", "the machine restarted; `paceline resume` goes on"
        return Phase.SUSPENDED, "Suspended", "`paceline resume` goes on"
    if not status.grant.sizes:
        return Phase.QUEUED, status.grant.reason or "WaitingForCapacity", status.grant.shortfall
    cause = f"{status.incident.message}; " if status.incident else ""
    if ledger.not_before and not world.has_paused(ledger.not_before):
        return ledger.interlude, "BackOff", f"{cause}pausing, because rounds keep ending early"
    return ledger.interlude, "WaitingForReplicas", waiting_for(world, status)


def _while_running(world: World, status: Status) -> tuple[str, str]:
    assert status.group
    group, target = status.group, wanted(world, status)
    members = group.present - group.standing("held")
    size = f"{len(members)} replica{'s' if len(members) != 1 else ''}"
    if found := trouble(world, world.in_rank_order(members)):
        return "OutOfTouch", f"last seen training on {size}; {found}"
    if group.suspicion:
        return group.suspicion.reason, group.suspicion.message
    if target & group.standing("away") & from_ranges(group.members):
        return "Recovering", f"training on {size}; {waiting_for(world, status)}"
    if is_finishing(world, group):
        return "Finishing", f"{len(from_ranges(group.finished))} of {size} finished"
    if target - members:
        return "Growing", f"training on {size}; {waiting_for(world, status)}"
    if leavers := members - target:
        return "Shrinking", f"training on {size}; waiting for {slot_name(min(leavers))} to stop"
    if retired := sorted(map(slot_name, group.standing("retired"))):
        return "Degraded", f"training on {size}; {', '.join(retired[:5])} failed for good"
    if status.grant.shortfall:
        return "WaitingForCapacity", f"training on {size}; {status.grant.shortfall}"
    avoided = ", ".join((status.avoided_nodes or ())[:5])
    notes = [avoided and f"avoiding {avoided}, where it kept failing", mishap(world, status)]
    if status.size_fallback:
        notes.append(f"it {status.size_fallback.message}")
    if status.progress and (not_finite := status.progress.not_finite):
        notes.insert(0, not_finite.message)
    return "Running", "; ".join(filter(None, [f"training on {size}", *notes, _unwrapped(world)]))


def _unwrapped(world: World) -> str:
    roles = " and ".join(name for name, role in world.plan.training.items() if not role.supervised)
    return roles and (
        f"with no command, {roles} runs unwrapped: every restart replaces its pods, and there is "
        "no warm start, no hang timeout and no going on with fewer replicas; add `command`"
    )


def _conditions(world: World, status: Status) -> tuple[Condition, ...]:
    known = {condition.type: condition for condition in status.conditions}
    facts = {"Admitted": bool(wanted(world, status))}
    facts |= {phase.value: status.phase is phase for phase in _CONDITIONS}
    conditions = []
    for name, holds in facts.items():
        condition = Condition(
            name, "True" if holds else "False", status.reason, status.message, world.now
        )
        if (old := known.get(name)) and old.status == condition.status:
            current = name == status.phase.value
            since = old.last_transition_time
            condition = replace(condition, last_transition_time=since) if current else old
        conditions.append(condition)
    if why := _unwrapped(world):
        new = Condition("Supervised", "False", "NoCommand", why, world.now)
        conditions.append(known.get(new.type, new))
    if status.group and (hang := status.group.suspicion):
        conditions.append(Condition(hang.reason, "True", hang.reason, hang.message, hang.time))
    return tuple(conditions)
