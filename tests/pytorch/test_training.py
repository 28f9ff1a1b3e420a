"""Real DDP over gloo, judged by what it learns."""

import json
import os
import re
import signal
import subprocess
from itertools import pairwise
from pathlib import Path

from harness import BIN, SCRIPTS, alive, manifest, until

TRAIN = Path(__file__).parents[2] / "examples" / "digits" / "train.py"
SAME_WEIGHTS = """
import sys, torch
a, b = (torch.load(f"{name}/checkpoint.pt") for name in sys.argv[1:])
assert a["step"] == b["step"] and all(torch.equal(a["model"][k], b["model"][k]) for k in a["model"])
"""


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

        return until(found, self._user.status)

    def pids(self):
        return {step["pid"] for step in self.all()}


def test_kills_of_any_rank_and_of_the_controller_leave_the_weights_of_an_undisturbed_run(owner):
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    env = owner.env | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, TRAIN, "calm", "400"], env=env, cwd=owner.folder, check=True)

    run = owner.start(
        "run", "--name", "job", "--nproc-per-node=2", "--max-restarts=3", TRAIN, "job", 400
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
    assert {"pid": survivor["pid"], "rank": 0, "world": 2, "step": 400} in steps.all()
    status = owner.status()
    assert (status["round"], status["counts"]) == (
        4,
        {"failures": 3, "disruptions": 0, "resizes": 0},
    )
    assert re.findall(r"paceline: round \d: rank (\d)", owner.printed()) == ["1", "0", "0"]
    subprocess.run(
        [BIN / "python", "-c", SAME_WEIGHTS, "calm", "job"], cwd=owner.folder, check=True
    )


def test_sizes_2_3_1_2_end_with_a_trained_model(user):
    # The number of steps is read afresh in each round, so that the job cannot finish too early.
    launch = "import runpy, sys; sys.argv[1:] = 'job', open('steps').read()\n"
    launch += f"runpy.run_path({str(TRAIN)!r}, run_name='__main__')"
    user.write("steps", "1000000")
    user.apply(
        manifest(
            command=["python", "-c", launch],
            replicas=2,
            minReplicas=1,
            maxReplicas=3,
            policy={"backoffLimit": 0},
        )
    )
    steps = Steps(user, "job")
    for world, following in [(2, 3), (3, 1), (1, 2)]:
        steps.fresh(0, world)
        user("scale", "job", "--replicas", following)
    user.reaches("Running", round=4)
    old = steps.pids()
    user.write("steps", str(max(300, steps.all()[-1]["step"] + 50)))
    user("restart", "job")
    status = user.reaches("Succeeded")
    assert status["counts"] == {"failures": 0, "disruptions": 1, "resizes": 3}
    resumed = [step for step in steps.all() if step["pid"] not in old]
    assert (resumed[0]["world"], resumed[0]["step"] > 1) == (2, True)
    assert float(re.search(r"held-out digits: (\S+)", user("logs", "job").stdout)[1]) > 0.9


def test_every_round_has_a_fresh_rendezvous_and_the_culprit_is_always_named(user):
    line = f"torchrun --nproc-per-node 2 {SCRIPTS / 'all_reduce.py'}"
    user.apply(manifest(command=["sh", "-c", line], replicas=2, policy={"backoffLimit": -1}))
    ports = []
    for round_ in range(1, 21):
        ranks = user.ranks(round_, 4)
        (port,) = {rank["port"] for rank in ranks}
        ports.append(port)
        victim = ranks[round_ % 4]
        if round_ in (8, 18):
            os.kill(victim["supervisor"], signal.SIGKILL)
        elif round_ % 3 == 0:
            user("restart", "job")  # which also keeps the rounds from backing off
        elif round_ % 5 == 0:
            user.write(f"raise-{victim['pid']}", "")
        else:
            os.kill(victim["pid"], signal.SIGKILL)
        user.ranks(round_ + 1, 4)
        incident = user.status()["incident"]
        if round_ % 3 and round_ != 8:
            assert (incident["rank"], incident["exitCode"]) == (
                victim["rank"],
                137 if round_ % 5 else 42,
            )
    assert all(one != next_ for one, next_ in pairwise(ports))
    assert user.status()["counts"] == {"failures": 15, "disruptions": 5, "resizes": 0}


def test_warm_and_cold_ranks_and_their_data_loader_workers_see_the_same(user):
    shared = {"processes": 2, "command": ["python", str(SCRIPTS / "torch_observer.py")]}
    user.apply(manifest("warm", **shared), manifest("cold", **shared, spec={"warmStart": False}))
    fresh = []
    for round_ in (1, 2):
        warm, cold = (user.ranks(round_, 2, name) for name in ("warm", "cold"))
        assert [rank["seen"] for rank in warm] == [rank["seen"] for rank in cold]
        assert warm[0]["seen"]["total"] == 2 * round_
        fresh += [number for rank in warm + cold for number in rank["fresh"]]
        for rank in (warm[1], cold[1]) if round_ == 1 else ():
            os.kill(rank["pid"], signal.SIGKILL)
    assert "spawn" in warm[0]["seen"]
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
