"""The order of a round's ranks and the nodes of its members are stored."""

import hashlib
import json
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st
from simulation import Simulation

from paceline.api.manifest import RunPolicy
from paceline.api.plan import Plan, RolePlan, RolePolicy
from paceline.api.status import Grant, Status, from_runs, to_runs
from paceline.lifecycle import decide
from paceline.lifecycle.inputs import DecisionInput, Replica
from paceline.lifecycle.rounds.directives import directives
from paceline.lifecycle.rounds.ranks import peers_of_round
from paceline.protocol.messages import Report

DYNAMIC = RolePolicy(restarts_alone=True, dynamic=True, optional=True)


class Job(Simulation):
    def __init__(self, **roles):
        super().__init__()
        self.begin(roles, -1, running=True)

    def node_for(self, slot):
        return f"node-{len(self.incarnations)}"

    def first_ranks(self):
        found = directives(self.plan, self.status, self.observations())
        return {f"{r}-{i}": each.place["first_rank"] for (r, i), each in found.items()}

    def store_order(self, *runs):
        group = self.status.group.with_placement(from_runs(runs), self.status.group.nodes())
        self.status = replace(self.status, group=group)

    def rest(self):
        for _ in range(3):
            self.now += 61
            self.settle()


@given(st.lists(st.tuples(st.sampled_from(["ps", "my-worker"]), st.integers(0, 6)), unique=True))
def test_any_order_survives_its_encoding(slots):
    assert from_runs(to_runs(slots)) == slots


def test_ranks_and_peers_follow_the_stored_order():
    job = Job(master=RolePlan(1, 1), worker=RolePlan(3, 3, processes=2))
    assert job.status.group.rank_order == ("master:0-0", "worker:0-2")
    job.store_order("worker:2-2", "master:0-0", "worker:0-1")
    job.reconcile()
    assert job.first_ranks() == {"worker-2": 0, "master-0": 2, "worker-0": 3, "worker-1": 5}
    inputs = DecisionInput(job.plan, {r.slot: r for r in job.observations()}, job.now)
    peers = peers_of_round(inputs, job.status, lambda slot: "")
    assert list(peers) == [("worker", 2), ("master", 0), ("worker", 0), ("worker", 1)]


def test_a_member_that_joins_comes_after_its_role_and_keeps_the_stored_order():
    job = Job(worker=RolePlan(2, 1, policy=DYNAMIC), ps=RolePlan(1, 1))
    job.store_order("worker:1-1", "worker:0-0", "ps:0-0")
    job.scale(3)
    job.rest()
    assert job.status.round == 1
    assert job.status.group.rank_order == ("worker:1-1", "worker:0-0", "worker:2-2", "ps:0-0")


def test_a_status_without_an_order_ranks_by_role_and_index_with_holes_in_dynamic_roles():
    workers = RolePlan(2, 1, processes=2, policy=DYNAMIC, vacant=frozenset({1}))
    job = Job(ps=RolePlan(2, 2, vacant=frozenset({0})), worker=workers)
    stored = job.status.dump()
    del stored["group"]["rankOrder"], stored["group"]["nodeNames"]
    current, job.status = job.status, Status.load(stored)
    ranks = {"ps-1": 0, "ps-2": 1, "worker-0": 2, "worker-2": 6}
    assert job.first_ranks() == ranks
    job.reconcile()
    assert (job.status, job.first_ranks()) == (current, ranks)


def test_a_members_node_is_kept_until_its_replacement_joins():
    job = Job(worker=RolePlan(2, 1, policy=DYNAMIC))
    before = job.status.group.nodes()
    assert before == {("worker", 0): "node-1", ("worker", 1): "node-2"}
    del job.supervisors["worker", 1]
    job.reconcile()
    assert job.status.group.nodes() == before
    job.rest()
    assert job.status.group.nodes() == before | {("worker", 1): "node-3"}


def opened(replicas):
    """Returns the plan and the status of a round that has opened, and whose ranks do not run."""
    plan = Plan({"worker": RolePlan(len(replicas), len(replicas))}, RunPolicy())
    status = Status(grant=Grant({"worker": len(replicas)})).with_internal(incarnation=1)
    return plan, decide(plan, status, status.grant, replicas, 1).status


def test_pods_that_are_scheduled_after_their_round_opened_cause_no_write():
    replicas = [Replica("worker", index, 1, Report(ready=True)) for index in range(3)]
    plan, status = opened(replicas)
    for index in range(3):
        replicas[index] = replace(replicas[index], node=f"node-{index}")
        assert decide(plan, status, status.grant, replicas, 2).status == status
    replicas = [replace(r, report=Report(ready=True, round=1, state="running")) for r in replicas]
    group = decide(plan, status, status.grant, replicas, 3).status.group
    assert group.nodes() == {each.slot: each.node for each in replicas}


def test_the_status_of_10000_replicas_on_10000_nodes_stays_small():
    suffixes = (hashlib.sha256(b"%d" % n).hexdigest()[:5] for n in range(10_000))
    nodes = [f"gke-training-cluster-gpu-pool-5c1f09ab-{suffix}" for suffix in suffixes]
    replicas = [Replica("worker", n, 1, Report(ready=True), node=it) for n, it in enumerate(nodes)]
    text = json.dumps(opened(replicas)[1].dump())
    assert len(text) < 80_000
    assert list(Status.load(json.loads(text)).group.nodes().values()) == nodes
