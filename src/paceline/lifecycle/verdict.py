"""Counts an incident, and applies the restart policy and the retry budget to it."""

from dataclasses import replace

from paceline.api.status import Incident, Phase, RoleStatus, Status
from paceline.diagnosis.exits import Blame
from paceline.lifecycle import limits, retries
from paceline.lifecycle.evidence import Evidence
from paceline.lifecycle.nodes import note_failure
from paceline.lifecycle.observations import LONGEST_PAUSE_SECONDS, World

YOUNG_SECONDS = 2.0
_FIRST_DELAY_SECONDS = 0.25


def delay(in_a_row: int) -> float:
    """The first retry is immediate."""
    doubled = _FIRST_DELAY_SECONDS * 2.0 ** min(in_a_row - 2, 16)
    return min(doubled, LONGEST_PAUSE_SECONDS) if in_a_row > 1 else 0


def finish(world: World, status: Status, reason: str, message: str, exit_code: int) -> Status:
    return replace(
        status,
        phase=Phase.FAILED if exit_code else Phase.SUCCEEDED,
        reason=reason,
        message=message,
        exit_code=exit_code,
        completion_time=world.now,
    )


def back_off(world: World, status: Status, *, young: bool) -> Status:
    in_a_row = status.ledger.young_rounds + 1 if young else 0
    not_before = world.now + delay(in_a_row) if delay(in_a_row) else None
    return replace(
        status, ledger=replace(status.ledger, young_rounds=in_a_row, not_before=not_before)
    )


def judge(world: World, status: Status, incident: Incident, *, young: bool) -> Status:
    """For an incident that has ended a round, or kept one from starting."""
    status = count(world, status, incident)
    if incident.kind != "failure":
        return status if young else back_off(world, status, young=False)
    return give_up(world, status, incident) or back_off(world, status, young=young)


def count(world: World, status: Status, incident: Incident) -> Status:
    counts = status.counts
    status = replace(status, incident=replace(incident, round=status.round, time=world.now))
    if incident.kind == "resize":
        return replace(status, counts=replace(counts, resizes=counts.resizes + 1))
    if incident.kind == "disruption":
        return replace(status, counts=replace(counts, disruptions=counts.disruptions + 1))
    status = replace(status, counts=replace(counts, failures=counts.failures + 1))
    if incident.role:
        role = status.roles.get(incident.role, RoleStatus())
        blamed = {incident.role: replace(role, failed=role.failed + 1)}
        status = replace(status, roles=status.roles | blamed)
    return note_failure(world, limits.tally_failure(world, status, incident), incident)


def give_up(world: World, status: Status, incident: Incident) -> Status | None:
    """The job as it has failed, if `incident`, which has been counted, may not be retried."""
    refusal = incident.kind == "failure" and _why_not_retry(world, status, incident)
    return _refuse(world, status, incident, refusal) if refusal else None


def restart_group(world: World, status: Status, incident: Incident) -> Status:
    """For an incident that has ended a round, and has been judged."""
    if status.final or incident.kind != "failure":
        return status
    if refusal := limits.restarts_are_spent(world, status):
        return _refuse(world, status, incident, refusal)
    return limits.tally_restart(status)


def _refuse(world: World, status: Status, incident: Incident, refusal: limits.Refusal) -> Status:
    message = f"{incident.message} ({refusal[1]})"
    return finish(world, status, refusal[0], message, incident.exit_code or 1)


def give_up_on_echo(world: World, status: Status, cause: Incident, echo: Evidence) -> Status | None:
    """An echo spends no retry, but it is no way around a policy or a spent budget either."""
    own = cause.kind == "failure" and echo.blame is Blame.OWN_ERROR
    if own and (slot := limits.slot_of(echo.incident)):
        status = limits.tally_failed(world, status, slot)
    return give_up(world, status, cause) or (give_up(world, status, echo.incident) if own else None)


def _why_not_retry(world: World, status: Status, incident: Incident) -> limits.Refusal | None:
    if refusal := limits.too_many_failed(world, status):
        return refusal
    roles = world.plan.training
    policies = {
        roles[name].restart_policy for name in ([incident.role] if incident.role else roles)
    }
    limit = retries.backoff_limit(world, status, incident.role)
    if "Never" in policies:
        return "PermanentError", "restartPolicy is Never"
    if incident.retry is False:
        return "PermanentError", "another try cannot help"
    is_low = incident.exit_code is not None and incident.exit_code < 128
    if "ExitCode" in policies and is_low and not incident.retry:
        return "PermanentError", "restartPolicy ExitCode retries only codes of 128 and above"
    if limit is None:
        return "BackoffLimitExceeded", retries.NOT_KNOWN_TO_RESUME
    if 0 <= limit < status.counts.failures:
        return "BackoffLimitExceeded", f"failure {status.counts.failures}; backoffLimit is {limit}"
    return limits.repeats_itself(world, status, incident)
