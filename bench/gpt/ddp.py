"""Trains the GPT with DDP. Usage: ddp.py (paceline | own) DIR STEPS

With `paceline` it uses paceline.train, and with `own` it writes checkpoints as a stock script does.
"""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from bench import step_log
from bench.gpt.model import BATCH, build, corpus, share
from paceline import train

SAVE_EVERY = 100


def with_paceline(folder: Path, steps: int) -> None:
    rows, (compiled, optimizer) = corpus(), build()
    model = nn.parallel.DistributedDataParallel(compiled)
    sampler = train.Sampler(rows, batch_size=BATCH)
    loader = DataLoader(rows, batch_sampler=sampler)
    state = train.State(folder / "saved", model=model, optimizer=optimizer, sampler=sampler)
    for _ in sampler.epochs(max(1, steps * BATCH // len(rows))):
        for batch in loader:
            optimizer.zero_grad()
            (model(batch) * sampler.weight).backward()
            optimizer.step()
            state.commit()
            step_log.append(
                folder, distributed.get_rank(), distributed.get_world_size(), state.step
            )


def with_own_checkpoints(folder: Path, steps: int) -> None:
    rank, world = distributed.get_rank(), distributed.get_world_size()
    rows, (compiled, optimizer) = corpus(), build()
    model = nn.parallel.DistributedDataParallel(compiled)
    path, step = folder / "checkpoint.pt", 0
    if path.exists():
        step, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    while step < steps:
        optimizer.zero_grad()
        model(share(rows, step, rank, world)).backward()
        optimizer.step()
        step += 1
        step_log.append(folder, rank, world, step)
        if step % SAVE_EVERY == 0 and rank == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    main = {"paceline": with_paceline, "own": with_own_checkpoints}[sys.argv[1]]
    main(Path(sys.argv[2]), int(sys.argv[3]))
    distributed.destroy_process_group()
