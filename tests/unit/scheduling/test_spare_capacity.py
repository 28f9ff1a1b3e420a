"""Spares hold capacity, no job waits for them, and preemption takes them first."""

from dataclasses import replace

import pytest
from sharing import Sharing, machine, nodes, queue

from paceline.api.manifest import RunPolicy
from paceline.api.plan import Plan, RolePlan
from paceline.api.status import Grant
from paceline.backends.kubernetes.admission import workloads
from paceline.scheduling.admission.external import KueueAnswer, grant_from_kueue


@pytest.mark.parametrize("cluster", [machine(), nodes(1)])
def test_a_spare_holds_its_capacity_against_an_equal_job(cluster):
    world = Sharing(cluster).start("job", 2, spares=1).start("equal", 2)
    assert world.sizes == {"job": 3, "equal": 0}


def test_a_job_starts_without_its_spares_and_gets_them_later():
    world = Sharing(machine()).start("other", 2).start("job", 2, spares=2, priority=9)
    assert (world.sizes, world.why("job")) == ({"other": 2, "job": 2}, ": ")
    assert world.finish("other").sizes == {"job": 4}


def test_every_waiting_job_is_served_before_any_spare():
    world = Sharing(machine()).add("job", 2, spares=2, priority=9).start("later", 2)
    assert world.sizes == {"job": 2, "later": 2}


def test_spares_count_against_the_quota():
    world = Sharing(machine(8, queues={"q": queue(3)})).start("job", 2, spares=2, queue="q")
    assert world.sizes == {"job": 3}


def test_preemption_takes_spares_before_any_job_shrinks():
    world = Sharing(machine(7)).start("elastic", 4, least=1).start("job", 2, spares=1, priority=1)
    assert world.add("u", priority=2).step().why("job") == ": "
    assert world.settle().sizes == {"elastic": 4, "job": 2, "u": 1}
    assert world.finish("u").sizes == {"elastic": 4, "job": 3}
    assert world.start("v", 2, priority=2).sizes == {"elastic": 3, "job": 2, "v": 2}


def test_spares_go_before_what_the_autoscaler_added():
    world = Sharing(machine(6), max_load=1, autoscaler="edl").start("job", 2, spares=1)
    assert world.start("auto", 6, 1, autoscale=True).sizes == {"job": 3, "auto": 3}
    assert world.start("u", priority=1).sizes == {"job": 2, "auto": 3, "u": 1}
    assert world.finish("u").sizes == {"job": 3, "auto": 3}


def test_a_promoted_spare_is_a_member_for_preemption():
    world = Sharing(machine(3)).start("job", 2, spares=1)
    role = replace(world.claims["job"].roles["worker"], moved={0: 2, 2: 0})
    world.change("job", roles={"worker": role}).start("u", priority=1)
    assert world.grant("job").slots() == {("worker", 1), ("worker", 2)}
    assert world.grant("u").devices == {"worker-0": ("0",)}


def test_kueue_may_admit_a_job_without_its_spares():
    roles = {"master": RolePlan(1, 1, spares=1), "worker": RolePlan(2, 2, spares=2)}
    assert workloads.sizes(Plan(roles, RunPolicy())) == [
        {"name": "master", "count": 1},
        {"name": "worker", "count": 4, "minCount": 2},
    ]
    for count in (2, 3, 4):
        grant = grant_from_kueue(roles, Grant(), KueueAnswer(counts={"master": 1, "worker": count}))
        assert (grant.sizes["worker"], grant.shortfall) == (count, "")
