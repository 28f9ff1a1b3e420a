"""A job that uses `paceline.train`, through every kind of incident."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from lossless_job import COMMAND, IN_PLACE, RESTARTS, Lossless

from harness import alive, manifest, supervisor_of, until


@pytest.mark.slow
def test_kills_and_resizes_commit_each_sample_once_and_planned_stops_lose_no_step(user):
    """tests/cluster/disruptive/test_training.py also takes this script to three ranks."""
    unstated = {"backoffLimit": None}  # a script with a State is retried by default
    user.apply(
        manifest(command=COMMAND, minReplicas=1, maxReplicas=2, policy=unstated, spec=RESTARTS)
    )
    job = Lossless(user)
    (only,) = job.trains(1, 1, None)
    memory = Path(only["memory"])

    os.kill(only["pid"], signal.SIGKILL)
    job.trains(2, 1, "memory")
    user("scale", "job", "--replicas", 2)
    os.kill(job.trains(3, 2, "memory")[0]["pid"], signal.SIGKILL)
    ranks = job.trains(4, 2, "memory", "disk")  # the survivor saves, if its steps are slow

    # Each step needs the loader's workers, so they must not get the signal.
    loaders = [child.pid for rank in ranks for child in psutil.Process(rank["pid"]).children()]
    assert len(loaders) == 2
    assert any(memory.rglob("state.0"))
    user("suspend", "job")
    user.reaches("Suspended")
    assert not any(map(alive, loaders))
    until(lambda: not memory.exists())
    user("resume", "job")
    job.trains(5, 2, "disk")

    # Only one replica is told, as when its pod is evicted. The job shrinks, and grows back.
    supervisor_of(user, "worker", 1).terminate()
    until(lambda: user.events(round=6))
    last = until(lambda: [e for e in user.events(world=2) if e["round"] >= 6])[0]["round"]
    job.trains(last, 2, "memory")

    assert job.audit(2)["counts"]["failures"] == 2
    assert {job.lost_steps(round_) for round_ in (3, 5, 6, last)} == {0}
    assert job.lost_steps(4) < job.last_step(3) - job.last_step(2)
    logs = user("logs", "job").stdout
    assert logs.count("stopping as asked") >= 3
    assert f"resumed at step {job.last_step(4)} from {user.folder}/saved/step-" in logs
    until(lambda: not memory.exists())


@pytest.mark.slow
def test_a_kill_and_an_eviction_in_place_commit_each_sample_once(user):
    user.apply(manifest(command=COMMAND, replicas=2, minReplicas=1, env=IN_PLACE))
    job = Lossless(user)
    first, survivor = job.trains(1, 2, None)
    os.kill(first["pid"], signal.SIGKILL)
    job.started(3)
    supervisor_of(user, "worker", 0).terminate()
    job.started(4)
    assert alive(survivor["pid"])
    status = job.audit(2, in_place=True)
    assert status["round"] == 1
    assert status["counts"] == {"failures": 1, "disruptions": 1, "resizes": 0}


def test_memory_outlives_a_replica_and_is_freed_when_the_job_is_deleted(user):
    line = 'mkdir "$PACELINE_MEMORY" && kill -9 $PPID; echo "$PACELINE_MEMORY" > found; sleep 600'
    user.apply(manifest(framework="generic", command=["sh", "-c", line]))
    user.reaches("Running", round=2)
    found = user.folder / "found"
    memory = Path(until(lambda: found.exists() and found.read_text().strip()))
    assert memory.is_dir()
    user("delete", "job", "--force")
    until(lambda: not memory.exists())
