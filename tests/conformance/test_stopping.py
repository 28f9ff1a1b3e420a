"""Planned stops, signals, deadlines and clean-up."""

import json
import shlex
import time

import pytest

from harness import ACTOR, manifest, note_pid, until

WITH_CHILDREN = "spawn(); spawn(start_new_session=True, env={})"


def children(user):
    return [event["child"] for event in user.events("child")]


def test_sigterm_reaches_the_rank_alone_and_its_exit_0_does_not_finish_the_job(user):
    user.apply(manifest(command=[*ACTOR, f"{WITH_CHILDREN}; on_term(lambda: None)"]))
    (rank,) = user.ranks(1, 1)
    user("suspend", "job")
    until(lambda: user.events("term"))
    assert all(map(user.host.alive, children(user)))
    assert user.status()["reason"] == "Stopping"
    user.tell(rank, "sys.exit(0)")
    user("wait", "job", "--for", "Suspended")
    assert not any(map(user.host.alive, children(user)))
    assert user.pids() == []
    assert not (user.folder / "child-got-term").exists()
    user("resume", "job")
    user.ranks(2, 1)
    assert user.finish()["counts"] == {"failures": 0, "disruptions": 1, "resizes": 0}


@pytest.mark.once("local")
def test_after_the_grace_period_the_whole_tree_is_killed(user):
    job = manifest(
        command=[*ACTOR, f"{WITH_CHILDREN}; on_term(lambda: None)"],
        policy={"gracePeriodSeconds": 1},
    )
    user.apply(job)
    (rank,) = user.ranks(1, 1)
    old = children(user)
    user("restart", "job")
    user.ranks(2, 1)
    assert [event["round"] for event in user.events("term")] == [1]
    assert not any(map(user.host.alive, [rank["pid"], *old]))
    assert user.status()["counts"] == {"failures": 0, "disruptions": 1, "resizes": 0}


LIBRARY_HANDLERS = {
    "pytorch": "from paceline.train import sigterm; sigterm.install_handler()",
    "jax": "import ctypes; ctypes.CDLL(None).signal(signal.SIGTERM, 1)",  # as compiled code does
}


@pytest.mark.once("local")
@pytest.mark.parametrize("framework", LIBRARY_HANDLERS)
def test_after_a_failure_nothing_waits_for_the_handler_of_a_library(user, framework):
    command = [*ACTOR, LIBRARY_HANDLERS[framework]]
    policy = {"gracePeriodSeconds": 3600}
    job = manifest(framework=framework, processes=2, command=command, policy=policy)
    user.apply(job)
    survivor, victim = user.ranks(1, 2)
    began = time.monotonic()
    user.host.kill(victim["pid"])
    user.ranks(2, 2)
    assert time.monotonic() - began < 20
    assert not user.host.alive(survivor["pid"])


SAVES_SLOWLY = """
import os, pathlib, signal, sys, time

def save(*_):
    time.sleep(1.5)  # as in an upload, no file shows that it is saving
    pathlib.Path("ckpt").write_text("whole")
    sys.exit()

signal.signal(signal.SIGTERM, save)
if os.environ.get("RANK", os.environ.get("PROCESS_ID")) == "0":
    pathlib.Path("ready").touch()
    signal.pause()
while not os.path.exists("ready"):
    time.sleep(0.01)
sys.exit(3)
"""


@pytest.mark.once("local")
@pytest.mark.parametrize(
    ("framework", "command"),
    [
        ("pytorch", ["python", "train.py"]),
        ("pytorch", ["bash", "-o", "pipefail", "-c", "python train.py | tee -a log"]),
        ("jax", ["python", "train.py"]),
    ],
)
def test_after_a_failure_a_survivors_own_handler_finishes_its_save(user, framework, command):
    user.write("train.py", SAVES_SLOWLY)
    job = manifest(framework=framework, processes=2, command=command, policy={"backoffLimit": 0})
    user.run(job, code=3)
    assert (user.folder / "ckpt").read_text() == "whole"


@pytest.mark.once("local")
def test_no_descendant_outlives_a_job_that_succeeds(user):
    user.run(manifest(command=[*ACTOR, f"{WITH_CHILDREN}; sys.exit(0)"]))
    assert len(children(user)) == 2
    assert not any(map(user.host.alive, children(user)))


@pytest.mark.once("local")
def test_a_job_that_fails_leaves_nothing_running(user):
    user.apply(manifest(replicas=8, policy={"backoffLimit": 0, "cleanPodPolicy": "None"}))
    user.host.kill(user.ranks(1, 8)[5]["pid"])
    user.reaches("Failed")
    assert user.pids() == []


def test_a_job_created_suspended_runs_nothing_until_resumed(user):
    user.apply(manifest(policy={"suspend": True}))
    assert "startTime" not in user.reaches("Suspended", round=0)
    assert "resume" in user("restart", "job", code=2).stderr
    user.apply(manifest(policy={"suspend": False}))
    assert "startTime" in user.reaches("Running")


@pytest.mark.once("local")
def test_the_active_deadline_gives_the_grace_period_and_then_fails_the_job(user):
    user.apply(manifest(command=[*ACTOR, "on_term(lambda: sys.exit(0))"]))
    user.ranks(1, 1)
    user.apply(
        manifest(
            command=[*ACTOR, "on_term(lambda: sys.exit(0))"], policy={"activeDeadlineSeconds": 1}
        )
    )
    status = user.reaches("Failed")
    assert (status["reason"], status["counts"]["failures"]) == ("DeadlineExceeded", 0)
    assert user.events("term")


def test_a_missing_command_is_named_and_fails_the_job_at_its_start_deadline(user):
    user.apply(manifest(command=["no-such-trainer"]))
    assert user.says("no-such-trainer was not found")["phase"] == "Starting"
    user.apply(manifest(command=["no-such-trainer"], policy={"startDeadlineSeconds": 1}))
    status = user.reaches("Failed", reason="StartDeadlineExceeded")
    assert "no-such-trainer" in status["message"]


@pytest.mark.once("local")
def test_a_job_starts_once_its_missing_command_appears(user):
    user.apply(manifest(command=["./late"], policy={"backoffLimit": 0}))
    user.says("./late was not found")
    user.write("late", "#!/bin/sh\necho here\n").chmod(0o755)
    user.reaches("Succeeded")


def test_a_finished_job_is_deleted_after_its_time_to_live_but_run_shows_its_output(user):
    job = manifest(command=["echo", "last words"], policy={"ttlSecondsAfterFinished": 0})
    assert "last words" in user.run(job).stdout
    until(lambda: user.names() == [])


def test_a_finished_job_stays_finished(user):
    user.run(manifest(command=["true"], maxReplicas=2))
    for request in (["scale", "job", "--replicas", 2], ["suspend", "job"], ["restart", "job"]):
        assert "Succeeded" in user(*request, code=2).stderr
    assert "--replace" in user.apply(manifest(command=["true"], maxReplicas=2)).stderr
    assert json.loads(user("get", "job", "-o", "json").stdout)["status"]["round"] == 1


@pytest.mark.parametrize("policy", ["None", "Running", "All"])
def test_every_way_of_ending_obeys_the_clean_up_policy_and_keeps_the_logs(user, policy):
    def job(name, **more):
        command = [*ACTOR, "print('said by', job, rank)"]
        limits = {"cleanPodPolicy": policy, "backoffLimit": 0}
        return manifest(
            name, replicas=2, command=command, policy=limits | more.pop("policy", {}), **more
        )

    user.apply(job("success"), job("error", restartPolicy="Never"), job("retries"), job("deadline"))
    actors = {name: user.ranks(1, 2, name) for name in ("success", "error", "retries", "deadline")}
    user.finish("success")
    user.tell(actors["error"][1], "sys.exit(1)")
    user.tell(actors["retries"][1], "sys.exit(1)")
    user.apply(job("deadline", policy={"activeDeadlineSeconds": 1}))
    ended_alone = {"success": {0, 1}, "error": {1}, "retries": {1}, "deadline": set()}
    for name, pair in actors.items():
        user.reaches("Succeeded" if name == "success" else "Failed", name)
        kept = {"None": {0, 1}, "Running": ended_alone[name], "All": set()}[policy]
        until(lambda: not any(user.remains(pair[at]) for at in {0, 1} - kept), name)  # noqa: B023
        assert all(user.remains(pair[at]) for at in kept), name
        assert f"[rank 1] said by {name} 1" in user("logs", name).stdout
    assert user.pids() == []


@pytest.mark.parametrize("code", [0, 1])
def test_the_main_containers_exit_decides_and_sidecars_are_then_stopped(user, code):
    proxy = note_pid("proxy", "$$$$")
    containers = [
        {"name": "proxy", "command": ["sh", "-c", f"trap exit TERM; {proxy}; sleep 600 & wait"]},
        {
            "name": "main",
            "command": ["sh", "-c", f"until [ -s events ]; do sleep 0.02; done; exit {code}"],
        },
    ]
    user.run(
        manifest(
            command=None, template={"spec": {"containers": containers}}, restartPolicy="Never"
        ),
        code=code,
    )
    assert not user.host.alive(user.events("proxy")[0]["pid"])


@pytest.mark.once("local")
def test_a_sidecar_finishes_its_upload_after_the_job_has_failed(user):
    upload = "trap 'sleep 5.5; touch uploaded; exit' TERM; touch ready; sleep 600 & wait"
    containers = [
        {"name": "upload", "command": ["sh", "-c", upload]},
        {
            "name": "main",
            "command": ["sh", "-c", "until [ -e ready ]; do sleep 0.02; done; exit 3"],
        },
    ]
    template = {"spec": {"containers": containers}}
    user.run(manifest(command=None, template=template, restartPolicy="Never"), code=3)
    assert (user.folder / "uploaded").exists()


def test_two_names_of_the_greatest_length_run_side_by_side(user):
    names = ["j" * 62 + last for last in "ab"]
    user.apply(*(manifest(name, replicas=2) for name in names))
    envs = [actor["env"] for name in names for actor in user.ranks(1, 2, name)]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in envs}) == 2


@pytest.mark.once("local")
def test_a_trainer_behind_shells_and_a_pipe_gets_its_signal_and_its_grace(user):
    user.write(
        "inner.sh", f"{shlex.join([*ACTOR, 'on_term(lambda: None)'])} | tee said; touch next"
    )
    user.apply(manifest(command=["sh", "-c", "cd . && bash inner.sh; touch next"]))
    (rank,) = user.ranks(1, 1)
    user("suspend", "job")
    until(lambda: user.events("term"))
    user.tell(rank, "print('saved'); sys.exit(0)")
    user.reaches("Suspended")
    assert (user.folder / "said").read_text() == "saved\n"
    assert not (user.folder / "next").exists()
