"""Real XGBoost and LightGBM, judged by what they learn."""

import re

import pytest

from example_jobs import BESIDE, Example
from harness import manifest

# Like Kubeflow's example, it makes LightGBM's list of machines from an XGBoostJob's variables.
LIGHTGBM = """
import os
import lightgbm, numpy

env = os.environ
rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
machines = [f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"]
machines += [f"{each}:{env['WORKER_PORT']}" for each in env["WORKER_ADDRS"].split(",")]
settings = {"objective": "regression", "tree_learner": "data", "num_machines": size, "verbose": -1}
settings["machines"] = ",".join(machines)
settings["local_listen_port"] = int(env["WORKER_PORT" if rank else "MASTER_PORT"])
points = numpy.arange(200.0).reshape(-1, 1) % 2
# Only the mean over both ranks is 15.
data = lightgbm.Dataset(points, points[:, 0] * (10 + 10 * rank))
model = lightgbm.train(settings | {"learning_rate": 0.5}, data, 20)
if env["PACELINE_ROUND"] == "1" and rank == 1:
    raise RuntimeError("once more")
print(f"rank {rank} of round {env['PACELINE_ROUND']} says {model.predict([[1]])[0]:.2f}")
"""


def models(job):
    """Each rank's digest of its model, once the model has been seen to fit the whole curve."""
    found = re.findall(r"model (\w+), worst error (\S+)", job.output())
    assert found and all(float(error) < 0.1 for _, error in found)
    return [digest for digest, _ in found]


@pytest.mark.parametrize("beside", BESIDE)
def test_a_job_survives_a_killed_worker_and_a_resize_warm_and_all_ranks_agree(user, beside):
    job = Example(user, "xgboost/job.yaml").endless()
    job.start()
    job.goes_on(20)
    if beside:
        other = Example(user, "xgboost/job.yaml", "other")
        other.roles["worker"] |= {"replicas": 1, "processes": 2}
        assert other.start().ends()["round"] == 1
        assert models(other) == models(other)[:1] * 3
        assert user.status()["round"] == 1

    seats = [("master", 0), ("worker", 0), ("worker", 1)]
    before = [job.parentage(job.rank(*seat)) for seat in seats]
    job.rank("worker", 0).kill()
    incident = user.reaches("Running", round=2)["incident"]
    assert (incident["role"], incident["index"], incident["exitCode"]) == ("worker", 0, 137)
    job.goes_on(20)
    assert [job.parentage(job.rank(*seat)) for seat in seats] == before
    assert len(set(before)) == 3

    user("scale", "job", "--replicas", 1)
    job.goes_on(20, "of 2: ")
    job.stop()
    status = job.ends()
    assert status["counts"] == {"failures": 1, "disruptions": 0, "resizes": 1}
    assert models(job) == models(job)[:1] * 2
    assert [step for step, _ in job.steps("rank 0 of \\d: ")].count(10) == 1  # it resumed
    assert not job.warm_start_notes()


@pytest.mark.local
def test_an_error_is_laid_at_the_rank_that_raised_it_and_not_at_the_trackers(user):
    job = Example(user, "xgboost/job.yaml").endless()
    script = (user.folder / "train.py").read_text()
    user.write("broken.py", script.replace("time.sleep(", 'int("ten"); time.sleep('))
    job.roles["worker"] |= {"replicas": 1, "command": ["python", "broken.py", "out-job", "1000"]}
    job.manifest["spec"]["runPolicy"] = {"backoffLimit": 0}
    job.start()
    assert "(worker-0) exited with code 1: ValueError" in user.reaches("Failed")["message"]


@pytest.mark.once("local")
def test_lightgbm_finds_its_peers_and_free_ports_in_every_round(user):
    user.use("xgboost")
    command = ["python", user.write("gbm.py", LIGHTGBM).name]
    job = manifest(framework="xgboost", command=command, env={"OMP_NUM_THREADS": "1"})
    job["spec"]["roles"]["master"] = dict(job["spec"]["roles"]["worker"])
    printed = user.run(job).stdout
    assert sorted(re.findall(r"rank (\d) of round 2 says (\S+)", printed)) == [
        ("0", "15.00"),
        ("1", "15.00"),
    ]
