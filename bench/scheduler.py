"""Measures the CPU time of one scheduling pass, and how it grows with the number of jobs.

Exits 1 if a target is missed. `docs/development/scheduler.md` has the method and the results.
"""

import argparse
import gc
import random
import sys
import time
from dataclasses import replace
from decimal import Decimal

from paceline.api.model import GPU
from paceline.api.plan import RolePlan
from paceline.scheduling.model import (
    Claim,
    ClusterResources,
    JobProgress,
    Node,
    Preemption,
    Queue,
    Quota,
    Settings,
)
from paceline.scheduling.scheduler import schedule

_JOBS = _NODES = 1000
_LIMIT_SECONDS, _LIMIT_GROWTH = 0.2, 13
_QUEUES = 10
_SETTINGS = Settings()


def _site(nodes: int) -> ClusterResources:
    amounts = {GPU: Decimal(8), "cpu": Decimal(96), "memory": Decimal(2**40)}
    quota = {"": {GPU: Quota(Decimal(8 * nodes // _QUEUES))}}
    queue = Queue([quota], cohort="all", preemption=Preemption("LowerPriority", "Any"))
    return ClusterResources(
        nodes=[Node(f"node-{n}", amounts) for n in range(nodes)],
        queues={f"queue-{n}": queue for n in range(_QUEUES)},
    )


def _claims(count: int) -> list[Claim]:
    """Returns fixed, elastic and autoscaled jobs that request nearly twice the capacity."""
    dice, claims = random.Random(0), []
    for n in range(count):
        gpus, size = dice.choice([1, 2, 4, 8]), dice.choice([1, 2, 4, 8])
        resources = {GPU: Decimal(gpus), "cpu": Decimal(8 * gpus), "memory": Decimal(gpus << 36)}
        roles = {"worker": RolePlan(size, 1 if n % 3 else size, resources=resources)}
        claim = Claim(f"job-{n}", f"job-{n}", roles, dice.randrange(3), created=-n)
        claims.append(
            replace(claim, queue=f"queue-{dice.randrange(_QUEUES)}", autoscale=n % 3 == 2)
        )
    return claims


def _running(claims: list[Claim], cluster: ClusterResources, now: float) -> list[Claim]:
    """Returns the jobs after one pass, with placed replicas and reported progress."""
    result, after = schedule(claims, cluster, _SETTINGS, now), []
    for claim in claims:
        grant = result.grants[claim.key]
        slots, nodes = grant.slots(), {**claim.nodes, **result.nodes.get(claim.key, {})}
        rate = (1 - claim.created / 1000) * len(slots) ** 0.8
        after.append(
            replace(
                claim,
                grant=grant,
                alive=dict.fromkeys(slots, ()),
                nodes={slot: nodes[slot] for slot in slots},
                training_since=(grant.resized or grant.admitted) if slots else None,
                progress=JobProgress(rate, 100, 1e5) if slots else None,
            )
        )
    return after


def _cases(jobs: int, nodes: int) -> dict[str, tuple[list[Claim], ClusterResources, float]]:
    cluster = _site(nodes)
    new = settled = _claims(jobs)
    for now in range(1, 400, 100):
        settled = _running(settled, cluster, now)
    urgent = [
        replace(claim, key=f"urgent-{n}", priority=3, created=400)
        for n, claim in enumerate(new[: jobs // 20])
    ]
    return {
        "all jobs are new": (new, cluster, 1),
        "the cluster is full": (settled, cluster, 400),
        "the cluster is full, and 5% urgent jobs arrive": (settled + urgent, cluster, 400),
    }


def _seconds(claims: list[Claim], cluster: ClusterResources, now: float) -> float:
    gc.collect()
    start = time.process_time()
    schedule(claims, cluster, _SETTINGS, now)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7, help="the fastest counts")
    runs = parser.parse_args().runs
    small, large = _cases(_JOBS // 10, _NODES // 10), _cases(_JOBS, _NODES)
    print(f"| Pass | {_JOBS // 10} jobs and nodes | {_JOBS:,} jobs and nodes | Ratio |")
    print("|---|---|---|---|")
    missed = []
    for name in large:
        pairs = [(_seconds(*small[name]), _seconds(*large[name])) for _ in range(runs)]
        few, many = map(min, zip(*pairs, strict=True))
        print(f"| {name} | {few * 1000:.1f} ms | {many * 1000:.0f} ms | {many / few:.1f} |")
        if many > _LIMIT_SECONDS or many > few * _LIMIT_GROWTH:
            missed.append(name)
    if missed:
        sys.exit(f"Above {_LIMIT_SECONDS} s or a ratio of {_LIMIT_GROWTH}: {', '.join(missed)}")


if __name__ == "__main__":
    main()
