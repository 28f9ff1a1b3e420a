"""Counts an incident, and applies the restart policy and the retry budget to it."""

from dataclasses import replace

from paceline.api.status import Incident, Phase, RoleStatus, Status
from paceline.lifecycle.observations import World

YOUNG_SECONDS = 2.0
_FIRST_DELAY_SECONDS = 0.25
_MAX_DELAY_SECONDS = 30.0


def delay(in_a_row: int) -> float:
    """The first retry is immediate."""
    doubled = _FIRST_DELAY_SECONDS * 2.0 ** min(in_a_row - 2, 16)
    return min(doubled, _MAX_DELAY_SECONDS) if in_a_row > 1 else 0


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
    counts = status.counts
    status = replace(status, incident=replace(incident, round=status.round, time=world.now))
    if incident.kind != "failure" and not young:
        status = back_off(world, status, young=False)
    if incident.kind == "resize":
        return replace(status, counts=replace(counts, resizes=counts.resizes + 1))
    if incident.kind == "disruption":
        return replace(status, counts=replace(counts, disruptions=counts.disruptions + 1))
    status = replace(status, counts=replace(counts, failures=counts.failures + 1))
    if incident.role:
        role = status.roles.get(incident.role, RoleStatus())
        blamed = {incident.role: replace(role, failed=role.failed + 1)}
        status = replace(status, roles=status.roles | blamed)
    if refusal := _why_not_retry(world, status, incident):
        message = f"{incident.message} ({refusal[1]})"
        return finish(world, status, refusal[0], message, incident.exit_code or 1)
    return back_off(world, status, young=young)


def _why_not_retry(world: World, status: Status, incident: Incident) -> tuple[str, str] | None:
    roles = world.plan.roles
    policies = {
        roles[name].restart_policy for name in ([incident.role] if incident.role else roles)
    }
    limit = world.plan.policy.backoff_limit
    if "Never" in policies:
        return "PermanentError", "restartPolicy is Never"
    if "ExitCode" in policies and incident.exit_code is not None and incident.exit_code < 128:
        return "PermanentError", "restartPolicy ExitCode retries only codes of 128 and above"
    if 0 <= limit < status.counts.failures:
        return "BackoffLimitExceeded", f"failure {status.counts.failures}; backoffLimit is {limit}"
    return None
