"""Finds, among all that went wrong with some replicas, the one thing that caused the rest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from paceline.api.monitor import Rule
from paceline.api.status import Group, Incident, slot_name
from paceline.diagnosis import causes
from paceline.diagnosis.exits import Blame, Diagnosis, describe, diagnose
from paceline.diagnosis.launchers import dead_rank
from paceline.lifecycle.observations import Replica
from paceline.protocol.messages import Exit

_POLITE_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
# For how long after one member's incident another's exit is put down to it.
_ECHO_SECONDS = {Blame.DISRUPTION: 3.0, Blame.OWN_ERROR: 3.0, Blame.FALLOUT: 60.0}
_KILLED = 137
_EXIT_SECONDS = 60.0  # a traceback from longer before an exit had been handled


@dataclass(frozen=True)
class Evidence:
    blame: Blame
    time: float
    incident: Incident
    diagnosis: Diagnosis | None = None


def culprit(
    replicas: Iterable[Replica], round_: int | None, rules: Sequence[Rule] = ()
) -> Evidence | None:
    """With no round, only the fate of the replicas themselves counts."""

    def order(each: Evidence) -> tuple[Blame, bool, float]:
        # A rank that times out closes its connections, and a peer may tell of that first.
        return each.blame, each.incident.cause != causes.HANG, each.time

    return min(all_evidence(replicas, round_, rules), key=order, default=None)


def all_evidence(
    replicas: Iterable[Replica], round_: int | None, rules: Sequence[Rule]
) -> Iterator[Evidence]:
    marked = (replica for replica in replicas if _has_marks(replica))
    return (each for replica in marked for each in _evidence(replica, round_, rules))


def slow_exits(replicas: Iterable[Replica], rules: Sequence[Rule]) -> list[Evidence]:
    """Of ranks that had printed an error of their own by the time that we stopped them."""
    return [each for each in stopped_in_error(replicas, rules) if each.blame is Blame.OWN_ERROR]


def stopped_in_error(replicas: Iterable[Replica], rules: Sequence[Rule]) -> list[Evidence]:
    return [
        _of_exit(replica, replace(exit_, code=1, signal=""), rules)
        for replica in replicas
        for exit_ in replica.report.exits
        if exit_.asked and exit_.erred and exit_.rank is not None
    ]


def echoed(group: Group, evidence: Evidence, when: float) -> Incident | None:
    """The incident, of a member that restarts alone, that `evidence` is only a result of."""
    shock, incident = group.shock, evidence.incident
    assert incident.role is not None and incident.index is not None
    if shock is None or group.turn((incident.role, incident.index)).version > group.shock_version:
        return None
    from_outside = incident.kind == "disruption" or incident.exit_code == _KILLED
    if from_outside and not incident.kind == shock.kind == "disruption":
        return None
    return shock if when < shock.time + _ECHO_SECONDS[evidence.blame] else None


def _has_marks(replica: Replica) -> bool:
    """A quick look, since of thousands all but one or two have none."""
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
    elif report.leaving or replica.dismissed or (gone and gone.exit.signal in _POLITE_SIGNALS):
        yield _disruption(replica, "Evicted", "was told to leave")
    elif gone:
        yield _of_exit(replica, gone.exit, rules)
    if report.round == round_:
        yield from (_of_exit(replica, e, rules) for e in report.exits if e.code and not e.asked)


def _disruption(replica: Replica, reason: str, what: str) -> Evidence:
    message = f"{replica.name} {replica.fate or what}"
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
    # Ranks take more or less time to exit, so what counts is when each said that it had failed.
    is_fresh = diagnosis.raised and (exit_.asked or exit_.time - exit_.erred < _EXIT_SECONDS)
    return Evidence(diagnosis.blame, exit_.erred if is_fresh else exit_.time, incident, diagnosis)
