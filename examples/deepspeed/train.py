"""Trains a small classifier on scikit-learn's digits with DeepSpeed. It does not use Paceline.

It resumes from the checkpoint of the step that out/latest names. That works with any number of
processes because config.json leaves ZeRO off and sets the global batch size.
"""

import argparse
import time
from pathlib import Path

import deepspeed
import torch
from sklearn.datasets import load_digits
from torch import nn

HELD_OUT = 297
SAVE_EVERY = 20
STEP_SECONDS = 0.02  # simulates the compute time of a real model
LATEST = Path("out/latest")


def tag(step: int) -> str:
    """Returns one of two alternating tags, so that the latest checkpoint is always complete."""
    return f"state-{step // SAVE_EVERY % 2}"


def main() -> nn.Module:
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()
    # On CPUs, DeepSpeed would first spend a minute compiling an operator that only inference uses.
    deepspeed.ops.__compatible_ops__ = {}

    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    engine, *_ = deepspeed.initialize(args=args, model=model, optimizer=optimizer)
    rank, world = engine.global_rank, engine.world_size
    digits = load_digits()
    images = torch.from_numpy(digits.data).float().to(engine.device) / 16
    labels = torch.from_numpy(digits.target).to(engine.device)

    done = int(LATEST.read_text()) if LATEST.exists() else 0
    if done:
        engine.load_checkpoint("out", tag(done))
        if rank == 0:
            print(f"resuming after step {done} with {world} processes")
    for step in range(done + 1, args.steps + 1):
        dice = torch.Generator().manual_seed(step)
        batch = torch.randint(HELD_OUT, len(images), [engine.train_batch_size()], generator=dice)
        mine = batch[rank::world]
        engine.backward(nn.functional.cross_entropy(engine(images[mine]), labels[mine]))
        engine.step()
        if step % SAVE_EVERY == 0:
            engine.save_checkpoint("out", tag(step), save_latest=False)
            if rank == 0:
                LATEST.with_suffix(".new").write_text(str(step))
                LATEST.with_suffix(".new").replace(LATEST)
        time.sleep(STEP_SECONDS)

    if rank == 0:
        right = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
        print(f"accuracy on held-out digits: {right.float().mean():.3f}")
    torch.distributed.destroy_process_group()
    return model


if __name__ == "__main__":
    main()
