"""The job of the goodput benchmark: a small DDP model, and padding that makes its state large.

Usage: trainee.py DIR STEPS, with TRAINEE_SAVES set to paceline, periodic or never.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from bench import step_log
from paceline import train

STATE_BYTES = 50_000_000
BATCH, EPOCH_STEPS = 64, 1000
STEP_SECONDS = 0.05  # simulates a device's compute time
SAVE_EVERY = 40  # steps, which is about Young's optimum for torch.save and a crash every 20 s


def save(path: Path, value: object) -> None:
    with path.with_suffix(".new").open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".new").replace(path)


def main(folder: Path, steps: int, saves: str) -> None:
    distributed.init_process_group("gloo")
    rank, world = distributed.get_rank(), distributed.get_world_size()
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    ballast = nn.ParameterList(torch.empty(STATE_BYTES // 4 // 25) for _ in range(25))
    parts = {"model": model, "optimizer": optimizer, "ballast": ballast}
    data = torch.randn(EPOCH_STEPS * BATCH, 64, generator=torch.Generator().manual_seed(1))

    def fill_ballast() -> None:
        for each in ballast:
            nn.init.ones_(each)

    def learn(batch: torch.Tensor, weight: float = 1.0) -> None:
        time.sleep(STEP_SECONDS)
        optimizer.zero_grad()
        (model(batch).square().mean() * weight).backward()
        optimizer.step()

    if saves == "paceline":
        sampler = train.Sampler(data, batch_size=BATCH)
        loader = DataLoader(data, batch_sampler=sampler)
        state = train.State(folder / "saved", sampler=sampler, **parts)
        if not state.step:
            fill_ballast()
        for _ in sampler.epochs(max(1, steps // EPOCH_STEPS)):
            for batch in loader:
                learn(batch, sampler.weight)
                state.commit()
                step_log.append(folder, rank, world, state.step)
        return

    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        done = (loaded := torch.load(checkpoint))["step"]
        for name, part in parts.items():
            part.load_state_dict(loaded[name])
    else:
        fill_ballast()
    for step in range(done + 1, steps + 1):
        learn(data.view(EPOCH_STEPS, BATCH, -1)[step % EPOCH_STEPS, rank::world])
        step_log.append(folder, rank, world, step)
        if saves == "periodic" and rank == 0 and step % SAVE_EVERY == 0:
            save(checkpoint, {"step": step} | {k: v.state_dict() for k, v in parts.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), os.environ["TRAINEE_SAVES"])
