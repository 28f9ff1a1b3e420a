"""Real DDP over gloo, judged by what it learns."""

import json
import os
import re
import runpy
import signal
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from forked_ranks import results
from torch import distributed

from harness import BIN, SCRIPTS, alive, manifest, until

pytestmark = pytest.mark.local
TRAIN = Path(__file__).parents[2] / "examples" / "digits" / "train.py"
STEPS = 400


def train_undisturbed(folder):
    example = runpy.run_path(str(TRAIN))["main"]

    def rank(_):
        distributed.init_process_group = time.sleep = lambda _: None
        example(folder, STEPS)

    results(rank, 2)


class Steps:
    def __init__(self, user, name):
        self._user, self._log = user, user.folder / name / "steps.log"

    def all(self):
        lines = self._log.read_text().split("\n")[:-1] if self._log.exists() else []
        return [
            dict(zip(["pid", "rank", "world", "step"], map(int, line.split()[1:]), strict=True))
            for line in lines
        ]

    def fresh(self, rank, world, old=()):
        """Waits until a process not in `old` has done some steps, past a checkpoint."""

        def found():
            steps = [
                s
                for s in self.all()
                if (s["rank"], s["world"]) == (rank, world) and s["pid"] not in old
            ]
            return steps[14:] and steps[-1]

        return until(found, self._user.status, pause=0.1)

    def pids(self):
        return {step["pid"] for step in self.all()}


@pytest.mark.slow
def test_kills_of_any_rank_and_of_the_controller_leave_the_weights_of_an_undisturbed_run(owner):
    run = owner.start(
        "run", "--name", "job", "--nproc-per-node=2", "--max-restarts=3", TRAIN, "job", STEPS
    )
    steps, old = Steps(owner, "job"), set()
    for rank in (1, 0, 0):
        victim = steps.fresh(rank, 2, old)
        old = steps.pids()
        os.kill(victim["pid"], signal.SIGKILL)
    survivor = steps.fresh(0, 2, old)
    controller = owner.controller_pid()
    os.kill(controller, signal.SIGKILL)
    assert run.wait() == 0, owner.printed()

    assert not alive(controller)
    assert {"pid": survivor["pid"], "rank": 0, "world": 2, "step": STEPS} in steps.all()
    status = owner.status()
    assert (status["round"], status["counts"]) == (
        4,
        {"failures": 3, "disruptions": 0, "resizes": 0},
    )
    assert re.findall(r"paceline: round \d: rank (\d)", owner.printed()) == ["1", "0", "0"]
    assert float(re.search(r"held-out digits: (\S+)", owner.printed())[1]) > 0.9
    train_undisturbed(owner.folder / "calm")
    calm, job = (torch.load(owner.folder / name / "checkpoint.pt") for name in ("calm", "job"))
    assert calm["step"] == job["step"] == STEPS
    torch.testing.assert_close(job["model"], calm["model"], rtol=0, atol=0)


@pytest.mark.slow
def test_every_round_has_a_fresh_rendezvous_and_the_culprit_is_always_named(user):
    line = f"torchrun --nproc-per-node 2 {SCRIPTS / 'all_reduce.py'}"
    user.apply(manifest(command=["sh", "-c", line], replicas=2, policy={"backoffLimit": -1}))
    ports = []
    for round_ in range(1, 7):
        ranks = user.ranks(round_, 4)
        (port,) = {rank["port"] for rank in ranks}
        ports.append(port)
        victim = ranks[round_ % 4]
        if round_ == 4:
            os.kill(victim["supervisor"], signal.SIGKILL)
        elif round_ % 3 == 0:
            user("restart", "job")  # which also keeps the rounds from backing off
        elif round_ % 5 == 0:
            user.write(f"raise-{victim['pid']}", "")
        else:
            os.kill(victim["pid"], signal.SIGKILL)
        user.ranks(round_ + 1, 4)
        incident = user.status()["incident"]
        if round_ % 3 and round_ != 4:
            assert (incident["rank"], incident["exitCode"]) == (
                victim["rank"],
                137 if round_ % 5 else 42,
            )
    assert all(one != next_ for one, next_ in pairwise(ports))
    assert user.status()["counts"] == {"failures": 4, "disruptions": 2, "resizes": 0}


@pytest.mark.slow
def test_warm_and_cold_ranks_and_their_data_loader_workers_see_the_same(user):
    shared = {"processes": 2, "command": ["python", str(SCRIPTS / "torch_observer.py")]}
    user.apply(manifest("warm", **shared), manifest("cold", **shared, spec={"warmStart": False}))
    first, cold = (user.ranks(1, 2, name) for name in ("warm", "cold"))
    os.kill(first[1]["pid"], signal.SIGKILL)
    second = user.ranks(2, 2, "warm")
    assert "spawn" in second[0]["seen"] and "spawn" not in first[0]["seen"]
    first[0]["seen"]["spawn"] = cold[0]["seen"]["spawn"]
    for warm in (first, second):
        assert [rank["seen"] for rank in warm] == [rank["seen"] for rank in cold]
    assert cold[0]["seen"]["total"] == 2 and "True" in cold[0]["seen"]["spawn"][0]
    fresh = [number for rank in first + second + cold for number in rank["fresh"]]
    assert len(set(fresh)) == len(fresh)
    assert "paceline:" not in user("logs", "warm").stdout  # nothing made it start cold


def test_ranks_get_torchruns_whole_environment(user):
    user.write(
        "show.py",
        "import json, os\n"
        "json.dump(dict(os.environ), open(os.environ['OUT'] + os.environ['RANK'], 'w'))",
    )
    flags = [
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--max-restarts=5",
        "show.py",
    ]
    subprocess.run(
        [BIN / "torchrun", *flags], env=user.env | {"OUT": "theirs"}, cwd=user.folder, check=True
    )
    user("run", *flags, env={"OUT": "ours"})
    for rank in "01":
        theirs, ours = (
            json.loads((user.folder / f"{who}{rank}").read_text()) for who in ("theirs", "ours")
        )
        unique = {"OUT", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
        assert unique <= set(ours)
        assert {
            name: value for name, value in theirs.items() if ours.get(name) != value
        }.keys() == unique
