"""Finds the workloads that a name on the command line means: a file, a trace or a built-in name."""

import random
import sys
from collections.abc import Callable
from pathlib import Path

from paceline.api.documents import MAX_BYTES
from paceline.api.model import GPU
from paceline.errors import InputError
from paceline.json_types import Json
from paceline.simulation.traces import read_pollux
from paceline.simulation.workload import Workload, read_workload, workload_of


def mixed() -> Json:
    """Many short jobs and a few long ones, of which some scale well and some hardly at all."""
    rng, arrives, jobs = random.Random(0), 0.0, []
    for number in range(40):
        # Only `random` is promised to give the same numbers in every version of Python.
        gap, length, size, serial = (rng.random() for _ in range(4))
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
    """Builds EDL's experiment. The sizes of its nodes and trainers are fitted to its baselines."""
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


def edl_service() -> Json:
    steps = {0: 400, 100: 300, 200: 200, 300: 100, 600: 200, 700: 300, 800: 400}
    load = [{"at": at, "pods": pods} for at, pods in steps.items()]
    service = {"resources": {"cpu": 6}, "load": load}
    return _edl(jobs=6, replicas=20, until=900) | {"service": service}


BUILT_IN: dict[str, Callable[[], Json]] = {
    "mixed": mixed,
    "edl-training": lambda: _edl(jobs=20, replicas=60, until=525),
    "edl-service": edl_service,
}


def read_workloads(source: str) -> list[Workload]:
    path = Path(source)
    if source in BUILT_IN:
        return [workload_of(source, BUILT_IN[source]())]
    if source == "-":
        return [read_workload("<stdin>", sys.stdin.buffer.read(MAX_BYTES + 1))]
    try:
        if not path.exists():
            names = ", ".join(BUILT_IN)
            raise InputError(f"{source}: no such file or directory, and not one of {names}")
        if path.is_dir() or path.suffix.lower() == ".csv":
            return read_pollux(path)
        with path.open("rb") as file:
            return [read_workload(source, file.read(MAX_BYTES + 1))]
    except OSError as error:
        raise InputError(f"{source}: cannot read it: {error.strerror}") from None
