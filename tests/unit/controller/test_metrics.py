"""What the metrics make of jobs' histories."""

import asyncio
import time

import pytest

from paceline.api.history import History, Span
from paceline.controller.observability.metrics import Metrics


def test_a_suspended_job_does_not_lower_the_goodput():
    metrics, since = Metrics(), time.time() - 1000
    for activity in ("training", "queueing", "suspended"):
        history = History(since, "queueing", (Span(since, activity),))
        metrics.histories[activity] = lambda history=history: history
    lines = asyncio.run(metrics.text([], {})).splitlines()
    seen = {name: float(value) for name, value in (e.split() for e in lines if e[0] != "#")}
    assert seen['paceline_unfinished_job_seconds{activity="suspended"}'] >= 1000
    assert seen["paceline_goodput_ratio"] == pytest.approx(0.5, abs=0.01)
