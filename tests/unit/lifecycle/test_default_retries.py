"""Which failures are retried when the spec does not say, on a virtual clock."""

from simulation import Rehearsal

from harness import manifest
from paceline.api.status import Phase


def test_a_launchers_own_limit_comes_before_the_default_and_outlives_its_replica():
    job = Rehearsal(manifest(policy={"backoffLimit": None}, replicas=2))
    job.supervisors["worker", 0].update(resumes=True, max_restarts=1)
    job.settle()
    job.supervisors["worker", 0].update(max_restarts=None)
    job.fails()
    assert job.status.phase is Phase.RUNNING
    job.fails()
    assert "backoffLimit is 1" in job.status.message


def with_servers(limit):
    job = manifest(framework="paddle", policy={"backoffLimit": limit}, replicas=3, minReplicas=1)
    job["spec"]["roles"]["ps"] = {"command": ["python", "train.py"]}
    return Rehearsal(job)


def test_by_default_a_trainer_rejoins_its_servers_but_their_failure_ends_the_job():
    job = with_servers(None)
    job.fails("worker-1")
    assert (len(job.runs()), job.status.round, job.status.reason) == (4, 1, "Running")
    job.fails("ps-0")
    assert "not known to resume" in job.status.message


def test_the_trainer_that_saves_the_model_is_never_given_up():
    job = with_servers(0)
    job.fails("worker-1")
    assert job.status.reason == "Degraded"
    job.fails("worker-0")
    assert job.verdict == (Phase.FAILED, "BackoffLimitExceeded")
