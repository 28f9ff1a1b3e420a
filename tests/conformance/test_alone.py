"""Roles that restart alone, and jobs that do not wait for everybody. Actors play the framework."""

import copy
import json
import signal

import pytest

from harness import ACTOR, manifest, until

LISTEN = """import socket
config = json.loads(env["TF_CONFIG"])
host, port = config["cluster"][config["task"]["type"]][config["task"]["index"]].split(":")
server = socket.create_server(("", int(port)))"""
CALL = """for address in config["cluster"]["worker"]:
    socket.create_connection(tuple(address.split(":"))).close()
note("called")"""


def with_server(**options):
    job = manifest(framework="tensorflow", **{"command": [*ACTOR, LISTEN]} | options)
    roles = job["spec"]["roles"]
    roles |= {name: copy.deepcopy(roles["worker"]) | {"replicas": 1} for name in ("chief", "ps")}
    return job


def started(user, count):
    """The latest actor of each replica, once there have been `count` starts."""
    until(lambda: len(user.events()) >= count, lambda: user.status()["message"])
    return {f"{a['env']['PACELINE_ROLE']}-{a['rank']}": a for a in user.events()}


def test_a_worker_comes_back_at_its_address_until_the_budget_is_spent(user):
    user.apply(with_server(replicas=2, policy={"backoffLimit": 2}))
    first = started(user, 4)
    user.host.kill(first["worker-0"]["pid"])
    started(user, 5)
    user.host.kill(first["worker-1"]["supervisor"])
    now = started(user, 6)
    assert [name for name in sorted(now) if now[name] != first[name]] == ["worker-0", "worker-1"]
    user.tell(first["chief-0"], CALL)
    until(lambda: user.events("called"), user.status)
    until(lambda: user.status()["roles"]["worker"]["active"] == 2, user.status, pause=user.pause)
    status = user.reaches("Running", reason="Running")
    assert (status["round"], status["counts"]["failures"]) == (1, 2)
    assert status["roles"]["worker"] == {"desired": 2, "active": 2, "succeeded": 0, "failed": 2}
    user.tell(now["worker-1"], "sys.exit(7)")
    status = user.reaches("Failed", reason="BackoffLimitExceeded")
    assert (status["exitCode"], status["counts"]["failures"]) == (7, 3)
    assert "worker-1" in status["message"]


@pytest.mark.once("local")
def test_a_job_with_no_worker_left_does_not_say_running_and_a_server_restarts_all(user):
    job = with_server()
    gate = {"name": "gate", "command": ["sh", "-c", "while [ -e shut ]; do sleep 0.05; done"]}
    job["spec"]["roles"]["worker"]["template"] = {"spec": {"initContainers": [gate]}}
    user.apply(job)
    first = started(user, 3)
    shut = user.write("shut", "")
    user.host.kill(first["worker-0"]["supervisor"], signal.SIGTERM)
    status = user.says("its container gate is running")
    assert (status["phase"], status["counts"]["disruptions"]) == ("Restarting", 1)
    assert user.host.alive(first["chief-0"]["pid"])
    shut.unlink()
    started(user, 4)
    user.reaches("Running", round=1)
    user.host.kill(first["ps-0"]["pid"])
    user.ranks(2, 3)
    assert user.status()["incident"]["role"] == "ps"


@pytest.mark.local
def test_a_new_controller_finds_a_later_turn_and_a_death_in_its_absence(owner):
    owner.apply(with_server(replicas=2))
    first = started(owner, 4)
    owner.host.kill(first["worker-0"]["pid"])
    second = started(owner, 5)
    controller = owner.controller_pid()
    owner.host.kill(controller)
    until(lambda: not owner.host.alive(controller))
    owner.host.kill(first["worker-1"]["pid"])
    owner("get")
    assert started(owner, 6)["worker-0"] == second["worker-0"]
    status = owner.reaches("Running", reason="Running", round=1)
    assert status["counts"]["failures"] == 2 and owner.host.alive(second["worker-0"]["pid"])


@pytest.mark.cluster
def test_an_unwrapped_worker_comes_back_alone_in_a_new_pod(user):
    # With no entrypoint in the image, the arguments are the command.
    stoppable = f"{LISTEN}\non_term(sys.exit)"  # a container's first process needs a handler
    pod = {"spec": {"containers": [{"name": "main", "args": [*ACTOR, stoppable]}]}}
    user.apply(with_server(command=None, template=pod))
    first = started(user, 3)
    user.tell(first["worker-0"], "sys.exit(7)")
    now = started(user, 4)
    configs = [json.loads(each["env"]["TF_CONFIG"])["cluster"] for each in now.values()]
    assert configs == configs[:1] * 3 and now["chief-0"] == first["chief-0"]
    user.reaches("Running", reason="Running", round=1)
    user.tell(now["chief-0"], "sys.exit()")
    assert user.reaches("Succeeded")["counts"]["failures"] == 1


@pytest.mark.once("local")
def test_under_the_leader_policy_the_rest_may_end_in_their_own_time_or_are_stopped(user):
    job = manifest(replicas=3, spec={"successPolicy": "Leader"}, policy={"gracePeriodSeconds": 600})
    user.apply(job)
    leader, failing, endless = user.ranks(1, 3)
    user.tell(leader, "sys.exit()")
    user.reaches("Running", reason="Finishing")
    user.tell(failing, "note('saved'); sys.exit(1)")
    until(lambda: not user.host.alive(failing["pid"]))
    assert user.events("saved") and user.host.alive(endless["pid"])
    job["spec"]["runPolicy"]["gracePeriodSeconds"] = 1
    user.apply(job)
    status = user.reaches("Succeeded", message="worker-0 exited with code 0")
    assert status["counts"]["failures"] == 0 and not user.host.alive(endless["pid"])
