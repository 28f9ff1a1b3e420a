"""Counts incidents, and applies the restart policy, backoffLimit and the limits of `monitor`."""

import re
from dataclasses import replace
from typing import Any

from paceline.api.status import Incident, Phase, RoleStatus, Slot, Status, from_ranges, to_ranges
from paceline.diagnosis.causes import PEER_LOST
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.desired_state import desired_spares
from paceline.lifecycle.failures.bad_nodes import record_node_failure
from paceline.lifecycle.failures.root_cause import Evidence
from paceline.lifecycle.inputs import MAX_BACKOFF_SECONDS, DecisionInput

Refusal = tuple[str, str]  # why a failure is not retried: a reason and a message

FAST_FAILURE_SECONDS = 2.0  # a round or an attempt that ends sooner leads to a back-off
_FIRST_DELAY_SECONDS = 0.25
_RETRIES_IF_RESUMABLE = 3
_NOT_KNOWN_TO_RESUME = (
    "it is not retried, because the script is not known to resume; check that with "
    "`paceline drill`, then turn retries on with --max-restarts N or runPolicy.backoffLimit"
)
_NO_TRAINER = (
    "it is not retried, because no Lightning or Hugging Face Trainer has started to train, so "
    "keepState has saved nothing and a retry would start from the beginning"
)
_MAX_ERRORS = 32
_BUG_LIMIT = 5
_BUG_CAUSES = ("Exception", "MissingModule", "MissingCommand")
# Errors that come from the job's environment, and may disappear while the job retries.
_TRANSIENT_ERROR = re.compile(
    r"Connect|Time(?:d )?out|Unavailable|Errno|OSError|IOError|HTTP|URLError|FileNotFound|socket",
    re.IGNORECASE,
)
# Errors that no retry fixes. A RuntimeError or a failed assertion may come from the environment.
_PROGRAMMING_ERROR = re.compile(
    r": (?:Syntax|Indentation|Tab|Name|UnboundLocal|Attribute|Type|Import|ModuleNotFound"
    r"|Key|Index|ZeroDivision|NotImplemented|Recursion)Error\b"
)
# A run that lasted this long may have trained and saved, even if it reported no steps.
_SILENT_WORK_SECONDS = 60.0


def backoff_delay(in_a_row: int) -> float:
    """Returns the delay after that many failures in a row. The first retry is immediate."""
    doubled = _FIRST_DELAY_SECONDS * 2.0 ** min(in_a_row - 2, 16)
    return min(doubled, MAX_BACKOFF_SECONDS) if in_a_row > 1 else 0


def back_off(inputs: DecisionInput, status: Status, *, fast: bool) -> Status:
    """Sets the earliest start of the next round. `fast` says that the last round ended quickly."""
    in_a_row = status.internal.fast_failures + 1 if fast else 0
    not_before = inputs.now + delay if (delay := backoff_delay(in_a_row)) else None
    return status.with_internal(fast_failures=in_a_row, not_before=not_before)


def finish(inputs: DecisionInput, status: Status, reason: str, message: str, code: int) -> Status:
    """Ends the job: it succeeds if the exit code is 0, and fails otherwise."""
    phase = Phase.FAILED if code else Phase.SUCCEEDED
    status = replace(status, phase=phase, reason=reason, message=message)
    return replace(status, exit_code=code, completion_time=inputs.now)


def handle_incident(
    inputs: DecisionInput, status: Status, incident: Incident, *, fast: bool
) -> Status:
    """Counts an incident that ended a round or prevented its start, and fails or backs off."""
    status = count_incident(inputs, status, incident)
    if incident.kind != "failure":
        return status if fast else back_off(inputs, status, fast=False)
    return fail_unless_retried(inputs, status, incident) or back_off(inputs, status, fast=fast)


def count_incident(inputs: DecisionInput, status: Status, incident: Incident) -> Status:
    counts = status.counts
    status = replace(status, incident=replace(incident, round=status.round, time=inputs.now))
    if incident.kind == "resize":
        return replace(status, counts=replace(counts, resizes=counts.resizes + 1))
    if incident.kind == "disruption":
        return replace(status, counts=replace(counts, disruptions=counts.disruptions + 1))
    status = replace(status, counts=replace(counts, failures=counts.failures + 1))
    if incident.role:
        role = status.roles.get(incident.role, RoleStatus())
        blamed = {incident.role: replace(role, failed=role.failed + 1)}
        status = replace(status, roles=status.roles | blamed)
    status = _count_error(inputs, count_failed_replica(inputs, status, incident.slot), incident)
    return record_node_failure(inputs, status, incident)


def count_failed_replica(inputs: DecisionInput, status: Status, slot: Slot | None) -> Status:
    """Counts a replica for maxFailureRate."""
    if slot is None or inputs.plan.monitor.max_failure_rate is None:
        return status
    failed = from_ranges(status.internal.failure_counts.failed) | {slot}
    return _with_counts(status, failed=to_ranges(failed))


def fail_unless_retried(inputs: DecisionInput, status: Status, incident: Incident) -> Status | None:
    """Returns the failed status, or None if the incident may be retried. Count it first."""
    refusal = incident.kind == "failure" and _why_not_retry(inputs, status, incident)
    return _fail(inputs, status, incident, refusal) if refusal else None


def fail_after_secondary(
    inputs: DecisionInput, status: Status, cause: Incident, secondary: Evidence
) -> Status | None:
    """Like `fail_unless_retried`, for an exit that an earlier incident caused.

    Such an exit uses no retry, but the restart policy and the limits still apply.
    """
    incidents = [cause]
    if cause.kind == "failure" and secondary.blame is Blame.OWN_ERROR:
        status = count_failed_replica(inputs, status, secondary.incident.slot)
        incidents.append(secondary.incident)
    return next(filter(None, (fail_unless_retried(inputs, status, i) for i in incidents)), None)


def restart_group(inputs: DecisionInput, status: Status, incident: Incident) -> Status:
    """Counts a restart of the whole group after a failure, or fails the job if none is allowed."""
    if status.final or incident.kind != "failure":
        return status
    monitor, done = inputs.plan.monitor, status.internal.failure_counts.restarts
    if not monitor.job_restart:
        why = "the whole job would have to restart, and jobRestart is false"
        return _fail(inputs, status, incident, ("PermanentError", why))
    if (limit := monitor.max_job_restarts) is not None and done >= limit:
        why = f"after {done} restarts; maxJobRestarts is {limit}"
        return _fail(inputs, status, incident, ("JobRestartsExceeded", why))
    return _with_counts(status, restarts=done + 1)


def failure_rate_exceeded(inputs: DecisionInput, status: Status) -> Refusal | None:
    if (limit := inputs.plan.monitor.max_failure_rate) is None:
        return None
    failed = from_ranges(status.internal.failure_counts.failed)
    granted = status.grant.slots() - desired_spares(inputs, status)
    everyone = {s for s in granted if not inputs.role_policy(s).helper} | failed
    if failed and len(failed) / len(everyone) > limit:
        share = f"{len(failed)} of {len(everyone)} replicas have failed"
        return "FailureRateExceeded", f"{share}; maxFailureRate is {limit:g}"
    return None


def is_transient(incident: Incident) -> bool:
    """Whether the error comes from the job's environment, and so may disappear."""
    return incident.cause == PEER_LOST or bool(_TRANSIENT_ERROR.search(incident.message))


def record_default_limit(inputs: DecisionInput, status: Status) -> Status:
    """Stores the backoffLimit of a job whose spec has none, from what the supervisors report.

    A retry runs the script from its beginning, and a script that does not resume then overwrites
    its checkpoints. So such a script is retried only if the user asks for retries.
    """
    if inputs.plan.policy.backoff_limit is not None or status.final:
        return status
    replicas = [r for r in inputs.replicas.values() if not inputs.role_policy(r.slot).helper]
    if status.internal.launch > 1:  # reports about an earlier call of a launcher do not apply
        replicas = [r for r in replicas if r.state_in(status.round) in ("running", "stopped")]
    reports = [replica.report for replica in replicas]
    limit = status.default_backoff_limit
    if asked := [each.max_restarts for each in reports if each.max_restarts is not None]:
        limit = min((number for number in asked if number >= 0), default=-1)
    elif limit is None and any(each.resumes for each in reports):
        limit = _RETRIES_IF_RESUMABLE
    return replace(status, default_backoff_limit=limit)


def backoff_limit(inputs: DecisionInput, status: Status, role: str | None) -> int | None:
    """Returns the limit for a failure of `role`. None means that nothing allows a retry."""
    for limit in (inputs.plan.policy.backoff_limit, status.default_backoff_limit):
        if limit is not None:
            return limit
    if not role or inputs.plan.monitor.restart_scope:
        return None
    # A retry is safe if the framework takes the replica back into a training that continues.
    policy = inputs.plan.roles[role].policy
    rejoins = policy.restarts_alone and (policy.dynamic or policy.must_succeed == "none")
    return _RETRIES_IF_RESUMABLE if rejoins else None


def _fail(inputs: DecisionInput, status: Status, incident: Incident, refusal: Refusal) -> Status:
    message = f"{incident.message} ({refusal[1]})"
    return finish(inputs, status, refusal[0], message, incident.exit_code or 1)


def _why_not_retry(inputs: DecisionInput, status: Status, incident: Incident) -> Refusal | None:
    if refusal := failure_rate_exceeded(inputs, status):
        return refusal
    roles = inputs.plan.training
    policies = {roles[r].restart_policy for r in ([incident.role] if incident.role else roles)}
    limit = backoff_limit(inputs, status, incident.role)
    if "Never" in policies:
        return "PermanentError", "restartPolicy is Never"
    if incident.retry is False:
        return "PermanentError", "a retry cannot help"
    is_low = incident.exit_code is not None and incident.exit_code < 128
    if "ExitCode" in policies and is_low and not incident.retry:
        return "PermanentError", "restartPolicy ExitCode retries only codes of 128 and above"
    if limit is None:
        return (
            "BackoffLimitExceeded",
            _NO_TRAINER if inputs.plan.keeps_state else _NOT_KNOWN_TO_RESUME,
        )
    if 0 <= limit < status.counts.failures:
        return "BackoffLimitExceeded", f"failure {status.counts.failures}; backoffLimit is {limit}"
    return None if incident.retry else _repeated_error(inputs, status, _error_key(inputs, incident))


def _repeated_error(inputs: DecisionInput, status: Status, key: str) -> Refusal | None:
    monitor, counts = inputs.plan.monitor, status.internal.failure_counts
    if (limit := monitor.max_same_error) is not None:
        times = counts.errors.get(key, 0)
        why = f"the same error {times} times without progress; maxSameError is {limit}"
        return ("RepeatedError", why) if times > limit else None
    if monitor.fail_fast is not False and counts.bug == key and counts.bugs > _BUG_LIMIT:
        why = f"the same bug {counts.bugs} times in a row without progress; see failFast"
        return "RepeatedError", why
    return None


def _count_error(inputs: DecisionInput, status: Status, incident: Incident) -> Status:
    """Counts a failure for maxSameError and failFast."""
    monitor, counts = inputs.plan.monitor, status.internal.failure_counts
    if monitor.max_same_error is None and monitor.fail_fast is False:
        return status
    step = status.progress.step if status.progress else None
    got_further = step is not None and (counts.step is None or step > counts.step)
    errors = {} if got_further else counts.errors
    key = _error_key(inputs, incident)
    # Keep the most frequent errors. Otherwise many alternating errors would never reach a limit.
    others = sorted(errors.keys() - {key}, key=lambda each: (-errors[each], each))
    kept = {each: errors[each] for each in others[: _MAX_ERRORS - 1]}
    is_bug = incident.cause in _BUG_CAUSES and not is_transient(incident)
    is_bug = is_bug and bool(monitor.fail_fast or _PROGRAMMING_ERROR.search(incident.message))
    is_bug = is_bug and (step is not None or _was_short(inputs, status, incident.slot))
    return _with_counts(
        status,
        step=step,
        errors=kept | {key: errors.get(key, 0) + 1},
        bug=key if is_bug else "",
        bugs=(counts.bugs + 1 if errors and counts.bug == key else 1) if is_bug else 0,
    )


def _error_key(inputs: DecisionInput, incident: Incident) -> str:
    # If a hundred replicas restart alone after one error each, no error was repeated.
    slot, scope = incident.slot, inputs.plan.monitor.restart_scope
    is_own = slot and inputs.role_policy(slot).restarts_alone and scope != "Group"
    return incident.error_id + (f" {incident.role}-{incident.index}" if is_own else "")


def _was_short(inputs: DecisionInput, status: Status, slot: Slot | None) -> bool:
    group, counts = status.group, status.internal.failure_counts
    start = group.attempt(slot).since if group and slot else counts.last_round_start
    return start is None or inputs.now - start < _SILENT_WORK_SECONDS


def _with_counts(status: Status, **changes: Any) -> Status:
    return status.with_internal(failure_counts=replace(status.internal.failure_counts, **changes))
