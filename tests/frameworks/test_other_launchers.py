"""The real `accelerate launch` and `deepspeed` as the command of a PyTorch job."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest
import yaml

from harness import ROOT, SCRIPTS, manifest, until

TRANSLATE = ROOT / "src/paceline/supervisor/inside/translate.py"


class Example:
    """One of examples/, which starts with one replica and trains until it is told how far to go."""

    def __init__(self, user, name, spelling):
        self.user, self.name, self.folder = user, name, user.folder / name
        shutil.copytree(ROOT / "examples" / name, self.folder)
        shutil.copy(SCRIPTS / "watched_example.py", self.folder)
        user.write(f"{name}/steps", "")
        self.job = yaml.safe_load((self.folder / "job.yaml").read_text())
        role = self.job["spec"]["roles"]["worker"]
        command = [word.replace("train.py", "watched_example.py") for word in role["command"]]
        role |= {"replicas": 1, "workingDir": str(self.folder), "command": spelling(command)}
        role["env"] = {"CUDA_VISIBLE_DEVICES": "15,17", "OMP_NUM_THREADS": "1"}

    def saved(self):
        latest = self.folder / "out/latest"
        return int(latest.read_text()) if latest.exists() else 0

    def trains(self, round_, size):
        """Its ranks, once they have saved a checkpoint."""
        ranks, before = self.user.ranks(round_, size, self.name), self.saved()
        until(lambda: self.saved() > before, lambda: self.user.status(self.name), pause=0.1)
        return ranks


def with_own_flags(command):
    """As in a manifest that was written for an operator which starts one launcher in each pod."""
    return [*command[:2], "--machine_rank=$(RANK)", *command[2:]]


def in_a_line(command):
    return ["sh", "-c", f"echo once >> prelude && {shlex.join(command)} && echo once >> epilogue"]


def has_accelerates_variables(user):
    assert {rank["env"]["ACCELERATE_USE_CPU"] for rank in user.events(job="accelerate")} == {"True"}


def has_deepspeeds_variables(user):
    ranks = [*user.ranks(1, 1, "deepspeed"), *user.ranks(3, 2, "deepspeed")]
    assert {rank["argv"][1] for rank in ranks} == {"--local_rank=0"}
    places = [(rank["env"]["CROSS_RANK"], rank["env"]["CROSS_SIZE"]) for rank in ranks]
    assert places == [("0", "1"), ("0", "2"), ("1", "2")]
    # DeepSpeed says 0, meaning the first. Where Paceline has GPUs to assign, this role gets none.
    assert {rank["env"]["CUDA_VISIBLE_DEVICES"] for rank in ranks} in ({"15"}, {""})


CHECKS = {"accelerate": has_accelerates_variables, "deepspeed": has_deepspeeds_variables}


@pytest.mark.slow
@pytest.mark.once("local")
def test_the_examples_grow_survive_a_killed_rank_and_learn(user):
    user.use("launchers")
    examples = [Example(user, "accelerate", with_own_flags), Example(user, "deepspeed", in_a_line)]
    user.apply(*(example.job for example in examples))
    for example in examples:
        example.trains(1, 1)
        user("scale", example.name, "--replicas", 2)
    for example in examples:
        victim = example.trains(2, 2)[example.name == "deepspeed"]
        user.write(f"{example.name}/steps", str(example.saved() + 200))
        os.kill(victim["pid"], signal.SIGKILL)

    for example in examples:
        name = example.name
        status = user.reaches("Succeeded", name)
        assert status["counts"] == {"failures": 1, "disruptions": 0, "resizes": 1}
        assert [rank["warm"] for rank in user.events(job=name)] == [True] * 5
        # The ranks saw different digits, so equal weights show that they were one group.
        first, second = user.events("trained", job=name)
        assert first["weights"] == second["weights"]
        logs = user("logs", name)
        said = logs.stdout + logs.stderr
        assert len(re.findall(r"resuming after step \d+ with 2 processes", said)) == 2
        assert float(re.search(r"held-out digits: ([\d.]+)", said)[1]) > 0.9
        if example.job["spec"]["roles"]["worker"]["command"][0] == "sh":
            assert (example.folder / "prelude").read_text() == "once\n" * 5
            assert (example.folder / "epilogue").read_text() == "once\n" * 2
        CHECKS[name](user)


SHOWS = """import os, sys
is_warm = "boot.py" in open("/proc/self/cmdline").read()
print("shows", is_warm, os.environ.get("ACCELERATE_USE_CPU"), *sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        pytest.param(
            ["sh", "-c", "accelerate launch --cpu shows.py a && true"],
            "shows True True a\n",
            marks=pytest.mark.once("cluster"),
            id="accelerate-in-a-line",
        ),
        pytest.param(
            ["python", "-m", "deepspeed.launcher.runner", "--num_gpus", "1", "shows.py"],
            "shows True None --local_rank=0\n",
            marks=pytest.mark.once("cluster"),
            id="deepspeed-as-a-module",
        ),
    ],
)
def test_the_other_spellings_are_taken_over_too(user, command, shown):
    """After the takeover, the ranks are the same as above, and as those of any PyTorch job."""
    user.use("launchers")
    user.write("shows.py", SHOWS)
    assert shown in user.run(manifest(command=command)).stdout


FILES = {
    "hosts": "a slots=4\nb slots=4\n",
    ".deepspeed_env": "# for the network\nNCCL_DEBUG='INFO'\n\n",
    "fsdp.yaml": "distributed_type: FSDP\nnum_machines: 4\nnum_processes: 12\n"
    "fsdp_config: {fsdp_version: 2, fsdp_offload_params: true}\n",
    "zero.yaml": "distributed_type: DEEPSPEED\nnum_machines: 2\nnum_processes: 4\n"
    "deepspeed_config: {zero_stage: 3, deepspeed_multinode_launcher: pdsh}\n",
    "mpi.yaml": "distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\n"
    "mpirun_config: {mpirun_hostfile: hosts}\n",
    "tpu.yaml": "distributed_type: XLA\nnum_processes: 8\n",
}
A, D = "accelerate launch", "deepspeed"
# The launcher, its arguments and the role's processes; each rank's command, and some variables.
STARTED = {
    "defaults": (A, "--num_machines 2 a.py", 1, ["python a.py"], {"ACCELERATE_USE_CPU": "True"}),
    "gpus": (
        A,
        "--multi_gpu --num_processes 4 --num_machines 2 --gpu_ids 2,3 --mixed_precision fp16 -m a",
        1,
        ["python -u -m a"] * 2,
        {"ACCELERATE_MIXED_PRECISION": "fp16"},
    ),
    "fsdp": (
        A,
        "--config_file fsdp.yaml a.py",
        1,
        ["python -u a.py"] * 3,
        {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_OFFLOAD_PARAMS": "true"},
    ),
    "zero": (
        A,
        "--config_file zero.yaml --no_python ./a",
        1,
        ["./a"] * 2,
        {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
    ),
    "mpi": (A, "--config_file mpi.yaml a.py", 1, ["python a.py"] * 2, {}),
    "role's count": (A, "--config_file fsdp.yaml a.py", 2, ["python -u a.py"] * 2, {}),
    "hostfile": (
        D,
        "--hostfile hosts --include a:1,3@b:0,2 --launcher openmpi a.py",
        1,
        ["python -u a.py --local_rank=0", "python -u a.py --local_rank=1"],
        {"CUDA_VISIBLE_DEVICES": "1,3", "LOCAL_SIZE": "2", "NCCL_DEBUG": "INFO"},
    ),
    "no ssh": (
        D,
        "--num_nodes 3 --num_gpus 2 --no_ssh --node_rank 2 --no_local_rank --module a",
        1,
        ["python -u -m a"] * 2,
        {"CUDA_VISIBLE_DEVICES": "0,1"},
    ),
    "role's slots": (D, "-H hosts --no_local_rank a.py", 3, ["python -u a.py"] * 3, {}),
}
DECLINED = {
    "tpu": (A, "--config_file tpu.yaml a.py", 1, "on TPUs"),
    "tuning": (D, "--autotuning run a.py", 1, "--autotuning"),
}
REFUSED = {
    "no config": (A, "--config_file missing.yaml a.py", 1, "`missing.yaml` does not exist"),
    "too few": (A, "--cpu --num_processes 2 --num_machines 4 a.py", 1, "fewer than num_machines"),
    "bad flag": (D, "--num_gpus many a.py", 1, "invalid int value: 'many'"),
}


@pytest.mark.local
def test_flags_and_config_files_mean_what_they_mean_to_the_launcher(user):
    python = user.use("launchers") / "bin/python"
    for name, text in FILES.items():
        user.write(name, text)
    requests = {
        name: {"launcher": launcher, "arguments": [*words.split(), "--own", "a b"]}
        | {"processes": processes, "replicas": 2, "as_module": False}
        for name, (launcher, words, processes, *_) in (STARTED | DECLINED | REFUSED).items()
    }
    subprocess.run(
        [python, SCRIPTS / "translations.py", TRANSLATE],
        input=json.dumps(requests).encode(),
        env=user.env | {"HOME": str(user.folder), "HF_HOME": str(user.folder)},
        cwd=user.folder,
        check=True,
    )
    answers = json.loads((user.folder / "answers.json").read_text())

    for name, (*_, commands, variables) in STARTED.items():
        answer = answers[name]
        assert answer["code"] == 0, answer["said"]
        named = [" ".join(words).replace(str(python), "python") for words in answer["commands"]]
        assert (named, answer["own_arguments"]) == (commands, 2), name
        assert {key: answer["env"].get(key) for key in variables} == variables, name
    said_of_machines = {
        "defaults": [2, None, ""],
        "fsdp": [4, 0, ""],
        "hostfile": [2, None, "b"],
        "no ssh": [3, 2, "localhost"],
    }
    assert {name: answers[name]["nodes"] for name in said_of_machines} == said_of_machines
    assert "`processes`, 2, overrides its own count, 3" in answers["role's count"]["notes"][0]
    for name, (*_, why) in DECLINED.items():
        assert why in answers[name]["declined"]
    for name, (*_, why) in REFUSED.items():
        assert answers[name]["code"] > 0, name
        assert why in answers[name]["said"]
    assert (user.folder / ".deepspeed_env").read_text() == FILES[".deepspeed_env"]


@pytest.mark.local
def test_a_wrapper_decides_anew_and_the_launcher_is_asked_only_about_other_flags(user):
    """The third call is one machine's part of two, which must not train."""
    folder = user.use("launchers")
    user.write("train.py", "import sys\nprint(sys.argv[1], file=open('seen', 'a'))\nsys.exit(1)")
    user.write(
        "run.sh",
        f"""INIT=scratch; [ -f seen ] && INIT=resume
[ $PACELINE_ROUND = 3 ] && MACHINES='--num_machines 2 --machine_rank 0 --num_processes 2'
{folder}/bin/accelerate launch --cpu $MACHINES train.py $INIT
""",
    )
    done = user.run(manifest(command=["bash", "run.sh"], policy={"backoffLimit": 2}), code=2)
    assert (user.folder / "seen").read_text().split() == ["scratch", "resume"]
    assert "it is node 0 of 2" in done.stderr
    assert (done.stdout + done.stderr).count("were not passed to `accelerate launch`") == 2
