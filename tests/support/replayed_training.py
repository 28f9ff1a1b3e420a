"""A tiny model whose loop can be stopped at a chosen step, for the tests of replays."""

import os
import signal

import torch
from small_training import restart
from torch import nn

from paceline import train

ROWS = torch.linspace(-1, 1, 42).reshape(14, 3)


def parts(folder, **more):
    restart()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, train.State(folder, model=model, optimizer=optimizer, **more)


def learn(model, optimizer, state, rows, stop_at):
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
    if state.step + 1 == stop_at:
        os.kill(os.getpid(), signal.SIGTERM)
    state.commit()
