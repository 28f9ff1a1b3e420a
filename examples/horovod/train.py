"""Trains a small classifier on synthetic clusters with elastic Horovod, without Paceline's API.

Usage: train.py DIR STEPS

After each step every rank appends "host pid size step" to DIR/steps.log. Training ends early
once DIR/stop exists.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import horovod.torch as hvd
import torch
from torch import nn

CLASSES, FEATURES = 10, 32
BATCH = 96  # the global batch, so that the result is the same with any number of ranks
STEP_SECONDS = 0.1  # simulates the compute time of a real model
CENTRES = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))


def samples(seed: int, count: int) -> tuple[Any, Any]:
    dice = torch.Generator().manual_seed(seed + 1)
    labels = torch.randint(CLASSES, [count], generator=dice)
    return CENTRES[labels] + torch.randn(count, FEATURES, generator=dice), labels


def train(state: Any, folder: Path, steps: int) -> None:
    """Trains. When the workers change, Horovod calls it again with the last committed state."""
    while state.step < steps and not hvd.broadcast_object((folder / "stop").exists()):
        state.step += 1
        points, labels = (each[hvd.rank() :: hvd.size()] for each in samples(state.step, BATCH))
        state.optimizer.zero_grad()
        nn.functional.cross_entropy(state.model(points), labels).backward()
        state.optimizer.step()
        with (folder / "steps.log").open("a") as log:
            log.write(f"{os.environ['HOROVOD_HOSTNAME']} {os.getpid()} {hvd.size()} {state.step}\n")
        time.sleep(STEP_SECONDS)
        state.commit()


def main(folder: Path, steps: int) -> None:
    hvd.init()
    torch.set_num_threads(1)
    folder.mkdir(exist_ok=True)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.2), named_parameters=model.named_parameters()
    )
    state = hvd.elastic.TorchState(model, optimizer, step=0)
    hvd.elastic.run(train)(state, folder, steps)

    points, labels = samples(0, 1000)
    right = model(points).argmax(1) == labels
    checksum = sum(weights.sum().item() for weights in model.parameters())
    print(f"accuracy on held-out points: {right.float().mean():.3f}; weights sum to {checksum:.6f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
