"""How many failures a job is forgiven when its spec does not say.

A retry runs the script from its top. A script that does not resume then overwrites its own
checkpoints, so it is retried only if its user has asked for that.
"""

from dataclasses import replace

from paceline.api.status import Status
from paceline.lifecycle.observations import World

_RETRIES_IF_RESUMABLE = 3
NOT_KNOWN_TO_RESUME = (
    "it is not retried, because the script is not known to resume; check that with "
    "`paceline drill`, then turn retries on with --max-restarts N or runPolicy.backoffLimit"
)


def note_default_limit(world: World, status: Status) -> Status:
    """Stores what the supervisors have learned, because it must outlive their replicas."""
    if world.plan.policy.backoff_limit is not None or status.final:
        return status
    replicas = [r for r in world.replicas.values() if not world.conduct(r.slot).helper]
    if status.ledger.launch > 1:  # what was said of an earlier call of a launcher no longer holds
        replicas = [r for r in replicas if r.state_in(status.round) in ("running", "stopped")]
    reports = [replica.report for replica in replicas]
    limit = status.default_backoff_limit
    if asked := [each.max_restarts for each in reports if each.max_restarts is not None]:
        limit = min((number for number in asked if number >= 0), default=-1)
    elif limit is None and any(each.resumes for each in reports):
        limit = _RETRIES_IF_RESUMABLE
    return replace(status, default_backoff_limit=limit)


def backoff_limit(world: World, status: Status, role: str | None) -> int | None:
    """The limit for a failure of `role`. None means that nothing allows a retry."""
    for limit in (world.plan.policy.backoff_limit, status.default_backoff_limit):
        if limit is not None:
            return limit
    return _RETRIES_IF_RESUMABLE if role and _rejoins(world, role) else None


def _rejoins(world: World, role: str) -> bool:
    """Whether the framework takes the replica back into a training that goes on without it."""
    conduct, scope = world.plan.roles[role].conduct, world.plan.monitor.restart_scope
    return not scope and conduct.alone and (conduct.transient or conduct.awaited == "none")
