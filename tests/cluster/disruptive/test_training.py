"""Real DDP across two nodes, through faults of a cluster. The operator is on node-1."""

import os
import signal

from ddp_job import SPREAD, Training
from lossless_job import COMMAND, IN_PLACE, RESTARTS, Lossless

from cluster_harness import counts
from harness import manifest, until
from paceline.kube.resources import PODS


def test_a_drain(user, machines):
    training = Training(user, minReplicas=1)
    user.kubectl("drain", "node-2", "--delete-emptydir-data", "--timeout=90s")
    training.goes_on(2, 1)
    assert user.says("cannot be scheduled")["incident"]["reason"] == "Evicted"
    user.kubectl("uncordon", "node-2")
    training.goes_on(3, 2)
    training.finishes(2, disruptions=1, resizes=1)


def test_sizes_1_2_3_2_a_kill_and_a_node_powered_off_commit_each_sample_once(user, machines):
    gate = {"name": "gate", "command": ["sh", "-c", "while [ -e shut ]; do sleep 0.1; done"]}
    template = {"spec": {"topologySpreadConstraints": [SPREAD], "initContainers": [gate]}}
    user.apply(
        manifest(command=COMMAND, minReplicas=1, maxReplicas=3, template=template, spec=RESTARTS)
    )
    job = Lossless(user)
    job.trains(1, 1, None)
    user("scale", "job", "--replicas", 2)
    job.trains(2, 2, "peer")
    on = {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in user.pods()}
    user("scale", "job", "--replicas", 3)
    os.kill(job.trains(3, 3, "peer")[0]["pid"], signal.SIGKILL)
    user.ranks(4, 3)
    user("scale", "job", "--replicas", 2)
    job.trains(5, 2, "memory")
    # Otherwise the new pod may be ready before the round of one replica has begun to train.
    shut = user.write("shut", "")
    machines("node", 2, "stop")
    user.ranks(6, 1)
    assert user.status()["incident"]["message"].endswith("was lost with its node node-2")
    assert user.events(round=6)[0]["source"] in ("memory", "disk")  # the survivor may have saved
    # Kubernetes still takes the node for well, and would have sent the new pod there.
    assert " Ready " in user.kubectl("get", "node", "node-2")
    shut.unlink()
    job.trains(7, 2, "peer")
    assert job.audit(2)["counts"] == counts(failures=1, disruptions=1, resizes=4)
    assert {job.lost_steps(round_) for round_ in (2, 3, 5, 7)} == {0}
    lost = user.kube.get(PODS, user.namespace, on["node-2"])
    assert lost["status"]["phase"] == "Running"
    user("delete", "job")
    until(lambda: not user.leftovers(), user.leftovers, pause=user.pause)


def test_a_rank_keeps_its_process_when_the_node_of_its_peer_is_powered_off(user, machines):
    template = {"spec": {"topologySpreadConstraints": [SPREAD]}}
    user.apply(
        manifest(command=COMMAND, replicas=2, minReplicas=1, template=template, env=IN_PLACE)
    )
    job = Lossless(user)
    job.trains(1, 2, None)
    machines("node", 2, "stop")
    job.started(3)
    status = job.audit(2, in_place=True)
    assert (status["round"], status["counts"]) == (1, counts(disruptions=1))
    assert status["incident"]["message"].endswith("was lost with its node node-2")


def test_kubectl_scale_both_ways_and_the_leader_killed_in_mid_resize(user, machines):
    training = Training(user, apart=False, minReplicas=1, maxReplicas=3)
    user.kubectl("scale", "pj/job", "--replicas=1")
    training.goes_on(2, 1)
    user.kubectl("scale", "pj/job", "--replicas=3")
    user.reaches("Running", reason="Growing")
    user.leader_process().kill()
    training.goes_on(3, 3)
    training.finishes(3, resizes=2)
