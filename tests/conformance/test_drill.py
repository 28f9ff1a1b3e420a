"""`paceline drill`, on scripts that know nothing of Paceline."""

import json
import shutil
import signal

import pytest

from harness import SCRIPTS, manifest, until

ENDLESS = 10**9


def start(user, name, *arguments):
    shutil.copy(SCRIPTS / "resumer.py", user.folder)
    return user.start("drill", *arguments, into=name)


def report(user, name, drill, code):
    exited, printed = drill.wait(), (user.folder / name).read_text()
    assert exited == code, printed
    return json.loads(printed[printed.index("{\n") :]) if "{\n" in printed else printed


@pytest.mark.local
@pytest.mark.slow
def test_each_kind_of_script_gets_its_verdict_and_nothing_else_is_touched(user):
    """Side by side, as each of them mostly waits."""
    user.apply(manifest())
    (bystander,) = user.ranks(1, 1)
    quick = ["--train-seconds", 0.5]
    commands = {
        "safe": [*quick, "-o", "json", "--nnodes", "1:2", "--nproc-per-node", 2],
        "forgetful": [*quick, "--faults", "preempt,resize"],
        "brittle": [*quick, "-o", "json"],
        "mute": ["--timeout", 6],
    }
    drills = {
        habit: start(user, habit, *flags, "resumer.py", habit, ENDLESS)
        for habit, flags in commands.items()
    }
    brief = start(user, "brief", "--no-python", "sh", "-c", "echo step 1, loss 2; echo step 2")

    safe = report(user, "safe", drills["safe"], 0)
    assert [(each["fault"], each["outcome"]) for each in safe["faults"]] == [
        (fault, "resumed") for fault in ("kill", "freeze", "preempt", "resize")
    ]
    for each in safe["faults"]:
        assert each["stepAfter"] % 5 == 1 and each["seconds"] > 0
        assert each["stepsLost"] == each["stepBefore"] - (each["stepAfter"] - 1) <= 5
    forgetful = report(user, "forgetful", drills["forgetful"], 1)
    assert "started-over" in forgetful and "began again at step 1\n" in forgetful
    assert "its size is fixed" in forgetful and "\nNot safe. Save checkpoints" in forgetful
    killed, *rest = report(user, "brittle", drills["brittle"], 1)["faults"]
    assert killed["outcome"] == "failed" and "has no optimizer" in killed["message"]
    assert {each["message"] for each in rest} == {"not tried"}
    assert "Cannot tell. Print lines like" in report(user, "mute", drills["mute"], 3)
    assert "the script ended too soon" in report(user, "brief", brief, 3)

    assert user.names() == ["job"] and user.host.alive(bystander["pid"])
    assert not any(user.finish()["counts"].values())
    assert not user.pids()


@pytest.mark.local
@pytest.mark.slow
def test_a_script_that_resumes_its_steps_but_not_its_optimizer_is_not_safe(user):
    shutil.copy(SCRIPTS / "forgetful.py", user.folder)
    flags = ["--faults", "kill,preempt", "--train-seconds", 0.5, "-o", "json", "forgetful.py"]
    drills = {name: start(user, name, *flags, name) for name in ("nothing", "optimizer")}
    for each in report(user, "nothing", drills["nothing"], 0)["faults"]:
        assert (each["outcome"], each["compared"]) == ("resumed", ["weights", "optimizer"])
    for each in report(user, "optimizer", drills["optimizer"], 1)["faults"]:
        assert each["outcome"] == "lost-state" and "optimizer has lost" in each["message"]


@pytest.mark.local
def test_ctrl_c_leaves_no_frozen_rank_behind(user):
    def frozen():
        return list(filter(user.host.is_stopped, user.pids()))

    flags = ["--faults", "freeze", "--train-seconds", 0.1]
    drill = start(user, "printed", *flags, "resumer.py", "safe", ENDLESS)
    (rank,) = until(frozen, user.printed, pause=0.2)
    drill.send_signal(signal.SIGINT)
    assert drill.wait() == 130, user.printed()
    assert not (user.names() or user.host.alive(rank) or user.pids())


@pytest.mark.local
def test_wrong_arguments_start_nothing(user):
    user.apply(manifest(command=["true"]))
    for flags, said in [
        (["--faults", "kill,flood"], "there is no 'flood'; choose from kill"),
        (["--name", "job"], "there is a job job already"),
        (["--progress-pattern", "("], "--progress-pattern: is not a regular expression"),
    ]:
        assert said in user("drill", *flags, "--no-python", "true", code=2).stderr
    assert user.names() == ["job"]


@pytest.mark.cluster
def test_a_drill_needs_only_the_kubernetes_api(user):
    file = user.file([manifest(command=["python", "resumer.py", "safe", str(ENDLESS)])])
    drill = start(user, "out", "-f", file, "--faults", "kill", "--train-seconds", 1, "-o", "json")
    (killed,) = report(user, "out", drill, 0)["faults"]
    assert killed["outcome"] == "resumed" and killed["stepsLost"] <= 5
    assert not user.leftovers()
