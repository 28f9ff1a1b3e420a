"""A job as the scheduler is told of it, and the scheduler's view as `paceline queue` gets it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.quantities import format_quantity
from paceline.api.status import Status, format_time
from paceline.json_types import Json
from paceline.scheduling.model import Claim, Outcome, Pace, Site, Use


def wants(plan: Plan, status: Status) -> bool:
    return not (status.final or plan.policy.suspend)


def claim_of(uid: str, created: float, job: Job, plan: Plan, status: Status) -> Claim:
    """All that is the same on every back end, and that stays the same while the job trains."""
    return Claim(
        key=uid,
        name=job.name,
        roles=plan.roles,
        priority=job.spec.priority,
        created=created,
        wants=wants(plan, status),
        grant=status.grant,
        autoscale=job.spec.autoscale,
        # Left out for other jobs, whose restarts then cause no scheduling.
        training_since=_training_since(status) if job.spec.autoscale else None,
    )


def with_progress(claim: Claim, plan: Plan, status: Status) -> Claim:
    """Adds what changes all the time, and so is never a reason to schedule."""
    limit, pace = plan.policy.active_deadline_seconds, None
    progress = status.progress
    if progress:
        rate = progress.rate if progress.round == status.round else None
        pace = Pace(rate or 0, progress.step, progress.total)
    spent = time.time() - status.start_time if status.start_time else 0
    return replace(
        claim,
        pace=pace,
        training_since=_training_since(status),
        time_limit=max(limit - spent, 0) if limit else None,
    )


def _training_since(status: Status) -> float | None:
    group, grant = status.group, status.grant
    if group and group.running and not group.ending and group.present == grant.slots():
        return max(group.since, grant.resized or 0)
    return None


def board_of(
    claims: Sequence[Claim],
    site: Site,
    outcome: Outcome,
    starts: Mapping[str, float],
    invalid: Mapping[str, str],
) -> Json:
    """Each queue's standing, and by its uid where each job stands."""
    queues: list[Json] = []
    jobs: dict[str, Json] = {c.key: {"queue": c.queue, "priority": c.priority} for c in claims}
    for name in sorted({*outcome.queues, *site.queues}):
        standing, queue = outcome.queues.get(name), site.queues.get(name)
        waiting: Sequence[str] = standing.waiting if standing else ()
        admitted: Sequence[str] = standing.admitted if standing else ()
        queues.append(
            {
                "name": name,
                "cohort": queue.cohort if queue else "",
                "stopPolicy": queue.stop if queue else "None",
                "problem": invalid.get(name, ""),
                "running": len(admitted),
                "waiting": len(waiting),
                "use": [_use(each) for each in standing.use] if standing else [],
            }
        )
        for uid in admitted:
            jobs[uid]["queue"] = name
        for place, uid in enumerate(waiting, 1):
            jobs[uid] |= {"queue": name, "place": place}
            jobs[uid] |= {"estimatedStart": format_time(starts[uid])} if uid in starts else {}
    return {"version": 1, "queues": queues, "jobs": jobs}


def _use(use: Use) -> Json:
    amounts: dict[str, Decimal] = {
        "used": use.used,
        "quota": use.quota.nominal,
        "borrowed": use.borrowed,
    }
    shown = {name: format_quantity(amount) for name, amount in amounts.items()}
    return {"flavor": use.flavor, "resource": use.resource, **shown}
