"""Queues, quotas and preemption. Each queue is named after its test's namespace."""

import json

import pytest
from queue_objects import applied, devices, group, in_line, kueues, nodes_of, ours, overview

from harness import ACTOR, SCRIPTS, manifest, until

GPU = "nvidia.com/gpu"


@pytest.fixture
def two_gpus(request):
    if request.config.getoption("context"):
        user = request.getfixturevalue("user")
        first, *_, last = nodes_of(user)
        with devices(user, GPU, **{first: 1, last: 1}):
            yield user
    else:
        owner = request.getfixturevalue("owner")
        owner("controller", "start", "--capacity", f"{GPU}=2")
        yield owner


@pytest.mark.once("cluster")
def test_an_urgent_job_shrinks_a_ddp_job_which_grows_back_and_finishes(two_gpus):
    user, ddp = two_gpus, ["python", str(SCRIPTS / "ddp.py")]
    user.apply(manifest(command=ddp, replicas=2, minReplicas=1, resources={GPU: 1}))
    user.ranks(1, 2)
    user.apply(manifest("urgent", framework="generic", resources={GPU: 1}, spec={"priority": 9}))
    (shrunk,) = user.ranks(2, 1)
    user.ranks(1, 1, "urgent")
    assert (shrunk["world"], shrunk["resumed"] > 0) == (1, True)
    assert "urgent" in user.reaches("Running", round=2)["incident"]["message"]
    user.finish("urgent")
    assert [rank["world"] for rank in user.ranks(3, 2)] == [2, 2]
    assert user.finish()["counts"] == {"failures": 0, "disruptions": 0, "resizes": 2}
    assert user.events("done")[0]["weights"] == pytest.approx([0, 1, 2, 3], abs=0.01)


def test_a_kueue_job_that_is_over_quota_says_so_holds_nothing_and_starts_when_it_is_raised(user):
    name = user.namespace

    def cluster_queue(quota):
        spec = {"namespaceSelector": {}, "resourceGroups": [group((name, {"cpu": quota}))]}
        return kueues("ClusterQueue", name, spec=spec)

    def uses():
        named = (each for each in overview(user)["queues"] if each["name"] == name)
        return [(use["used"], use["quota"]) for standing in named for use in standing["use"]]

    container = {"name": "pytorch", "command": ACTOR, "resources": {"requests": {"cpu": "4m"}}}
    labels = {"kueue.x-k8s.io/queue-name": "team", "kueue.x-k8s.io/priority-class": name}
    workers = {"replicas": 2, "template": {"spec": {"containers": [container]}}}
    job = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": "job", "labels": labels},
        "spec": {"runPolicy": {"suspend": True}, "pytorchReplicaSpecs": {"Worker": workers}},
    }
    objects = [
        ours("Flavor", name),
        cluster_queue("4m"),
        kueues("LocalQueue", "team", spec={"clusterQueue": name}),
        kueues("WorkloadPriorityClass", name, value=7),
    ]
    with applied(user, *objects):
        user.apply(job)
        status = user.says("0.008")
        assert (status["phase"], status["replicas"], user.events()) == ("Queued", 0, [])
        assert "0.004" in status["message"]
        waiting = in_line(user)
        assert [waiting[key] for key in ("queue", "place", "priority")] == [name, 1, 7]
        cause = json.loads(user("why", "job", "-o", "json").stdout)["cause"]
        assert (cause["kind"], cause["message"]) == ("NeverFits", status["message"])
        assert waiting["message"] == status["message"]
        assert user.apply(cluster_queue("8m")).stdout == f"queue/{name} configured\n"
        user.ranks(1, 2)
        until(lambda: uses() == [("0.008", "0.008")], uses, pause=user.pause)
        assert user.finish()["counts"]["disruptions"] == 0


def test_quota_is_free_only_once_the_victims_have_gone(user):
    slow, queue = [*ACTOR, "on_term(lambda: None)"], {"queue": user.namespace}
    sizes = {"replicas": 3, "minReplicas": 2, "maxReplicas": 5}
    sizes["policy"] = {"gracePeriodSeconds": 600}
    with applied(user, ours("Queue", user.namespace, quota={"pods": 4})):
        user.apply(manifest(framework="generic", command=slow, spec=queue, **sizes))
        victims = user.ranks(1, 3)
        user("scale", "job", "--replicas", 5)
        until(lambda: len(user.events("term")) == 3)
        user.apply(
            manifest("urgent", framework="generic", replicas=2, spec=queue | {"priority": 1})
        )
        until(lambda: user.status()["grant"]["sizes"] == {"worker": 2}, pause=user.pause)
        assert [job["name"] for job in overview(user)["waiting"]] == ["urgent"]
        assert (user.status("urgent")["replicas"], user.events(job="urgent")) == (0, [])
        for victim in victims:
            user.tell(victim, "sys.exit(0)")
        user.ranks(1, 2, "urgent")
        assert not any(user.host.alive(victim["pid"]) for victim in victims)
        assert user.status()["replicas"] == len(user.ranks(2, 2)) == 2
        assert user.status()["counts"]["failures"] == 0


@pytest.mark.local
def test_queues_and_settings_outlast_the_controller_and_a_job_outlasts_its_queue(owner):
    assert "no queue is defined" in owner.apply(manifest("early", spec={"queue": "a"})).stderr
    (early,) = owner.ranks(1, 1, "early")
    quota = {"pods": 1, "memory": "50G"}
    queue, limit = ours("Queue", "b", quota=quota), {"activeDeadlineSeconds": 3600}
    first = manifest("first", policy=limit, spec={"queue": "b"})
    said = owner.apply(first, queue, manifest("next", spec={"queue": "b"})).stdout
    assert said == "queue/b created\nfirst created\nnext created\n"
    assert "there is no queue c" in owner.apply(manifest("lost", spec={"queue": "c"})).stderr
    (running,) = owner.ranks(1, 1, "first")
    owner("controller", "start", "--autoscaler", "edl", "--max-load", 0.5)
    owner("controller", "stop")
    assert owner.apply(queue).stdout == "queue/b unchanged\n"
    state = json.loads(owner("controller", "status", "-o", "json").stdout)
    assert (state["autoscaler"], state["maxLoad"]) == ("edl", 0.5)
    assert owner("get", "queues").stdout.split()[3:5] == ["b", "pods=1,memory=50G"]
    table = owner("queue").stdout
    assert " 46.6Gi" in table
    (line,) = (line for line in table.splitlines() if " next " in line)
    assert line.split()[:3] == ["b", "1", "next"]
    assert " in 59m" in line
    assert owner.status("lost")["phase"] == "Queued"
    owner("delete", "queue/b")
    owner.ranks(1, 1, "lost")
    assert "there is no Queue 'b'" in owner("get", "queue/b", code=2).stderr
    assert owner.host.alive(early["pid"])
    assert owner.host.alive(running["pid"])


@pytest.mark.local
def test_quota_is_lent_and_reclaimed_and_a_drained_queue_starts_again(user):
    def queue(name, **spec):
        return ours("Queue", f"{user.namespace}-{name}", quota={"pods": 1}, cohort="lab", **spec)

    sizes = {"framework": "generic", "replicas": 2, "minReplicas": 1}
    lender = manifest("lender", framework="generic")
    lender["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": f"{user.namespace}-b"}
    with applied(user, queue("a"), queue("b")):
        user.apply(manifest(spec={"queue": f"{user.namespace}-a"}, **sizes))
        user.ranks(1, 2)
        (_, a, _) = overview(user)["queues"]
        assert [(use["used"], use["borrowed"]) for use in a["use"]] == [("2", "1")]
        user.apply(lender)
        user.ranks(1, 1, "lender")
        user.reaches("Running", round=2, replicas=1)
        user.apply(queue("a", stopPolicy="HoldAndDrain"))
        assert "on hold" in user.reaches("Queued", replicas=0)["message"]
        user.finish("lender")
        user.apply(queue("a"))
        user.ranks(3, 2)
        assert user.finish()["counts"] == {"failures": 0, "disruptions": 1, "resizes": 1}


@pytest.mark.local
def test_the_autoscaler_measures_real_jobs_and_keeps_only_the_workers_that_help(owner):
    def job(name, power):
        steps = f"""announce()
for step in range(1, 10**6):
    time.sleep(0.1 * int(env["WORLD_SIZE"]) ** {power})
    rank or print("step", step, flush=True)"""
        sizes = {"replicas": 1, "maxReplicas": 2, "spec": {"autoscale": True}}
        return manifest(name, command=[*ACTOR, steps], **sizes)

    def rests_at(name, size):
        status = owner.status(name)
        knows_both = len(status["grant"].get("rates", ())) == 2
        return knows_both and (status["reason"], status["replicas"]) == ("Running", size)

    owner.call("configure", capacity=None, scheduling={"settle_seconds": 2, "resize_seconds": 1})
    owner.apply(job("gains", -1), job("loses", 1))
    until(lambda: rests_at("gains", 2) and rests_at("loses", 1), owner.jobs)
    for name, best, other in [("gains", "2", "1"), ("loses", "1", "2")]:
        status = owner.status(name)
        assert status["grant"]["rates"][best] > status["grant"]["rates"][other]
        assert (status["counts"]["failures"], status["counts"]["resizes"] <= 2) == (0, True)
