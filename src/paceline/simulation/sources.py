"""Finds the workloads that a name on the command line means: a file, a trace or a built-in name."""

import random
import sys
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from paceline.api.documents import MAX_BYTES
from paceline.api.model import GPU
from paceline.errors import InputError
from paceline.simulation.traces import read_pollux
from paceline.simulation.workload import Job, Workload, read_workload, speed_of


def _mixed() -> Workload:
    """Builds many short jobs and a few long jobs. Some scale well, and some hardly at all."""
    rng, arrives, jobs = random.Random(0), 0.0, []
    for number in range(40):
        # Only `random` is promised to give the same numbers in every version of Python.
        gap, length, size, serial = (rng.random() for _ in range(4))
        arrives += 500 * gap**2
        serial = 0.01 * 40**serial
        speed = speed_of({n: round(n / (1 + serial * (n - 1)), 2) for n in (1, 2, 4, 8, 16)})
        steps, replicas = round(600 * 60 ** (length**2)), 2 << int(3 * size)
        name, needs = f"job-{number}", {GPU: Decimal(1)}
        jobs.append(Job(name, round(arrives, 0), steps, speed, needs, replicas, least=1, most=16))
    return Workload("mixed", [{GPU: Decimal(4)}] * 6, jobs)


def _edl(name: str, count: int, replicas: int, until: float) -> Workload:
    """Builds EDL's experiment. The sizes of its nodes and trainers are fitted to its baselines."""
    speed, needs = speed_of({1: 1, 60: 48}), {"cpu": Decimal(10)}
    job = Job("", 0, 1e6, speed, needs, replicas, least=2, most=60)
    jobs = [replace(job, name=f"job-{n}", arrives=10.0 * n) for n in range(count)]
    return Workload(name, [{"cpu": Decimal(31)}] * 133, jobs, stop_seconds=30, until=until)


def _edl_service() -> Workload:
    pods = {0: 400, 100: 300, 200: 200, 300: 100, 600: 200, 700: 300, 800: 400}  # by time
    load = [(float(at), count) for at, count in pods.items()]
    training = _edl("edl-service", count=6, replicas=20, until=900.0)
    return replace(training, service={"cpu": Decimal(6)}, load=load)


BUILT_IN: dict[str, Callable[[], Workload]] = {
    "mixed": _mixed,
    "edl-training": lambda: _edl("edl-training", count=20, replicas=60, until=525.0),
    "edl-service": _edl_service,
}


def read_workloads(source: str) -> list[Workload]:
    path = Path(source)
    if source in BUILT_IN:
        return [BUILT_IN[source]()]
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
