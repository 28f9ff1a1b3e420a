"""Finds the fault that caused the other faults of a round, and the rank that is to blame.

`culprit` picks the most likely cause from the exits that are known so far. `root_cause` runs when
every member has reported, and may blame a rank that Paceline stopped. Such a rank may have printed
an error and been slow to exit, or may never have reached the collective that timed out.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from paceline.api.monitor import Rule
from paceline.api.status import Ending, Group, Incident, Status, slot_name
from paceline.diagnosis import causes
from paceline.diagnosis.error_output import dead_rank, signature
from paceline.diagnosis.exits import Blame, Diagnosis, describe, diagnose
from paceline.diagnosis.stacks import (
    RankStack,
    describe_stack,
    find_outlier,
    has_left_script,
    is_waiting,
)
from paceline.lifecycle.inputs import DecisionInput, Replica
from paceline.protocol.messages import Exit

_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
# For this long after a member's incident, the exit of another member counts as its result.
_SECONDARY_SECONDS = {Blame.DISRUPTION: 3.0, Blame.OWN_ERROR: 3.0, Blame.SECONDARY: 60.0}
_KILLED = 137
_EXIT_SECONDS = 60.0  # a traceback from longer before its rank's exit was handled by the script
# The same, for a traceback of a stopped rank and the round's first exit.
_LEAD_SECONDS = {Blame.OWN_ERROR: 10.0, Blame.SECONDARY: 60.0}


@dataclass(frozen=True)
class Evidence:
    """One fault, and the incident that it would be if it were the cause."""

    blame: Blame
    time: float
    incident: Incident
    diagnosis: Diagnosis | None = None


def culprit(
    replicas: Iterable[Replica], round_: int | None, rules: Sequence[Rule] = ()
) -> Evidence | None:
    """Returns the most likely cause. With no round, the exits of ranks are ignored."""

    def order(each: Evidence) -> tuple[Blame, bool, float]:
        # A rank that times out closes its connections, and a peer may report that first.
        return each.blame, each.incident.cause != causes.HANG, each.time

    return min(all_evidence(replicas, round_, rules), key=order, default=None)


def all_evidence(
    replicas: Iterable[Replica], round_: int | None, rules: Sequence[Rule]
) -> Iterator[Evidence]:
    faulty = (replica for replica in replicas if _has_fault(replica))
    return (each for replica in faulty for each in _evidence(replica, round_, rules))


def _slow_exits(replicas: Iterable[Replica], rules: Sequence[Rule]) -> list[Evidence]:
    """Returns the ranks that had printed an error of their own before they were stopped."""
    return [each for each in stopped_in_error(replicas, rules) if each.blame is Blame.OWN_ERROR]


def stopped_in_error(replicas: Iterable[Replica], rules: Sequence[Rule]) -> list[Evidence]:
    return [
        _of_exit(replica, replace(exit_, code=1, signal=""), rules)
        for replica in replicas
        for exit_ in replica.report.exits
        if exit_.asked and exit_.erred and exit_.rank is not None
    ]


def earlier_cause(group: Group, evidence: Evidence, when: float) -> Incident | None:
    """Returns the earlier incident of a single member that caused `evidence`, if there is one."""
    earlier, incident = group.replica_incident, evidence.incident
    assert incident.slot
    if earlier is None or group.attempt(incident.slot).version > group.replica_incident_version:
        return None
    from_outside = incident.kind == "disruption" or incident.exit_code == _KILLED
    if from_outside and not incident.kind == earlier.kind == "disruption":
        return None
    return earlier if when < earlier.time + _SECONDARY_SECONDS[evidence.blame] else None


def _has_fault(replica: Replica) -> bool:
    """A quick test, because only a few of thousands of replicas have a fault."""
    report = replica.report
    if replica.gone or replica.silent or replica.dismissed or report.broken or report.leaving:
        return True
    return bool(report.exits) and any(each.code and not each.asked for each in report.exits)


def _evidence(replica: Replica, round_: int | None, rules: Sequence[Rule]) -> Iterator[Evidence]:
    report, gone = replica.report, replica.gone
    if report.broken:
        yield _of_exit(replica, report.broken, rules)
    elif replica.silent:
        yield _disruption(replica, "ReplicaLost", "stopped answering")
    elif gone and gone.lost:
        yield _disruption(replica, "ReplicaLost", "was lost")
    elif report.leaving or replica.dismissed or (gone and gone.exit.signal in _STOP_SIGNALS):
        yield _disruption(replica, "Evicted", "was told to exit")
    elif gone:
        yield _of_exit(replica, gone.exit, rules)
    if report.round == round_:
        yield from (_of_exit(replica, e, rules) for e in report.exits if e.code and not e.asked)


def _disruption(replica: Replica, reason: str, what: str) -> Evidence:
    message = f"{replica.name} {replica.disruption_reason or what}"
    cause = causes.EVICTION if reason == "Evicted" else causes.NODE_LOSS
    incident = Incident(
        "disruption", reason, message, role=replica.role, index=replica.index, cause=cause
    )
    return Evidence(Blame.DISRUPTION, 0, incident)


def _of_exit(replica: Replica, exit_: Exit, rules: Sequence[Rule]) -> Evidence:
    slot = replica.slot
    if replica.role == "launcher" and (found := dead_rank(exit_)):
        slot, exit_ = ("worker", found[0]), found[1]
    diagnosis = diagnose(exit_, rules)
    reason = "OOMKilled" if exit_.out_of_memory else "Killed" if exit_.signal else "Error"
    incident = Incident(
        kind="disruption" if exit_.stale else "failure",
        reason="WarmStartDiscarded" if exit_.stale else reason,
        message=describe(exit_, slot_name(slot), rules),
        role=slot[0],
        index=slot[1],
        rank=exit_.rank,
        exit_code=exit_.code,
        cause=diagnosis.cause or None,
        signature=diagnosis.signature or None,
        retry=diagnosis.retry,
    )
    # Ranks take more or less time to exit, so the time of the traceback counts.
    is_fresh = diagnosis.raised and (exit_.asked or exit_.time - exit_.erred < _EXIT_SECONDS)
    return Evidence(diagnosis.blame, exit_.erred if is_fresh else exit_.time, incident, diagnosis)


def root_cause(
    inputs: DecisionInput, status: Status, ending: Ending, first: Evidence | None
) -> Incident | None:
    """Returns the incident of the ending round in `status`, or None if there is no evidence."""
    if ending.planned:
        assert ending.kind
        incident = Incident(ending.kind, ending.reason, ending.message)
        return explain_hang(inputs, status, incident) if ending.reason == causes.HANG else incident
    if first is None:
        return None
    if first.blame is Blame.SECONDARY or (first.diagnosis and first.diagnosis.raised):
        since = first.time - _LEAD_SECONDS[first.blame]
        earlier = [
            each
            for each in _slow_exits(_members(inputs, status), inputs.plan.monitor.rules)
            if since <= each.time and each.incident.signature != first.incident.signature
            if first.blame is Blame.SECONDARY or each.time < first.time
        ]
        if earlier:
            return min(earlier, key=lambda each: each.time).incident
    if first.incident.cause == causes.HANG:
        return _explain_timeout(inputs, status, first.incident)
    if first.incident.cause == causes.PEER_LOST:
        return _explain_early_exit(inputs, status, first.incident) or first.incident
    return first.incident


def explain_hang(
    inputs: DecisionInput, status: Status, incident: Incident, *, awaited: bool = False
) -> Incident:
    """Adds to `incident` what the members' stacks show. See `find_outlier` for `awaited`."""
    members = _members(inputs, status)
    seen = [each for each in stacks_of(members) if _is_comparable(inputs, each)]
    finding = find_outlier(seen, awaited=awaited)
    hang = replace(incident, cause=causes.HANG, signature=signature(causes.HANG))
    if not awaited and seen and all(is_waiting(each.stack) for each in seen):
        is_stopped = finding.outlier and finding.outlier.stack.state == "stopped"
        if not is_stopped and (left := _explain_early_exit(inputs, status, hang)):
            return left
    message = f"{incident.message}; {finding.text}"
    if not finding.outlier:
        unanswered = [m.name for m in members if _was_running(m) and not m.report.stacks_for]
        message += f"; {unanswered[0]} did not answer" if unanswered else ""
        return replace(hang, message=message)
    (role, index), stack = finding.outlier
    for slow in _slow_exits(members, inputs.plan.monitor.rules) if has_left_script(stack) else ():
        if (slow.incident.role, slow.incident.rank) == (role, stack.rank):
            return replace(slow.incident, reason=incident.reason)
    same = signature(causes.HANG, describe_stack(stack))
    return replace(hang, message=message, role=role, index=index, rank=stack.rank, signature=same)


def stacks_of(replicas: Iterable[Replica]) -> list[RankStack]:
    return [
        RankStack(replica.slot, stack) for replica in replicas for stack in replica.report.stacks
    ]


def _members(inputs: DecisionInput, status: Status) -> list[Replica]:
    assert status.group
    return [m for m in inputs.members(status.group).values() if m.report.round == status.round]


def _was_running(member: Replica) -> bool:
    return member.report.state == "running" or any(each.asked for each in member.report.exits)


def _is_comparable(inputs: DecisionInput, seen: RankStack) -> bool:
    """The stack of a server or an evaluator always differs from the stacks of the trainers."""
    policy = inputs.role_policy(seen.slot)
    apart = policy.duty == "ranks" and (policy.is_server or not policy.essential)
    return not apart or seen.stack.state == "stopped"


def _explain_timeout(inputs: DecisionInput, status: Status, victim: Incident) -> Incident:
    who = f"rank {victim.rank}" if victim.rank is not None else "a rank"
    timeout = replace(victim, reason=causes.HANG, message=f"a collective timed out in {who}")
    unblamed = replace(timeout, role=None, index=None, rank=None)
    found = explain_hang(inputs, status, unblamed, awaited=True)
    return found if found.role else victim


def _explain_early_exit(inputs: DecisionInput, status: Status, victim: Incident) -> Incident | None:
    """Blames a rank that exited with code 0 while most other ranks still needed it."""
    together = [
        m for m in _members(inputs, status) if not inputs.role_policy(m.slot).restarts_alone
    ]
    exits = [(e, m) for m in together for e in m.report.exits if e.rank is not None]
    left = [(e, m) for e, m in exits if not e.code and not e.asked]
    running = sum(len(m.report.stacks) for m in together if not m.has_ended(status.round))
    if not left or 2 * len(left) > len(exits) + running:
        return None
    exit_, member = min(left, key=lambda pair: pair[0].time)
    return replace(
        victim,
        message=f"rank {exit_.rank} ({slot_name(member.slot)}) exited with code 0 while other "
        f"ranks still needed it: {victim.message}",
        role=member.role,
        index=member.index,
        rank=exit_.rank,
        cause=causes.EARLY_EXIT,
        signature=signature(causes.EARLY_EXIT),
    )
