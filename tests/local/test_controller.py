"""The controller comes and goes; jobs and their counts stay."""

import json
import os
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from harness import ACTOR, User, alive, manifest, stop_controller, until
from paceline.home import Home


def kill_controller(user):
    pid = user.controller_pid()
    os.kill(pid, signal.SIGKILL)
    until(lambda: not alive(pid))


def edit_state(user, *statements):
    with closing(sqlite3.connect(Home(str(user.home)).database)) as database, database:
        for statement in statements:
            database.execute(statement)


def test_commands_started_at_once_share_one_controller(owner):
    commands = [
        owner.start("apply", "-f", owner.write(f"{n}.yaml", [manifest(f"job{n}")]))
        for n in range(5)
    ]
    assert [command.wait() for command in commands] == [0] * 5, owner.printed()
    assert len(owner.names()) == 5
    with open(Home(str(owner.home)).controller_log) as log:
        assert log.read().count("serving as process") == 1


def test_status_starts_nothing_and_a_stopped_controller_leaves_jobs_training(owner):
    assert json.loads(owner("controller", "status", "-o", "json").stdout) == {
        "running": False,
        "pid": None,
    }
    owner.apply(manifest())
    (rank,) = owner.ranks(1, 1)
    pid = json.loads(owner("controller", "status", "-o", "json").stdout)["pid"]
    assert "still running" in owner("controller", "stop").stderr
    assert not alive(pid)
    assert alive(rank["pid"])
    assert "Running" in owner("get").stdout


# The first pass of the scheduler after the file appears raises an error that nothing catches.
_FAILING_CONTROLLER = """
import os, runpy, sys
from paceline.controller.admission import AdmissionDriver

rest = AdmissionDriver._rest

async def failing(self, seconds):
    await rest(self, seconds)
    if os.path.exists(sys.argv[1]):
        os.unlink(sys.argv[1])
        raise RuntimeError("a bug")

AdmissionDriver._rest = failing
runpy.run_module("paceline.backends.standalone")
"""


def test_a_controller_whose_scheduler_dies_is_replaced(owner, tmp_path):
    owner.apply(manifest("first"))
    stop_controller(owner.home)
    command = [sys.executable, "-c", _FAILING_CONTROLLER, tmp_path / "fail"]
    env = os.environ | {"PACELINE_HOME": str(owner.home)}
    assert not subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    (tmp_path / "fail").touch()
    owner.apply(manifest("second"))
    until(lambda: owner("get").stdout.count("Running") == 2)
    with open(Home(str(owner.home)).controller_log) as log:
        assert "RuntimeError: a bug" in log.read()


@pytest.mark.slow
def test_an_idle_controller_leaves_unless_it_was_started_by_hand(owner, tmp_path):
    kept = User(tmp_path / "other", tmp_path)
    try:
        kept("controller", "start")
        kept_pid, pid = kept.controller_pid(), owner.controller_pid()
        until(lambda: not alive(pid))
        assert not os.path.exists(Home(str(owner.home)).runtime)
        assert alive(kept_pid)
    finally:
        stop_controller(kept.home)


def test_the_budget_survives_the_controller(owner):
    owner.apply(manifest(restartPolicy="ExitCode", policy={"backoffLimit": 2}))
    for round_ in (1, 2, 3):
        (rank,) = owner.ranks(round_, 1)
        kill_controller(owner)
        owner.tell(rank, "os._exit(137)")
        until(lambda rank=rank: not alive(rank["pid"]))
        assert owner.status()["counts"]["failures"] in (round_ - 1, round_)
    assert owner.reaches("Failed")["counts"]["failures"] == len(owner.events()) == 3


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_result_is_not_lost_with_its_replica_while_the_controller_is_away(owner, how):
    owner.apply(manifest())
    (rank,) = owner.ranks(1, 1)
    kill_controller(owner)
    owner.tell(rank, "sys.exit(0)")
    scratch = os.path.dirname(rank["env"]["TORCHELASTIC_ERROR_FILE"])
    until(lambda: os.path.exists(f"{scratch}/result.1"))
    os.kill(rank["supervisor"], how)
    until(lambda: not alive(rank["supervisor"]))
    owner.reaches("Succeeded")
    assert len(owner.events()) == 1


def test_run_carries_on_through_the_controllers_death(owner):
    run = owner.start("run", "--max-restarts", 3, "--name", "job", ACTOR[1])
    (rank,) = owner.ranks(1, 1)
    os.kill(owner.controller_pid(), signal.SIGKILL)
    os.kill(rank["pid"], signal.SIGKILL)
    until(lambda: owner.events(round=2))  # only `run` is there to start the next controller
    owner.write("finish-job", "")
    assert run.wait() == 0
    assert owner.printed().count("was killed by SIGKILL") == 1


def test_a_killed_supervisor_leaves_no_process_behind(owner):
    children = "spawn(); spawn(start_new_session=True); spawn(start_new_session=True, env={})"
    owner.apply(manifest(processes=2, command=[*ACTOR, children], policy={"backoffLimit": 0}))
    supervisor = psutil.Process(owner.ranks(1, 2)[0]["supervisor"])
    family = supervisor.children(recursive=True)
    supervisor.kill()
    status = owner.reaches("Failed")
    assert "the supervisor of worker-0 was killed by SIGKILL" in status["message"]
    assert not [process for process in family if alive(process.pid)]


def test_ranks_die_with_their_supervisor_even_with_no_controller(owner):
    owner.apply(manifest(command=[*ACTOR, "spawn(); spawn(start_new_session=True)"]))
    (rank,) = owner.ranks(1, 1)
    child, daemon = (event["child"] for event in owner.events("child"))
    kill_controller(owner)
    os.kill(rank["supervisor"], signal.SIGKILL)
    until(lambda: not alive(rank["pid"]) and not alive(child))
    assert owner.reaches("Running", round=2)["counts"]["failures"] == 1
    assert not alive(daemon)


def test_a_frozen_supervisor_is_given_up_on_when_it_fails_to_stop(user):
    user.apply(manifest(replicas=2))
    frozen, other = user.ranks(1, 2)
    os.kill(frozen["supervisor"], signal.SIGSTOP)
    os.kill(other["pid"], signal.SIGKILL)
    user.ranks(2, 2)
    assert not alive(frozen["pid"])


@pytest.mark.parametrize("rebooted", [True, False])
def test_a_stale_process_id_is_never_signalled(owner, rebooted):
    owner.apply(manifest(), manifest("done", command=["true"]))
    (rank,) = owner.ranks(1, 1)
    owner.reaches("Succeeded", "done")
    kill_controller(owner)
    os.kill(rank["supervisor"], signal.SIGKILL)
    until(lambda: not alive(rank["pid"]))
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
        try:
            edit_state(owner, f"UPDATE replicas SET body = json_set(body, '$.pid', {stranger.pid})")
            if rebooted:
                edit_state(owner, "UPDATE settings SET value = 'another boot' WHERE name = 'boot'")
                assert owner.reaches("Suspended", reason="Rebooted")["counts"]["failures"] == 0
                assert owner.status("done")["phase"] == "Succeeded"
                owner("resume", "job")
            owner.reaches("Running", round=2)
            owner("delete", "job", "done")
            assert stranger.poll() is None
        finally:
            stranger.kill()


def test_an_emptied_tmp_costs_no_rank(owner):
    owner.apply(manifest())
    (rank,) = owner.ranks(1, 1)
    old, runtime = owner.controller_pid(), Home(str(owner.home)).runtime
    for name in os.listdir(runtime):
        os.unlink(os.path.join(runtime, name))
    os.rmdir(runtime)
    until(lambda: os.path.exists(Home(str(owner.home)).api_socket))  # with no command to start one
    assert owner.controller_pid() != old
    assert alive(rank["pid"])
    assert owner.finish()["round"] == 1


def test_state_is_private_and_copes_with_a_long_odd_path(owner):
    owner.home = owner.folder / "a folder? 100% #1 é" / ("x" * 200)
    owner.env["PACELINE_HOME"] = str(owner.home)
    old = os.umask(0o002)
    try:
        owner.run(
            manifest(command=["sh", "-c", f"torchrun {ACTOR[1]} 'sys.exit(0)'"]),
            env={"TOKEN": "hunter2"},
        )
    finally:
        os.umask(old)
    home = Home(str(owner.home))
    assert os.uname().nodename in home.state
    for path in (home.state, home.runtime, home.database):
        assert stat.S_IMODE(os.stat(path).st_mode) & 0o077 == 0
    assert stat.S_IMODE((owner.folder / "events").stat().st_mode) == 0o664
    assert owner.events()[0]["env"]["TOKEN"] == "hunter2"
    assert "hunter2" not in owner("get", "-o", "yaml").stdout
    assert not [name for name in os.listdir(home.state) if name.endswith("-shm")]  # none on NFS


def test_a_job_never_gets_the_environment_of_whoever_started_the_controller(owner):
    owner("controller", "start", env={"FIRST": "1", "LD_LIBRARY_PATH": "/first"})
    owner.env.pop("LD_LIBRARY_PATH", None)
    owner.apply(manifest(), env={"SECOND": "2"})
    env = owner.ranks(1, 1)[0]["env"]
    assert (env.get("FIRST"), env.get("LD_LIBRARY_PATH"), env["SECOND"]) == (None, None, "2")


def test_state_from_a_newer_version_is_refused_and_left_alone(owner):
    owner.apply(manifest(policy={"suspend": True}))
    owner("controller", "stop")
    with closing(sqlite3.connect(Home(str(owner.home)).database)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
    edit_state(owner, f"PRAGMA user_version = {version + 1}")
    assert "newer Paceline" in owner("get", code=1).stderr
    edit_state(owner, f"PRAGMA user_version = {version}")
    assert owner.names() == ["job"]


def test_an_unusable_home_is_named(user):
    blocked = user.write("file", "")
    assert "PACELINE_HOME" in user("get", env={"PACELINE_HOME": f"{blocked}/home"}, code=2).stderr


def test_a_job_gets_its_submitters_limits_or_a_warning(owner):
    def in_shell(line):
        options = {"env": owner.env, "capture_output": True, "text": True, "check": True}
        return subprocess.run(["bash", "-c", line], **options)

    in_shell("ulimit -n 200; ulimit -St 1000; paceline controller start")
    show = "bash -c 'ulimit -n; ulimit -t; ulimit -f; nice'"
    done = in_shell(f"ulimit -St 2000; ulimit -f 9999; nice -n 30 paceline run --no-python {show}")
    assert done.stdout.replace("[rank 0]", "").split() == ["200", "2000", "9999", "19"]
    assert "stricter RLIMIT_NOFILE than yours" in done.stderr
