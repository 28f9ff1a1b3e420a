"""The job of the goodput benchmark: a small DDP model, and padding that makes its state large.

Usage: trainee.py DIR STEPS, with TRAINEE_SAVES set to paceline, periodic or never. It logs
its steps as examples/digits/train.py does.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

from paceline import train

STATE_BYTES = 50_000_000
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
    checkpoint, done = folder / "checkpoint.pt", 0
    if saves == "paceline":
        state = train.State(folder / "saved", **parts)
        done = state.step
    elif checkpoint.exists():
        done = (loaded := torch.load(checkpoint))["step"]
        for name, part in parts.items():
            part.load_state_dict(loaded[name])
    if not done:
        for each in ballast:
            nn.init.ones_(each)

    with (folder / "steps.log").open("a", buffering=1) as log:
        for step in range(done + 1, steps + 1):
            time.sleep(STEP_SECONDS)
            loss = model(torch.randn(32, 64)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.write(f"{time.time():.4f} {os.getpid()} {rank} {world} {step}\n")
            if saves == "paceline":
                state.commit(loss=loss)
            elif saves == "periodic" and rank == 0 and step % SAVE_EVERY == 0:
                save(checkpoint, {"step": step} | {k: v.state_dict() for k, v in parts.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), os.environ["TRAINEE_SAVES"])
