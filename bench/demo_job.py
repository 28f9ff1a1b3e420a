"""The job of `make demo`: DDP and paceline.train on scikit-learn's digits. Usage: demo_job.py DIR

Sleeps stand for a real job's set-up and compute time, until the file DIR/hurry exists.
"""

import sys
import time
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

from bench import step_log
from paceline import train

EPOCHS = 40
SETUP_SECONDS, STEP_SECONDS = 3.0, 0.1


def simulate_work(folder: Path, seconds: float) -> None:
    if not (folder / "hurry").exists():
        time.sleep(seconds)


def main(folder: Path) -> None:
    distributed.init_process_group("gloo")
    simulate_work(folder, SETUP_SECONDS)
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    data = TensorDataset(images / 16, labels)
    torch.manual_seed(1)
    # Another number of ranks adds the gradients in another order. In float64, the rounding errors
    # stay far below the effect of one wrong sample.
    layers = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10)).double()
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    sampler = train.Sampler(data, batch_size=48)
    loader = DataLoader(data, batch_sampler=sampler)
    state = train.State(folder / "saved", model=model, optimizer=optimizer, sampler=sampler)
    for _ in sampler.epochs(EPOCHS):
        for inputs, targets in loader:
            simulate_work(folder, STEP_SECONDS)
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            (loss * sampler.weight).backward()
            optimizer.step()
            state.commit(loss=loss)
            step_log.append(
                folder, distributed.get_rank(), distributed.get_world_size(), state.step
            )
    if distributed.get_rank() == 0:
        weights = nn.utils.parameters_to_vector(layers.parameters()).tolist()
        (folder / "weights").write_text(" ".join(map(repr, weights)))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
