"""The last snapshot of a real job reaches the disk when its ranks cannot write it."""

import torch

from harness import manifest, until

# It evaluates after every five steps: for ever the first time, and with an error the second time.
SCRIPT = """
import os, sys, time, torch
from paceline import train
model = torch.nn.Linear(1, 1)
torch.nn.init.zeros_(model.bias)
state = train.State("saved", model=model)
first = state.step
while state.step < first + 5:
    model.bias.data += 1
    state.commit()
state._snapshot(to_disk=False, writing=False)
open(f"evaluating-{state.step}", "w").close()
if first:
    raise ValueError("the evaluation has failed")
time.sleep(600)
"""


def test_a_suspension_during_an_evaluation_and_a_failure_lose_no_snapshot(user):
    def biases():
        files = sorted(user.folder.glob("saved/step-*[0-9]/state.pt"))
        return [torch.load(file)["model"]["bias"].item() for file in files]

    (user.folder / "train.py").write_text(SCRIPT)
    policy = {"gracePeriodSeconds": 1, "backoffLimit": 0}
    user.apply(manifest(command=["python", "train.py"], policy=policy))
    until((user.folder / "evaluating-5").exists)
    user("suspend", "job")
    user.reaches("Suspended")
    until(lambda: biases() == [5])
    user("resume", "job")
    user.reaches("Failed")
    until(lambda: biases() == [5, 10])
    assert "resumed at step 5 from" in user("logs", "job").stdout


def test_a_job_whose_directory_is_refused_is_not_retried(user):
    (user.folder / "train.py").write_text(
        "from paceline import train\n"
        "open('starts', 'a').write('x')\n"
        "for rate in (1, 2):\n"
        "    train.State('saved', total=1, experiment={'rate': rate}).commit()\n"
    )
    user.apply(manifest(command=["python", "train.py"]))
    user.reaches("Failed")
    assert (user.folder / "starts").read_text() == "x"
    assert "rate was 1 and is now 2" in user.status()["message"]
