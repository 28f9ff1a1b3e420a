"""Real TensorFlow, judged by what it learns."""

import re

import psutil
import pytest
import yaml

from example_jobs import Example
from harness import ROOT, alive, until


@pytest.fixture
def on_cluster(request):
    """Each import of TensorFlow costs seconds, so what needs one more is shown on one back end."""
    return bool(request.config.getoption("context"))


@pytest.mark.once("local")
@pytest.mark.slow
def test_a_mirrored_job_restarts_warm_as_a_group_and_learns_what_it_would_have(user, on_cluster):
    job = Example(user, "tensorflow/job.yaml")
    jobs = [job]
    if on_cluster:
        for role, node in [("chief", "node-1"), ("worker", "node-2")]:
            selector = {"kubernetes.io/hostname": node}
            job.roles[role]["template"] = {"spec": {"nodeSelector": selector}}
    else:
        del job.roles["evaluator"]
        # The undisturbed twin runs the same script, from AIMaster's manifest.
        jobs.append(twin := Example(user, "tensorflow/job.yaml", "watched"))
        twin.manifest = yaml.safe_load((ROOT / "examples/formats/aimaster.yaml").read_text())
    for each in jobs:
        each.start()

    job.goes_on(15)
    chief, worker = job.rank("chief"), job.rank("worker")
    before = job.parentage(chief), job.parentage(worker)
    if on_cluster:
        assert {pod["spec"]["nodeName"] for pod in user.pods()} == {"node-1", "node-2"}
    worker.kill()
    user.reaches("Running", round=2)
    assert (job.parentage(job.rank("chief")), job.parentage(job.rank("worker"))) == before
    assert before[0] != before[1]

    status, *calm = (each.succeeds() for each in jobs)
    assert (status["round"], status["counts"]["failures"]) == (2, 1)
    assert (status["incident"]["role"], status["incident"]["exitCode"]) == ("worker", 137)
    assert [each["round"] for each in calm] == [1] * len(calm)
    # Each task has its own half of a batch, so they agree on a loss only through the all-reduce.
    losses = {step for each in jobs for step in each.steps("2 in sync: ")}
    assert sorted(step for step, _ in losses) == list(range(1, 301))
    assert [step for step, _ in job.steps()].count(1) == 2  # round 2 began at a checkpoint
    if on_cluster:  # the evaluator was given the time to see the last checkpoint
        assert float(re.search(r"after 300 steps .* is (\S+)", job.output())[1]) < 1e-5


@pytest.mark.slow
@pytest.mark.once("cluster")
def test_with_a_ps_a_worker_comes_back_alone_and_servers_are_stopped_at_the_end(user, on_cluster):
    job = Example(user, "tensorflow/servers.yaml")
    job.roles["worker"]["replicas"] = 1  # so that every step shows that the chief has found it
    job.start().goes_on(10)
    chief, ps, worker = map(job.rank, ["chief", "ps", "worker"])
    parentage = job.parentage(worker)

    worker.kill()
    until(lambda: not alive(worker.pid))
    job.goes_on(15)
    worker = job.rank("worker")
    assert job.parentage(worker) == parentage != job.parentage(chief)

    if on_cluster:
        worker.parent().kill()  # its supervisor, so that a pod with another address takes its place
        job.goes_on(15)
    assert (job.rank("chief"), job.rank("ps"), user.status()["round"]) == (chief, ps, 1)

    ps.kill()
    user.reaches("Running", round=2)
    servers = job.rank("ps"), job.rank("worker")
    status = job.succeeds()
    assert (status["round"], status["incident"]["role"]) == (2, "ps")
    assert status["counts"] == {"failures": 2 + on_cluster, "disruptions": 0, "resizes": 0}
    assert [step for step, _ in job.steps()].count(5) == 1  # the variables were restored
    assert not any(alive(server.pid) for server in servers)


@pytest.mark.local
@pytest.mark.slow
def test_dynamic_workers_join_die_and_leave_in_one_round(user):
    job = Example(user, "tensorflow/dynamic.yaml")
    job.roles["worker"]["command"][-1] = "400"
    job.start().goes_on(10)
    first, ps = job.rank("worker"), job.rank("ps")

    first.suspend()  # or it might finish before the newcomer has imported TensorFlow
    user("scale", "job", "--replicas", 2)
    job.goes_on(10, by="worker 1: ")
    second = job.rank("worker", 1)
    parentage = job.parentage(second)

    second.kill()
    until(lambda: not alive(second.pid))
    second = job.rank("worker", 1)
    job.goes_on(10, by="worker 1: ")
    assert job.parentage(second) == parentage != job.parentage(first)

    user("scale", "job", "--replicas", 1)
    until(lambda: not alive(second.pid))
    assert (job.rank("ps"), first.status()) == (ps, psutil.STATUS_STOPPED)
    first.resume()
    status = job.succeeds()
    assert status["round"] == 1
    assert status["counts"] == {"failures": 1, "disruptions": 0, "resizes": 2}
    assert [step for step, _ in job.steps()].count(1) == 1  # nobody began afresh
    assert job.steps("worker 0: ")[-1][0] == 400


@pytest.mark.once("local")
def test_an_evaluator_sees_the_last_checkpoint_after_the_chief_has_succeeded(user):
    job = Example(user, "tensorflow/job.yaml")
    del job.roles["worker"]
    job.manifest["spec"]["runPolicy"] |= {"cleanPodPolicy": "None", "gracePeriodSeconds": 0}
    for role in job.roles.values():
        role["command"][-1] = "20"
    assert job.start().ends()["counts"]["failures"] == 0
    assert float(re.search(r"after 20 steps .* is (\S+)", job.output())[1]) < 1
