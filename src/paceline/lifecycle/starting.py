"""What happens while no round is open: ending the job, letting it rest, or opening the next."""

from dataclasses import replace

from paceline.api.status import Ending, Group, Incident, Phase, Status, from_ranges, to_ranges
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.evidence import Evidence, culprit
from paceline.lifecycle.helpers import have_begun
from paceline.lifecycle.nodes import must_move
from paceline.lifecycle.observations import World
from paceline.lifecycle.roster import is_stalled, with_ports
from paceline.lifecycle.size_fallback import awaits_grant
from paceline.lifecycle.stopping import moment
from paceline.lifecycle.verdict import count, delay, finish, give_up, judge
from paceline.lifecycle.wishes import halt, is_unplaced, wanted


def between_rounds(world: World, status: Status, *, may_judge: bool) -> Status:
    """`may_judge` is False when this decision has had its one incident."""
    ledger = status.ledger
    if ledger.restart != (restart := world.plan.requests.restart):
        # Whoever asks for a restart has mended something, and does not want to wait for it.
        ledger = replace(ledger, restart=restart, young_rounds=0, not_before=None)
    status = replace(status, ledger=ledger)
    if halted := halt(world, status):
        return finish(world, replace(status, ledger=replace(ledger, ended_alone={})), *halted, 1)
    if not wanted(world, status):
        # Like a new job, it will wait for all of its replicas, and its deadlines start afresh.
        ledger = replace(ledger, interlude=Phase.STARTING, young_rounds=0, not_before=None)
        if world.plan.policy.suspend or not is_unplaced(status):
            ledger, status = replace(ledger, waiting_since=None), replace(status, start_time=None)
        return _account(world, replace(status, ledger=ledger))[0]
    if status.start_time is None:
        status = replace(status, start_time=world.now)
    if group := _next_group(world, status):
        ledger = replace(ledger, not_before=None, replace_after=None, setbacks=0, setback="")
        status = replace(status, round=status.round + 1, group=group, ledger=ledger)
    else:
        status, evidence = _account(world, status)
        if evidence and may_judge:
            incident = evidence.incident
            assert incident.role is not None and incident.index is not None
            ledger = replace(
                status.ledger, ended_alone=to_ranges([(incident.role, incident.index)])
            )
            status = judge(world, replace(status, ledger=ledger), incident, young=True)
    if status.ledger.waiting_since is None:
        since = max(world.now, status.ledger.not_before or 0)
        status = replace(status, ledger=replace(status.ledger, waiting_since=since))
    halt(world, status)  # for the alarms of deadlines that have only now begun
    return status


def note_setbacks(world: World, status: Status, *, may_judge: bool) -> Status:
    """A replica that dies while joining costs a healthy job nothing. It is tried again, later."""
    status, evidence = _account(world, status)
    if evidence is None:
        return status
    if may_judge:
        status = _judge_if_stalled(world, status, evidence.incident)
    ledger = replace(
        status.ledger,
        setbacks=status.ledger.setbacks + 1,
        setback=f"it will be tried again, after {evidence.incident.message}",
        replace_after=world.now + delay(status.ledger.setbacks + 1),
    )
    return replace(status, ledger=ledger)


def _judge_if_stalled(world: World, status: Status, incident: Incident) -> Status:
    """Nothing trains without this replacement, so it is as if a round had failed to start."""
    group = status.group
    assert group
    awaited_back = group.standing("away") & from_ranges(group.members)
    is_replacement = (incident.role, incident.index) in awaited_back
    if group.ending or not is_replacement or not is_stalled(world, status):
        return status
    status = count(world, status, incident)
    if failed := give_up(world, status, incident):
        ending = Ending(world.now, failed.reason, failed.message, moment(world), planned=True)
        status = replace(status, group=replace(group, ending=ending))
        world.again()
    return status


def _account(world: World, status: Status) -> tuple[Status, Evidence | None]:
    """Takes note of replicas that died outside any round, and returns a fault of their own."""
    members = status.group.present if status.group else set()
    outside = (r for slot, r in world.replicas.items() if slot not in members)
    dead = [r for r in outside if r.gone and not world.conduct(r.slot).helper]
    rules = world.plan.monitor.rules
    faults = (culprit([r], None, rules) for r in dead if r.identity not in status.ledger.accounted)
    fault = next((each for each in faults if each and each.blame is not Blame.DISRUPTION), None)
    accounted = tuple(sorted(replica.identity for replica in dead))
    return replace(status, ledger=replace(status.ledger, accounted=accounted)), fault


def _next_group(world: World, status: Status) -> Group | None:
    target = wanted(world, status) - world.plan.held
    ready = {s for s, r in world.replicas.items() if r.usable and not must_move(status, r)} & target
    # A first round waits for all that are on their way, but not for one that may never come.
    coming = target - ready - {slot for slot, replica in world.replicas.items() if replica.trouble}
    if (status.ledger.interlude is Phase.STARTING and coming) or not have_begun(world, status):
        return None
    for name, role in world.plan.training.items():
        if sum(slot[0] == name for slot in ready) < role.least:
            return None
    if awaits_grant(world, status) or not world.has_paused(status.ledger.not_before):
        return None
    host = world.replicas[world.in_rank_order(ready)[0]]
    group = Group(to_ranges(ready), status.ledger.incarnation, host.report.port, world.now)
    return with_ports(world, group, ready)
