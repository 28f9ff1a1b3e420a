"""Random sites and jobs. `Sharing.check` holds each pass to quotas, capacity and devices."""

import os
import random
from dataclasses import replace

import pytest
from sharing import Sharing, amounts, host, machine, node, quota

from paceline.api.plan import RolePlan
from paceline.scheduling.model import (
    ClusterResources,
    Cohort,
    Constraints,
    Flavor,
    JobProgress,
    Preemption,
    Queue,
    Taint,
    Toleration,
)

SEEDS = range(int(os.environ.get("PACELINE_TEST_SEEDS", 60)))
KINDS = {"x": Flavor((("kind", "x"),)), "y": Flavor((("kind", "y"),))}


def any_queue(dice, flavors):
    pick = dice.choice
    limits = [None, None, 0, 1, 3]
    return Queue(
        [{name: quota(dice.randrange(7), pick(limits), pick(limits)) for name in flavors}],
        cohort=pick(["", "left", "left", "right"]),
        strict=dice.random() < 0.25,
        preemption=Preemption(
            pick(["Never", "LowerPriority", "LowerOrNewerEqualPriority"]),
            pick(["Never", "LowerPriority", "Any", "Any"]),
            pick(["Never", "LowerPriority"]),
        ),
        when_can_borrow=pick(["MayStopSearch", "TryNextFlavor"]),
        when_can_preempt=pick(["MayStopSearch", "TryNextFlavor"]),
    )


def any_site(dice):
    cluster = machine(dice.choice([4, 8]), dice.choice([0, 10]))
    if dice.random() < 0.7:
        cluster = ClusterResources(
            nodes=[
                dice.choice([node, host])(
                    f"n{n}",
                    dice.choice([2, 4, 4]),
                    8,
                    labels={"kind": dice.choice("xy")},
                    taints=dice.choice([(), (), (), (Taint("spot"),)]),
                )
                for n in range(dice.randint(1, 4))
            ]
        )
    flavors = dice.choice([[""], list(KINDS)])
    queues = {name: any_queue(dice, flavors) for name in "abc"[: dice.randrange(4)]}
    cohorts = dice.choice([{}, {"left": Cohort("top"), "right": Cohort("top")}])
    kinds = dict.fromkeys(KINDS, Flavor()) if cluster.ignores_unlisted else KINDS
    return replace(cluster, queues=queues, flavors=kinds, cohorts=cohorts)


def add_any_job(world, dice, name):
    least, pick = dice.randint(1, 3), dice.choice
    size = least + pick([0, 0, 1, 4])
    roles = {"worker": RolePlan(size, least, resources=amounts(pick([1, 1, 2]), pick([0, 1, 2])))}
    if dice.random() < 0.25:
        roles["ps"] = RolePlan(pick([1, 2]), 1, resources=amounts(pick([0, 1]), 2))
    tolerant = Constraints(tolerations=(Toleration(operator="Exists"),))
    selective = Constraints((("kind", "x"),))
    some = {each.name: each.devices[1:4] for each in world.cluster.nodes if each.devices}
    world.add(
        name,
        roles=roles,
        priority=dice.randrange(3),
        queue=pick([*world.cluster.queues, *world.cluster.queues, ""]),
        autoscale=dice.random() < 0.3,
        needs=None if world.cluster.ignores_unlisted else pick([None, tolerant, selective]),
        visible_devices=pick([{}, {}, some]),
        avoid=frozenset(pick([(), (), ("n0",)])),
    )


def busy_world(seed):
    dice = random.Random(seed)
    world = Sharing(any_site(dice), autoscaler=dice.choice(["learning", "edl"]))
    for n in range(24):
        name = dice.choice([*world.claims, None])
        event = dice.choice(["add", "add", "add", "end", "toggle", "priority", "wait", "pace"])
        if event == "add" or name is None:
            add_any_job(world, dice, f"j{n}")
        elif event == "end":
            del world.claims[name]
        elif event == "toggle":
            world.change(name, active=not world.claims[name].active)
        elif event == "priority":
            world.change(name, priority=dice.randrange(3))
        elif event == "pace":
            world.change(
                name, progress=JobProgress(dice.uniform(1, 9), 10, dice.choice([None, 100000]))
            )
        world.now += dice.choice([20, 700]) if event == "wait" else 0
        world.step()
        for each in world.claims:
            if dice.random() < 0.5:
                world.let_go(each)
    return world


@pytest.mark.parametrize("seed", SEEDS)
def test_limits_hold_evictions_end_and_every_job_that_fits_runs_in_the_end(seed):
    world = busy_world(seed)
    for _ in range(8):
        world.wait(1000)
    sizes, evictions = world.sizes, world.evictions.total()
    assert (world.wait(20).wait(20).sizes, world.evictions.total()) == (sizes, evictions)
    while running := [name for name, size in world.sizes.items() if size]:
        world.finish(running[0])
    for name, claim in world.claims.items():
        if claim.active:
            assert claim.grant.reason == "NeverFits", world.why(name)
