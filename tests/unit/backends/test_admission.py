"""What the scheduler is told of pods and nodes, and what a grant means for a job's deadlines."""

from decimal import Decimal

import pytest
from foreign_jobs import read

from harness import manifest
from paceline.api.status import Grant, Phase, Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes.admission.placement import constraints_of, demand_of, node_of
from paceline.frameworks import plan_of
from paceline.lifecycle import decide
from paceline.scheduling.placement.matching import node_matches

GPU = "nvidia.com/gpu"
ADMITTED = Grant({"worker": 1})
UNPLACED = Grant(reason="PlacementTimeout", shortfall="let go", timeouts=3)
PREEMPTED = Grant(reason="Preempted", shortfall="gave way")


def container(kind="requests", **amounts):
    return {"resources": {kind: amounts}}


def test_a_pod_is_counted_as_kubernetes_counts_it():
    sidecar = container(cpu=1, memory=1) | {"restartPolicy": "Always"}
    pod = {
        "initContainers": [container(cpu=3), sidecar, container(memory=8)],
        "containers": [container(cpu="500m", memory=2), container("limits", **{GPU: 1}), {}],
        "overhead": {"cpu": "250m"},
    }
    assert demand_of(pod) == {"cpu": Decimal("3.25"), "memory": 9, GPU: 1}


@pytest.mark.parametrize(
    ("taint", "asks", "pod", "usable"),
    [
        ("spot", {GPU: 1}, {}, False),
        ("spot", {}, {"tolerations": [{"key": "spot", "operator": "Exists"}]}, True),
        ("spot", {}, {"nodeName": "a"}, True),
        (GPU, {"cpu": 1}, {}, False),
        (GPU, {GPU: 1}, {}, True),
        (GPU, {GPU: 1}, {"nodeSelector": {"zone": "b"}}, False),
    ],
)
def test_which_pods_may_use_a_tainted_node(taint, asks, pod, usable):
    spec = {"taints": [{"key": taint, "value": "present", "effect": "NoSchedule"}]}
    node = node_of({"metadata": {"name": "a", "labels": {"zone": "a"}}, "spec": spec})
    assert node_matches(node, constraints_of(pod | {"containers": [container(**asks)]})) == usable


def job_and_plan(**policy):
    ((job, _),) = read(manifest(policy=policy, image="i")).jobs
    return job, plan_of(job, Requests())


def after(grants, **policy):
    """Each grant lasts for 100 s."""
    status, (_, plan) = Status(), job_and_plan(**policy)
    for number, grant in enumerate(grants):
        for now in (100 * number + 1, 100 * number + 100):
            status = decide(plan, status, grant, [], now).status
    return status


@pytest.mark.parametrize("deadline", ["activeDeadlineSeconds", "startDeadlineSeconds"])
def test_no_deadline_runs_while_a_preempted_job_waits(deadline):
    status = after([ADMITTED, PREEMPTED, PREEMPTED, ADMITTED], **{deadline: 150})
    assert (status.phase, status.start_time) == (Phase.STARTING, 301)


@pytest.mark.parametrize(
    ("deadline", "reason"),
    [
        ("activeDeadlineSeconds", "DeadlineExceeded"),
        ("startDeadlineSeconds", "StartDeadlineExceeded"),
    ],
)
@pytest.mark.parametrize("seconds", [150, 250])
def test_letting_go_of_unplaced_pods_puts_off_no_deadline(deadline, reason, seconds):
    grants = [ADMITTED, UNPLACED, ADMITTED][: seconds // 100 + 1]
    assert after(grants[:-1], **{deadline: seconds}).final is False
    assert after(grants, **{deadline: seconds}).reason == reason
