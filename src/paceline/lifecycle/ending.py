"""Follows an open round: notices why it must end, waits for every member, and then judges it."""

from dataclasses import replace

from paceline.api.status import (
    Ending,
    Group,
    Incident,
    Kind,
    Phase,
    RoleStatus,
    Slot,
    Status,
    from_ranges,
    to_ranges,
)
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.evidence import Evidence, culprit
from paceline.lifecycle.observations import Replica, World
from paceline.lifecycle.verdict import YOUNG_SECONDS, back_off, finish, judge
from paceline.lifecycle.wishes import grace, halt, wanted

# What survivors get after a failure. Their group is broken, so there is little that they can save.
MOMENT_SECONDS = 0.25
# Stopping a culprit that is still on its way out would lose its exit code and its last words.
PATIENCE_SECONDS = 3.0


def is_settled(replica: Replica, round_: int) -> bool:
    return bool(replica.gone) or replica.state_in(round_) in ("stopped", "finished", "between")


def follow_round(world: World, status: Status) -> Status:
    assert status.group
    group, members = status.group, world.members(status.group)
    states = {slot: replica.state_in(status.round) for slot, replica in members.items()}
    finished = from_ranges(group.finished) | {
        s for s, state in states.items() if state == "finished"
    }
    working = [replica for slot, replica in members.items() if slot not in finished]
    group = replace(group, finished=to_ranges(finished))
    if not group.ending and all(states[r.slot] not in ("idle", "starting") for r in working):
        group = replace(group, running=True)
        status = replace(status, ledger=replace(status.ledger, waiting_since=None))
    evidence = culprit(working, status.round)
    settled = all(is_settled(replica, status.round) for replica in working)
    status = replace(status, group=group)
    if all(states[replica.slot] == "between" for replica in working) and not evidence:
        return _complete(world, _close(world, status, members), group, more=bool(working))
    group = replace(group, ending=_ending(world, status, group, evidence, working))
    status = replace(status, group=group)
    return _conclude(world, status, group, members, evidence) if settled else status


def _ending(
    world: World, status: Status, group: Group, evidence: Evidence | None, working: list[Replica]
) -> Ending | None:
    if group.ending and group.ending.grace is not None:
        return replace(group.ending, grace=min(group.ending.grace, grace(world)))
    planned = _planned(world, status, group, working)
    if evidence is None:
        return planned or group.ending
    cause = evidence.incident
    ending = Ending(world.now, cause.reason, cause.message, kind=cause.kind)
    if evidence.blame is Blame.FALLOUT and not planned:
        ending = group.ending or ending
        if not world.reached(ending.since + PATIENCE_SECONDS):
            return ending
    allowed = grace(world) if cause.reason == "Evicted" else min(grace(world), MOMENT_SECONDS)
    return replace(ending, since=world.now, grace=allowed)


def _planned(world: World, status: Status, group: Group, working: list[Replica]) -> Ending | None:
    def stop(kind: Kind | None, reason: str, message: str) -> Ending:
        return Ending(world.now, reason, message, grace(world), planned=True, kind=kind)

    plan = world.plan
    if halted := halt(world, status):
        return stop(None, *halted)
    if plan.policy.suspend:
        return stop("disruption", "Suspended", "suspended on request")
    if not status.grant.sizes:
        return stop("disruption", "Requeued", f"the job now {status.grant.shortfall}")
    if plan.requests.restart != status.ledger.restart:
        return stop("disruption", "RestartRequested", "restarted on request")
    if plan.hang_timeout and all(
        r.report.silent and r.report.round == status.round for r in working
    ):
        message = f"no rank printed anything for hangTimeoutSeconds ({plan.hang_timeout})"
        return replace(stop("failure", "Hang", message), grace=min(grace(world), MOMENT_SECONDS))
    members, target = from_ranges(group.members), wanted(world, status)
    # Once a member has finished, the work is as good as done; a new round would run it again.
    if members != target and not group.finished and _may_resize(world, group, members, target):
        blocked = sum(bool(r.trouble) for s, r in world.replicas.items() if s in target - members)
        size = len(target) - blocked
        return stop("resize", "Resized", f"resized from {len(members)} to {size} replicas")
    return None


def _may_resize(world: World, group: Group, members: set[Slot], target: set[Slot]) -> bool:
    """Training goes on until every newcomer is warm, but for those that may never come."""
    newcomers = [world.replicas.get(slot) for slot in target - members]
    coming = [replica for replica in newcomers if not (replica and replica.trouble)]
    ready = bool(coming) and all(replica and replica.usable for replica in coming)
    return bool(members - target) or (group.running and ready)


def _close(world: World, status: Status, members: dict[Slot, Replica]) -> Status:
    assert status.group
    finished = from_ranges(status.group.finished)
    alone = finished | {slot for slot, replica in members.items() if _ended_alone(replica, status)}
    ledger = replace(
        status.ledger,
        interlude=Phase.RESTARTING,
        accounted=(*status.ledger.accounted, *(r.identity for r in members.values() if r.gone)),
        ended_alone=to_ranges(alone),
    )
    roles = {
        name: replace(
            status.roles.get(name, RoleStatus()),
            succeeded=sum(role == name for role, _ in finished),
        )
        for name in world.plan.roles
    }
    return replace(status, group=None, ledger=ledger, roles=roles)


def _ended_alone(replica: Replica, status: Status) -> bool:
    exits = replica.report.exits if replica.report.round == status.round else ()
    return bool(replica.gone) or any(not exit_.asked for exit_ in exits)


def _complete(world: World, status: Status, group: Group, *, more: bool) -> Status:
    """Every rank ended well. `more` means that a shell line has reached its next torchrun."""
    ledger = status.ledger
    if more:
        ledger = replace(ledger, launch=ledger.launch + 1, interlude=Phase.STARTING)
        return replace(status, ledger=ledger)
    if any(role.restart_policy == "Always" for role in world.plan.roles.values()):
        status = replace(status, ledger=replace(ledger, launch=1))
        return back_off(world, status, young=world.now - group.since < YOUNG_SECONDS)
    return finish(world, status, "Completed", "every rank exited with code 0", 0)


def _conclude(
    world: World,
    status: Status,
    group: Group,
    members: dict[Slot, Replica],
    evidence: Evidence | None,
) -> Status:
    status, ending = _close(world, status, members), group.ending
    if ending and ending.planned:
        if ending.kind is None:
            return finish(world, status, ending.reason, ending.message, 1)
        incident = Incident(ending.kind, ending.reason, ending.message)
    elif evidence:
        incident = evidence.incident
    else:
        incident = Incident("disruption", "Stopped", "the ranks stopped for no known reason")
    interlude = Phase.SCALING if incident.kind == "resize" else Phase.RESTARTING
    status = replace(status, ledger=replace(status.ledger, interlude=interlude, waiting_since=None))
    lived = (ending.since if ending else world.now) - group.since
    return judge(world, status, incident, young=lived < YOUNG_SECONDS)
