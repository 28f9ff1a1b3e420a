"""Changes a decision when the job's spec is invalid, or its machine cannot act on the decision."""

from dataclasses import replace

from paceline.api.manifest import Job
from paceline.api.status import Condition, Phase, Status
from paceline.api.submission import Requests
from paceline.lifecycle import Decision
from paceline.lifecycle.replica_actions import Create

INVALID = "Invalid"


def with_spec_error(status: Status, error: str) -> Status:
    """Shows the error of an invalid edit, while the job goes on with its last valid spec."""
    return replace(status, reason=INVALID, message=error) if error and not status.final else status


def without_valid_spec(status: Status, error: str, now: float) -> Status:
    """Fails a job that has never had a replica. A job with replicas is left as it is."""
    if status.final or status.internal.incarnation:
        return with_spec_error(status, error)
    failed = Condition("Failed", "True", INVALID, error, now)
    return Status(Phase.FAILED, INVALID, error, (failed,), completion_time=now, exit_code=2)


def without_creations(decision: Decision, before: Status) -> Decision:
    """Postpones the new replicas. The job has not failed, and its ranks go on."""
    status = decision.status.with_internal(incarnation=before.internal.incarnation)
    actions = [action for action in decision.actions if not isinstance(action, Create)]
    return Decision(status, list(actions), decision.wake)


def after_reboot(job: Job, requests: Requests, status: Status) -> tuple[Job, Requests]:
    """Suspends an unfinished job, because its user may not want it to start again days later."""
    if status.final or job.spec.run_policy.suspend:
        return job, requests
    return job.with_run_policy(suspend=True), replace(requests, rebooted=True)
