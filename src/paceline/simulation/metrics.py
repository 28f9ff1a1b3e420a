"""Computes the metrics of a replay, such as the mean completion time."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from paceline.simulation.replay import Result
from paceline.simulation.workload import Workload

Trial = tuple[Workload, dict[str, Result]]  # by policy


def report_of(trials: Sequence[Trial]) -> dict[str, Any]:
    tables = [{name: metrics_of(each) for name, each in results.items()} for _, results in trials]
    workloads = [
        {"name": workload.name, "resource": workload.resource, "policies": table}
        for (workload, _), table in zip(trials, tables, strict=True)
    ]
    mean = {
        policy: {name: _mean([table[policy][name] for table in tables]) for name in figures}
        for policy, figures in tables[0].items()
    }
    return {"version": 1, "workloads": workloads, "mean": mean}


def _mean(values: list[Any]) -> float | None:
    return None if None in values else round(fmean(values), 1)


def completions(result: Result) -> list[float]:
    return sorted(run.ended - run.job.arrives for run in result.runs if run.ended is not None)


def metrics_of(result: Result) -> dict[str, Any]:
    times, samples = completions(result), result.samples
    runs = [run for run in result.runs if run.job.arrives <= result.end]
    waits = [(result.end if r.started is None else r.started) - r.job.arrives for r in runs]
    spans = pairwise([*(sample.time for sample in samples), result.end])
    used = sum(sample.use * (to - at) for sample, (at, to) in zip(samples, spans, strict=True))
    slow = math.ceil(len(times) * 0.99) - 1
    return {
        "jobs": len(result.runs),
        "finished": len(times),
        "meanCompletionSeconds": round(fmean(times), 1) if times else None,
        "p99CompletionSeconds": round(times[slow], 1) if times else None,
        "meanPendingSeconds": round(fmean(waits or [0]), 1),
        "usePercent": round(100 * used / (result.end or 1), 1),
        "endSeconds": round(result.end, 1),
        "resizes": sum(run.resizes for run in runs),
        "preemptions": sum(run.preemptions for run in runs),
        "nodeFaults": result.faults,
        "jobFaults": sum(run.faults for run in runs),
    }
