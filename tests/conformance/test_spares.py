"""Spares, with real supervisors. Actors speak for the ranks of `paceline.train`."""

import signal

import pytest
from member_actors import MEMBER, joiner, start, told

from harness import ACTOR, manifest, until


def spares(user):
    return user.status()["roles"]["worker"]["spares"]


def test_a_warm_spare_takes_a_lost_replicas_place_and_can_be_removed_by_name(user):
    user.apply(manifest(replicas=2, minReplicas=1, spares=1))
    first = user.ranks(1, 2)[0]
    user.says("1 of 1 spare ready")
    assert "2/2+1" in user("get").stdout
    spare = user.supervisor_pid("worker", 2)
    user.host.kill(first["supervisor"])
    promoted, _ = user.ranks(2, 2)
    assert (promoted["supervisor"], promoted["env"]["PACELINE_INDEX"]) == (spare, "0")
    until(lambda: spares(user) == {"desired": 1, "ready": 1, "hot": 0, "indexes": "0"})
    assert "has worker-1, worker-2" in user("scale", "job", "--remove", "worker-0", code=2).stderr
    user("scale", "job", "--remove", "worker-2")
    until(lambda: [each["phase"] for each in user.requests().values()] == ["Succeeded"])
    assert not user.host.alive(spare)
    assert user.finish()["counts"] == {"failures": 1, "disruptions": 0, "resizes": 1}
    assert [event["round"] for event in user.events()] == [1, 1, 2, 2, 3]


@pytest.mark.once("local")
def test_run_takes_spares_and_warns_that_a_spare_replaces_no_single_rank(user):
    flags = "-d", "--name", "job", "--nproc-per-node", 2, "--spares"
    assert "--spares: " in user("run", *flags, 1001, *ACTOR[1:], code=2).stderr
    assert "use --nnodes, not --nproc-per-node" in user("run", *flags, 1, *ACTOR[1:]).stderr
    user.says("1 of 1 spare ready")


def hot_spare(user, count):
    """Returns the latest actor, once there have been `count` starts and a spare is hot."""
    actor = joiner(user, count)
    until(lambda: spares(user)["hot"], lambda: user.status()["message"])
    return actor


def numbers(actor):
    return [actor["env"][name] for name in ("PACELINE_JOIN", "RANK", "WORLD_SIZE")]


def test_the_version_that_drops_a_killed_rank_includes_the_hot_spare(user):
    # Both kills may hit one node, which the job would then leave, together with a spare there.
    options = {"policy": {"gracePeriodSeconds": 600}, "spec": {"monitor": {"nodeFailureLimit": 0}}}
    first, second = start(user, 2, replicas=2, spares=1, **options)[:2]
    spare = hot_spare(user, 3)
    assert numbers(spare) == ["spare", "1", "2"]
    told(user, spare, version=0, members=[0, 1], given=None)
    user.tell(spare, "print('step 900/1000 of the set-up'); note('printed')")
    until(lambda: user.events("printed"))
    user.tell(second, "say = lambda say=say, **it: say(**it | {'committed': commit}); commit = 0")
    until(lambda: not (user.folder / second["order"]).exists())
    user.host.kill(first["pid"])
    told(user, second, version=1, members=[0, 1], enough=True)
    told(user, spare, version=1, members=[0, 1], given=0)
    user.tell(spare, "print('promoted')")
    until(lambda: "promoted" in user("logs", "job", "--rank", 0).stdout)
    assert "[worker-2 spare] step 900/1000" in user("logs", "job").stdout
    assert "progress" not in user.status()
    assert len(user.events()) == 3, "no new spare starts before the survivors have committed"
    user.tell(second, "commit = 1; say()")
    following = hot_spare(user, 4)
    assert (numbers(following), spares(user)["indexes"]) == (["spare", "1", "2"], "0")
    user.host.kill(spare["pid"])
    told(user, following, version=2, members=[0, 1], given=0)
    incident = user.status()["incident"]
    assert (incident["rank"], incident["index"], incident["inPlace"]) == (0, 2, True)
    user.tell(second, "commit = 2; say()")
    hot_spare(user, 5)
    for each in (second, following):
        user.tell(each, "say(stage='done'); sys.exit()")
    assert user.reaches("Succeeded", round=1)["counts"]["failures"] == 2


def test_a_hot_spare_takes_all_ranks_of_a_replica_but_no_single_rank(user):
    actors = start(user, 4, replicas=2, processes=2, spares=1)
    pair = sorted([joiner(user, 5), hot_spare(user, 6)], key=lambda actor: actor["rank"])
    user.host.kill(actors[1]["pid"])
    told(user, actors[0], version=1, members=[0, 2, 3])
    assert numbers(joiner(user, 7)) == ["1", "1", "4"]
    told(user, actors[0], version=2, members=[0, 1, 2, 3])
    user.host.kill(actors[0]["supervisor"], signal.SIGTERM)
    told(user, actors[2], version=3, members=[2, 3], leaving=[0, 1])
    for rank, spare in enumerate(pair):
        told(user, spare, version=4, members=[0, 1, 2, 3], given=rank, leaving=[])
    hot_spare(user, 9)
    assert user.status()["round"] == 1


@pytest.mark.once("local")
def test_a_spare_that_cannot_take_its_rank_runs_again_as_a_joiner(user):
    first, second = start(user, 2, replicas=2, spares=1, policy={"backoffLimit": 1})[:2]
    spare = hot_spare(user, 3)
    user.host.kill(first["supervisor"])
    told(user, spare, version=1, given=0)
    user.tell(spare, "say(rerun='writer depends on the rank')")
    again = until(lambda: [e for e in user.events() if e["env"].get("PACELINE_JOIN") == "1"])[0]
    assert (numbers(again), again["supervisor"]) == (["1", "0", "2"], spare["supervisor"])
    told(user, second, version=3, members=[0, 1])
    assert user.reaches("Running", reason="Running", round=1)["counts"]["failures"] == 1
    assert "cannot take rank 0: writer depends on the rank" in user("logs", "job").stdout


@pytest.mark.once("local")
def test_a_spare_that_fails_stays_warm_and_never_harms_the_job(user):
    first, second = start(user, 2, replicas=2, spares=1, policy={"backoffLimit": 0})[:2]
    for count, how in enumerate(["1 / 0", "sys.exit()", "say(fallback='it overwrites a')"], 3):
        user.tell(hot_spare(user, count), how)
    status = user.says("1 of 1 spare ready (not hot: it overwrites a)")
    assert (status["round"], status["counts"]["failures"]) == (1, 0)
    user.host.kill(first["supervisor"], signal.SIGTERM)
    new = joiner(user, 6)
    assert numbers(new) == ["1", "0", "2"]
    told(user, second, version=2, members=[0, 1])


@pytest.mark.once("local")
def test_spares_follow_a_resize_and_a_restart(user):
    first = start(user, 2, replicas=2, maxReplicas=3, spares=1)[0]
    spare = hot_spare(user, 3)
    user("scale", "job", "--replicas", 3)
    told(user, first, version=1, members=[0, 1, 2])
    assert (numbers(joiner(user, 4)), joiner(user, 4)["supervisor"]) == (
        ["1", "2", "3"],
        spare["supervisor"],
    )
    assert numbers(hot_spare(user, 5)) == ["spare", "2", "3"]
    user("scale", "job", "--replicas", 2)
    assert numbers(spare := hot_spare(user, 6)) == ["spare", "1", "2"]
    user("restart", "job")
    assert numbers(hot_spare(user, 9)) == ["spare", "1", "2"]
    assert not user.host.alive(spare["pid"])
    user.apply(manifest(command=MEMBER, replicas=2, maxReplicas=3))
    user.reaches("Running", round=2, replicas=2)
