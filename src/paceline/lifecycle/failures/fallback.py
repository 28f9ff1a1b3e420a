"""Restarts a round that cannot recover in place, and keeps the reason with the incident."""

from dataclasses import replace

from paceline.api.status import Ending, Group, Incident, Status
from paceline.diagnosis.causes import FALLBACK, HANG
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.failures.root_cause import Evidence
from paceline.lifecycle.inputs import DecisionInput
from paceline.lifecycle.rounds.in_place_members import can_save, incomplete_slots

# A rank that hangs would use all of the grace period. A supervisor extends a grace period of less
# than a second for as long as a rank is saving.
_HANG_GRACE_SECONDS = 0.9


def with_time_to_save(inputs: DecisionInput, status: Status, ending: Ending) -> Ending:
    """Lengthens the short grace period after a failure, if the surviving ranks will save."""
    if not (status.group and status.group.in_place) or ending.grace is None:
        return ending
    if not can_save(inputs, status):
        return ending
    grace = inputs.plan.grace
    return replace(
        ending, grace=min(grace, _HANG_GRACE_SECONDS) if ending.reason == HANG else grace
    )


def unfinished_incident(status: Status, group: Group, evidence: Evidence) -> Incident | None:
    """Returns the incident that a fault is a part of, because no step was committed since."""
    version = group.in_place.incident_version if group.in_place else None
    earlier, fault = status.incident, evidence.incident
    if version is None or earlier is None or earlier.kind == "resize" or not fault.slot:
        return None
    ranks = group.attempt(fault.slot).ranks or {}
    # Otherwise a rank that fails each time that it has joined would never use up its retries.
    joined = (each.joined or 0 for rank, each in ranks.items() if fault.rank in (None, rank))
    if max(joined, default=0) >= version:
        return None
    is_own_failure = fault.kind == "failure" and evidence.blame is not Blame.SECONDARY
    return None if is_own_failure and earlier.kind != "failure" else earlier


def abandoned_incident(
    inputs: DecisionInput, status: Status, group: Group, evidence: Evidence | None
) -> Incident | None:
    """Returns the counted incident whose recovery in place has failed and so ended the round."""
    assert group.ending
    in_place, earlier = group.in_place, status.incident
    if not (in_place and earlier and earlier.in_place and earlier.round == status.round):
        return None
    if evidence and not group.ending.planned:
        is_abandoned = bool(unfinished_incident(status, group, evidence))
    else:
        is_open = in_place.incident_version is not None or bool(incomplete_slots(inputs, group))
        is_abandoned = is_open and group.ending.reason == FALLBACK
    why = in_place.fallback or group.ending.message
    return replace(earlier, in_place=None, fallback=why) if is_abandoned else None


def new_fallback(before: Status, after: Status) -> str:
    """Returns the message for a fallback that `after` is the first status to show."""
    incident = after.incident
    if not (incident and incident.fallback) or incident == before.incident:
        return ""
    return f"round {incident.round} could not continue in place: {incident.fallback}"
