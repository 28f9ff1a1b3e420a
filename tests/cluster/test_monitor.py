"""Bad nodes, and an AIMaster that is only an image."""

import re

import pytest
from foreign_jobs import aimaster, replica

from cluster_harness import BUSYBOX, counts, in_busybox
from harness import until
from paceline.kube.resources import JOBS, NODES, SERVICES

HOST = "kubernetes.io/hostname"


@pytest.mark.slow
def test_a_job_moves_off_a_bad_node_and_blames_none_if_it_fails_everywhere(user):
    *_, bad = nodes = sorted(node["metadata"]["name"] for node in user.kube.list(NODES, None))
    if len(nodes) < 2:
        pytest.skip("needs two nodes")

    def job(name, line, limit=None, **pod):
        liked = {"matchExpressions": [{"key": HOST, "operator": "In", "values": [bad]}]}
        terms = [{"weight": 100, "preference": liked}]
        node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
        pod |= {
            "affinity": {
                "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}
            },
            "containers": [{"name": "main", "env": [node]}],
        }
        line = f"echo ran on $NODE; {line}"
        return in_busybox(
            line, name, template={"spec": pod}, spec={"monitor": {"nodeFailureLimit": limit}}
        )

    user.apply(
        job("moves", f"test $NODE != {bad}"),
        job("everywhere", "exit 3"),
        job("tied", "test $PACELINE_ROUND = 2", limit=1, nodeSelector={HOST: bad}),
    )

    status = user.reaches("Succeeded", "moves")
    assert (status["avoidedNodes"], status["counts"]) == ([bad], counts(failures=2))
    visited = re.findall(r"ran on (\S+)", user("logs", "moves").stdout)
    assert [node == bad for node in visited] == [True, True, False]
    status = user.reaches("Failed", "everywhere")
    assert (status.get("avoidedNodes"), status["counts"]) == (None, counts(failures=4))
    status = user.reaches("Succeeded", "tied")
    assert (status.get("avoidedNodes"), status["counts"]) == (None, counts(failures=1))


def test_an_image_runs_as_the_aimaster_and_pods_are_protected_until_they_are_done(user):
    user.kubectl("create", "serviceaccount", "watcher")
    roles = {"Worker": replica(1, ["sh", "-c", "until test -e done; do sleep 0.1; done"])}
    # This image has no entrypoint, so its arguments are its command.
    block = {"image": BUSYBOX, "serviceAccountName": "watcher", "extraArgs": "sleep 600"}
    user.apply(aimaster({}, roles, run_policy={"cleanPodPolicy": "None"}, **block))
    user.reaches("Running")
    master, worker = sorted(user.running_pods(), key=lambda pod: pod["metadata"]["name"])
    assert master["spec"]["serviceAccountName"] == "watcher"
    assert master["metadata"]["labels"]["replica-type"] == "aimaster"
    assert user.kube.get(SERVICES, user.namespace, "job-aimaster")["spec"]["clusterIP"] == "None"
    assert "training.pai.io/preempt-protector" in worker["metadata"]["finalizers"]
    user.evict(worker)
    status = user.reaches("Running", round=2)
    assert (status["counts"], status["roles"]["aimaster"]["active"]) == (counts(disruptions=1), 1)
    assert master["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in user.pods()]
    # sleep, as a container's first process, takes no notice of SIGTERM.
    patch = {"spec": {"runPolicy": {"gracePeriodSeconds": 1}}}
    user.kube.patch(JOBS, user.namespace, "job", patch)
    user.write("done", "")
    user.reaches("Succeeded")
    until(lambda: not any(pod["metadata"].get("finalizers") for pod in user.pods()))
