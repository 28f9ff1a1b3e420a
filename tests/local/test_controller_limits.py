"""A controller that is out of descriptors or processes, or whose installation has been removed."""

import contextlib
import os
import resource
import shutil
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

import paceline
from harness import alive, manifest, until
from paceline.home import Home

SLEEP = ["sleep", "600"]


def start_with_few_files(user, count):
    line = f"ulimit -n {count}; paceline controller start"
    subprocess.run(["sh", "-c", line], env=user.env, check=True)


def obeys(user, name):
    """`get`, `delete` and `stop`, with no traceback in its log."""
    pid, processes = user.controller_pid(), user.processes()
    assert name in user("get").stdout
    user("delete", name, "--force")
    assert processes
    assert not user.processes()
    user("controller", "stop")
    assert not alive(pid)
    assert "Traceback" not in Path(Home(str(user.home)).controller_log).read_text()


def test_jobs_beyond_the_descriptors_are_refused_or_wait(owner):
    start_with_few_files(owner, 27)
    refused = owner.apply(manifest("big", command=SLEEP, replicas=24), code=1).stderr
    assert "may open only 27 files, which is enough for 3 replicas" in refused
    owner.apply(manifest("first", replicas=2, maxReplicas=9), manifest("second", replicas=2))
    owner.ranks(1, 2, "first")
    assert owner.says("may open only 27 files", "second")["phase"] == "Queued"
    assert "27 files" in owner("scale", "first", "--replicas", 9, code=1).stderr
    waiters = [owner.start("wait", "first") for _ in range(8)]
    owner.finish("first")
    assert [waiter.wait() for waiter in waiters] == [0] * 8
    owner.ranks(1, 2, "second")
    obeys(owner, "second")


def test_a_controller_that_cannot_hear_every_replica_still_hears_commands(owner):
    owner.apply(manifest(replicas=6))
    ranks = owner.ranks(1, 6)
    owner("controller", "stop")
    start_with_few_files(owner, 22)
    with contextlib.ExitStack() as strangers:
        for _ in range(20):
            stranger = strangers.enter_context(socket.socket(socket.AF_UNIX))
            stranger.connect(Home(str(owner.home)).supervisor_socket)
        assert owner.status()["round"] == 1
        assert all(alive(rank["pid"]) for rank in ranks)
        obeys(owner, "job")


@contextlib.contextmanager
def no_new_process(pid):
    if os.geteuid():
        before = resource.prlimit(pid, resource.RLIMIT_NPROC)
        resource.prlimit(pid, resource.RLIMIT_NPROC, (1, before[1]))
        yield
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_NPROC, before)
        return
    # Root is exempt from that limit.
    top = Path("/sys/fs/cgroup/pids")
    if not os.access(top, os.W_OK):
        pytest.skip("root needs the pids controller of cgroup v1")
    own = next(e for e in Path(f"/proc/{pid}/cgroup").read_text().split() if ":pids:" in e)
    (group := top / own.split(":")[2].lstrip("/") / f"paceline-test-{pid}").mkdir()
    try:
        (group / "pids.max").write_text("1")
        (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for member in (group / "cgroup.procs").read_text().split():
            (group.parent / "cgroup.procs").write_text(member)
        group.rmdir()


def test_without_new_processes_a_job_is_refused_and_a_replacement_waits(owner):
    owner.apply(manifest(policy={"backoffLimit": 1}))
    (rank,) = owner.ranks(1, 1)
    with no_new_process(owner.controller_pid()):
        assert "cannot start a process" in owner.apply(manifest("new"), code=1).stderr
        psutil.Process(rank["supervisor"]).kill()
        owner.says("cannot start a process")
    owner.ranks(2, 1)
    with no_new_process(owner.controller_pid()):
        obeys(owner, "job")


@pytest.mark.parametrize("ending", ["deleted", "adopted"])
def test_a_controller_whose_installation_is_gone(owner, tmp_path_factory, ending):
    old = tmp_path_factory.mktemp("old")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", old], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": old}))
    shutil.copytree(Path(paceline.__file__).parent, packages / "paceline")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if "paceline" not in each.name:
            (packages / each.name).symlink_to(each)
    start = [old / "bin/python", "-m", "paceline", "controller", "start"]
    subprocess.run(start, env=owner.env, cwd=owner.folder, check=True)
    owner.apply(manifest(policy={"backoffLimit": 1}))
    (rank,) = owner.ranks(1, 1)
    shutil.rmtree(old)

    for refused in (owner.apply(manifest("new"), code=1), owner("restart", "job", code=1)):
        assert f"is gone ({old}/bin/python does not exist)" in refused.stderr
        assert "paceline controller stop" in refused.stderr
    assert owner.names() == ["job"]
    if ending == "deleted":
        obeys(owner, "job")
        return
    psutil.Process(rank["supervisor"]).kill()
    owner.says("is gone")
    owner("why", "job")
    owner("controller", "stop")
    until(lambda: owner.status()["round"] == 2)
    assert owner.finish()["counts"]["failures"] == 1
