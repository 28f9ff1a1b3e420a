"""DDP with `paceline.train`, until the end of the epoch in which it is told to finish.

Given numbers of epochs, it trains alone without saving, and prints the weights after each.
"""

import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed, nn

from paceline import train

if TYPE_CHECKING:
    from chaos.inside.counter import has_flag, note
else:
    from counter import has_flag, note

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
INPUTS, TARGETS = torch.randn(53, 4), torch.randn(53, 1)
layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
# So slow that it never converges, which would hide a lost or repeated step in the weights.
optimizer = torch.optim.SGD(layers.parameters(), lr=1e-4, momentum=0.9)


def _train_step(model: Any, batch: list[int], weight: float) -> None:
    optimizer.zero_grad()
    (nn.functional.mse_loss(model(INPUTS[batch]), TARGETS[batch]) * weight).backward()
    optimizer.step()


def _weights() -> list[float]:
    return [number for each in layers.parameters() for number in each.flatten().tolist()]


def _train_alone(wanted: set[int]) -> None:
    found = {}
    for epoch in range(max(wanted)):
        sampler = train.Sampler(len(INPUTS), batch_size=13)
        sampler.set_epoch(epoch)
        for batch in sampler:
            _train_step(layers, batch, 1)
        if epoch + 1 in wanted:
            found[epoch + 1] = _weights()
    print(json.dumps(found))


def _train_as_rank() -> None:
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(layers)
    # The last batch is one sample, so some ranks have no share of it.
    sampler = train.Sampler(len(INPUTS), batch_size=13)
    author = {"round": 0}
    state = train.State(
        os.environ["CHAOS_SAVED"],
        every=1,
        model=model,
        optimizer=optimizer,
        sampler=sampler,
        author=author,
    )
    note("start", resumed=state.step, author=author["round"])
    author["round"] = int(os.environ["PACELINE_ROUND"])
    while has_flag("hold"):
        time.sleep(0.05)
    for epoch in sampler.epochs(10**6):
        for batch in sampler:
            _train_step(model, batch, sampler.weight)
            state.commit()
            time.sleep(0.1)
        votes = torch.tensor(float(has_flag("finish")))
        distributed.all_reduce(votes)
        if votes:
            note("done", epochs=epoch + 1, weights=_weights())
            state.save()
            break
    # Straight after the last save, as many scripts do.
    distributed.destroy_process_group()


if sys.argv[1:]:
    _train_alone(set(map(int, sys.argv[1:])))
else:
    _train_as_rank()
