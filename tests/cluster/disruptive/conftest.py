import contextlib
import json
import os
import shlex
import subprocess
import time
from datetime import datetime

import pytest

from cluster_harness import SYSTEM
from harness import until
from paceline.kube.api import ApiError
from paceline.kube.resources import LEASES, PODS


def pytest_itemcollected(item):
    if not item.get_closest_marker("shares_cluster"):
        item.add_marker("alone")


class Machines:
    """Switches and cables of the cluster that `tools/cluster` has started."""

    def __init__(self):
        self._command = shlex.split(os.environ["PACELINE_TEST_CLUSTER"])
        self._undo = {}

    def __call__(self, *part_and_verb):
        *part, verb = map(str, part_and_verb)
        subprocess.run([*self._command, *part, verb], check=True)
        self._undo[*part] = {"stop": "start", "cut": "mend"}.get(verb)

    def restore(self):
        """Returns the names of the nodes that have been away."""
        for part, verb in list(self._undo.items()):
            if verb:
                self(*part, verb)
        return ["-".join(part) for part in self._undo if part[0] == "node"]


@pytest.fixture
def machines(user):
    """Puts all back before the user leaves, and waits until the next test can count on it."""
    machines = Machines()
    yield machines

    def is_heard(node):
        renewed = user.kube.get(LEASES, "kube-node-lease", node)["spec"]["renewTime"]
        return time.time() - datetime.fromisoformat(renewed).timestamp() < 10

    for node in machines.restore():
        until(lambda node=node: is_heard(node), pause=user.pause)
    user.kubectl("uncordon", "node-2")
    user.kubectl("wait", "nodes", "--all", "--for=condition=Ready", "--timeout=90s")
    user.await_operator()


@pytest.fixture
def firewall(user):
    """Holds one rule in the leader's own firewall."""

    @contextlib.contextmanager
    def holding(*rule):
        iptables = ["nsenter", "--net", "--target", str(user.leader_process().pid), "iptables"]
        subprocess.run([*iptables, "-A", *rule], check=True)
        try:
            yield
        finally:
            subprocess.run([*iptables, "-D", *rule], check=True)

    return holding


@pytest.fixture
def leader_on_node_2(user):
    """With its standby on node-1."""

    def place(node):
        selector = {"nodeSelector": {"kubernetes.io/hostname": node}}
        patch = json.dumps({"spec": {"template": {"spec": selector}}})
        user.kubectl("-n", SYSTEM, "patch", "deployment/paceline", "-p", patch)
        user.kubectl("-n", SYSTEM, "rollout", "status", "deployment/paceline", "--timeout=90s")

    def leads_from_node_2():
        with contextlib.suppress(ApiError, KeyError):  # between two leaders
            return user.leader()["spec"]["nodeName"] == "node-2"

    standby = {
        "metadata": {
            "name": "standby",
            "namespace": SYSTEM,
            "labels": user.leader()["metadata"]["labels"],
        },
        "spec": user.leader()["spec"],
    }
    del standby["metadata"]["labels"]["pod-template-hash"]  # or its ReplicaSet would remove it
    place("node-2")
    until(leads_from_node_2, pause=user.pause)
    user.kube.create(PODS, standby)
    user.kubectl("-n", SYSTEM, "wait", "pod/standby", "--for=condition=Ready", "--timeout=90s")
    yield
    user.kubectl("-n", SYSTEM, "delete", "pod/standby")
    place("node-1")
