"""Estimates when waiting jobs will start, by running the scheduler as the running jobs end."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.api.status import slot_name
from paceline.scheduling.model import Claim, ClusterResources, ScheduleResult, Settings
from paceline.scheduling.scheduler import schedule

_MAX_ENDS = 20
_MAX_CLAIMS_SEEN = 5000  # over all passes


def estimate_starts(
    claims: Sequence[Claim], cluster: ClusterResources, settings: Settings, now: float
) -> dict[str, float]:
    """Assumes that no job arrives, and that a job with no total or time limit never ends."""
    waiting = {claim.key for claim in claims if claim.active and not claim.grant.sizes}
    jobs = {claim.key: claim for claim in claims if claim.active}
    ends = {key: end for key, c in jobs.items() if c.grant.sizes and (end := _end(c, now))}
    starts: dict[str, float] = {}
    for _ in range(min(_MAX_ENDS, _MAX_CLAIMS_SEEN // (2 * len(jobs) + 1) + 1)):
        for _ in range(2):  # the second pass admits the jobs that had to wait for victims
            result = schedule(list(jobs.values()), cluster, settings, now)
            jobs = {key: _with_grant(claim, result) for key, claim in jobs.items()}
        for key in waiting - starts.keys():
            if jobs[key].grant.sizes:
                starts[key] = now
                if end := _end(replace(jobs[key], progress=None), now):
                    ends[key] = end
        ends = {key: end for key, end in ends.items() if jobs[key].grant.sizes}
        if not ends or len(starts) == len(waiting):
            break
        first = min(ends, key=ends.__getitem__)
        now = max(now, ends.pop(first))
        del jobs[first]
    return starts


def _end(claim: Claim, now: float) -> float | None:
    lengths, progress = [claim.time_limit], claim.progress
    if progress and progress.total and progress.rate > 0 and progress.step <= progress.total:
        lengths.append((progress.total - progress.step) / progress.rate)
    return min((now + max(each, 0) for each in lengths if each is not None), default=None)


def _with_grant(claim: Claim, result: ScheduleResult) -> Claim:
    grant = result.grants[claim.key]
    slots, nodes = grant.slots(), {**claim.nodes, **result.nodes.get(claim.key, {})}
    return replace(
        claim,
        grant=grant,
        alive={slot: grant.devices.get(slot_name(slot), ()) for slot in slots},
        nodes={slot: node for slot, node in nodes.items() if slot in slots},
        unplaced={},
    )
