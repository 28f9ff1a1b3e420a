"""A sweep by `--set` and `-l`, `top`, colour, control codes and completion, on real terminals."""

import json
import re

import pexpect
import pytest

from harness import TIMEOUT, manifest, until

# Sets the title, clears the screen, turns the text round, and moves by a one-byte sequence.
NASTY = "a\x1b]0;title\x07b\x1b[2Jc\u202ed\x9b5Ae"


def on_terminal(user, *arguments, **env):
    program, *rest = user.argv(*arguments)
    env = {name: text for name, text in user.env.items() if name != "NO_COLOR"} | env
    env["TERM"] = "xterm"
    return pexpect.spawn(program, rest, env=env, timeout=TIMEOUT, encoding="utf-8")


@pytest.fixture
def sweep(user):
    """Two running jobs with the label sweep=lr, and a suspended job without it.

    When the file `finish` appears, `low` succeeds and `high` fails.
    """
    line = 'echo "lr $LR"; until [ -e finish ]; do sleep 0.05; done; [ $LR = 0.10 ]'
    jobs = [
        manifest(
            name,
            framework="generic",
            command=["sh", "-c", line],
            env={"LR": rate},
            policy={"backoffLimit": 0},
        )
        for name, rate in [("low", "0.10"), ("high", "1e3")]
    ]
    for job in jobs:
        job["metadata"]["labels"] = {"sweep": "lr"}
    user.apply(*jobs, manifest("other", policy={"suspend": True}))


def test_set_changes_the_job_of_a_file_and_of_a_script(user):
    sets = ["--set", "spec.roles.worker.env.LR=0.10", "--set=metadata.labels.sweep=lr"]
    user.run(
        manifest(policy={"suspend": True}), flags=["-d", "--name", "low", "--priority", 7, *sets]
    )
    job = user.job("low")
    assert job["spec"]["roles"]["worker"]["env"] == {"LR": "0.10"}
    assert (job["metadata"]["labels"], job["spec"]["priority"]) == ({"sweep": "lr"}, 7)
    user("run", "-d", "--name", "other", "--set=spec.runPolicy.suspend=true", "--no-python", "true")
    user.reaches("Suspended", "other")


def test_wait_and_why_answer_for_every_selected_job(user, sweep):
    assert user("wait", "-l", "sweep", "--for", "Running").stdout == "low Running\nhigh Running\n"
    user.write("finish", "")
    done = user("wait", "-l", "sweep=lr", code=1)
    assert done.stdout == "low Succeeded\n"
    assert done.stderr.startswith("error: high Failed")
    answers = json.loads(user("why", "-l", "sweep", "-o", "json").stdout)["items"]
    assert [each["phase"] for each in answers] == ["Succeeded", "Failed"]
    assert "no unfinished job matches" in user("suspend", "-l", "sweep", code=2).stderr


def test_logs_follows_every_selected_job(user, sweep):
    following = user.start("logs", "-l", "sweep=lr", "--rank", 0, "-f")
    until(lambda: user.printed().count("lr") == 2)
    user.write("finish", "")
    assert following.wait() == 0
    assert sorted(user.printed().splitlines()) == ["[high] lr 1e3", "[low] lr 0.10"]


def test_top_is_live_on_a_terminal_and_prints_once_elsewhere(user, sweep):
    with on_terminal(user, "top") as top:
        top.expect("2 running.*1 suspended")
        user.write("finish", "")
        top.expect("1 succeeded.*1 failed")
        top.send("q")
        top.expect_exact("\x1b[?1049l")
        top.expect(pexpect.EOF)
    assert top.exitstatus == 0
    once = user("top", "-l", "!sweep").stdout
    assert re.fullmatch(r"[\d:]+ +1 suspended\n\nNAME .*\nother +Suspended [^\x1b]*\n", once)


def test_exec_refuses_a_selector_that_matches_several_jobs(user, sweep):
    assert "matches low, high" in user("exec", "-l", "sweep", "true", code=2).stderr


def test_delete_takes_a_selector_only_if_it_is_clear(user, sweep):
    for refused in (["-l", ""], ["-l", " , "], ["low", "-l", "sweep"], []):
        user("delete", *refused, code=2)
    deleted = user("delete", "-l", "sweep=lr").stdout.splitlines()
    assert sorted(deleted) == ["high deleted", "low deleted"]
    assert user("get", "-o", "name").stdout == "other\n"


def test_delete_takes_a_file_and_warns_of_what_is_missing(user):
    queue = {"apiVersion": "paceline.dev/v1", "kind": "Queue", "metadata": {"name": user.namespace}}
    queue["spec"] = {"quota": {"cpu": 1}}
    user.apply(queue, manifest("other", policy={"suspend": True}))
    assert user("get", "queue", user.namespace, "-o", "name").stdout == f"queue/{user.namespace}\n"
    done = user("delete", "-f", user.file([queue, manifest("other"), manifest("gone")]))
    assert done.stdout == f"other deleted\nqueue/{user.namespace} deleted\n"
    assert done.stderr == "warning: gone does not exist\n"


def test_a_terminal_gets_our_colours_and_none_of_a_jobs_codes(user):
    fails = ["python", "-c", f"raise RuntimeError({NASTY!a})"]
    user.apply(manifest(command=fails, policy={"backoffLimit": 0}))
    user.reaches("Failed")
    for command in (["get", "-o", "wide"], ["why", "job"], ["report", "job"], ["wait", "job"]):
        shown = on_terminal(user, *command, NO_COLOR="1").read()
        assert "RuntimeError: a" in shown
        assert shown.replace("\r\n", "").isprintable(), shown
    assert "\x1b[31mFailed\x1b[0m" in on_terminal(user, "get").read()


def test_bash_completes_commands_files_and_names(user):
    user.apply(manifest("digits", policy={"suspend": True}))
    env = user.env | {"PS1": "$ ", "TERM": "dumb", "INPUTRC": "/dev/null", "HISTFILE": ""}
    with pexpect.spawn("bash", ["--norc"], env=env, cwd=user.folder, timeout=TIMEOUT) as bash:
        bash.sendline('eval "$(paceline completion bash)"; echo ready=$?')
        bash.expect("ready=0")
        bash.send(f"paceline susp\t-n {user.namespace} d\t")
        bash.expect_exact(f"paceline suspend -n {user.namespace} digits")
        bash.send("\x15paceline run --nproc-per-node 2 --det\t-f job.y\t")
        bash.expect_exact("--detach -f job.yaml")
