"""Which rounds are said to have started over, from what their scripts print."""

from dataclasses import replace

import pytest

from paceline.api.status import Incident, Status
from paceline.protocol.progress import ReplicaProgress
from paceline.records.progress import measure
from paceline.supervisor.progress import parser
from paceline.supervisor.progress.parser import StepCounter
from paceline.supervisor.progress.tracker import StepHistory


def after(*rounds, ended_well=()):
    """The progress after rounds that each print some lines, or tell some steps."""
    status, counter = Status(), StepCounter()
    for number, output in enumerate(rounds, 1):
        counter.restart()
        step_history = StepHistory(0)
        for at, each in enumerate(output):
            if isinstance(each, dict):
                step_history.on_rank_progress(each, 1000.0 * number + at)
            elif count := counter.add(parser.read(each)):
                step_history.add(count, 1000.0 * number + at)
        incident = Incident("disruption", "Evicted", "", round=number - 1)
        status = replace(
            status, round=number, incident=None if number - 1 in ended_well else incident
        )
        paces = {("worker", 0): ReplicaProgress(number, (step_history.progress(),))}
        status = replace(status, progress=measure(status, paces))
        assert measure(status, paces) == status.progress
        status = Status.load(status.dump())
    return status.progress


def iters(first, last, stride=1):
    return [f"iter {step}: loss 0.5" for step in range(first, last + 1, stride)]


def bar(first, last, total, label="train"):
    times = "[00:01<00:01, 9.9it/s]"
    return [f"{label}: 5%|#| {step}/{total} {times}" for step in range(first, last + 1)]


def epochs(first, last):
    return [f"epoch {e} step {s} loss 0.5" for e in range(first, last + 1) for s in (1, 2, 3)]


def told(resumed, last):
    return [{"resumed": resumed}, *({"step": step} for step in range(resumed + 1, last + 1))]


@pytest.mark.parametrize(
    "rounds",
    [
        [iters(0, 300, 10), iters(0, 0)],
        [iters(1000, 1300, 10), iters(0, 10, 10)],
        [iters(0, 300, 10), iters(250, 400, 10), iters(0, 0)],
        [bar(3, 90, 100), bar(5, 6, 100)],
        [[f"Epoch {epoch}/10 loss 0.5" for epoch in range(1, 8)], ["Epoch 1/10 loss 0.5"]],
        [epochs(1, 4), epochs(1, 1)],
        [told(0, 40), told(0, 1)],
    ],
)
def test_a_round_that_begins_where_the_job_began_has_started_over(rounds):
    assert after(*rounds).started_over.round == len(rounds)


@pytest.mark.parametrize(
    "rounds",
    [
        [iters(0, 300, 10), iters(250, 260, 10)],
        [iters(100, 100), iters(100, 100)],  # it may have resumed from step 50
        [bar(1, 60, 100), bar(1, 2, 40)],  # it counts the steps that are left
        [iters(0, 300, 10), bar(1, 5, 50, "")],  # it prepares its data
        [bar(1, 50, 50) + bar(1, 20, 50), bar(1, 2, 50)],  # each epoch has a bar of its own
        [epochs(1, 4), epochs(4, 4)],
        [told(0, 400), told(3, 4)],
    ],
)
def test_a_round_that_may_have_resumed_is_not_accused(rounds):
    assert after(*rounds).started_over is None


def test_the_next_piece_of_work_is_no_start_over():
    assert after(iters(0, 300), iters(0, 1), ended_well=[1]).started_over is None


def test_a_wrapper_that_is_back_at_its_first_stage_has_started_over():
    stages = bar(1, 60, 60), bar(1, 20, 40)
    assert after(*stages, bar(1, 2, 60), ended_well=[1]).started_over.round == 3
    assert after(*stages, bar(16, 22, 40), ended_well=[1]).started_over is None


def test_a_start_over_is_remembered_but_not_repeated_by_a_round_that_resumes():
    found = after(iters(0, 1000, 10), iters(0, 60, 10), iters(50, 70, 10)).started_over
    assert (found.round, found.step, found.previous_step) == (2, 0, 1000)


@pytest.mark.parametrize(
    ("output", "since"),
    [
        (["step 1 loss 0.5", "step 2 loss nan", "step 3 loss -inf"], 2),
        (["step 1 loss inf", "step 2 loss 0.5"], None),
        (["step 1 loss info"], None),
        ([{"step": 1, "metrics": {"best": float("inf")}}], None),
        ([{"step": 7, "metrics": {"loss": float("nan")}}, {"step": 8}], 7),
        ([{"step": 9}, {"not_finite": {"step": 5, "what": "model.bias"}}], 5),
        ([{"step": 9, "not_finite": {"step": 5, "what": "x"}}, {"not_finite": None}], None),
    ],
)
def test_a_value_that_is_not_finite_is_shown_for_as_long_as_it_lasts(output, since):
    found = after(output).not_finite
    assert (found and found.step) == since
