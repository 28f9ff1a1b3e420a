"""Follows an open round: notices why it must end, waits for every member, and then judges it."""

from collections.abc import Mapping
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
    slot_name,
    to_ranges,
)
from paceline.lifecycle.evidence import Evidence, culprit, echoed
from paceline.lifecycle.observations import Replica, World
from paceline.lifecycle.root_cause import root_cause
from paceline.lifecycle.roster import awaited, idling, is_finishing, is_stalled
from paceline.lifecycle.size_fallback import follow_sizes
from paceline.lifecycle.stopping import COMPLETED, after_fault, after_success, moment, success_of
from paceline.lifecycle.turns import follow_turns
from paceline.lifecycle.verdict import (
    YOUNG_SECONDS,
    back_off,
    finish,
    give_up_on_echo,
    judge,
    restart_group,
)
from paceline.lifecycle.wishes import arrivals, grace, halt, resizing, wanted

_UNEXPLAINED = "Stopped", "the ranks stopped for no known reason"


def follow_round(world: World, status: Status) -> Status:
    assert status.group
    members = world.members(status.group)
    status = _note_progress(world, status, status.group, members)
    assert status.group
    group, round_ = status.group, status.round
    finished = from_ranges(group.finished)
    working = [replica for slot, replica in members.items() if slot not in finished]
    settled = all(replica.is_settled(round_) for replica in working)
    if (needed := awaited(world, group)) and needed <= finished:
        if settled:
            return _complete(world, _close(world, status, members), group)
        winding_up = after_success(world, status, working, needed)
        return replace(status, group=replace(group, ending=winding_up))
    alone = {name for name, role in world.plan.roles.items() if role.conduct.alone}
    together = [replica for replica in working if replica.role not in alone]
    staying = [r for r in working if not group.is_leaving(r.slot)] if group.turns else working
    rules = world.plan.monitor.rules
    falls = group.ending or culprit(_bound_up(world, group, together, staying), round_, rules)
    evidence = culprit(staying, round_, rules) if falls else None
    if working and all(r.state_in(round_) == "between" for r in working) and not evidence:
        status = _close(world, status, members)
        ledger = replace(status.ledger, launch=status.ledger.launch + 1, interlude=Phase.STARTING)
        return replace(status, ledger=ledger, default_backoff_limit=None)
    ending = _ending(world, status, group, evidence, working)
    if not ending and together and all(replica.is_settled(round_) for replica in together):
        ending = Ending(world.now, *_UNEXPLAINED, moment(world), kind="disruption")
    if not ending:
        return follow_turns(world, status)
    group = replace(group, ending=ending)
    status = replace(status, group=group)
    return _conclude(world, status, group, members, evidence) if settled else status


def _bound_up(
    world: World, group: Group, together: list[Replica], staying: list[Replica]
) -> list[Replica]:
    """The members whose fall is that of the round."""
    if world.plan.monitor.restart_scope != "Group":
        return together
    return [replica for replica in staying if group.turn(replica.slot).standing != "held"]


def _note_progress(
    world: World, status: Status, group: Group, members: Mapping[Slot, Replica]
) -> Status:
    states = {slot: replica.state_in(status.round) for slot, replica in members.items()}
    finished = from_ranges(group.finished) | {
        s for s, state in states.items() if state == "finished"
    }
    begun = all(states[slot] not in ("idle", "starting") for slot in states.keys() - finished)
    running = group.running or (begun and not group.ending)
    trained = any(world.conduct(slot).essential for slot in finished)
    first = (group.first_finish or world.now) if trained else None
    group = replace(group, finished=to_ranges(finished), running=running, first_finish=first)
    status = replace(status, group=group)
    if group.ending or not running:
        return status
    waits = is_stalled(world, status) or idling(world, status)
    since = (status.ledger.waiting_since or world.now) if waits else None
    return replace(status, ledger=replace(status.ledger, waiting_since=since))


def _ending(
    world: World, status: Status, group: Group, evidence: Evidence | None, working: list[Replica]
) -> Ending | None:
    if group.ending and group.ending.grace is not None:
        return replace(group.ending, grace=min(group.ending.grace, grace(world)))
    planned = _planned(world, status, group, working)
    if evidence is None:
        return planned or group.ending
    return after_fault(world, evidence, group.ending, patient=not planned)


def _planned(world: World, status: Status, group: Group, working: list[Replica]) -> Ending | None:
    def stop(kind: Kind | None, reason: str, message: str) -> Ending:
        return Ending(world.now, reason, message, grace(world), planned=True, kind=kind)

    plan = world.plan
    if halted := halt(world, status):
        return stop(None, *halted)
    if plan.policy.suspend:
        return stop("disruption", "Suspended", "suspended on request")
    if not status.grant.sizes:
        reason = "Preempted" if status.grant.reason == "Preempted" else "Requeued"
        return stop("disruption", reason, f"the job now {status.grant.shortfall}")
    if plan.requests.restart != status.ledger.restart:
        return stop("disruption", "RestartRequested", "restarted on request")
    if late := _late(world, status, group):
        return replace(stop("failure", "Hang", late), grace=moment(world))
    members, target = from_ranges(group.members), wanted(world, status)
    changes = {slot for slot in members ^ target if not world.conduct(slot).transient}
    newcomers = changes - members - plan.held
    if is_finishing(world, group):
        return None
    if changes & members or (group.running and arrivals(world, newcomers)):
        blocked = {slot for slot, replica in world.replicas.items() if replica.trouble} | plan.held
        size = len(target - (blocked - members))
        return stop("resize", "Resized", resizing(status, len(members), size))
    return None


def _late(world: World, status: Status, group: Group) -> str:
    timeout, first = world.plan.monitor.finish_timeout_seconds, group.first_finish
    if not timeout or first is None or is_stalled(world, status):
        return ""
    finished = from_ranges(group.finished)
    rest = world.in_rank_order(awaited(world, group) - finished)
    # One that has had to start again gets its time afresh.
    since = max([first, *(group.turn(slot).since for slot in rest)])
    if not (rest and finished and world.has_waited(since, timeout)):
        return ""
    who = slot_name(rest[0]) + (f" and {len(rest) - 1} more" if rest[1:] else "")
    leader = slot_name(world.in_rank_order(finished)[0])
    return f"{who} did not finish within finishTimeoutSeconds ({timeout}) of {leader}"


def _close(world: World, status: Status, members: Mapping[Slot, Replica]) -> Status:
    assert status.group
    finished = from_ranges(status.group.finished)
    alone = finished | {slot for slot, replica in members.items() if _ended_alone(replica, status)}
    ledger = replace(
        status.ledger,
        interlude=Phase.RESTARTING,
        accounted=(*status.ledger.accounted, *(r.identity for r in members.values() if r.gone)),
        ended_alone=to_ranges(alone),
        tally=replace(status.ledger.tally, began=status.group.since),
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


def _complete(world: World, status: Status, group: Group) -> Status:
    if any(world.plan.roles[role].restart_policy == "Always" for role, _ in awaited(world, group)):
        status = replace(status, ledger=replace(status.ledger, launch=1))
        return back_off(world, status, young=world.now - group.since < YOUNG_SECONDS)
    message = "every rank exited with code 0"
    if group.finished != group.members:
        message = success_of(awaited(world, group))
    if retired := sorted(map(slot_name, group.standing("retired"))):
        message = f"{', '.join(retired[:5])} failed for good, and the rest did the work"
    if status.progress and (not_finite := status.progress.not_finite):
        message += f", but {not_finite.message}"
    shells = (each.report.shell for each in world.members(group).values())
    if failed := sum(shell.failed_calls for shell in shells if shell):
        calls = "1 call" if failed == 1 else f"{failed} calls"
        message += f" in the end, but {calls} of a launcher failed before, and the shell went on"
    return finish(world, status, COMPLETED, message, 0)


def _conclude(
    world: World,
    status: Status,
    group: Group,
    members: Mapping[Slot, Replica],
    evidence: Evidence | None,
) -> Status:
    before, status, ending = status, _close(world, status, members), group.ending
    assert ending
    if ending.planned and ending.kind is None:
        return finish(world, status, ending.reason, ending.message, 1)
    # The evidence may have gone since the round began to end, as when a silent replica speaks.
    as_first_seen = Incident("disruption", ending.reason, ending.message)
    incident = root_cause(world, before, ending, evidence) or as_first_seen
    status, incident = follow_sizes(world, status, group, incident)
    interlude = Phase.SCALING if incident.kind == "resize" else Phase.RESTARTING
    status = replace(status, ledger=replace(status.ledger, interlude=interlude, waiting_since=None))
    young = ending.since - group.since < YOUNG_SECONDS
    may_echo = not ending.planned and incident.kind != "resize"
    if evidence and may_echo and (cause := echoed(group, evidence, ending.since)):
        failed = give_up_on_echo(world, status, cause, evidence)
        return failed or restart_group(world, back_off(world, status, young=young), cause)
    return restart_group(world, judge(world, status, incident, young=young), incident)
