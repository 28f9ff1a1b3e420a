"""One real DDP job takes every fault in turn, each at a random rank, and `why` must name both."""

import json
import os
import random

import pytest

from harness import SCRIPTS, manifest, until

pytestmark = pytest.mark.local
REPLICAS, PROCESSES = 2, 2
# The unit tests of diagnosis have the other kinds, which differ only in the text of their error.
# The fault, its kind, and what `why` must show of it. The slow ones are spread among the others,
# since rounds that keep dying young are followed by ever longer pauses.
FAULTS = [
    ("sleep", "Hang", "sleeps at faulty.py"),
    ("exception", "Exception", "in exception\n    raise ValueError"),
    ("own_exception", "Exception", "exited with code 1: BadBatch"),
    ("exit_code", "Exit", "exited with code 3"),
    ("stopped", "Hang", "is stopped by a signal at faulty.py"),
    ("killed", "Signal", "SIGKILL"),
    ("segfault", "Signal", " in segfault"),
    ("abort", "Signal", " in abort"),
    ("sleep_past_a_collective_timeout", "Hang", "a collective timed out in rank"),
    ("host_memory", "OutOfMemory", "can't allocate memory"),
    ("gpu_memory", "GpuOutOfMemory", "smaller batches"),
    ("exit_only_when_stopped", "Exception", "slow to exit: IndexError: no such sample"),
    ("missing_module", "MissingModule", "no_such_library"),
    ("other_collective", "Hang", "waits in barrier at faulty.py"),
    ("missing_command", "MissingCommand", "no-such-program"),
    ("known_to_the_user", "Throttled", "Ask for more bandwidth."),
    ("exit_after_its_victims", "Exception", "KeyError: 'label'"),
    ("exception_with_a_thread_left", "Exception", "ZeroDivisionError: empty batch"),
    ("early_exit", "EarlyExit", "exited with code 0 while other ranks still needed it"),
]


@pytest.mark.slow
def test_why_names_the_rank_and_the_kind_of_every_fault(user):
    seed = int(os.environ.get("PACELINE_TEST_SEED") or random.randrange(10**6))
    print(f"PACELINE_TEST_SEED={seed}")
    chance = random.Random(seed)
    rule = {"pattern": r"bucket says \w+", "kind": "Throttled", "advice": "Ask for more bandwidth."}
    user.apply(
        manifest(
            command=["python", str(SCRIPTS / "faulty.py")],
            replicas=REPLICAS,
            processes=PROCESSES,
            policy={"backoffLimit": len(FAULTS) - 1},
            spec={"monitor": {"hangTimeoutSeconds": 3, "rules": [rule], "nodeFailureLimit": 0}},
        )
    )
    wrong = []
    for round_, (fault, kind, shown) in enumerate(FAULTS, 1):
        rank = chance.randrange(REPLICAS * PROCESSES)
        user.write("order", json.dumps([fault, rank])).rename(user.folder / f"fault-{round_}")
        until(lambda n=round_: user.status()["counts"]["failures"] >= n, user.status, pause=0.1)
        answer = json.loads(user("why", "job", "-o", "json").stdout)
        cause = answer["cause"]
        assert cause["round"] == round_, answer
        found = cause["kind"], cause["role"], cause["index"], cause["rank"]
        text = "\n".join([cause["message"], answer["trace"], answer["advice"]])
        if found != (kind, "worker", rank // PROCESSES, rank) or shown not in text:
            wrong.append(f"{fault} at rank {rank}: {found}\n{text}")
        if kind == "Hang":
            first = answer["stacks"][0]
            assert first["ranks"] == [rank], answer
            assert fault in [frame["function"] for frame in first["frames"]], answer
    assert not wrong, "\n\n".join(wrong)
    assert user.reaches("Failed")["counts"] == {
        "failures": len(FAULTS),
        "disruptions": 0,
        "resizes": 0,
    }
