"""Trains a classifier on scikit-learn's digits with DDP, and loses no step to a resize or a stop.

Usage: train.py DIR EPOCHS

The numbered lines are all that differs from a script without checkpoints. It also runs under
torchrun, and under plain python.
"""

import os
import sys
import time

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import train

HELD_OUT = 297
STEP_SECONDS = 0.02  # simulates the compute time of a real model


def main(folder: str, epochs: int) -> None:
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
    else:
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    digits = load_digits()
    images, labels = torch.from_numpy(digits.data).float() / 16, torch.from_numpy(digits.target)
    data = TensorDataset(images[HELD_OUT:], labels[HELD_OUT:])
    torch.manual_seed(1)
    layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    sampler = train.Sampler(data, batch_size=96)  # 1: the global batch
    loader = DataLoader(data, batch_sampler=sampler)
    state = train.State(folder, model=model, optimizer=optimizer, sampler=sampler)  # 2

    for epoch in sampler.epochs(epochs):  # 3
        for inputs, targets in loader:
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            (loss * sampler.weight).backward()  # 4
            optimizer.step()
            time.sleep(STEP_SECONDS)
            state.commit(loss=loss)  # 5
        if distributed.get_rank() == 0:
            right = layers(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
            print(f"epoch {epoch}: accuracy on held-out digits: {right.float().mean():.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
