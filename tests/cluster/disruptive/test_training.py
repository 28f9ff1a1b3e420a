"""Real DDP across two nodes, through each fault of a cluster. The operator is on node-1."""

import os
import signal

import pytest
from lossless_job import COMMAND, Lossless

from cluster_harness import counts
from harness import SCRIPTS, alive, manifest, until
from paceline.kube.resources import PODS

APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "topologyKey": "kubernetes.io/hostname",
                # One that a fenced pod keeps, so that its removal wakes the scheduler.
                "labelSelector": {"matchLabels": {"paceline.dev/job": "job"}},
            }
        ]
    }
}
SPREAD = {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
SPREAD |= APART["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0]


class Training:
    def __init__(self, user, *, apart=True, **sizes):
        self._user = user
        pod = {"affinity": APART} if apart else {"topologySpreadConstraints": [SPREAD]}
        command = ["python", str(SCRIPTS / "ddp.py")]
        user.apply(manifest(command=command, replicas=2, template={"spec": pod}, **sizes))
        self.ranks = user.ranks(1, 2)
        self.on = {pod["spec"]["nodeName"]: pod for pod in user.pods()}
        assert set(self.on) == {"node-1", "node-2"}

    def goes_on(self, round_, world):
        ranks = self._user.ranks(round_, world)
        assert {(rank["world"], rank["resumed"] > 0) for rank in ranks} == {(world, True)}
        return ranks

    def finishes(self, world, **expected):
        status = self._user.finish()
        assert status["counts"] == counts(**expected)
        weights = [event["weights"] for event in self._user.events("done", round=status["round"])]
        assert weights == [weights[0]] * world
        assert weights[0] == pytest.approx([0, 1, 2, 3], abs=0.01)


def names(user):
    return {pod["metadata"]["name"] for pod in user.pods()}


def test_a_killed_rank_and_a_deleted_rank_0_pod(user):
    training, pods = Training(user), names(user)
    os.kill(training.ranks[1]["pid"], signal.SIGKILL)
    training.goes_on(2, 2)
    assert (names(user), user.status()["incident"]["rank"]) == (pods, 1)
    user.kubectl("delete", "pod", user.pod(0)["metadata"]["name"])
    training.goes_on(3, 2)
    training.finishes(2, failures=1, disruptions=1)


def test_a_drain(user, machines):
    training = Training(user, minReplicas=1)
    user.kubectl("drain", "node-2", "--delete-emptydir-data", "--timeout=90s")
    training.goes_on(2, 1)
    assert user.says("cannot be scheduled")["incident"]["reason"] == "Evicted"
    user.kubectl("uncordon", "node-2")
    training.goes_on(3, 2)
    training.finishes(2, disruptions=1, resizes=1)


def test_sizes_1_2_3_2_a_kill_and_a_node_powered_off_commit_each_sample_once(user, machines):
    template = {"spec": {"topologySpreadConstraints": [SPREAD]}}
    user.apply(manifest(command=COMMAND, minReplicas=1, maxReplicas=3, template=template))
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
    machines("node", 2, "stop")
    user.ranks(6, 1)
    assert user.status()["incident"]["message"].endswith("was lost with its node node-2")
    assert user.events(round=6)[0]["source"] == "memory"
    # Kubernetes still takes the node for well, and would have sent the new pod there.
    assert " Ready " in user.kubectl("get", "node", "node-2")
    job.trains(7, 2, "peer")
    assert job.audit(2)["counts"] == counts(failures=1, disruptions=1, resizes=4)
    assert {job.lost_steps(round_) for round_ in (2, 3, 5, 7)} == {0}
    lost = user.kube.get(PODS, user.namespace, on["node-2"])
    assert lost["status"]["phase"] == "Running"
    user("delete", "job")
    until(lambda: not user.leftovers(), user.leftovers, pause=user.pause)


def test_a_node_cut_off_and_later_mended(user, machines):
    training = Training(user, minReplicas=1, restartPolicy="Never")
    index = int(training.on["node-2"]["metadata"]["labels"]["paceline.dev/index"])
    machines("node", 2, "cut")
    training.goes_on(2, 1)
    assert alive(training.ranks[index]["pid"])
    machines("node", 2, "mend")
    training.goes_on(3, 2)
    until(lambda: not alive(training.ranks[index]["pid"]))
    until(lambda: training.on["node-2"]["metadata"]["name"] not in names(user), pause=user.pause)
    training.finishes(2, disruptions=1, resizes=1)


def test_kubectl_scale_both_ways_and_the_leader_killed_in_mid_resize(user, machines):
    training = Training(user, apart=False, minReplicas=1, maxReplicas=3)
    user.kubectl("scale", "pj/job", "--replicas=1")
    training.goes_on(2, 1)
    user.kubectl("scale", "pj/job", "--replicas=3")
    user.reaches("Running", reason="Growing")
    user.leader_process().kill()
    training.goes_on(3, 3)
    training.finishes(3, resizes=2)


def test_the_leaders_own_node_powered_off(user, leader_on_node_2, machines):
    training = Training(user, minReplicas=1, restartPolicy="Never")
    machines("node", 2, "stop")
    training.goes_on(2, 1)
    assert user.kube.get(PODS, user.namespace, training.on["node-1"]["metadata"]["name"])
    assert " Ready " in user.kubectl("get", "node", "node-2")
    training.finishes(1, disruptions=1)
