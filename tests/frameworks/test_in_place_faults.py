"""A real DDP job of a fixed size ends with the bits of an undisturbed run, whatever is killed.

`python -m chaos --in-place` has many more faults and shapes of job.
"""

import json
import runpy
import sys

import pytest
import torch
from forked_ranks import results

from harness import SCRIPTS, manifest

pytestmark = pytest.mark.local
SCRIPT = str(SCRIPTS / "in_place_training.py")
FEATURES = ["dropout", "accumulate", "evaluates"]
ENV = {"EPOCHS": "2", "PAUSE": "0"}  # each epoch has 20 steps


def train(user, ranks, faults, rounds):
    """Returns the job's status and each process's [rank, first step], if the results are equal."""
    user.write("job/faults.json", json.dumps(faults))
    user.write("undisturbed/faults.json", "[]")
    command, policy = ["python", SCRIPT, "job", *FEATURES], {"backoffLimit": len(faults)}
    user.apply(manifest(command=command, processes=ranks, env=ENV, policy=policy))

    def undisturbed(_):
        torch.distributed.init_process_group = lambda _: None
        sys.argv[1:] = [str(user.folder / "undisturbed"), *FEATURES]
        runpy.run_path(SCRIPT)

    results(undisturbed, ranks, lambda _: ENV)
    status = user.reaches("Succeeded")
    assert status["round"] == rounds, status["incident"]
    got, expected = (
        {path.name: torch.load(path) for path in (user.folder / name).glob("*.pt")}
        for name in ("job", "undisturbed")
    )
    assert sorted(got) == ["epoch-0.pt", "epoch-1.pt", "result.pt"]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    starts = (json.loads(path.read_text())[:2] for path in user.folder.glob("job/process-*"))
    return status, sorted(starts)


def test_only_the_killed_ranks_start_again(user):
    between_epochs, in_the_last_step = [2, 20, "commit"], [1, 39, "backward"]
    two_at_once = [[0, 27, "forward"], [1, 27, "forward"]]
    faults = [[0, 14, "backward"], between_epochs, *two_at_once, in_the_last_step]
    _, starts = train(user, 3, faults, rounds=1)
    assert starts == [[0, 0], [0, 12], [0, 26], [1, 0], [1, 26], [1, 38], [2, 0], [2, 20]]


def test_a_fault_in_the_evaluation_of_rank_0_repeats_the_evaluation_and_no_step(user):
    status, starts = train(user, 2, [[0, 20, "evaluation"]], rounds=2)
    assert "before it had finished its own work" in status["incident"]["fallback"]
    assert status["counts"]["failures"] == 1
    assert starts == [[0, 0], [0, 20], [1, 0], [1, 20]]
