"""Trains a small classifier on scikit-learn's digits with DDP. It does not use Paceline.

Usage: train.py DIR STEPS

It resumes from DIR/checkpoint.pt, as a script for torchrun would, and after each step appends
"time pid rank world step" to DIR/steps.log. The benchmarks read that log.
"""

import os
import sys
import time
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

BATCH = 96  # the global batch, so that the result is the same with any number of ranks
HELD_OUT = 297
SAVE_EVERY = 10
PRINT_EVERY = 50
STEP_SECONDS = 0.02  # simulates the compute time of a real model


def save(path: Path, state: dict[str, object]) -> None:
    """Writes a checkpoint atomically, because a rank can be stopped at any moment."""
    torch.save(state, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def main(folder: Path, steps: int) -> None:
    distributed.init_process_group("gloo")
    rank, world = distributed.get_rank(), distributed.get_world_size()
    folder.mkdir(exist_ok=True)

    digits = load_digits()
    images, labels = torch.from_numpy(digits.data).float() / 16, torch.from_numpy(digits.target)
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    parallel = nn.parallel.DistributedDataParallel(model)

    with (folder / "steps.log").open("a", buffering=1) as log:
        for step in range(done + 1, steps + 1):
            dice = torch.Generator().manual_seed(step)
            mine = torch.randint(HELD_OUT, len(images), [BATCH], generator=dice)[rank::world]
            loss = nn.functional.cross_entropy(parallel(images[mine]), labels[mine])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.write(f"{time.time():.4f} {os.getpid()} {rank} {world} {step}\n")
            if rank == 0 and (step % SAVE_EVERY == 0 or step == steps):
                weights, moments = model.state_dict(), optimizer.state_dict()
                save(checkpoint, {"model": weights, "optimizer": moments, "step": step})
            if rank == 0 and (step % PRINT_EVERY == 0 or step in (done + 1, steps)):
                print(f"step {step}/{steps} loss {loss.item():.4f}")
            time.sleep(STEP_SECONDS)

    if rank == 0:
        right = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        print(f"accuracy on held-out digits: {right.float().mean():.3f}")
    # DDP must go first. If it outlives the process group, gloo can deadlock as DDP is freed.
    del parallel
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
