"""The drill's verdict on real training that restores only a part of its state."""

import copy
import random

import pytest
import torch

from paceline.client.drill.collector import Collector
from paceline.client.logs import Record
from paceline.supervisor.inside.startup.drill_probe import Probe

SAVED, KILLED = 30, 34


def train(saved, forgotten, last, *, seed, noisy):
    torch.manual_seed(0)
    data = torch.randn(50, 4, 4)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    first = SAVED if saved else 0
    if saved and forgotten != "weights":
        weights = {k: v for k, v in saved["model"].items() if (forgotten, k[0]) != ("layer", "2")}
        rounded = {name: value.bfloat16() for name, value in weights.items()}
        model.load_state_dict(rounded if forgotten == "digits" else weights, strict=False)
    if saved and forgotten != "optimizer":
        optimizer.load_state_dict(saved["optimizer"])
    for step in range(first, last):
        optimizer.param_groups[0]["lr"] = 0.01 * 0.99 ** (step - first * (forgotten == "schedule"))
        batch = data[(step - first * (forgotten == "data")) % len(data)]
        batch = batch + noisy * random.gauss(0, 0.1)
        optimizer.zero_grad()
        (model(batch)[:, 0] - batch.sum(1)).square().mean().backward()
        optimizer.step()
        if step + 1 == SAVED:
            saved = copy.deepcopy(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            )
    return saved


@pytest.mark.parametrize(
    ("forgotten", "options", "lost"),
    [
        ("", {}, ""),
        ("", {"killed": SAVED}, ""),
        ("", {"noisy": True, "seed": 1}, ""),
        ("digits", {}, ""),
        ("weights", {}, "weights are those of the first step"),
        ("weights", {"seed": 1}, "weights are not those of any"),
        ("layer", {}, "only some of its weights"),
        ("layer", {"seed": 1}, "only some of its weights"),
        ("optimizer", {"noisy": True}, "optimizer has lost"),
        ("schedule", {}, "learning rate is 0.01 where"),
        ("data", {}, "position in the data"),
        ("data", {"killed": SAVED}, "position in the data"),
    ],
)
def test_each_part_of_the_state_is_missed(capfdbinary, forgotten, options, lost):
    results, saved, noisy = Collector(), None, options.get("noisy", False)
    for round_, last, seed in [(1, options.get("killed", KILLED), 0), (2, 70, options.get("seed"))]:
        hooks = Probe(torch).register()
        try:
            saved = train(saved, forgotten, last, seed=seed or 0, noisy=noisy)
        finally:
            for hook in hooks:
                hook.remove()
        lines = capfdbinary.readouterr().err.splitlines()
        results.read(Record(0, round_, "worker", "worker-0", "0", "err", True, t) for t in lines)
    found = results.compare(2)
    assert lost in found.lost if lost else (found.lost, found.compared[0]) == ("", "weights")
