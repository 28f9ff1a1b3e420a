"""Launchers in a manifest's command, in each of their spellings."""

import shlex

import pytest

from harness import ACTOR, BIN, manifest, until

SCRIPT = ACTOR[1]
FLAGS = ["--nnodes=7", "--rdzv_endpoint=127.0.0.1:1", "--nproc_per_node", "2", SCRIPT]
LINE = shlex.join(FLAGS)
PRELUDE = "echo once >> prelude"
CHECK_WARM = "note('warm', warm='boot.py' in open('/proc/self/cmdline').read())"
SPELLINGS = {
    "direct": ["torchrun", *FLAGS],
    "module": ["python", "-m", "torch.distributed.run", *FLAGS],
    "shell": ["sh", "-c", f"{PRELUDE} && torchrun {LINE}"],
    "module-in-shell": [
        *("bash", "-c"),
        f"{PRELUDE}; cd . && FOO=1 python -u -m torch.distributed.run {LINE}",
    ],
    "full-path": ["sh", "-c", f"{PRELUDE}; exec {BIN}/torchrun {LINE}"],
    "script-with-activation": ["bash", "launch.sh"],
    "module-in-script": ["sh", "module.sh"],
}
# These start the stand-ins for torchrun and Python, which a pod gets from another place.
EVERYWHERE = ("script-with-activation", "module-in-script")


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(words, id=name, marks=() if name in EVERYWHERE else pytest.mark.once("local"))
        for name, words in SPELLINGS.items()
    ],
)
def test_our_membership_rules_and_restarts_are_warm(user, command):
    user.write("launch.sh", f"{PRELUDE}\nPATH={BIN}:$PATH\ntorchrun {LINE}\n")
    user.write("module.sh", f"{PRELUDE}\npython -m torch.distributed.run {LINE}\n")
    user.apply(manifest(command=command, replicas=2, policy={"backoffLimit": 1}))
    before = user.ranks(1, 4)
    assert [(a["rank"], a["env"]["WORLD_SIZE"]) for a in before] == [(n, "4") for n in range(4)]
    user.host.kill(before[3]["pid"])
    user.tell(user.ranks(2, 4)[0], CHECK_WARM)
    assert until(lambda: user.events("warm"))[0]["warm"]
    assert user.finish()["counts"]["failures"] == 1
    if command[0].endswith("sh"):
        assert (user.folder / "prelude").read_text() == "once\n" * 4


@pytest.mark.once("local")
def test_a_shell_script_that_calls_torchrun_grows_in_one_round(user):
    user.write("launch.sh", f"torchrun --nproc-per-node 2 {SCRIPT}\n")
    user.apply(manifest(command=["sh", "launch.sh"], maxReplicas=2))
    user.ranks(1, 2)
    user("scale", "job", "--replicas", 2)
    assert [actor["env"]["WORLD_SIZE"] for actor in user.ranks(2, 4)] == ["4"] * 4


@pytest.mark.once("local")
def test_the_shell_goes_on_after_torchrun_and_its_exit_is_the_result(user):
    user.write(
        "say.py", "import os, sys; print(sys.argv[1], os.environ['RANK'], os.environ['GREETING'])"
    )
    line = "export GREETING=hi; torchrun say.py train > out$RANK && torchrun say.py test"
    line += "; exit $((9 * RANK))"
    done = user.run(manifest(command=["sh", "-c", line], replicas=2, restartPolicy="Never"), code=9)
    assert (user.folder / "out1").read_text() == "train 1 hi\n"
    assert "[rank 1] test 1 hi" in done.stdout
    assert "the shell of worker-" in done.stderr


@pytest.mark.once("local")
def test_the_job_is_not_running_while_the_shell_is_on_its_way_to_torchrun(user):
    user.apply(
        manifest(command=["sh", "-c", f"until [ -e go ]; do sleep 0.02; done; torchrun {SCRIPT}"])
    )
    assert user.says("has not called torchrun yet")["phase"] == "Starting"
    user.write("go", "")
    user.reaches("Running")


@pytest.mark.once("local")
def test_a_shell_that_fails_before_torchrun_spends_the_budget(user):
    job = manifest(
        command=["sh", "-c", f"torchrun --nproc-per-nod3 2 {SCRIPT}"], policy={"backoffLimit": 1}
    )
    assert "did you mean --nproc-per-node?" in user.run(job, code=2).stderr
    assert user.status()["counts"]["failures"] == 2


@pytest.mark.once("local")
def test_killing_the_stand_in_stops_its_ranks(user):
    line = f"torchrun {SCRIPT} & until [ -e enough ]; do sleep 0.02; done; kill $!; wait; exit 0"
    user.write("launch.sh", line)
    user.apply(manifest(command=["sh", "launch.sh"]))
    (rank,) = user.ranks(1, 1)
    user.write("enough", "")
    user.reaches("Succeeded")
    assert not user.host.alive(rank["pid"])


@pytest.mark.once("local")
@pytest.mark.parametrize("in_shell", [False, True])
def test_torchruns_retry_limit_is_the_jobs_one_budget(user, in_shell):
    command = ["torchrun", "--max-restarts=1", SCRIPT, "sys.exit(4)"]
    user.run(manifest(command=["sh", "-c", shlex.join(command)] if in_shell else command), code=4)
    assert len(user.events()) == 2


def test_a_generic_job_gets_no_wiring(user):
    user.apply(manifest(framework="generic", replicas=2))
    env = user.ranks(1, 2)[1]["env"]
    assert [env[f"PACELINE_{name}"] for name in ("JOB", "ROLE", "INDEX", "ROUND")] == [
        "job",
        "worker",
        "1",
        "1",
    ]
    assert not {"RANK", "MASTER_ADDR", "PACELINE_SUPERVISOR"} & set(env)


@pytest.mark.once("local")
def test_the_stand_in_passes_input_on_and_the_shell_cleans_up_after_a_failure(user):
    user.write("input", "text")
    line = f"""cat > written <<END
torchrun stays
END
set -e; trap 'touch cleaned' EXIT
torchrun {SCRIPT} 'note("read", text=sys.stdin.read()); sys.exit(5)' < input
touch next"""
    user.run(manifest(command=["bash", "-c", line], policy={"backoffLimit": 1}), code=5)
    assert [event["text"] for event in user.events("read")] == ["text", "text"]
    assert (user.folder / "written").read_text() == "torchrun stays\n"
    assert [(user.folder / name).exists() for name in ("cleaned", "next")] == [True, False]


@pytest.mark.once("local")
def test_two_calls_at_once_do_not_pass_for_success(user):
    line = f"torchrun {SCRIPT} & until [ -e events ]; do sleep 0.02; done"
    line += f"; torchrun {SCRIPT}; touch finish-job; wait"
    done = user.run(manifest(command=["sh", "-c", line], restartPolicy="Never"), code=2)
    assert "cannot run at once" in done.stderr.partition("Cause:")[2]


@pytest.mark.once("local")
def test_a_call_that_cannot_be_taken_over_draws_a_warning(user):
    user.write("launch.sh", "exit 0\nPYTHONPATH=. python -m torch.distributed.run train.py\n")
    done = user.run(manifest(command=["sh", "launch.sh"]))
    assert "calls `python -m torch.distributed.run`" in done.stdout + done.stderr


def test_references_in_a_command_are_filled_in_unless_escaped(user):
    names = [f"{dollars}({name})" for name in ("PACELINE_JOB", "RANK") for dollars in ("$", "$$")]
    said = user.run(manifest(command=["echo", *names])).stdout
    assert said == "[rank 0] job $(PACELINE_JOB) 0 $(RANK)\n"


@pytest.mark.once("local")
@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_launcher_that_cannot_be_asked_runs_as_it_is_and_so_do_its_other_commands(user, shell):
    own = user.write("bin/accelerate", '#!/bin/sh\necho "$@" >> called\n')
    own.chmod(0o755)
    user.write("bin/python", f'#!/bin/sh\nexec {BIN}/python -S "$@"\n').chmod(0o755)  # no packages
    user.write("launch.sh", "PATH=$PATH:$PWD/bin\naccelerate env 'a b'\naccelerate launch a.py\n")
    done = user.run(manifest(command=[shell, "launch.sh"]))
    assert (user.folder / "called").read_text() == "env a b\nlaunch a.py\n"
    assert "has no package accelerate" in done.stdout + done.stderr
    assert "resizing is off" in done.stdout + done.stderr


@pytest.mark.once("local")
def test_a_line_that_only_might_call_deepspeed_has_its_rendezvous(user):
    line = 'if [ -n "$WANTED" ]; then deepspeed train.py; else echo "port $MASTER_PORT."; fi'
    said = user.run(manifest(command=["sh", "-c", line])).stdout
    assert "port " in said and "port 0." not in said
