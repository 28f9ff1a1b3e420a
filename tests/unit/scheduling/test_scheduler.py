from dataclasses import replace
from decimal import Decimal

import pytest
from sharing import Sharing, amounts, host, machine, node, nodes, queue, quota

from paceline.api.model import GPU
from paceline.api.plan import RolePlan
from paceline.api.status import Grant
from paceline.scheduling.forecast import estimate_starts
from paceline.scheduling.model import (
    LOCALHOST,
    ClusterResources,
    Cohort,
    Constraints,
    Flavor,
    JobProgress,
    Node,
    Preemption,
    Queue,
    Quota,
    Requirement,
    Taint,
    Toleration,
)

LOWER = ("LowerPriority",)


def test_priority_comes_before_age():
    assert Sharing(machine()).add("old", 3).start("new", 3).sizes == {"old": 3, "new": 0}
    world = Sharing(machine()).add("old", 3).start("new", 3, priority=1)
    assert world.sizes == {"old": 0, "new": 3}
    assert world.why("old") == "WaitingForCapacity: needs 3 GPUs, with 1 free (in use by new)"


def test_an_elastic_job_takes_what_is_left_and_a_rigid_one_holds_nothing_while_it_waits():
    world = Sharing(machine()).add("a", 2).add("b", 3).start("c", 4, least=1)
    assert world.sizes == {"a": 2, "b": 0, "c": 2}
    assert world.result.queues[""].waiting == ["b"]
    assert [(use.used, use.quota.nominal) for use in world.result.queues[""].use] == [(4, 4)]


def test_a_grant_from_before_there_were_queues_is_kept():
    world = Sharing(machine(queues={"q": queue(1)})).add("old", 2, queue="q")
    world.change("old", grant=Grant({"worker": 2}, {"worker-0": ("3",), "worker-1": ("1",)}))
    world.change("old", nodes={("worker", 0): LOCALHOST, ("worker", 1): LOCALHOST})
    assert world.settle().grant("old").devices == {"worker-0": ("3",), "worker-1": ("1",)}


@pytest.mark.parametrize("cluster", [machine(), nodes(1)])
def test_an_urgent_job_shrinks_another_waits_for_it_and_lets_it_grow_back(cluster):
    world = Sharing(cluster).start("long", 4, least=2).add("urgent", 2, priority=9)
    assert world.step().step().sizes == {"long": 2, "urgent": 0}
    assert world.why("urgent") == "WaitingForCapacity: waits for replicas of long to stop"
    assert world.add("small").step().sizes["small"] == 0
    assert world.settle().sizes == {"long": 2, "urgent": 2, "small": 0}
    assert world.finish("urgent").sizes == {"long": 4, "small": 0}


def test_a_victim_that_was_about_to_grow_holds_its_place_until_it_has_gone():
    world = Sharing(machine()).start("victim", 3)
    world.change("victim", roles={"worker": RolePlan(5, 3, resources=amounts(1))}).settle()
    assert world.add("urgent", 2, priority=1).step().step().sizes == {"victim": 0, "urgent": 0}
    assert world.why("victim") == "Preempted: is preempted by urgent, which has a higher priority"
    assert world.settle().sizes == {"victim": 0, "urgent": 2}


def test_equals_never_preempt_and_nobody_suffers_for_a_job_that_would_still_not_fit():
    world = Sharing(machine()).start("low", 2, least=1).start("high", 2, priority=5)
    assert world.start("equal").sizes == {"low": 2, "high": 2, "equal": 0}
    assert world.start("large", 3, priority=5).sizes["low"] == 2


def test_shrinking_comes_before_suspending_even_a_lesser_job():
    world = Sharing(machine(8)).start("rigid", 2).start("a", 3, least=2, priority=1)
    world.start("b", 3, least=2, priority=1)
    assert world.start("u", 2, priority=2).sizes == {"rigid": 2, "a": 2, "b": 2, "u": 2}


def test_one_that_was_shrunk_in_vain_is_spared():
    world = Sharing(machine(6)).start("rigid", 4).start("elastic", 2, least=1, priority=1)
    assert world.start("u", 4, priority=2).sizes == {"rigid": 0, "elastic": 2, "u": 4}


def test_the_fewest_are_disturbed_and_among_equals_the_newest():
    world = Sharing(machine()).start("pair", 2).start("a").start("b")
    assert world.start("u", 2, priority=1).sizes == {"pair": 0, "a": 1, "b": 1, "u": 2}
    assert world.start("v", priority=1).sizes == {"pair": 0, "a": 1, "b": 0, "u": 2, "v": 1}


def test_the_replica_that_goes_is_the_one_whose_device_is_needed():
    world = (
        Sharing(machine())
        .start("long", 4, least=1)
        .start("u", priority=1, visible_devices={LOCALHOST: ("1",)})
    )
    assert world.grant("long").skipped == {"worker": "1"}
    assert world.grant("u").devices == {"worker-0": ("1",)}


def places(world, name):
    grant = world.grant(name)
    return sorted((grant.nodes[replica], *devices) for replica, devices in grant.devices.items())


def test_devices_are_assigned_on_each_node_that_names_them():
    world = Sharing(ClusterResources([host("a", 2), host("b", 4), node("c", 2)]))
    world.start("job", 4, gpus=2)
    assert places(world, "job") == [("a", "0", "1"), ("b", "0", "1"), ("b", "2", "3")]
    assert sorted(world.claims["job"].nodes.values()) == ["a", "b", "b", "c"]


def test_a_node_whose_free_devices_are_hidden_from_a_job_is_passed_over():
    world = Sharing(ClusterResources([host("a", 2), host("b", 4)])).start("first")
    assert places(world, "first") == [("a", "0")]
    world.start("second", visible_devices={"a": ("0",), "b": ("3",)})
    assert places(world, "second") == [("b", "3")]


def test_two_roles_of_a_job_get_different_devices_of_one_node():
    roles = {name: RolePlan(1, 1, resources=amounts(2)) for name in ("worker", "ps")}
    world = Sharing(ClusterResources([host("a", 1), host("b", 4)])).start("job", roles=roles)
    assert places(world, "job") == [("b", "0", "1"), ("b", "2", "3")]


def test_a_leaving_replica_blocks_its_device_only_on_its_own_node():
    world = Sharing(ClusterResources([host("a", 1), host("b", 1)])).start("old")
    ((old_node, _),) = places(world, "old")
    world.change("old", active=False).add("one").add("two").step().step()
    assert places(world, "one") == [({"a": "b", "b": "a"}[old_node], "0")]
    assert world.why("two") == "WaitingForCapacity: waits for replicas of old to stop"
    assert places(world.settle(), "two") == [(old_node, "0")]


def test_growing_shrinks_a_lesser_job_but_suspends_none():
    world = Sharing(machine()).start("low", 4, least=2)
    assert world.start("u", 4, least=1, priority=1).sizes == {"low": 2, "u": 2}


def test_free_room_counts_only_where_a_whole_replica_fits():
    cluster = ClusterResources(nodes=[node("a", used=amounts(1)), node("b", used=amounts(2))])
    world = Sharing(cluster).start("whole", gpus=4).start("three", 2, gpus=2)
    assert world.sizes == {"whole": 0, "three": 2}
    assert world.why("whole").startswith("WaitingForCapacity: needs 4 GPUs, and the nodes")


def test_replicas_are_packed_so_that_whole_nodes_stay_free():
    world = Sharing(nodes(3)).start("a", 1).start("b", 3).start("c", 2).start("d", 2)
    assert world.start("whole", gpus=4).sizes["whole"] == 1


def test_a_role_with_little_choice_gets_its_node():
    cluster = ClusterResources(nodes=[node("a", labels={"disk": "ssd"}), node("b")])
    roles = {name: RolePlan(1, 1, resources=amounts(4)) for name in ("worker", "ps")}
    world = Sharing(cluster).add("job", roles=roles)
    world.change("job", constraints={"ps": Constraints((("disk", "ssd"),))}).settle()
    assert world.claims["job"].nodes == {("ps", 0): "a", ("worker", 0): "b"}


def affinity(*words):
    return Constraints(terms=((Requirement(*words),),))


@pytest.mark.parametrize(
    ("needs", "usable"),
    [
        (Constraints(), {"plain", "soft"}),
        (Constraints((("gen", "3"),)), {"plain"}),
        (Constraints(tolerations=(Toleration("spot", value="yes"),)), {"plain", "soft", "spot"}),
        (Constraints(tolerations=(Toleration("spot", value="no"),)), {"plain", "soft"}),
        (Constraints(tolerations=(Toleration(operator="Exists"),)), {"plain", "soft", "spot"}),
        (Constraints(tolerations=(Toleration("", "Exists", "", "NoExecute"),)), {"plain", "soft"}),
        (affinity("gen", "NotIn", ("3",)), {"soft"}),
        (affinity("gen", "Gt", ("2",)), {"plain"}),
        (affinity("gen", "Lt", ("x",)), set()),
        (affinity("gen", "DoesNotExist"), {"soft"}),
        (affinity("metadata.name", "In", ("soft", "down")), {"soft"}),
    ],
)
def test_selectors_and_taints(needs, usable):
    cluster = ClusterResources(
        nodes=[
            node("plain", 1, labels={"gen": "3"}),
            node("soft", 1, taints=(Taint("busy", effect="PreferNoSchedule"),)),
            node("spot", 1, taints=(Taint("spot", "yes"),)),
            node("down", 1, ready=False),
            node("bad", 1),
        ]
    )
    world = Sharing(cluster).start("job", 5, least=1, needs=needs, avoid=frozenset({"bad"}))
    assert set(world.claims["job"].nodes.values()) == usable


@pytest.mark.parametrize(
    ("cluster", "job", "why"),
    [
        (machine(), {"size": 5}, "needs 5 GPUs, but this machine has 4"),
        (nodes(1), {"size": 5}, "needs 5 GPUs, but the node n0 has 4"),
        (machine(), {"size": 2, "visible_devices": {LOCALHOST: ("3",)}}, "DEVICES allows 1"),
        (nodes(2), {"gpus": 5}, "needs 5 GPUs, and the nodes that it may use lack room even when"),
        (nodes(2), {"size": 3, "gpus": 3}, "needs 3 GPUs for each of 3 replicas"),
        (nodes(2), {"needs": Constraints((("a", "b"),))}, "needs a node for worker, but no ready"),
        (nodes(2, queues={"q": queue(2)}), {"size": 3}, "but the queue q allows 2"),
        (nodes(2, queues={"q": queue(2, exhaustive=True)}), {"cpus": 1}, "needs cpu, for which"),
    ],
)
def test_a_job_that_can_never_fit_is_told_so_and_holds_up_nobody(cluster, job, why):
    cluster = replace(
        cluster, queues={n: replace(q, strict=True) for n, q in cluster.queues.items()}
    )
    world = (
        Sharing(cluster, overtake_seconds=0).start("big", queue="q", **job).start("next", queue="q")
    )
    assert world.why("big").startswith("NeverFits") and why in world.why("big")
    assert world.sizes == {"big": 0, "next": 1}


@pytest.mark.parametrize("cluster", [machine(8), nodes(2), nodes(9, queues={"q": queue(8)})])
def test_a_large_job_is_passed_only_for_a_while(cluster):
    world = Sharing(cluster)
    for n in range(8):
        world.start(f"s{n}", queue="q")
    world.start("large", 2, gpus=3, queue="q")
    assert world.finish("s0").start("early", queue="q").sizes["early"] == 1
    world.wait(600)
    for name in ("s1", "s2", "s3", "s4", "s5", "s6", "s7"):
        world.finish(name).start(f"after-{name}", queue="q")
        if name == "s2":
            assert world.why("after-s2").startswith("WaitingInLine: waits behind large")
    assert world.sizes["large"] == 2


def test_nothing_is_saved_for_a_job_that_other_peoples_pods_keep_out():
    world = Sharing(ClusterResources(nodes=[node("a", used=amounts(1))]), overtake_seconds=0)
    assert world.start("whole", gpus=4).start("small").sizes == {"whole": 0, "small": 1}


def test_on_quota_alone_a_job_is_admitted_with_no_node_and_may_wait_for_one():
    world = Sharing(ClusterResources(queues={"q": queue(4)}), quota_only=True)
    world.start("a", 3, queue="q").start("b", 2, queue="q")
    assert world.wait(9999).sizes == {"a": 3, "b": 0}


def test_a_partly_placed_group_lets_go_and_tries_again_ever_later():
    world = Sharing(nodes(1))
    world.binds = False
    world.start("job", 2)
    for pause in (60, 120):
        world.change("job", nodes={("worker", 0): "n0"}).settle()
        assert world.result.wake == world.now + 300
        assert world.wait(300).sizes == {"job": 0}
        assert world.grant("job").reason == "PlacementTimeout"
        assert world.result.wake == world.now + pause
        assert world.wait(pause).sizes == {"job": 2}


def test_an_elastic_job_lets_go_only_of_what_found_no_node():
    world = Sharing(nodes(1))
    world.binds = False
    world.start("job", 3, least=1).change("job", nodes={("worker", 1): "n0"}).settle()
    assert world.wait(300).grant("job").slots() == {("worker", 1)}


@pytest.mark.parametrize(("strict", "passes"), [(False, 1), (True, 0)])
def test_order(strict, passes):
    world = Sharing(machine(8, queues={"q": queue(4, strict=strict)}))
    world.start("a", 2, queue="q").start("b", 3, queue="q").start("c", queue="q")
    assert world.sizes == {"a": 2, "b": 0, "c": passes}
    assert "needs 3 GPUs, and the queue q has too little quota left" in world.why("b")
    assert world.result.queues["q"].waiting == ["b", "c"][: 2 - passes]


@pytest.mark.parametrize(("stop", "left"), [("Hold", 1), ("HoldAndDrain", 0)])
def test_hold_and_drain(stop, left):
    cluster = machine(queues={"q": queue(4)})
    world = Sharing(cluster).start("a", queue="q")
    world.cluster = replace(cluster, queues={"q": queue(4, stop=stop)})
    assert world.start("b", queue="q").sizes == {"a": left, "b": 0}
    assert world.why("b") == "Held: waits for the queue q, which is on hold"
    world.cluster = cluster
    assert world.settle().sizes == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ({"queues": {"other": queue(1)}}, "which does not exist"),
        ({"queues": {"q": Queue([{"a100": quota(1)}])}}, "names the flavor a100"),
        (
            {
                "queues": {"q": queue(1, cohort="a")},
                "cohorts": {"a": Cohort("b"), "b": Cohort("a")},
            },
            "its own ancestor",
        ),
    ],
)
def test_a_queue_that_cannot_admit_says_why(more, why):
    assert why in Sharing(machine(**more)).start("job", queue="q").why("job")


def cohort(a, b, **more):
    queues = {"a": replace(a, cohort="all"), "b": replace(b, cohort="all")}
    return Sharing(machine(16, queues=queues, **more))


@pytest.mark.parametrize(
    ("a", "b", "most"),
    [(queue(2), queue(4), 6), (queue(2, borrow=1), queue(4), 3), (queue(2), queue(4, lend=2), 4)],
)
def test_borrowing_and_lending_limits(a, b, most):
    world = cohort(a, b).start("job", 16, least=1, queue="a")
    assert world.sizes == {"job": most}
    assert world.result.queues["a"].use[0].borrowed == most - 2


def test_a_cohort_has_quota_and_limits_of_its_own():
    cohorts = {
        "team": Cohort("firm", [{"": quota(2, borrow=3)}]),
        "firm": Cohort("", [{"": quota(9)}]),
    }
    cluster = machine(16, queues={"a": queue(1, cohort="team")}, cohorts=cohorts)
    assert Sharing(cluster).start("job", 16, least=1, queue="a").sizes == {"job": 6}


def test_a_job_that_need_not_borrow_goes_first():
    world = cohort(queue(2), queue(2)).add("borrower", 3, queue="a", priority=9)
    assert world.start("owner", 2, queue="b").sizes == {"borrower": 0, "owner": 2}


@pytest.mark.parametrize(
    ("reclaim", "priority", "left"),
    [("Never", 9, 4), ("LowerPriority", 0, 4), ("LowerPriority", 1, 2), ("Any", -1, 2)],
)
def test_reclaiming(reclaim, priority, left):
    world = cohort(queue(2), queue(2, preempts=("Never", reclaim)))
    world.start("borrower", 4, least=1, queue="a").start("owner", 2, queue="b", priority=priority)
    assert world.sizes == {"borrower": left, "owner": 4 - left}
    assert ("has lent its quota to" in world.why("owner")) == (left == 4)
    assert world.start("more", queue="b", priority=priority).sizes["borrower"] == left


@pytest.mark.parametrize(
    ("policy", "wins"),
    [(("Never",), False), (("LowerPriority",), True), (("LowerPriority", 0), False)],
)
def test_preempting_while_borrowing(policy, wins):
    world = cohort(queue(2), queue(2, preempts=("Never", "Any", *policy)))
    world.start("low", 3, queue="a", priority=1).start("high", 3, queue="b", priority=2)
    assert bool(world.sizes["high"]) == wins


@pytest.mark.parametrize(
    ("policy", "wins"),
    [("Never", False), ("LowerPriority", False), ("LowerOrNewerEqualPriority", True)],
)
def test_an_older_job_may_preempt_a_newer_equal(policy, wins):
    world = Sharing(machine(queues={"q": queue(2, preempts=(policy,))}))
    world.start("old", 2, queue="q", active=False).start("new", 2, queue="q")
    assert bool(world.change("old", active=True).settle().sizes["old"]) == wins


def flavored(**policy):
    spot = Flavor((("kind", "spot"),), tolerations=(Toleration("spot", "Exists"),))
    groups = [{"fast": quota(2), "spot": quota(2)}]
    return ClusterResources(
        nodes=[
            node("f", labels={"kind": "fast"}),
            node("s", labels={"kind": "spot"}, taints=(Taint("spot"),)),
        ],
        flavors={"fast": Flavor((("kind", "fast"),)), "spot": spot},
        queues={
            "q": Queue(groups, "all", preemption=Preemption(*LOWER), **policy),
            "lender": Queue([{"fast": quota(1)}], "all"),
        },
    )


@pytest.mark.parametrize(
    ("policy", "size", "flavor", "first"),
    [
        ({}, 1, "fast", 2),
        ({"when_can_borrow": "TryNextFlavor"}, 1, "spot", 2),
        ({}, 2, "spot", 2),
        ({"when_can_preempt": "MayStopSearch"}, 2, "fast", 2),
    ],
)
def test_fungibility(policy, size, flavor, first):
    world = Sharing(flavored(**policy)).start("first", 2, queue="q")
    world.start("second", size, queue="q", priority=1)
    assert world.grant("second").flavors == {"worker": (flavor,)}
    assert set(world.claims["second"].nodes.values()) == {flavor[0]}
    assert world.evictions["first"] == ("when_can_preempt" in policy)
    assert world.sizes["first"] == first


def test_a_flavor_is_passed_over_for_a_selector_a_taint_or_full_nodes():
    cluster = flavored()
    tainted = replace(cluster, flavors=cluster.flavors | {"fast": Flavor(taints=(Taint("x"),))})
    full = replace(cluster, nodes=[replace(cluster.nodes[0], used=amounts(4)), cluster.nodes[1]])
    for each, needs in (cluster, Constraints((("kind", "spot"),))), (tainted, None), (full, None):
        world = Sharing(each).start("job", queue="q", needs=needs)
        assert world.grant("job").flavors == {"worker": ("spot",)}


def test_pods_are_counted_by_queues_and_by_nodes():
    counted = nodes(1, queues={"q": Queue([{"": {"pods": Quota(Decimal(3))}}])})
    small = ClusterResources(nodes=[Node("n", {GPU: Decimal(8), "pods": Decimal(3)})])
    for cluster in counted, small:
        assert Sharing(cluster).start("job", 4, least=1, queue="q").sizes == {"job": 3}


def test_starts_are_estimated_from_progress_and_time_limits():
    world = Sharing(machine()).start("a", 2).start("b", 2, time_limit=500)
    world.change("a", progress=JobProgress(2, 800, 1000))
    world.start("c", 2, time_limit=1000).start("d", 2).start("e", 4)
    starts = estimate_starts(list(world.claims.values()), world.cluster, world.settings, world.now)
    assert starts == {"c": world.now + 100, "d": world.now + 500}
