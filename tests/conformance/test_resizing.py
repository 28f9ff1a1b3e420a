import signal

import pytest

from harness import ACTOR, manifest, until


def layout(actors):
    return [
        (a["rank"], int(a["env"]["WORLD_SIZE"]), int(a["env"]["PACELINE_INDEX"])) for a in actors
    ]


@pytest.mark.once("local")
def test_each_resize_is_one_round_and_sizes_out_of_range_are_refused(user):
    user.apply(manifest(replicas=4, minReplicas=3, maxReplicas=6, policy={"backoffLimit": 0}))
    user.ranks(1, 4)
    for size in (2, 7, 0):
        assert "3 to 6" in user("scale", "job", "--replicas", size, code=2).stderr
    for round_, size in [(2, 3), (3, 6)]:
        user("scale", "job", "--replicas", size)
        assert layout(user.ranks(round_, size)) == [(rank, size, rank) for rank in range(size)]
    status = user.finish()
    assert (status["round"], status["counts"]) == (
        3,
        {"failures": 0, "disruptions": 0, "resizes": 2},
    )


def gated(name):
    """An init container that holds replica 1 back until a file exists."""
    line = f'[ "$PACELINE_INDEX" != 1 ] || until [ -e {name} ]; do sleep 0.05; done'
    return {"spec": {"initContainers": [{"name": "gate", "command": ["sh", "-c", line]}]}}


def test_training_goes_on_until_a_newcomer_is_ready(user):
    user.apply(manifest(maxReplicas=2, template=gated("open")))
    (first,) = user.ranks(1, 1)
    user("scale", "job", "--replicas", 2)
    assert user.says("its container gate is running")["phase"] == "Running"
    assert user.host.alive(first["pid"])
    user.write("open", "")
    assert layout(user.ranks(2, 2)) == [(0, 2, 0), (1, 2, 1)]


@pytest.mark.once("local")
def test_a_slow_starter_costs_no_retry_and_the_job_does_not_claim_to_run(user):
    user.apply(
        manifest(replicas=2, minReplicas=1, template=gated("open"), policy={"backoffLimit": 0})
    )
    assert user.says("worker-1: its container gate")["phase"] == "Starting"
    assert user.events() == []
    user.write("open", "")
    user.ranks(1, 2)
    assert user.finish()["round"] == 1


def test_a_newcomer_that_cannot_start_leaves_a_healthy_job_alone(user):
    broken = {
        "spec": {
            "initContainers": [{"name": "check", "command": ["sh", "-c", "exit $PACELINE_INDEX"]}]
        }
    }
    user.apply(manifest(maxReplicas=2, template=broken, policy={"backoffLimit": 0}))
    user.ranks(1, 1)
    user("scale", "job", "--replicas", 2)
    user.says("init container check of worker-1 exited with code 1")
    assert user.finish()["round"] == 1


def test_losing_the_first_replica_the_rest_go_on_at_once_and_then_grow_back(user):
    user.apply(manifest(replicas=3, minReplicas=1))
    user.host.kill(user.ranks(1, 3)[0]["supervisor"])
    assert layout(user.ranks(3, 3)) == [(0, 3, 0), (1, 3, 1), (2, 3, 2)]
    assert user.finish()["counts"] == {"failures": 1, "disruptions": 0, "resizes": 1}
    # Round 2 may end before its ranks have said anything, but whatever they said is of size 2.
    assert set(layout(user.events(round=2))) <= {(0, 2, 1), (1, 2, 2)}


@pytest.mark.once("local")
def test_a_member_can_leave_without_closing_the_group(user):
    user.write("open", "")
    user.apply(manifest(replicas=2, minReplicas=1, template=gated("open")))
    leaver = user.ranks(1, 2)[1]
    (user.folder / "open").unlink()
    user.host.kill(leaver["supervisor"], signal.SIGINT)
    assert layout(user.ranks(2, 1)) == [(0, 1, 0)]
    user.write("open", "")
    user.ranks(3, 2)
    assert user.finish()["counts"] == {"failures": 0, "disruptions": 1, "resizes": 1}


@pytest.mark.once("local")
def test_below_its_minimum_a_job_waits_and_says_for_what(user):
    user.write("open", "")
    user.apply(manifest(replicas=2, template=gated("open")))
    leaver = user.ranks(1, 2)[1]
    (user.folder / "open").unlink()
    user.host.kill(leaver["supervisor"], signal.SIGTERM)
    user.says("worker-1: its container gate")
    status = user.status()
    assert (status["phase"], status["round"], status["roles"]["worker"]["active"]) == (
        "Restarting",
        1,
        0,
    )
    user.write("open", "")
    assert layout(user.ranks(2, 2)) == [(0, 2, 0), (1, 2, 1)]


def test_a_scale_request_lasts_until_replicas_next_changes(user):
    def sized(replicas, priority=0):
        return manifest(
            replicas=replicas, minReplicas=1, maxReplicas=4, spec={"priority": priority}
        )

    user.apply(sized(1))
    user("scale", "job", "--replicas", 3)
    assert user.apply(sized(1)).stdout == "job unchanged\n"
    assert user.apply(sized(1, priority=5)).stdout == "job configured\n"
    assert user.status()["roles"]["worker"]["desired"] == 3
    user.apply(sized(2))
    until(
        lambda: (
            user.status()["roles"]["worker"]
            == {"desired": 2, "active": 2, "succeeded": 0, "failed": 0}
        )
    )


def test_autoscale_takes_the_size_out_of_the_users_hands(user):
    user.apply(manifest(maxReplicas=2, spec={"autoscale": True}))
    user.ranks(1, 2)
    assert "autoscale" in user("scale", "job", "--replicas", 1, code=2).stderr


@pytest.mark.once("local")
def test_ranks_are_dense_across_roles_with_the_master_first(user):
    job = manifest(replicas=2, processes=2)
    job["spec"]["roles"]["master"] = {"command": ACTOR}
    user.apply(job)
    actors = user.ranks(1, 5)
    assert [(a["rank"], a["env"]["PACELINE_ROLE"], a["env"]["LOCAL_RANK"]) for a in actors] == [
        (0, "master", "0"),
        (1, "worker", "0"),
        (2, "worker", "1"),
        (3, "worker", "0"),
        (4, "worker", "1"),
    ]
    assert {actor["env"]["WORLD_SIZE"] for actor in actors} == {"5"}
