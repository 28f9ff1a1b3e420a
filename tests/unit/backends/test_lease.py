"""A pod's lease against the operator's wait for it, on a virtual clock."""

import asyncio
import itertools
import math
import selectors
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from unit.backends.test_cluster_objects import RUNNING, pod

from paceline.backends.kubernetes import node_health
from paceline.backends.kubernetes.node_health import NodeAddress, WitnessNodes
from paceline.lifecycle.health.liveness import ReplicaState, SupervisorState
from paceline.lifecycle.health.node_loss import HOLD_SECONDS
from paceline.lifecycle.pods.predecessors import Hold, Predecessors
from paceline.protocol.messages import (
    FROZEN_SECONDS,
    HEARTBEAT_SECONDS,
    LEASE_SECONDS,
    Exit,
    Report,
)
from paceline.supervisor.fencing.lease import Lease, Reachability

JOB = "default", "job"
POD = pod(RUNNING)
FENCED = replace(POD, fenced=True, deletion_grace=1)
ENDED = replace(FENCED, running=False, exit=Exit(None, 137, 0))


def test_witnesses_keep_a_lease_but_only_the_operator_revives_one():
    lease = Lease(0)
    for now in range(3, 100, 3):
        lease.note_supervisor(now)
        lease.extend_by_witness(now)
        assert lease.holds(now + 2)
    assert not lease.holds(99 + LEASE_SECONDS)
    lease.extend_by_witness(100)
    lease.extend_by_witness(105)
    assert not lease.holds(104.5)
    lease.renew(100, 110)  # an answer from before the cut, delivered after it
    assert not lease.holds(110)
    lease.renew(110, 110.1)
    assert lease.holds(110.1)


def test_the_ranks_of_a_frozen_supervisor_pause_when_the_operator_gives_it_up():
    lease, now = Lease(0), 0
    while lease.holds(now) and now < 100:
        lease.extend_by_witness(now)
        now += 1
    assert now == FROZEN_SECONDS


def witnesses(count, leader):
    chosen = WitnessNodes(f"n{leader}")
    for number in range(count):
        chosen.update(None, NodeAddress(f"n{number}", f"n{number}", True))
    return chosen


def is_vouched_for(reach, says):
    return reach.is_proven_by({t: answer for t in reach.targets(2) if (answer := says(t))})


@pytest.mark.parametrize("count", range(1, 8))
def test_no_side_of_a_partition_goes_on_without_the_leader_and_a_majority(count):
    chosen = witnesses(count, leader=0)
    for sides in itertools.product([False, True], repeat=count):
        for own in range(count):
            side = {f"n{n}" for n in range(count) if sides[n] == sides[own]}
            reach = Reachability(("api", 443), ("operator", 8443))
            reach.set_witnesses(chosen.for_pod_on(f"n{own}"))
            assert is_vouched_for(reach, lambda _: "accepted")
            # Rules on its own node refuse the rest.
            goes_on = is_vouched_for(
                reach, lambda t, s=side: "accepted" if t.host in s else "refused"
            )
            is_majority = 2 * len(side & chosen.chosen.keys()) > len(chosen.chosen)
            assert goes_on == ("n0" in side and is_majority)


@pytest.mark.parametrize("allowed", [{"operator"}, {"operator", "api"}])
def test_behind_a_network_policy_an_absent_control_plane_is_told_from_a_cut(allowed):
    reach = Reachability(("api", 443), ("operator", 8443))
    reach.set_witnesses(witnesses(3, leader=0).for_pod_on("n1"))
    assert is_vouched_for(reach, lambda t: t.kind in allowed and "accepted")
    assert is_vouched_for(reach, lambda t: t.kind in allowed and "refused")
    assert not is_vouched_for(reach, lambda _: None)
    # A standby on its own node takes every other call.
    assert not is_vouched_for(reach, lambda t: t.kind == "operator" and t.number % 2 and "refused")


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, seconds):
        self.now += seconds + 1e-6  # or a task that waits for a moment to pass would spin
        return []

    def time(self):
        return self.now


def cut(monkeypatch, at, *, has_witness, reaches_api=False, new_leader=False, silent=()):
    """When, after the cut, the ranks pause, the pod is fenced, and a successor may start."""
    loop = VirtualLoop()
    monkeypatch.setattr(node_health, "time", SimpleNamespace(time=loop.time, monotonic=loop.time))

    async def answers(node):
        if loop.now < at or node.name not in ("node-1", *silent):
            node.port = 10256
            return True
        await asyncio.sleep(1)
        return False

    async def get(*_, **__):
        renewed = (loop.now if reaches_api else min(loop.now, at)) // 10.4 * 10.4
        return {"spec": {"renewTime": datetime.fromtimestamp(renewed, UTC).isoformat()}}

    async def play():
        everyone = dict.fromkeys(["node-1", "a", "b"], "address")
        api = SimpleNamespace(get=get)
        watch = node_health.NodeMonitor(
            api, "b", lambda _: has_witness, lambda: None, lambda: everyone
        )
        earlier, lease = Predecessors(watch.isolated, watch.with_quorum), Lease(0)
        task = asyncio.create_task(watch.run(lambda: [("node-1", "address"), ("b", "address")]))
        paused = fenced = math.inf
        for tick in range(1, 1200):
            await asyncio.sleep((now := tick / 10) - loop.now)
            lease.note_supervisor(now)
            if now < at and not new_leader and not now % HEARTBEAT_SECONDS:
                watch.note_message("node-1")
                lease.renew(now, now)
            if (now < at or reaches_api) and now >= lease.probe_at:
                lease.extend_by_witness(now)
            paused = paused if lease.holds(now) else min(paused, now)
            if "node-1" in watch.lost:
                fenced = min(fenced, now)
                earlier.note_pod(FENCED, now, job_is_gone=False)
                if not earlier.hold(JOB, now):
                    break
        else:
            now = math.inf
        task.cancel()
        await asyncio.wait([task])
        return paused - at, fenced - at, now - at

    monkeypatch.setattr(node_health, "_probe", answers)
    try:
        return loop.run_until_complete(play())
    finally:
        loop.close()


MOMENTS = [20.05 + step * 0.3 for step in range(70)]  # at all phases of heartbeats and of renewals


@pytest.mark.parametrize("new_leader", [False, True])
@pytest.mark.parametrize(("has_witness", "limit"), [(True, 12.5), (False, 14.2)])
def test_ranks_pause_before_a_successor_may_start_and_that_is_soon(
    monkeypatch, has_witness, limit, new_leader
):
    for at in MOMENTS:
        paused, _, started = cut(monkeypatch, at, has_witness=has_witness, new_leader=new_leader)
        assert paused + 0.9 < started < limit + new_leader * 2


def test_a_node_that_still_reaches_the_api_server_gets_time_to_kill_the_pod(monkeypatch):
    outcomes = [cut(monkeypatch, at, has_witness=True, reaches_api=True) for at in MOMENTS[::3]]
    waits = [started - fenced for _, fenced, started in outcomes if fenced < math.inf]
    assert waits and min(waits) >= HOLD_SECONDS - 0.01


def test_a_new_leader_on_the_smaller_side_starts_no_successor(monkeypatch):
    terms = {"has_witness": True, "silent": ["a"]}
    assert cut(monkeypatch, 20, new_leader=True, **terms)[2] == math.inf
    assert cut(monkeypatch, 20, new_leader=False, **terms)[2] < 15


def free_at(*steps, isolated=()):
    """Each step is a time, a pod, and whether it is its job's, an orphan, or has vanished."""
    earlier = Predecessors(isolated, ())
    for now, seen, how in steps:
        if how in ("vanished", "left"):
            earlier.note_removal(seen, now, has_left=how == "left")
        else:
            earlier.note_pod(seen, now, job_is_gone=how == "orphan")
    assert not earlier.hold(("default", "other"), now)
    return hold.until if (hold := earlier.hold(JOB, now)) else now


@pytest.mark.parametrize(("spare_rank", "ready"), [(0, True), (3, False)])
def test_a_hot_spare_is_not_ready_while_an_earlier_pod_may_write(spare_rank, ready):
    supervisor = SupervisorState(Report(ready=True, state="running", spare_rank=spare_rank))
    state = Hold(math.inf, "it may write").applied_to(ReplicaState(("worker", 4), 1, supervisor))
    assert (state.report or supervisor.report).ready == ready


def test_how_long_each_kind_of_predecessor_is_waited_for():
    leaving = replace(POD, deletion_grace=40)
    assert free_at((1, POD, "own"), (2, leaving, "own")) == 2  # the lifecycle waits for that one
    assert free_at((1, FENCED, "own"), (2, FENCED, "own")) == 7
    assert free_at((1, FENCED, "own"), (2, ENDED, "own")) == 2
    assert free_at((1, FENCED, "own"), isolated={"node-1"}) == 1
    assert free_at((1, POD, "vanished")) == 7
    assert free_at((1, POD, "left")) == 1
    assert free_at((1, POD, "orphan")) == math.inf
    assert free_at((1, POD, "orphan"), (2, leaving, "orphan")) == 2 + 40 + 10 + 6
    assert free_at((2, leaving, "orphan"), (3, ENDED, "orphan")) == 3
    its_node_was_deleted = pod(RUNNING | {"phase": "Failed"})
    assert free_at((1, its_node_was_deleted, "own")) == 7
    assert free_at((1, pod({"phase": "Failed"}), "own")) == 1


def test_an_unwrapped_pod_is_waited_for_until_kubernetes_lets_go_of_it():
    unwrapped = replace(FENCED, rank=0)
    assert free_at((1, unwrapped, "own"), isolated={"node-1"}) == math.inf
    assert free_at((1, unwrapped, "own"), (50, unwrapped, "vanished")) == 50
    assert free_at((1, replace(unwrapped, running=False), "own")) == 7


@pytest.mark.parametrize(
    ("volume", "read_only", "free"),
    [("persistentVolumeClaim", False, math.inf), ("nfs", True, 1), ("emptyDir", False, 1)],
)
def test_a_sidecar_that_can_write_to_shared_storage_is_waited_for(volume, read_only, free):
    mounts = [{"name": "out", "mountPath": "/out", "readOnly": read_only}]
    spec = {
        "containers": [{"name": "main"}, {"name": "copy", "volumeMounts": mounts}],
        "volumes": [{"name": "out", volume: {}}],
    }
    fenced = replace(pod(RUNNING, spec), fenced=True, deletion_grace=1)
    assert free_at((1, fenced, "own"), isolated={"node-1"}) == free


@pytest.mark.parametrize(
    ("ranks_write", "harmless", "free"),
    [(True, "logs", math.inf), (False, "", 1), (True, "a, s3", 1)],
)
def test_a_sidecar_that_can_upload_the_ranks_files_is_waited_for(ranks_write, harmless, free):
    def container(name, read_only):
        return {"name": name, "volumeMounts": [{"name": "out", "readOnly": read_only}]}

    spec = {
        "containers": [container("main", not ranks_write), container("s3", True)],
        "volumes": [{"name": "out", "emptyDir": {}}],
    }
    found = pod(RUNNING, spec, notes={"paceline.dev/harmless-sidecars": harmless})
    fenced = replace(found, fenced=True, deletion_grace=1)
    assert free_at((1, fenced, "own"), isolated={"node-1"}) == free


@pytest.mark.parametrize(("harmless", "free"), [("", math.inf), ("istio-proxy", 1)])
def test_a_pod_whose_mesh_can_renew_its_lease_is_waited_for(harmless, free):
    spec = {"initContainers": [{"name": "istio-proxy", "restartPolicy": "Always"}]}
    found = pod(RUNNING, spec, notes={"paceline.dev/harmless-sidecars": harmless})
    fenced = replace(found, fenced=True, deletion_grace=1)
    assert free_at((1, fenced, "own"), isolated={"node-1"}) == free
