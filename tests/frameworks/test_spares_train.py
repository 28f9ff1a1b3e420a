"""A real DDP job whose killed ranks are taken by hot spares gets an undisturbed job's weights."""

import json

import pytest
import torch

from harness import SCRIPTS, manifest, until

pytestmark = pytest.mark.local
FAULTS = [[0, 5, "backward"], [1, 17, "forward"], [0, 33, "commit"]]


def submit(user, name, faults, **role):
    user.write(f"{name}/faults.json", json.dumps(faults))
    command = ["python", str(SCRIPTS / "in_place_training.py"), name, "dropout"]
    user.apply(manifest(name, command=command, replicas=2, env={"EPOCHS": "2"}, **role))


def test_hot_spares_take_each_killed_rank_and_the_weights_stay_the_same(user):
    def is_hot_after(failures):
        status = user.status()
        assert status["round"] <= 1, status["incident"]
        spares = status["roles"].get("worker", {}).get("spares", {})
        return status["counts"]["failures"] == failures and spares.get("hot")

    submit(user, "undisturbed", [])
    holds = [user.write(f"job/hold-{at}", "") for at in range(len(FAULTS))]
    submit(user, "job", FAULTS, spares=1)
    for at, hold in enumerate(holds):
        until(lambda at=at: is_hot_after(at), lambda: user("logs", "job").stdout)
        hold.unlink()
    status, logs = user.reaches("Succeeded"), user("logs", "job").stdout
    assert status["round"] == 1, f"{status['incident']}\n{logs}"
    assert (logs.count("this spare takes rank"), logs.count("starts again")) == (3, 0), logs
    user.reaches("Succeeded", "undisturbed")
    expected, got = (
        torch.load(user.folder / name / "result.pt") for name in ("undisturbed", "job")
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
