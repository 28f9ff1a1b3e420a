"""Recovery in place, with real supervisors. Actors speak for the ranks of `paceline.train`."""

import signal

import pytest
from member_actors import MEMBER, joiner, start, told

from harness import ACTOR, manifest, until


@pytest.mark.parametrize(
    "command",
    [MEMBER, ["sh", "-c", 'torchrun --nproc-per-node 2 "$@"', "sh", *MEMBER[1:]]],
    ids=["python", "shell"],
)
def test_only_the_killed_rank_is_replaced_until_the_retries_are_used_up(user, command):
    first, second = start(user, 2, command=command, processes=2, policy={"backoffLimit": 1})
    assert first["env"]["PACELINE_IN_PLACE"] == "1" and "PACELINE_JOIN" not in first["env"]
    user.host.kill(first["pid"])
    told(user, second, version=1, size=2, members=[1], given=1, enough=False)
    new = joiner(user, 3)
    names = "PACELINE_JOIN", "RANK", "WORLD_SIZE", "PACELINE_ROUND"
    assert [new["env"][name] for name in names] == ["1", "0", "2", "1"]
    told(user, new, version=1, members=[1], given=None)
    for each in (new, second):
        told(user, each, version=2, members=[0, 1], given=each["rank"], enough=True)
    status = user.reaches("Running", reason="Running", round=1)
    assert status["counts"] == {"failures": 1, "disruptions": 0, "resizes": 0}
    assert (status["incident"]["rank"], status["incident"]["inPlace"]) == (0, True)
    assert "kept the other ranks running" in user("why", "job").stdout
    user.host.kill(new["pid"])
    assert user.reaches("Failed", reason="BackoffLimitExceeded")["counts"]["failures"] == 2
    assert [each["rank"] for each in user.events("saved")] == [1]


def test_a_job_grows_loses_its_first_replica_and_shrinks_in_one_round(user):
    first, second = start(user, 2, replicas=2, minReplicas=1, maxReplicas=3)
    user("scale", "job", "--replicas", 3)
    third = joiner(user, 3)
    assert (third["env"]["RANK"], third["env"]["WORLD_SIZE"]) == ("2", "3")
    told(user, third, version=0, size=2, members=[0, 1], given=None)
    told(user, first, version=1, size=3, members=[0, 1, 2])
    told(user, third, version=1, given=2)
    user.host.kill(first["supervisor"], signal.SIGTERM)
    told(user, first, version=2, leaving=[0], given=None, ending=False)
    told(user, second, version=2, size=3, members=[1, 2], enough=True)
    new = joiner(user, 4)
    told(user, new, version=3, members=[0, 1, 2], leaving=[], given=0)
    user("scale", "job", "--replicas", 2)
    told(user, third, version=4, size=2, members=[0, 1], leaving=[2], ending=False)
    user.reaches("Running", reason="Running", replicas=2)
    status = user.finish()
    assert status["counts"] == {"failures": 0, "disruptions": 1, "resizes": 2}
    assert (status["round"], len(user.events())) == (1, 4)


@pytest.mark.once("local")
def test_a_fallback_is_explained_and_uses_no_second_retry(user):
    user.write("slow", "")
    user.start("run", "-f", user.file([manifest(command=MEMBER, replicas=2)]))
    until(user.names)
    first, second = user.ranks(1, 2)
    user.reaches("Running", reason="Running")
    user.host.kill(second["pid"])
    slow = joiner(user, 3)
    user.says("the other ranks are paused; waiting for rank 1 (worker-1)")
    user.tell(first, "say(fallback='a gather needs rank 1')")
    status = user.reaches("Running", round=2)
    assert status["counts"] == {"failures": 1, "disruptions": 0, "resizes": 0}
    assert status["incident"]["fallback"] == "a gather needs rank 1"
    assert user.events("saved", order=first["order"]) and not user.host.alive(slow["pid"])
    assert "could not continue in place: a gather needs rank 1" in user("why", "job").stdout
    until(lambda: "round 1 could not continue in place: a gather needs" in user.printed())
    assert "SIGKILL; the other ranks keep running (failure 1" in user.printed()


@pytest.mark.once("local")
def test_only_a_frozen_rank_is_killed_and_a_new_rank_does_not_delay_the_end(user):
    spec = {"monitor": {"hangTimeoutSeconds": 2}}
    options = {"processes": 2, "maxReplicas": 2, "policy": {"gracePeriodSeconds": 600}}
    first, second = start(user, 2, spec=spec, **options)
    user.host.kill(second["pid"], signal.SIGSTOP)
    told(user, first, version=1, members=[0])
    user.apply(manifest(command=MEMBER, **options))
    told(user, first, version=2, members=[0, 1])
    incident = user.status()["incident"]
    assert (incident["reason"], incident["rank"], incident["inPlace"]) == ("Hang", 1, True)
    assert not user.host.alive(second["pid"])
    user.write("slow", "")
    user("scale", "job", "--replicas", 2)
    joiner(user, 5)
    for each in (first, joiner(user, 3)):
        user.tell(each, "sys.exit()")
    assert user.reaches("Succeeded", round=1)["counts"]["resizes"] == 0


@pytest.mark.once("local")
@pytest.mark.parametrize(("flag", "value"), [("--no-in-place", None), ("--in-place", "nccl")])
def test_the_flags_of_run(user, flag, value):
    user("run", "-d", "--name", "job", flag, *ACTOR[1:])
    assert user.ranks(1, 1)[0]["env"].get("PACELINE_IN_PLACE") == value
