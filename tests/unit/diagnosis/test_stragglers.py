"""Slow ranks, from what each supervisor makes of its ranks' steps."""

import random

import pytest

from paceline.diagnosis.stragglers import stragglers
from paceline.protocol.progress import Confidence, StepCount
from paceline.supervisor.progress.tracker import StepHistory


def named(seconds, *, ranks=4, busy=None, stride=lambda rank: 1, lasting=60):
    """`seconds` and `busy` give the times of a rank's step."""
    traces = []
    for rank in range(ranks):
        step_history, now, step = StepHistory(rank), 0.0, 0
        while (now := now + seconds(rank, step := step + 1)) < lasting:
            if step % stride(rank) == 0:
                step_history.add(
                    StepCount(step, None, Confidence.NAMED), now, busy and busy(rank, step)
                )
        traces.append((("worker", rank), step_history.progress()))
    return [(each.rank, each.slowdown) for each in stragglers(traces)]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_that_falls_behind_is_named(ranks):
    assert named(lambda rank, _: 0.2 if rank == 1 else 0.1, ranks=ranks) == [(1, 2)]


def test_in_lockstep_the_rank_that_never_waits_is_named():
    assert named(lambda *_: 0.3, busy=lambda rank, _: 0.3 if rank == 2 else 0.1) == [(2, 3)]


def test_in_lockstep_nobody_is_named_without_its_own_times():
    assert named(lambda *_: 0.3) == []


@pytest.mark.parametrize("pace", [(0.01, 0.1), (0.1, 0.01)])
@pytest.mark.parametrize("odd_one", [(1, 50), (50, 1)])
def test_printing_at_different_rates_is_no_evidence_when_all_change_pace(pace, odd_one):
    def seconds(_, step):
        return pace[step > 2000]

    lasting = 2000 * pace[0] + 30
    assert named(seconds, stride=lambda rank: odd_one[rank == 0], lasting=lasting) == []


def test_one_long_save_is_no_evidence():
    def seconds(rank, step):
        return 20 if (rank, step) == (0, 300) else 0.1

    assert named(seconds) == []
    assert named(lambda _, step: seconds(0, step), busy=seconds) == []


def test_noise_and_trifles_and_short_runs_are_no_evidence():
    noise = random.Random(1)
    assert named(lambda *_: noise.uniform(0.05, 0.15)) == []
    assert named(lambda *_: 0.3, busy=lambda *_: noise.uniform(0.05, 0.3)) == []
    assert named(lambda *_: 1, busy=lambda rank, _: 0.03 if rank else 0.01) == []
    assert named(lambda rank, _: 0.2 if rank == 1 else 0.1, lasting=2) == []
