from collections import Counter
from dataclasses import replace

import pytest
from sharing import Sharing, amounts, machine, node, nodes, queue

from paceline.scheduling.model import ClusterResources, JobProgress, UnmanagedPod

TOTAL = 10**6


def train(world, speeds, minutes=20, left=None):
    """Each job reports its speed at the size and on the nodes that it has. Returns the sizes."""
    seen = [world.sizes]
    for _ in range(3 * minutes):
        for name, speed in speeds.items():
            claim = world.claims[name]
            rate = speed(len(claim.alive), len(set(claim.nodes.values())))
            world.change(
                name, progress=JobProgress(rate, TOTAL - (left or {}).get(name, TOTAL), TOTAL)
            )
        if world.wait(20).sizes != seen[-1]:
            seen.append(world.sizes)
    return seen


def linear(size, spanned):
    return size


@pytest.mark.parametrize("autoscaler", ["learning", "edl"])
@pytest.mark.parametrize(
    ("cluster", "load", "size"),
    [(machine(8), 0.97, 8), (machine(8), 0.5, 4), (nodes(25), 0.97, 97)],
)
def test_idle_capacity_is_filled_up_to_the_maximum_load(cluster, load, size, autoscaler):
    world = Sharing(cluster, max_load=load, autoscaler=autoscaler)
    assert world.start("job", 100, least=1, autoscale=True).sizes == {"job": size}


@pytest.mark.parametrize("autoscaler", ["learning", "edl"])
def test_an_equal_newcomer_gets_room_which_comes_back_afterwards(autoscaler):
    world = Sharing(machine(8), autoscaler=autoscaler).start("job", 8, least=2, autoscale=True)
    assert world.start("rigid", 5).sizes == {"job": 3, "rigid": 5}
    assert world.finish("rigid").wait(60).sizes == {"job": 8}


def test_other_peoples_pending_pods_get_room():
    world = Sharing(nodes(2)).start("job", 8, least=2, autoscale=True)
    world.cluster = replace(world.cluster, unmanaged_pods=[UnmanagedPod(amounts(3))])
    assert world.wait(60).sizes == {"job": 5}


@pytest.mark.parametrize("autoscaler", ["learning", "edl"])
def test_a_service_that_takes_the_load_above_the_maximum_shrinks_a_job(autoscaler):
    world = Sharing(nodes(1, gpus=8), max_load=0.75, autoscaler=autoscaler)
    assert world.start("job", 8, least=1, autoscale=True).sizes == {"job": 6}
    world.cluster = ClusterResources(nodes=[node("n0", gpus=8, used=amounts(2))])
    assert world.wait(60).sizes == {"job": 4}


def test_autoscaling_keeps_to_the_quota():
    world = Sharing(machine(8, queues={"q": queue(3)}))
    assert world.start("job", 8, least=1, autoscale=True, queue="q").sizes == {"job": 3}


def test_edls_rule_fulfils_all_alike_and_then_rests():
    world = Sharing(machine(18), autoscaler="edl", max_load=1)
    world.start("small", 10, least=2, autoscale=True).start("large", 20, least=4, autoscale=True)
    assert train(world, {})[1:] in ([], [{"small": 6, "large": 12}])
    assert world.sizes == {"small": 6, "large": 12}


def test_replicas_that_do_not_help_are_taken_back_for_good():
    world = Sharing(machine(16)).start("job", 16, least=1, autoscale=True)
    seen = train(world, {"job": lambda size, _: min(size, 4)}, minutes=60)
    assert world.sizes == {"job": 4}
    assert len(seen) <= 7


def test_the_job_that_scales_gets_what_the_other_cannot_use():
    world = Sharing(machine(16), max_load=1)
    world.start("flat", 16, least=1, autoscale=True).start("steep", 16, least=1, autoscale=True)
    seen = train(world, {"flat": lambda size, _: min(size, 2), "steep": linear})
    assert world.sizes["steep"] >= 13
    assert len(seen) <= 7


def test_the_job_that_is_nearer_its_end_gets_more():
    world = Sharing(machine(16), max_load=1)
    world.start("long", 16, least=1, autoscale=True).start("short", 16, least=1, autoscale=True)
    train(world, {"long": linear, "short": linear}, left={"short": 20_000})
    assert world.sizes["short"] >= 2 * world.sizes["long"]


def test_with_no_totals_the_younger_job_gets_more():
    world = Sharing(machine(16), max_load=1).start("old", 16, least=1, autoscale=True).wait(36000)
    world.start("young", 16, least=1, autoscale=True).wait(200).wait(60)
    assert world.sizes["young"] >= 2 * world.sizes["old"]


def test_a_small_gain_is_worth_a_resize_only_once_sizes_have_lasted():
    world = Sharing(machine(16), max_load=1).start("rigid", 1)
    train(world.start("job", 16, least=1, autoscale=True), {"job": linear}, minutes=3)
    assert train(world.finish("rigid"), {"job": linear}, minutes=3) == [{"job": 15}]
    assert train(world, {"job": linear}, minutes=20) == [{"job": 15}, {"job": 16}]


def test_a_job_that_slows_down_is_taken_to_be_slower_at_every_size():
    world = Sharing(machine(8)).start("job", 8, least=1, autoscale=True)
    train(world, {"job": linear}, minutes=3)
    assert train(world, {"job": lambda size, _: size / 4}, minutes=3) == [{"job": 8}]
    expected = {"4": 1 / TOTAL, "8": 2 / TOTAL}
    assert world.grant("job").rates == pytest.approx(expected, rel=0.1)


def test_beside_a_rival_a_newcomer_grows_by_steps():
    world = Sharing(machine(32), max_load=1).start("old", 4, least=1, autoscale=True)
    seen = train(world.start("new", 32, least=1, autoscale=True), {"new": linear}, minutes=2)
    assert [sizes["new"] for sizes in seen] == [1, 4, 16, 28]


def test_a_job_is_not_resized_just_before_its_end():
    world = Sharing(machine(8)).start("rigid", 4).start("job", 8, least=1, autoscale=True)
    train(world, {"job": linear}, minutes=2, left={"job": 100})
    assert world.finish("rigid").wait(60).sizes == {"job": 4}


def test_a_job_that_is_slowed_by_a_second_node_ends_up_whole_on_one():
    cluster = ClusterResources(nodes=[node("shared", used=amounts(2)), node("b"), node("c")])
    world = Sharing(cluster, max_load=1).start("job", 10, least=1, autoscale=True)
    seen = train(world, {"job": lambda size, spanned: size if spanned == 1 else size / 4})
    assert list(Counter(world.claims["job"].nodes.values()).values()) == [4]
    assert len(seen) <= 5


def test_a_job_takes_over_the_rates_of_one_like_it_and_of_no_other():
    world = Sharing(machine(16)).start("first", 16, least=1, autoscale=True)
    speeds = {"first": linear}
    train(world, speeds, minutes=5)
    world.start("twin", 16, least=1, autoscale=True).start("other", 16, least=1, autoscale=True)
    known = {"1": 1 / TOTAL, **world.grant("first").rates}
    world.change("first", grant=replace(world.grant("first"), rates=known))
    train(world, {"twin": linear, "other": lambda size, _: 3 * size}, minutes=1)
    assert "16" in world.grant("twin").rates
    assert "16" not in world.grant("other").rates


def test_a_trial_of_a_smaller_size_waits_for_a_job_that_is_slow_to_start():
    world = Sharing(machine(8)).start("job", 8, least=1, autoscale=True)
    assert world.change("job", progress=JobProgress(8, 0, TOTAL)).wait(20).sizes == {"job": 4}
    assert train(world, {"job": lambda *_: 0}, minutes=5) == [{"job": 4}]
    assert train(world, {"job": linear}, minutes=2)[-1] == {"job": 8}


def test_a_job_with_slow_steps_grows_with_care_and_is_looked_at_again_soon():
    world = Sharing(machine(16), max_load=1).start("old", 16, least=1, autoscale=True)
    train(world, {"old": linear}, minutes=6)
    assert world.start("new", 16, least=1, autoscale=True).sizes["new"] == 1
    assert world.wait(20).sizes["new"] == 4
    assert world.wait(20).result.wake <= world.now + 15
    assert world.wait(180).sizes["new"] > 4  # it may never report
    assert world.wait(80).result.wake > world.now + 15


def test_noise_in_the_rates_moves_nothing():
    world = Sharing(nodes(4), max_load=1)
    world.start("a", 16, least=1, autoscale=True).start("b", 16, least=1, autoscale=True)

    def noisy(sign):
        return lambda size, _: size**0.8 * (1 + sign * 0.08 * (-1) ** (world.now // 20))

    train(world, {"a": noisy(1), "b": noisy(-1)}, minutes=40)
    assert len(train(world, {"a": noisy(1), "b": noisy(-1)}, minutes=30)) == 1
