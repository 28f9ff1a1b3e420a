"""Going back to the size that worked, on a virtual clock."""

from dataclasses import replace

from simulation import Rehearsal

from harness import manifest
from paceline.api.status import Phase, Progress
from paceline.lifecycle.inputs import Gone
from paceline.protocol.messages import Exit


def training(replicas=2):
    sizes = {"replicas": replicas, "minReplicas": 1, "maxReplicas": 4}
    job = Rehearsal(manifest(policy={"backoffLimit": None}, **sizes))
    job.wait(100)
    return job


def resize(job, size):
    job.scale(size)
    job.settle()
    job.settle()
    assert len(job.runs()) == size


def make_steps(job):
    job.status = replace(job.status, progress=Progress(job.status.round, 9, job.now, 1, job.now))


def test_the_failed_size_is_tried_again_only_on_request():
    job = training()
    resize(job, 3)
    job.fails("worker-2")
    assert (len(job.runs()), job.status.round, job.status.counts.failures) == (2, 3, 0)
    assert job.status.incident.reason == "ResizeReverted"
    assert "ValueError: no good" in job.status.message
    job.restart()
    job.wait(1)
    job.wait(1)
    assert (len(job.runs()), job.status.size_fallback) == (3, None)
    job.fails("worker-2")
    assert len(job.runs()) == 2
    resize(job, 4)


def test_a_failure_that_comes_at_the_old_size_too_ends_the_job():
    job = training()
    resize(job, 3)
    job.fails()
    job.fails()
    assert job.verdict == (Phase.FAILED, "BackoffLimitExceeded")


def test_a_failure_after_the_first_steps_or_by_a_kill_is_not_about_the_size():
    stepped, lasted, killed = training(), training(), training()
    for job in (stepped, lasted, killed):
        resize(job, 3)
    make_steps(stepped)
    stepped.fails()
    lasted.wait(61)
    lasted.fails()
    killed.supervisors["worker", 1].update(
        state="stopped", exits=(Exit(1, 137, killed.now, "SIGKILL"),)
    )
    killed.wait(1)
    killed.wait(1)
    assert {job.status.phase for job in (stepped, lasted, killed)} == {Phase.FAILED}


def test_a_script_that_has_shown_steps_may_take_any_time_to_fail_at_its_start():
    job = training()
    make_steps(job)
    resize(job, 3)
    job.wait(3600)
    job.fails()
    assert (len(job.runs()), job.status.counts.failures) == (2, 0)


def test_a_job_that_cannot_do_without_a_lost_replica_waits_for_its_replacement():
    job = training(replicas=4)
    job.node_for = lambda slot: None
    job.supervisors["worker", 3].gone = Gone(Exit(None, 1, job.now), lost=True)
    job.wait(1)
    job.wait(1)
    assert len(job.runs()) == 3
    job.fails()
    assert (job.runs(), job.status.final, job.status.counts.failures) == ({}, False, 0)
    newcomer = job.supervisors["worker", 3]
    newcomer.seen = replace(newcomer.seen, blocked_reason="")
    job.wait(1)
    assert len(job.runs()) == 4


def test_an_error_that_may_pass_gets_one_more_try_at_the_new_size():
    job = training()
    resize(job, 3)
    job.fails(error="OSError: the storage timed out", then=1)
    assert (len(job.runs()), job.status.round, job.status.size_fallback) == (3, 3, None)
    job.fails(error="OSError: the storage timed out")
    assert (len(job.runs()), job.status.counts.failures) == (2, 0)
