"""What each field of AIMaster's `jobMonitorPolicy` does to a running job, and our own limits."""

from dataclasses import replace

import pytest
from foreign_jobs import aimaster, kubeflow, replica
from simulation import Rehearsal

from harness import manifest
from paceline.api.monitor import Monitor
from paceline.api.status import Grant, Progress
from paceline.lifecycle import decide

RUNNING = "Running", "Running"
RESTARTS = {"enableJobRestart": True, "maxNumOfJobRestart": 100}
SERVED = {"Chief": replica(), "PS": replica(2), "Worker": replica(2)}


def restarted_by(job, name):
    before = job.runs()
    job.fails(name)
    assert (job.verdict, job.runs().keys()) == (RUNNING, before.keys())
    return {each for each, run in job.runs().items() if run != before[each]}


def test_sync_restarts_even_those_that_could_restart_alone():
    job = Rehearsal(aimaster(RESTARTS | {"executionMode": "Sync"}, SERVED))
    assert restarted_by(job, "worker-1") == job.runs().keys()


@pytest.mark.parametrize(
    ("roles", "name"), [(None, "worker-1"), (SERVED, "chief-0"), (SERVED, "ps-1")]
)
def test_async_restarts_only_the_one_that_failed(roles, name):
    job = Rehearsal(aimaster({"executionMode": "async"}, roles))
    assert restarted_by(job, name) == {name}
    assert (job.status.round, job.status.counts.failures) == (1, 1)


@pytest.mark.parametrize(
    ("enabled", "verdict"), [(True, RUNNING), (False, ("Failed", "PermanentError"))]
)
@pytest.mark.parametrize("policy", ["Never", "OnFailure"])
def test_enable_job_restart_decides_whatever_the_replicas_say(enabled, verdict, policy):
    roles = {"Worker": replica(2, restartPolicy=policy)}
    job = Rehearsal(aimaster({"enableJobRestart": enabled}, roles))
    job.fails()
    assert job.verdict == verdict


def test_an_eviction_is_recovered_from_with_restarts_off():
    job = Rehearsal(aimaster({}))
    job.a_replica_is_hit(1, "evicted")
    job.settle()
    job.wait(40)
    assert (job.verdict, job.status.round) == (RUNNING, 2)


@pytest.mark.parametrize(("limit", "rounds"), [(None, 4), (0, 1), (5, 6)])
def test_max_num_of_job_restart(limit, rounds):
    job = Rehearsal(aimaster({"enableJobRestart": True, "maxNumOfJobRestart": limit}))
    for _ in range(rounds):
        job.fails()
    assert (job.verdict, job.status.round) == (("Failed", "JobRestartsExceeded"), rounds)


def test_a_stated_backoff_limit_still_holds():
    job = Rehearsal(aimaster(RESTARTS, run_policy={"backoffLimit": 1}))
    job.fails()
    job.fails()
    assert job.verdict == ("Failed", "BackoffLimitExceeded")


@pytest.mark.parametrize("mode", ["Sync", "Async"])
def test_the_job_fails_once_more_than_the_tolerated_share_has(mode):
    job = Rehearsal(aimaster(RESTARTS | {"executionMode": mode, "maxToleratedFailureRate": "0.5"}))
    for index in (1, 1, 2, 1):
        job.fails(f"worker-{index}")
    assert job.verdict == RUNNING
    job.fails("worker-3")
    assert job.verdict == ("Failed", "FailureRateExceeded")
    assert "3 of 4 replicas have failed" in job.status.message


TOLERANT = {"executionMode": "Async", "maxNumOfSameError": 0, "maxToleratedFailureRate": "0.5"}


def test_within_that_share_a_replica_that_is_given_up_is_done_without():
    job = Rehearsal(aimaster(TOLERANT))
    job.fails()
    assert job.verdict == ("Running", "Degraded")
    for name in job.runs():
        job.ends(name, 0)
    assert job.verdict == ("Succeeded", "Completed")
    assert "worker-1 failed permanently" in job.status.message


@pytest.mark.parametrize("name", ["chief-0", "ps-1"])
def test_but_not_a_chief_or_a_parameter_server(name):
    job = Rehearsal(aimaster(TOLERANT, SERVED))
    job.fails(name)
    assert job.verdict == ("Failed", "RepeatedError")


def test_replicas_that_fail_together_all_count_towards_that_share():
    job = Rehearsal(aimaster(TOLERANT | {"maxNumOfSameError": 5}))
    for index in range(3):
        job.exits(job.supervisors["worker", index], 1)
    job.settle()
    job.wait(40)
    assert job.verdict == ("Failed", "FailureRateExceeded")


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize(("interval", "seconds"), [(None, 600), (50, 50)])
def test_a_job_that_goes_on_long_after_one_replica_has_finished(enabled, interval, seconds):
    fields = {"enablePodCompletedDetection": enabled, "podCompletedIntervalInSeconds": interval}
    job = Rehearsal(aimaster(RESTARTS | fields))
    job.wait(10_000)
    job.ends("worker-2", 0, then=seconds - 1)
    assert job.verdict == ("Running", "Finishing")
    assert job.reconcile().wake == (job.now + 1 if enabled else None)
    job.wait(1)
    job.wait(10_000)  # the next round has a clock of its own
    assert job.status.round == 1 + enabled
    if enabled:
        assert job.status.incident.reason == "Hang"
        assert "worker-0 and 2 more did not finish" in job.status.incident.message


def test_an_evaluator_that_has_finished_starts_no_clock():
    roles = {"Worker": replica(2), "Evaluator": replica()}
    job = Rehearsal(aimaster({"enablePodCompletedDetection": True}, roles))
    job.ends("evaluator-0", 0, then=10_000)
    assert job.verdict == RUNNING


@pytest.mark.parametrize(("limit", "forgiven"), [(None, 10), (2, 2)])
def test_max_num_of_same_error(limit, forgiven):
    job = Rehearsal(aimaster(RESTARTS | {"maxNumOfSameError": limit}))
    for at in range(forgiven):
        job.fails(f"worker-{at % 4}", f"KeyError: sample {at} at 0x7f{at:06x}")
        job.fails(error=f"TypeError: {'x' * at}y")
    assert job.verdict == RUNNING
    job.fails(error="KeyError: sample 99 at 0x7f000abc")
    assert job.verdict == ("Failed", "RepeatedError")


def test_replicas_that_restart_alone_have_their_errors_counted_apart():
    job = Rehearsal(aimaster({"executionMode": "Async", "maxNumOfSameError": 1}))
    for index in range(4):
        job.fails(f"worker-{index}")
    assert job.verdict == RUNNING
    job.fails("worker-2")
    assert job.verdict == ("Failed", "RepeatedError")


def reaches(job, step):
    progress = Progress(job.status.round, step, job.now, first_step=0, first_time=job.now)
    job.status = replace(job.status, progress=progress)


def test_progress_forgives_the_same_error():
    job = Rehearsal(aimaster(RESTARTS | {"maxNumOfSameError": 1}))
    for step in (10, 20, 30):
        reaches(job, step)
        job.fails()
    assert job.verdict == RUNNING
    reaches(job, 30)
    job.fails()
    assert job.verdict == ("Failed", "RepeatedError")


def tries(document, error, *, lasting=1, step=lambda at: None):
    job = Rehearsal(document)
    for at in range(12):
        if step(at) is not None:
            reaches(job, step(at))
        job.wait(lasting)
        job.fails(error=error.replace("AT", "x" * at), then=0)
        job.wait(30 * (not job.status.group))
        if job.status.final:
            assert job.status.reason == "RepeatedError"
            return job.status.round
    return None


UNLIMITED = kubeflow("PyTorchJob", {"Worker": replica(2)})
BUG = "NameError: name 'modle' is not defined"
NOT_YET = "RuntimeError: the dataset is not ready"


def patient(**monitor):
    return manifest(replicas=2, policy={"backoffLimit": 50}, spec={"monitor": monitor})


@pytest.mark.parametrize(
    ("document", "error", "how", "expected"),
    [
        (UNLIMITED, BUG, {}, 6),
        (UNLIMITED, "ModuleNotFoundError: No module named 'timm'", {}, 6),
        (UNLIMITED, BUG, {"lasting": 3600, "step": lambda at: 500}, 6),
        (UNLIMITED, NOT_YET, {}, 6),
        (patient(), BUG, {}, 6),
        (patient(failFast=True), NOT_YET, {}, 6),
        # None of these is known to be a bug that repeats in vain, or the limit is the user's own.
        (UNLIMITED, BUG, {"step": lambda at: 100 * at}, None),
        (UNLIMITED, BUG, {"lasting": 3600}, None),
        (UNLIMITED, "ValueError: AT", {}, None),
        (UNLIMITED, "ConnectionRefusedError: [Errno 111] Connection refused", {}, None),
        (
            kubeflow("PyTorchJob", {"Worker": replica(2)}, runPolicy={"backoffLimit": 20}),
            NOT_YET,
            {},
            None,
        ),
        (patient(), NOT_YET, {}, None),
        (patient(failFast=False), BUG, {}, None),
    ],
)
def test_a_bug_that_repeats_without_progress_fails_fast(document, error, how, expected):
    assert tries(document, error, **how) == expected


def test_a_replica_comes_back_though_the_scope_has_changed_while_it_was_away():
    job = Rehearsal(manifest(replicas=2, spec={"monitor": {"restartScope": "Replica"}}))
    job.a_replica_is_hit(1, "lost")
    job.a_report_arrives(1, crash=False)
    assert job.status.group.absent
    roles = {
        n: replace(r, policy=replace(r.policy, restarts_alone=False))
        for n, r in job.plan.roles.items()
    }
    job.plan = replace(job.plan, roles=roles, monitor=Monitor())
    job.wait(40)
    assert (job.verdict, len(job.runs())) == (RUNNING, 2)


@pytest.mark.parametrize(("policy", "seconds"), [("None", 900), ("Running", 30)])
def test_a_worker_may_finish_after_its_master_if_kubeflow_would_keep_its_pod(policy, seconds):
    roles = {"Master": replica(), "Worker": replica()}
    job = Rehearsal(kubeflow("PyTorchJob", roles, runPolicy={"cleanPodPolicy": policy}))
    job.ends("master-0", 0, then=seconds - 1)
    assert job.status.group.ending.grace is None
    job.wait(1)
    assert job.status.phase == "Succeeded"


def test_a_preemption_ends_the_long_wait_for_the_other_workers():
    job = Rehearsal(kubeflow("PyTorchJob", {"Master": replica(), "Worker": replica()}))
    job.ends("master-0", 0, then=100)
    assert job.status.group.ending.grace is None
    preempted = decide(job.plan, job.status, Grant(), job.observations(), job.now).status
    assert preempted.group.ending.grace == 30
