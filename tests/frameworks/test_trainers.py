"""Lightning and the Hugging Face Trainer with their callbacks, through a kill and a resize."""

import os
import signal
import subprocess
from collections import Counter

import pytest
from upgrade.releases import LAST, Release

from harness import ROOT, SCRIPTS, manifest, until

# Nothing here depends on the back end, and these libraries take long to import.
pytestmark = pytest.mark.local
SAMPLES, EPOCHS = 120, 8


def steps(user, round_):
    return [event["step"] for event in user.events("step", round=round_)]


def start(user, *arguments, replicas):
    user.use("trainers")
    command = ["python", str(SCRIPTS / arguments[0]), *arguments[1:]]
    user.apply(manifest(command=command, replicas=replicas, minReplicas=1, maxReplicas=2))
    return user.ranks(1, replicas)


def kill_and_resize(user, victim, size):
    """Returns how often each sample was committed."""
    os.kill(victim["pid"], signal.SIGKILL)
    second = user.ranks(2, victim["world_size"])
    assert second[0]["resumed"] > 0
    until(lambda: "loss" in user.status().get("progress", {}).get("metrics", {}), user.status)
    user("scale", "job", "--replicas", size)
    third = user.ranks(3, size)
    assert {rank["resumed"] for rank in third} == {max(steps(user, 2))}
    assert all(rank["warm"] for rank in second + third)
    status = user.finish()
    assert status["counts"] == {"failures": 1, "disruptions": 0, "resizes": 1}
    last = user.events("done")[0]["step"]
    assert (status["progress"]["step"], status["progress"]["total"]) == (last, last)
    kept = [e for e in user.events("step") if e["round"] > 1 or e["step"] <= second[0]["resumed"]]
    return Counter(sample for event in kept for sample in event["ids"])


@pytest.mark.parametrize(("sampler", "before", "after"), [("stock", 2, 1), ("ours", 1, 2)])
def test_lightning(user, sampler, before, after):
    ranks = start(user, "lightning_fit.py", sampler, replicas=before)
    until(lambda: len(set(steps(user, 1))) > 20)
    counts = kill_and_resize(user, ranks[0], after)
    if sampler == "ours":  # 17 batches of 7, and one sample that a second rank borrows
        borrowed = [e["ids"] for e in user.events("step", rank=1) if e["step"] % 18 == 0]
        counts -= Counter(sample for (sample,) in borrowed)
    assert counts == dict.fromkeys(range(SAMPLES), EPOCHS)
    # The global batch has stayed, and so the number of steps.
    assert user.events("done")[0]["step"] == (18 if sampler == "ours" else 15) * EPOCHS
    assert {event["epoch"] for event in user.events("epoch")} == set(range(EPOCHS))
    assert user.events("done")[0]["weights"] == pytest.approx([0, 1, 2, 3], abs=0.01)
    # A survivor of the kill saves to the disk.
    assert user("logs", "job").stdout.count("from memory") >= (2 if before == 1 else 1)


def test_the_hugging_face_trainer(user):
    ranks = start(user, "huggingface_train.py", replicas=1)

    def sealed():
        return sorted(user.folder.glob("saved/*/paceline.json"), key=lambda p: p.stat().st_mtime)

    until(lambda: len(sealed()) > 1)
    # While it stands still, so that this stays the newest.
    os.kill(ranks[0]["pid"], signal.SIGSTOP)
    found = sealed()
    os.truncate(found[-1].with_name("optimizer.pt"), 100)
    assert kill_and_resize(user, ranks[0], 2) == dict.fromkeys(range(SAMPLES), EPOCHS)
    done = user.events("done", rank=0)[0]
    assert done["step"] == 15 * EPOCHS and done["losses"][-1] < done["losses"][0] / 4
    logs = user("logs", "job").stdout
    assert f"{found[-1].parent.name} is damaged: optimizer.pt has 100 of its" in logs, logs
    assert "keeping the global batch of 8: 2 devices, 4 samples each" in logs
    assert len(sealed()) <= 3


def run_cases(user, script, *cases, ranks=1):
    """The scripts assert weights, batches and files. Returns the cases that have passed."""
    python = user.use("trainers") / "bin/python"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] * (ranks > 1)
    done = subprocess.run(
        [python, *launcher, SCRIPTS / script, *cases],
        env=user.env | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "1"},
        cwd=user.folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-8000:]
    return done.stdout.count("passed")


@pytest.mark.slow
def test_a_lightning_fit_that_is_stopped_at_every_step_equals_an_undisturbed_one(user):
    assert run_cases(user, "lightning_cases.py") == 26
    assert run_cases(user, "lightning_cases.py", "averaged", "accumulated", ranks=2) == 4


@pytest.mark.slow
def test_a_trainer_that_is_stopped_at_every_step_equals_an_undisturbed_one(user):
    assert run_cases(user, "huggingface_cases.py") == 14
    assert run_cases(user, "huggingface_cases.py", "uneven_batch", "rotated", ranks=2) == 4


def test_the_directories_of_the_last_release_resume(user):
    source = Release(LAST, user.folder / "release").package.parent
    assert run_cases(user, "trainers_upgrade.py", source) == 4
