"""What is left alone, what is only reported, and stacks of ranks that are started in other ways."""

import json
import os
import signal
import time

import psutil
import pytest

from harness import HANG_SECONDS, SCRIPTS, launched, manifest, stop_controller, until

LOCKSTEP = ["python", str(SCRIPTS / "lockstep.py")]
BUSY = f"for _ in range({HANG_SECONDS * 6}): print('saving'); time.sleep(0.2)"


def why(user, name="job"):
    return json.loads(user("why", name, "-o", "json").stdout)


def order(user, name, code):
    user.write("order", code).rename(user.folder / name)
    return lambda: not (user.folder / name).exists()


def summaries(user, name):
    groups = json.loads(user("stacks", name, "-o", "json").stdout)["groups"]
    return {rank: group["summary"] + group["note"] for group in groups for rank in group["ranks"]}


@pytest.mark.slow
def test_healthy_jobs_are_left_alone_and_a_suspected_hang_is_only_reported(user):
    """The jobs run side by side, since each has only to wait."""
    timed = {"monitor": {"hangTimeoutSeconds": HANG_SECONDS}}
    user.apply(
        manifest("timed", command=LOCKSTEP, replicas=2, spec=timed),
        manifest("saver", command=LOCKSTEP, replicas=2, spec=timed),
        manifest("plain", command=[*LOCKSTEP, f"time.sleep({HANG_SECONDS})"], replicas=2),
    )
    # One rank is killed in the middle of a silent save, when the watchdog has begun to count.
    order(user, "timed-1-1", "time.sleep(1); os.kill(os.getpid(), signal.SIGKILL)")
    user.reaches("Running", "timed", round=2)
    restarted = time.monotonic()

    # The replica that has never printed saves for longer than the timeout, and later ends last.
    order(user, "saver-last-1", BUSY)
    until(order(user, "saver-1-1", BUSY))
    user.write("finish-saver", "")

    until(
        order(
            user,
            "plain-1-1",
            "open('pid', 'w').write(str(os.getpid())); os.kill(os.getpid(), signal.SIGSTOP)",
        )
    )
    status = user.reaches("Running", "plain", reason="SuspectedHang")
    assert "rank 1 (worker-1) is stopped" in status["message"]
    assert ("SuspectedHang", "True") in [(c["type"], c["status"]) for c in status["conditions"]]
    answer = why(user, "plain")
    assert (answer["cause"]["kind"], answer["cause"]["rank"]) == ("SuspectedHang", 1)
    assert [group["ranks"] for group in answer["stacks"]] == [[1], [0]]
    assert "only reports this" in user("why", "plain").stdout
    os.kill(int((user.folder / "pid").read_text()), signal.SIGCONT)
    status = user.reaches("Running", "plain", reason="Running")
    assert "SuspectedHang" not in [condition["type"] for condition in status["conditions"]]
    assert why(user, "plain")["cause"]["kind"] == "Healthy"

    until(lambda: time.monotonic() > restarted + 2 * HANG_SECONDS)
    outcomes = {name: user.finish(name) for name in ("timed", "saver", "plain")}
    assert {name: (s["round"], s["counts"]["failures"]) for name, s in outcomes.items()} == {
        "timed": (2, 1),
        "saver": (1, 0),
        "plain": (1, 0),
    }


def test_stacks_of_cold_wrapped_launched_and_other_programs(user):
    user.write("idle.py", "import time\ndef idle():\n    time.sleep(600)\nidle()\n")
    remote = 'ssh relayed-worker-$i "env HOROVOD_RANK=$((i + 4)) python idle.py"'
    user.apply(
        manifest("cold", command=["python", "idle.py"], spec={"warmStart": False}),
        manifest("wrapped", command=["sh", "-c", "python idle.py | cat"]),
        manifest(
            "torchrun", command=["sh", "-c", "true; torchrun --nproc-per-node 2 idle.py; true"]
        ),
        manifest("other", command=["sh", "-c", "sleep 600; true"], framework="generic"),
        launched(["sh", "-c", f"for i in 0 1; do {remote} & done; wait"], "relayed", replicas=2),
    )
    idle = "sleeps at idle.py:3 in idle"
    for name, expected in {
        "cold": {0: idle},
        "wrapped": {0: idle},
        "torchrun": {0: idle, 1: idle},
        "other": {0: "sleepssleep is not Python"},
        "relayed": {4: idle, 5: idle},
    }.items():
        user.reaches("Running", name)
        until(lambda n=name, e=expected: summaries(user, n) == e, lambda n=name: summaries(user, n))
    assert user("stacks", "torchrun").stdout.splitlines() == [
        f"ranks 0-1 (worker-0): {idle}",
        f"  {user.folder}/idle.py:4 in <module>: idle()",
        f"  {user.folder}/idle.py:3 in idle: time.sleep(600)",
    ]
    assert not any(any(job["status"]["counts"].values()) for job in user.jobs())
    assert all(process.status() != psutil.STATUS_STOPPED for process in user.processes())


# As under PyTorch, a victim exits first and each line of a traceback has its rank.
FALLS = """import os, sys, time
rank = os.environ["RANK"]
error = ["RuntimeError: Connection reset by peer", "KeyError: 'label'"][int(rank)]
lines = ["Traceback (most recent call last):", '  File "t.py", line 1, in f', error]
sys.stderr.write("".join(f"[rank{rank}]: {line}\\n" for line in lines))
open(f"{os.environ['PACELINE_JOB']}-{rank}", "w").close()
while not os.path.exists(f"{os.environ['PACELINE_JOB']}-{1 - int(rank)}"): time.sleep(0.05)
time.sleep(0.5 + int(rank))
sys.exit(1)
"""


def test_the_error_is_found_where_a_shell_has_sent_it(user):
    user.write("falls.py", FALLS)
    both, once = "torchrun --nproc-per-node 2 falls.py", {"backoffLimit": 0}
    user.apply(
        manifest("file", command=["sh", "-c", f"{both} > log 2>&1"], policy=once),
        manifest("tee", command=["sh", "-c", f"{both} 2>&1 | tee copy"], policy=once),
        manifest("merged", command=["sh", "-c", "python falls.py 2>&1"], replicas=2, policy=once),
    )
    for name in ("file", "tee", "merged"):
        user.reaches("Failed", name)
        answer = why(user, name)
        assert (answer["cause"]["kind"], answer["cause"]["rank"]) == ("Exception", 1), answer
        assert answer["trace"].endswith("KeyError: 'label'") and answer["victims"] == 1


def test_a_horovodrun_in_a_script_is_not_running_until_it_starts_a_rank(user):
    os.mkfifo(user.folder / "gate")
    waits = "#!/bin/sh\nread _ < gate\nssh job-worker-0 env HOROVOD_RANK=0 sleep 600\n"
    user.write("horovodrun", waits).chmod(0o755)
    user.write("start.sh", "./horovodrun -np 4; true")
    user.write("late/horovodrun", "#!/bin/sh\nsleep 600; true\n").chmod(0o755)
    late = launched(["late/horovodrun"], "late", framework="horovod")
    user.apply(launched(["sh", "start.sh"], framework="horovod"), late)
    user.reaches("Starting", reason="WaitingForRanks")
    assert "--network-interface" in why(user)["advice"]
    user.write("gate", "\n")
    assert user.reaches("Running")["round"] == 1
    user.reaches("Starting", "late", reason="WaitingForRanks")
    late["spec"]["runPolicy"] = {"startDeadlineSeconds": 1}
    user.apply(late)
    assert "runs no rank" in user.reaches("Failed", "late")["message"]


def test_why_for_jobs_that_wait_and_after_the_controller_has_restarted(owner):
    owner("controller", "start", "--capacity", "cpu=1")
    late = "import os\nif os.environ['PACELINE_ROUND'] == '2': input(open('gate').read())\n{}['a']"
    os.mkfifo(owner.folder / "gate")
    owner.apply(
        manifest("missing", command=["no-such-program"], resources={"cpu": 1}),
        manifest("queued", resources={"cpu": 1}),
        manifest("broken", command=["python", "-c", late], policy={"backoffLimit": 1}),
    )
    owner.says("was not found", "missing")
    cause = why(owner, "missing")["cause"]
    assert (cause["kind"], cause["role"], cause["index"]) == ("MissingCommand", "worker", 0)
    waiting = owner("why", "queued").stdout
    assert waiting.startswith("queued is queued\n") and "cpu" in waiting and "Try:" in waiting

    owner.reaches("Running", "broken", round=2)
    stop_controller(owner.home)
    assert why(owner, "broken")["trace"].endswith("KeyError: 'a'")
    owner.write("gate", "")
    owner.reaches("Failed", "broken")
    answer = why(owner, "broken")
    assert "EOFError" in answer["trace"]
    assert [each["trace"].splitlines()[-1] for each in answer["earlier"]] == ["KeyError: 'a'"]
