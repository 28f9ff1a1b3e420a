"""A shell around a launcher runs again from its top at every restart, and decides anew."""

import signal

import pytest

from harness import ACTOR, manifest, until

SCRIPT = ACTOR[1]
RETRIES = {"backoffLimit": 3}
# The actor runs its first argument, so the wrapper's decision is its second.
DECIDES = "INIT=scratch; [ -f ckpt ] && INIT=resume"
CALL = f"torchrun {SCRIPT} pass $INIT"


def decisions(user, round_, count):
    return [rank["argv"][2] for rank in user.ranks(round_, count)]


def lines(user, name):
    path = user.folder / name
    return path.read_text().split() if path.exists() else []


def wrapped(user, text, shell="bash", **role):
    user.write("run.sh", text)
    return manifest(command=[shell, "run.sh"], **{"policy": RETRIES, **role})


@pytest.mark.once("local")
def test_a_killed_script_goes_on_from_its_checkpoint(user):
    user.write(
        "train.py",
        """import os, sys
first = int(open("ckpt").read()) if sys.argv[1] == "resume" else 0
for step in range(first + 1, 7):
    print(step, file=open("steps", "a"))
    print(step, file=open("ckpt", "w"))
    if step == 4 and os.environ["PACELINE_ROUND"] == "1":
        os.kill(os.getpid(), 9)
""",
    )
    user.run(wrapped(user, f"{DECIDES}\ntorchrun --standalone train.py $INIT\n"))
    assert lines(user, "steps") == list("123456")


@pytest.mark.parametrize(
    "in_file", [pytest.param(False, marks=pytest.mark.once("local")), True], ids=["line", "file"]
)
def test_every_kind_of_restart_runs_every_shell_again(user, in_file):
    """With --max-restarts too, which covers only failures. The newcomer must not decide early."""
    text = f"echo $PACELINE_ROUND >> tops; {DECIDES}; PET_MAX_RESTARTS=1 {CALL}"
    line = manifest(command=["sh", "-c", text], maxReplicas=2, policy=RETRIES)
    user.apply(wrapped(user, text, maxReplicas=2) if in_file else line)
    (first,) = user.ranks(1, 1)
    assert first["argv"][2] == "scratch"
    user.tell(first, "on_term(lambda: (open('ckpt', 'w'), sys.exit())); note('armed')")
    until(lambda: user.events("armed"))
    user("scale", "job", "--replicas", 2)
    assert decisions(user, 2, 2) == ["resume"] * 2

    (user.folder / "ckpt").unlink()
    user("restart", "job")
    assert decisions(user, 3, 2) == ["scratch"] * 2

    user.write("ckpt", "")
    user("scale", "job", "--replicas", 1)
    assert decisions(user, 4, 1) == ["resume"]
    assert lines(user, "tops") == list("122334")


@pytest.mark.once("local")
def test_the_calls_own_retries_restart_only_the_ranks_until_they_are_spent(user):
    text = f"echo $PACELINE_ROUND >> tops; {DECIDES}\ntorchrun --max-restarts 1 {SCRIPT} pass $INIT"
    user.apply(wrapped(user, text, replicas=2))
    for round_, decision in enumerate(["scratch", "scratch", "resume"], 1):
        assert decisions(user, round_, 2) == [decision] * 2
        user.write("ckpt", "")
        user.host.kill(user.ranks(round_, 2)[1]["pid"])
    user.ranks(4, 2)
    assert lines(user, "tops") == list("1133")


@pytest.mark.once("local")
def test_the_calls_own_retries_are_the_jobs_when_it_has_no_limit(user):
    text = f"echo x >> tops\ntorchrun --max-restarts 1 {SCRIPT} 'sys.exit(4)'"
    user.run(wrapped(user, text, policy={"backoffLimit": None}), code=4)
    assert (len(user.events()), lines(user, "tops")) == (2, ["x"])


@pytest.mark.once("local")
def test_a_slow_shell_does_not_see_what_the_ranks_of_its_own_round_have_written(user):
    slow = "[ $GROUP_RANK = 0 ] || until [ -e go ]; do sleep 0.02; done"
    line = f"""{slow}; {DECIDES}; torchrun {SCRIPT} 'open("ckpt", "w")' $INIT"""
    user.apply(manifest(command=["sh", "-c", line], replicas=2))
    user.says("another replica's command has not called its launcher")
    user.write("go", "")
    assert decisions(user, 1, 2) == ["scratch"] * 2


def warm_parents(user, index):
    """The oldest is the parent, and the others are its forks."""
    return user.host.children(user.supervisor_pid("worker", index), "boot.py")


@pytest.mark.local
def test_warm_parents_outlive_the_shell_and_are_ready_before_a_newcomers_shell(user):
    text = f"until [ -e go$PACELINE_ROUND ]; do sleep 0.02; done; {DECIDES}; export INIT\n{CALL}"
    user.write("go1", "")
    user.apply(wrapped(user, text, maxReplicas=2))
    user.ranks(1, 1)
    old = warm_parents(user, 0)[0]
    user.write("ckpt", "")
    user("scale", "job", "--replicas", 2)
    until(lambda: user.status()["round"] == 2)
    new = warm_parents(user, 1)[0]
    user.write("go2", "")
    assert decisions(user, 2, 2) == ["resume"] * 2
    assert [warm_parents(user, index)[0] for index in (0, 1)] == [old, new]


@pytest.mark.once("local")
@pytest.mark.parametrize(
    "text",
    [
        f"trap 'rmdir lock' EXIT\nmkdir lock || exit 9\ntorchrun {SCRIPT}\necho x >> after",
        f"sh -c 'torchrun {SCRIPT} | tee log; echo x >> after'",
        f"trap : TERM\ntorchrun {SCRIPT} 2>&1 | tee log && echo x >> after",
    ],
    ids=["exit-trap", "nested", "term-trap-and-tee"],
)
def test_the_lines_after_the_call_run_only_when_training_has_succeeded(user, text):
    user.apply(wrapped(user, text))
    user.host.kill(user.ranks(1, 1)[0]["pid"])
    user.ranks(2, 1)
    assert lines(user, "after") == []
    assert user.finish()["counts"]["failures"] == 1
    assert lines(user, "after") == ["x"]


@pytest.mark.once("local")
def test_no_shell_goes_on_before_the_ranks_of_every_replica_have_succeeded(user):
    text = f"[ -e done ] && exit\ntorchrun {SCRIPT} && touch done"
    user.apply(wrapped(user, text, replicas=2))
    early, late = user.ranks(1, 2)
    user.tell(early, "sys.exit()")
    until(lambda: early["pid"] not in user.pids())
    user.host.kill(late["pid"])
    user.ranks(2, 2)
    assert not (user.folder / "done").exists()


@pytest.mark.once("local")
def test_a_call_is_not_taken_for_an_earlier_one_that_the_wrapper_now_leaves_out(user):
    user.write("first.py", "print('x', file=open('prepared', 'a'))")
    text = f"[ -e prepared ] || torchrun first.py\ntorchrun {SCRIPT}\necho x >> after"
    user.apply(wrapped(user, text, replicas=2))
    user.host.kill(user.ranks(2, 2)[1]["supervisor"], signal.SIGTERM)
    user.ranks(3, 2)
    user.finish()
    assert (lines(user, "prepared"), lines(user, "after")) == (["x"] * 2, ["x"] * 2)


@pytest.mark.once("local")
def test_a_call_that_only_one_replica_makes_does_not_run_the_others_again(user):
    user.write("say.py", "import sys; print(sys.argv[1], file=open('said', 'a'))")
    text = "torchrun say.py train\nif [ $GROUP_RANK = 0 ]; then torchrun say.py export; fi"
    user.run(wrapped(user, text, replicas=2))
    assert lines(user, "said") == ["train", "train", "export"]


ONCE = """import os, sys
if not os.path.exists("once"):
    sys.exit(7) if os.environ["RANK"] == "0" else os.read(os.pipe()[0], 1)
open("model", "w").write("trained")
"""


@pytest.mark.once("local")
def test_a_wrappers_own_loop_gets_a_failure_that_the_job_would_not_retry(user):
    user.write("train.py", ONCE)
    call = "torchrun --nproc-per-node 2 train.py"
    text = f"until {call}; do echo $? >> codes; touch once; done"
    user.run(wrapped(user, text, policy={"backoffLimit": None}))
    assert (lines(user, "codes"), lines(user, "model")) == (["7"], ["trained"])
    assert "1 call of a launcher failed" in user.status()["message"]


@pytest.mark.once("local")
def test_a_shell_cannot_hide_that_its_last_call_has_failed(user):
    text = f"torchrun {SCRIPT} 'sys.exit(4)' || echo $? >> cleaned"
    user.run(wrapped(user, text, policy={"backoffLimit": 1}), code=4)
    assert (len(user.events()), lines(user, "cleaned")) == (2, ["4"])
    assert "rank 0" in user.status()["message"]


@pytest.mark.local
@pytest.mark.parametrize("shell", [["bash", "-eu"], []], ids=["named", "first-line"])
def test_an_edited_wrapper_reaches_the_job_only_through_restart(user, shell):
    def write(rate):
        user.write(
            "bin/run.sh",
            f"""#!/usr/bin/env bash
source "$(dirname "${{BASH_SOURCE[0]}}")/env.sh"
echo MADE=$PACELINE_ROUND > made.sh; . ./made.sh
echo "run evaluate.sh next"
torchrun {SCRIPT} pass "{rate} $SIZE $0 $BASH_SOURCE $1"
""",
        )
        (user.folder / "bin/run.sh").chmod(0o755)

    def resume():
        user("suspend", "job")
        user.reaches("Suspended")
        user("resume", "job")

    write(0.1)
    user.write("bin/env.sh", "SIZE=small")
    for name in ("made.sh", "evaluate.sh"):
        user.write(name, "MADE=0")
    user.apply(manifest(command=[*shell, "bin/run.sh", "x"], policy={"suspend": True}))
    write(0.9)
    for name in ("made.sh", "evaluate.sh"):
        user.write(name, "MADE=by-another")
    user("resume", "job")
    assert decisions(user, 1, 1) == ["0.1 small bin/run.sh bin/run.sh x"]
    user.write("bin/env.sh", "SIZE=large")
    resume()
    user.says("env.sh has changed since the job was submitted")
    user("restart", "job")
    assert decisions(user, 3, 1) == ["0.9 large bin/run.sh bin/run.sh x"]
    assert len(user.events()) == 2


@pytest.mark.once("local")
@pytest.mark.parametrize("warm", [True, False])
def test_the_ranks_files_are_as_private_as_the_shell_asked(user, warm):
    user.write("train.py", "open('ckpt', 'w')")
    user.run(wrapped(user, "umask 027; torchrun train.py", spec={"warmStart": warm}))
    assert (user.folder / "ckpt").stat().st_mode & 0o777 == 0o640
