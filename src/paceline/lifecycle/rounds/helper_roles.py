"""Runs the helper roles. They start first, outlive the rounds, and never decide the job's result.

A helper's command runs once in each of its replicas, so a restart replaces the replica.
"""

from dataclasses import replace

from paceline.api.status import HelperStatus, Slot, Status
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.desired_state import desired_slots
from paceline.lifecycle.failures.failure_policy import backoff_delay
from paceline.lifecycle.failures.root_cause import culprit
from paceline.lifecycle.inputs import DecisionInput, Replica

ROUND = 1  # in every order to a helper, because a higher round would restart it
# The training does not wait for a helper's restart, so longer runs also lead to a back-off.
_FAST_FAILURE_SECONDS = 60.0


def update_helpers(inputs: DecisionInput, status: Status) -> Status:
    helpers = {name: _update(inputs, status, name) for name in inputs.plan.helpers}
    return status.with_internal(helpers=helpers) if helpers else status


def helpers_have_started(inputs: DecisionInput, status: Status) -> bool:
    return all(helper_status(status, name).started for name in inputs.plan.helpers)


def desired_helpers(inputs: DecisionInput, status: Status) -> set[Slot]:
    """Returns the helpers that should have a replica. A replica that has ended is removed first."""
    return {
        (name, 0)
        for name in inputs.plan.helpers
        if _are_needed(inputs, status)
        and not (helper := helper_status(status, name)).outcome
        and not _is_handled(helper, inputs.replicas.get((name, 0)))
    }


def is_running(inputs: DecisionInput, name: str) -> bool:
    replica = inputs.replicas.get((name, 0))
    return bool(replica and replica.runs_in(ROUND))


def helper_problem(inputs: DecisionInput, status: Status) -> str:
    """Says what is wrong with a helper. Returns an empty string if nothing is wrong."""
    for name in inputs.plan.helpers:
        error, replica = helper_status(status, name).last_error, inputs.replicas.get((name, 0))
        if replica and replica.blocked_reason:
            return f"its helper {replica.name} is blocked: {replica.blocked_reason}"
        if error and not is_running(inputs, name):
            return f"its helper is not running: {error}"
    return ""


def helper_status(status: Status, name: str) -> HelperStatus:
    return status.internal.helpers.get(name, HelperStatus())


def _are_needed(inputs: DecisionInput, status: Status) -> bool:
    # Ranks that are stopping may need a helper to save their work.
    return bool(status.group or desired_slots(inputs, status))


def _is_handled(helper: HelperStatus, replica: Replica | None) -> bool:
    return bool(replica and replica.incarnation <= helper.handled_incarnation)


def _update(inputs: DecisionInput, status: Status, name: str) -> HelperStatus:
    helper, replica = helper_status(status, name), inputs.replicas.get((name, 0))
    if status.final:
        return helper
    if not _are_needed(inputs, status):
        # When the job continues, the helper starts first again.
        handled = replica.incarnation if replica else helper.handled_incarnation
        return HelperStatus(handled_incarnation=handled, failures=helper.failures)
    if replica is None or _is_handled(helper, replica):
        return helper
    if replica.runs_in(ROUND) and helper.since is None:
        helper = replace(helper, started=True, since=inputs.now)
    return _after_exit(inputs, helper, replica) if replica.has_ended(ROUND) else helper


def _after_exit(inputs: DecisionInput, helper: HelperStatus, replica: Replica) -> HelperStatus:
    policy = inputs.plan.roles[replica.role].restart_policy
    lasted = 0 if helper.since is None else inputs.now - helper.since
    fast = helper.fast_failures + 1 if lasted < _FAST_FAILURE_SECONDS else 1
    helper = replace(
        helper,
        handled_incarnation=replica.incarnation,
        since=None,
        fast_failures=fast,
        not_before=inputs.now + backoff_delay(fast),
        last_error="",
    )
    if replica.state_in(ROUND) == "finished":
        return replace(helper, started=True, outcome="" if policy == "Always" else "succeeded")
    evidence = culprit([replica], ROUND)
    if evidence is None or evidence.blame is Blame.DISRUPTION:
        return helper
    incident = evidence.incident
    is_permanent = policy == "Never" or (policy == "ExitCode" and (incident.exit_code or 0) < 128)
    return replace(
        helper,
        started=True,
        failures=helper.failures + 1,
        last_error=incident.message,
        outcome="failed" if is_permanent else "",
    )
