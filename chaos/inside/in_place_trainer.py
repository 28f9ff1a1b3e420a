"""An ordinary training script with many features. `moments` injects the faults from outside.

Usage: in_place_trainer.py DIRECTORY EPOCHS FEATURE...
"""

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch._dynamo  # so that a replica imports it once, and not in each rank
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import train

if TYPE_CHECKING:
    from chaos.inside import moments
else:
    import moments

SAMPLES, BATCH = 143, 13  # no number of ranks from 2 to 4 splits a batch evenly
out, epochs, features = Path(sys.argv[1]), int(sys.argv[2]), tuple(sys.argv[3:])
accumulation = 2 if {"accumulates", "commits-per-update"} & set(features) else 1
distributed.init_process_group("gloo")
rank = distributed.get_rank()


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        noise = [nn.BatchNorm1d(32), nn.Dropout(0.2)] if "dropout" in features else []
        self.layers = nn.Sequential(nn.Linear(8, 32, False), *noise, nn.Tanh(), nn.Linear(32, 1))
        # Its gradient counts how often each sample was trained on.
        self.seen = nn.Parameter(torch.zeros(SAMPLES))

    def forward(self, inputs: Any, targets: Any, indices: Any) -> Any:
        return (self.layers(inputs) - targets).pow(2).mean() - self.seen[indices].mean()


torch.manual_seed(0)
data = TensorDataset(*torch.randn(SAMPLES, 9).double().split(8, 1), torch.arange(SAMPLES))
net = Model().double()
if "dropout" in features:
    torch.manual_seed(1 + rank)
model = nn.parallel.DistributedDataParallel(
    net, bucket_cap_mb=0.001, gradient_as_bucket_view="views" in features
)
# So slow that it never converges, which would hide a lost or repeated step in the weights.
optimizer = torch.optim.AdamW(net.layers.parameters(), 1e-4)
counting = torch.optim.SGD([net.seen], BATCH)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=70)
history = {"validation": 0.0}
sampler = train.Sampler(data, batch_size=BATCH)
loader = DataLoader(
    data,
    batch_sampler=sampler,
    num_workers=int("workers" in features),
    persistent_workers="persistent" in features,
)
moments.set_up()
state = train.State(
    out / "state",
    every=1 if "CHAOS_JOB" in os.environ else None,
    model=model,
    optimizer=optimizer,
    counting=counting,
    scheduler=scheduler,
    scaler=scaler,
    history=history,
    sampler=sampler,
)
moments.watch(state, net, optimizer)
step = state.step

for epoch in sampler.epochs(epochs):
    for i, batch in enumerate(loader):
        is_last = (i + 1) % accumulation == 0 or i + 1 == len(loader)
        with contextlib.nullcontext() if is_last else model.no_sync():
            loss = model(*batch)
            scaler.scale(loss * sampler.weight).backward()
        if "logs-loss" in features:
            distributed.all_reduce(loss.detach().clone())
        if is_last:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.layers.parameters(), 1 + 1 / (1 + step))
            scaler.step(optimizer)
            scaler.step(counting)
            scaler.update()
            model.zero_grad(set_to_none="views" not in features)
            scheduler.step()
        if "logs-loss-late" in features:
            distributed.all_reduce(loss.detach().clone())
        if is_last or "commits-per-update" not in features:
            step += 1
            state.commit(loss=loss)
    if "validates" in features:
        net.eval()
        with torch.no_grad():
            inputs, targets, _ = data[rank :: distributed.get_world_size()]
            error = (net.layers(inputs) - targets).pow(2).sum()
        net.train()
        distributed.all_reduce(error)
        history["validation"] += error.item() / SAMPLES / epochs
    if "evaluates" in features and rank == 0:
        torch.save(net.state_dict(), out / f"epoch-{epoch}.pt")

if rank == 0:
    numbers = {**history, "scale": scaler.get_scale(), "step": step}
    result = {
        **net.state_dict(),
        **{name: torch.tensor(n, dtype=torch.float64) for name, n in numbers.items()},
    }
    torch.save(result, out / "result.new")
    os.replace(out / "result.new", out / "result.pt")
distributed.destroy_process_group()
