"""Decides when ranks are told to stop, and how long their grace period is."""

from dataclasses import replace

from paceline.api.plan import Plan
from paceline.api.status import Ending, Group, Phase, Slot, Status, slot_name
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.desired_state import termination_reason
from paceline.lifecycle.failures.root_cause import Evidence
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers

COMPLETED = "Completed"
# After a failure the group is broken, so the other ranks can save very little.
_FAILURE_GRACE_SECONDS = 0.25
# Stopping a culprit that is still exiting would lose its exit code and its error output.
_CULPRIT_WAIT_SECONDS = 3.0
# Horovod releases a removed host only at the script's next commit, which may be an epoch away.
_DRAIN_SECONDS = 600.0
# Under `cleanPodPolicy: None`, Kubeflow lets the other pods finish a save or an evaluation.
_FINISH_SECONDS = 900.0


def sidecar_seconds(plan: Plan, status: Status) -> float:
    """Returns how long after a job's end a sidecar may go on, to upload the job's results."""
    if status.phase is not Phase.SUCCEEDED or plan.requests.delete:
        return 0
    return (
        max(plan.grace, _FINISH_SECONDS) if plan.policy.clean_pod_policy == "None" else plan.grace
    )


def failure_grace(inputs: DecisionInput) -> float:
    """Returns the grace period of the other ranks after a failure."""
    return min(inputs.plan.grace, _FAILURE_GRACE_SECONDS)


def stop_orders(group: Group, slot: Slot) -> list[tuple[float, float]]:
    """Returns the time and the grace period of each order to stop that applies to a member."""
    endings = group.ending, group.attempt(slot).ending
    return [(each.since, each.grace) for each in endings if each and each.grace is not None]


def drain_seconds(inputs: DecisionInput, group: Group, slot: Slot) -> float:
    """Returns how long a member's ranks may take to exit by themselves, before it is stopped."""
    round_continues = not group.ending or group.ending.grace is None
    is_leaving_host = inputs.role_policy(slot).duty == "host" and group.is_leaving(slot)
    return _DRAIN_SECONDS if is_leaving_host and round_continues else 0


def after_fault(
    inputs: DecisionInput, timers: Timers, evidence: Evidence, earlier: Ending | None, *, wait: bool
) -> Ending:
    """Returns the ending for a fault. With `wait`, a secondary error first waits for its cause."""
    cause = evidence.incident
    ending = Ending(inputs.now, cause.reason, cause.message, kind=cause.kind)
    if evidence.blame is Blame.SECONDARY and wait:
        ending = earlier or ending
        if not timers.wait_for_replica(ending.since, _CULPRIT_WAIT_SECONDS):
            return ending
    allowed = inputs.plan.grace if cause.reason == "Evicted" else failure_grace(inputs)
    return replace(ending, since=inputs.now, grace=allowed)


def after_success(
    inputs: DecisionInput, timers: Timers, status: Status, rest: list[Replica], required: set[Slot]
) -> Ending:
    """Returns the ending for the members that still run when the required members have succeeded.

    Servers are stopped last, because members that are saving their work may need them.
    """
    assert status.group
    earlier, allowed = status.group.ending, inputs.plan.grace
    ending = Ending(inputs.now, COMPLETED, success_message(required), planned=True)
    if earlier and earlier.grace is not None:
        return replace(ending, since=earlier.since, grace=min(earlier.grace, allowed))
    if earlier and earlier.reason == COMPLETED:
        ending = earlier
    held = status.group.held  # they have not trained, so they have nothing to save
    running = (r for r in rest if not r.has_ended(status.round) and r.slot not in held)
    busy = [p for each in running if not (p := inputs.role_policy(each.slot)).is_server]
    must_stop = termination_reason(inputs, status) or inputs.plan.policy.suspend
    keeps_pods = inputs.plan.policy.clean_pod_policy == "None" and not all(p.helper for p in busy)
    # A job that preempts this job must not wait for that long.
    is_granted = required.union(replica.slot for replica in rest) <= status.grant.slots()
    limit = max(allowed, _FINISH_SECONDS) if keeps_pods and is_granted else allowed
    if busy and not must_stop and not timers.wait_for_replica(ending.since, limit):
        return ending
    return replace(ending, since=inputs.now, grace=allowed)


def success_message(required: set[Slot]) -> str:
    roles = " and ".join(sorted({role for role, _ in required}))
    who = slot_name(min(required)) if len(required) == 1 else f"every {roles}"
    return f"{who} exited with code 0"
