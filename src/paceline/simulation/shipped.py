"""The workloads that come with Paceline. They are generated, as a workload file would say them."""

import random
from collections.abc import Callable

from paceline.api.model import GPU
from paceline.json_types import Json


def mixed(seed: int = 0) -> Json:
    """Many short jobs and a few long ones, of which some scale well and some hardly at all."""
    dice, arrives, jobs = random.Random(seed), 0.0, []
    for number in range(40):
        # Only `random` is promised to give the same numbers in every version of Python.
        gap, length, size, serial = (dice.random() for _ in range(4))
        arrives += 500 * gap**2
        serial = 0.01 * 40**serial
        sizes = (1, 2, 4, 8, 16)
        jobs.append({
            "name": f"job-{number}",
            "arrives": round(arrives),
            "steps": round(600 * 60 ** (length**2)),
            "speeds": {str(n): round(n / (1 + serial * (n - 1)), 2) for n in sizes},
            "replicas": 2 << int(3 * size),
            "minReplicas": 1,
            "maxReplicas": 16,
        })  # fmt: skip
    return {"version": 1, "nodes": [{"count": 6, "resources": {GPU: 4}}], "jobs": jobs}


def _edl(jobs: int, replicas: int, until: int) -> Json:
    """EDL gave the count of its nodes. Their size, and a trainer's, are fitted to its baselines."""
    return {
        "version": 1,
        "nodes": [{"count": 133, "resources": {"cpu": 31}}],
        "stopSeconds": 30,
        "until": until,
        "jobs": [
            {
                "name": f"job-{number}",
                "arrives": 10 * number,
                "steps": 10**6,
                "speeds": {"1": 1, "60": 48},
                "replicas": replicas,
                "minReplicas": 2,
                "maxReplicas": 60,
                "resources": {"cpu": 10},
            }
            for number in range(jobs)
        ],
    }


def edl_training() -> Json:
    return _edl(jobs=20, replicas=60, until=525)


def edl_service() -> Json:
    steps = {0: 400, 100: 300, 200: 200, 300: 100, 600: 200, 700: 300, 800: 400}
    load = [{"at": at, "pods": pods} for at, pods in steps.items()]
    return _edl(jobs=6, replicas=20, until=900) | {
        "service": {"resources": {"cpu": 6}, "load": load}
    }


SHIPPED: dict[str, Callable[[], Json]] = {
    "mixed": mixed,
    "edl-training": edl_training,
    "edl-service": edl_service,
}
