"""Real JAX over gloo, judged by what it learns."""

import pytest

from example_jobs import Example
from harness import manifest

# As written for Kubeflow: by a JAXJob's variables on odd ranks, and by Trainer's on even ones.
BY_HAND = """
import os
import jax
from jax.experimental import multihost_utils

env = os.environ
if int(env["PROCESS_ID"]) % 2:
    address = f"{env['COORDINATOR_ADDRESS']}:{env['COORDINATOR_PORT']}"
    place = env["NUM_PROCESSES"], env["PROCESS_ID"]
else:
    address = env["JAX_COORDINATOR_ADDRESS"]
    place = env["JAX_NUM_PROCESSES"], env["JAX_PROCESS_ID"]
jax.distributed.initialize(address, *map(int, place), cluster_detection_method="deactivate")
print("gathered", multihost_utils.process_allgather(jax.process_index()).tolist())
if (env["PACELINE_ROUND"], jax.process_index()) == ("1", 1):
    raise ValueError("its own")  # left to itself, JAX would now wait for five minutes
multihost_utils.sync_global_devices("done")
"""


@pytest.mark.once("cluster")
def test_a_job_survives_a_killed_worker_and_a_resize_warm_and_learns_what_it_would_have(user):
    job = Example(user, "jax/job.yaml").start()
    job.goes_on(15)
    ranks = [job.rank("worker", index) for index in (0, 1)]
    before = [job.parentage(rank) for rank in ranks]
    ranks[1].kill()
    user.reaches("Running", round=2)
    assert [job.parentage(job.rank("worker", index)) for index in (0, 1)] == before
    assert before[0] != before[1]
    assert (user.status()["incident"]["index"], user.status()["incident"]["exitCode"]) == (1, 137)

    job.goes_on(15)
    user("scale", "job", "--replicas", 1)
    status = job.succeeds()
    assert (status["round"], status["counts"]) == (
        3,
        {"failures": 1, "disruptions": 0, "resizes": 1},
    )
    pair, single = job.steps("2 in sync: "), job.steps("1 in sync: ")
    # Each rank has its own half of a batch, so they agree on a loss only through the all-reduce.
    assert sorted(step for step, _ in set(pair)) == list(range(1, single[0][0]))
    assert [step for step, _ in single] == list(range(single[0][0], 301))
    assert [step for step, _ in pair].count(1) == 2  # round 2 began at a checkpoint


@pytest.mark.local
def test_a_script_written_for_kubeflow_runs_beside_another_job_and_its_error_is_not_held_up(user):
    job = Example(user, "jax/job.yaml").start()
    job.goes_on(1)
    ranks = [job.rank("worker", index) for index in (0, 1)]
    for rank in ranks:
        rank.suspend()  # so that they hold their ports throughout
    command = ["python", user.write("by_hand.py", BY_HAND).name]
    done = user.run(manifest("other", framework="jax", processes=2, command=command))
    assert done.stdout.count("gathered [0, 1]") == 4
    incident = user.status("other")["incident"]
    assert (incident["rank"], incident["exitCode"]) == (1, 1)
    assert "ValueError: its own" in incident["message"]
    for rank in ranks:
        rank.resume()
    job.goes_on(10)
    assert user.status()["round"] == 1
