"""Which pod `exec` enters. A real kubelet's status cannot be made to trail on demand."""

import asyncio
from types import SimpleNamespace

import pytest

from paceline.backends.kubernetes import conventions
from paceline.client.base import ExecRequest
from paceline.client.kubernetes import exec
from paceline.errors import PacelineError

JOB = {
    "metadata": {"name": "job", "namespace": "default", "uid": "uid"},
    "spec": {"roles": {"worker": {}}},
    "status": {"phase": "Running"},
}


def pod(index, phase, node="node-1"):
    labels = {conventions.ROLE: "worker", conventions.INDEX: str(index)}
    state = {"running" if phase == "Running" else "waiting": {}}
    return {
        "metadata": {"labels": labels | {conventions.INCARNATION: "1"}},
        "spec": {"containers": [{"name": "main"}], **({"nodeName": node} if node else {})},
        "status": {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]},
    }


def find(*listings, replica=None):
    """One listing more than those given is an error."""
    left = list(listings)

    async def listing(*_):
        return left.pop(0)

    visit = ExecRequest(JOB, replica, None, ["true"], terminal=False)
    return asyncio.run(exec.find_pod(SimpleNamespace(list=listing), visit))


@pytest.mark.parametrize("replica", [None, "worker-0"])
def test_it_waits_for_a_status_that_trails(replica):
    before, after = ([pod(0, phase), pod(1, "Running")] for phase in ("Pending", "Running"))
    assert find(before, after, replica=replica) is after[0]


def test_it_does_not_wait_for_other_replicas_or_for_a_pod_without_a_node():
    pods = [pod(0, "Pending", node=None), pod(1, "Running"), pod(2, "Pending")]
    assert find(pods) is pods[1]


def test_it_gives_up_on_a_pod_that_does_not_start(monkeypatch):
    monkeypatch.setattr(exec, "_TRAILING_SECONDS", 0)
    with pytest.raises(PacelineError, match="none of its replicas is running"):
        find([pod(0, "Pending")])
