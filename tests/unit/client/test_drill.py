"""How a drill reads the progress before and after a fault, and what it changes in a job."""

import random

import pytest

from harness import manifest
from paceline.api import faults
from paceline.api.status import Group, Status, format_time
from paceline.client.drill.job import drill_manifest
from paceline.client.drill.losses import compare_losses
from paceline.client.drill.trials import Trial, judge, judge_in_round, verdict_of, with_results


def progress(first, last, began=0, ended=0, **fields):
    times = {"firstTime": format_time(began), "time": format_time(ended)}
    return {"firstStep": first, "step": last, **times, **fields}


@pytest.mark.parametrize(
    ("origin", "before", "after", "outcome", "lost"),
    [
        (1, {"step": 57}, {"firstStep": 51}, "resumed", 7),
        (1, {"step": 57}, {"firstStep": 58}, "resumed", 0),
        (0, {"step": 57}, {"firstStep": 0}, "started-over", 57),
        (1, {"step": 4}, {"firstStep": 3}, "resumed", 2),
        # It loads a checkpoint of an earlier run, and never saves another.
        (501, {"step": 557}, {"firstStep": 501}, "started-over", 57),
        (100, {"step": 900, "stride": 100}, {"firstStep": 600}, "resumed", 400),
        (7, {"step": 900, "stride": 9}, {"firstStep": 12}, "started-over", 897),
        (100, {"step": 900, "stride": 100}, {"firstStep": 100, "resumedStep": 40}, "resumed", 860),
        (
            1,
            {"step": 250, "epoch": 3, "epochSteps": 100},
            {"firstStep": 101, "epoch": 3, "epochSteps": 50},
            "resumed",
            25,
        ),
        (1, {"step": 250, "epochSteps": 100}, {"firstStep": 1}, "unknown", None),
    ],
)
def test_steps_tell_resuming_from_starting_over(origin, before, after, outcome, lost):
    trial = judge("kill", 0, progress(origin, 0), progress(0, 0) | before, progress(0, 0) | after)
    assert (trial.outcome, trial.steps_lost) == (outcome, lost)


def test_time_counts_from_the_fault_or_from_the_last_step_after_it():
    def seconds(fault_at, last_step_at):
        before, after = progress(1, 50, ended=last_step_at), progress(51, 52, began=100)
        return judge("resize", fault_at, before, before, after).seconds

    assert (seconds(98, 90), seconds(70, 97)) == (2, 3)


@pytest.mark.parametrize(
    ("step", "seconds", "has_peers", "outcome"),
    [
        (9, 1, True, "unknown"),
        (60, 6, True, "went-on"),
        (60, 6, False, "unknown"),
        (60, 2, False, "went-on"),
    ],
)
def test_within_a_round_only_a_count_beyond_doubt_goes_on(step, seconds, has_peers, outcome):
    before, after = progress(1, 50, rate=10), progress(1, step, ended=seconds)
    assert judge_in_round("kill", before, before, after, has_peers=has_peers).outcome == outcome


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ("resumed went-on skipped", "safe"),
        ("resumed unknown", "unknown"),
        ("skipped", "unknown"),
        ("unknown started-over", "unsafe"),
        ("resumed failed", "unsafe"),
    ],
)
def test_safe_needs_evidence_for_every_fault(outcomes, verdict):
    assert verdict_of([Trial("kill", outcome) for outcome in outcomes.split()]) == verdict


def test_limits_make_room_for_the_faults_unless_they_forgive_none():
    def rehearsed(limit):
        job = manifest("a" * 63, policy={"backoffLimit": limit})
        job["spec"]["monitor"] = {"maxSameError": limit}
        return drill_manifest(job, None, None)

    specs = [rehearsed(limit)["spec"] for limit in (1, 0)]
    assert [spec["runPolicy"]["backoffLimit"] for spec in specs] == [-1, 0]
    restarts = {"inPlace": False}  # a drill tests the resume
    assert [spec["monitor"] for spec in specs] == [restarts, {**restarts, "maxSameError": 0}]
    names = {rehearsed(1)["metadata"]["name"] for _ in range(2)}
    assert len(names) == 2 and max(map(len, names)) <= 63


def test_a_fault_reaches_one_turn_of_one_replica():
    status = Status(round=2, group=Group({"ps": "0", "worker": "1-2"}, 3, 1, 0))
    request = faults.request(status, "worker", "KILL", "token")
    assert faults.for_replica(request, ("worker", 1), 2, 0)["signal"] == "KILL"
    for other in [(("worker", 2), 2, 0), (("worker", 1), 3, 0), (("worker", 1), 2, 1)]:
        assert faults.for_replica(request, *other) is None


def test_a_job_with_no_backoff_limit_is_retried_in_a_drill():
    job = manifest()
    job["spec"].pop("runPolicy", None)
    assert drill_manifest(job, None, None)["spec"]["runPolicy"]["backoffLimit"] == -1


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("has_weights", [True, False])
def test_a_loss_that_goes_back_shows_lost_weights_and_noise_does_not(seed, noise, has_weights):
    chance = random.Random(seed)

    def losses(steps, forgotten=0):
        return {(0, s): 2 * 0.95 ** (s - forgotten) + chance.gauss(1, noise) for s in steps}

    found = compare_losses(losses(range(1, 58)), losses(range(51, 60), 0 if has_weights else 50))
    assert (bool(found.lost), found.doubt) == (not has_weights, "")


def test_losses_that_part_after_an_equal_step_leave_a_doubt():
    earlier = {(0, step): 1.2345 - step / 100 for step in range(9)}
    found = compare_losses(earlier, {(0, 6): earlier[0, 6], (0, 7): 1.18})
    assert with_results(Trial("kill", "resumed"), found).outcome == "unknown"
