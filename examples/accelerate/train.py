"""Trains a small classifier on scikit-learn's digits with Accelerate. It does not use Paceline.

It resumes from the checkpoint of the step that out/latest names, with any number of processes.
"""

import argparse
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn

BATCH = 96  # the global batch, so that the result is the same with any number of processes
HELD_OUT = 297
SAVE_EVERY = 20
STEP_SECONDS = 0.02  # simulates the compute time of a real model
LATEST = Path("out/latest")


def checkpoint(step: int) -> str:
    """Returns one of two alternating directories, so that the latest checkpoint is complete."""
    return f"out/state-{step // SAVE_EVERY % 2}"


def main() -> nn.Module:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    steps = parser.parse_args().steps
    accelerator = Accelerator()
    rank, world = accelerator.process_index, accelerator.num_processes

    digits = load_digits()
    images = torch.from_numpy(digits.data).float().to(accelerator.device) / 16
    labels = torch.from_numpy(digits.target).to(accelerator.device)
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parallel, optimizer = accelerator.prepare(model, optimizer)

    done = int(LATEST.read_text()) if LATEST.exists() else 0
    if done:
        accelerator.load_state(checkpoint(done))
        if accelerator.is_main_process:
            print(f"resuming after step {done} with {world} processes")
    for step in range(done + 1, steps + 1):
        dice = torch.Generator().manual_seed(step)
        mine = torch.randint(HELD_OUT, len(images), [BATCH], generator=dice)[rank::world]
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(parallel(images[mine]), labels[mine]))
        optimizer.step()
        if step % SAVE_EVERY == 0:
            accelerator.save_state(checkpoint(step))
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                LATEST.with_suffix(".new").write_text(str(step))
                LATEST.with_suffix(".new").replace(LATEST)
        time.sleep(STEP_SECONDS)

    if accelerator.is_main_process:
        right = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        print(f"accuracy on held-out digits: {right.float().mean():.3f}")
    # DDP must go first. If it outlives the process group, gloo can deadlock as DDP is freed.
    del parallel
    accelerator.free_memory()
    accelerator.end_training()
    return model


if __name__ == "__main__":
    main()
