"""Trains with many features at once, and kills its own ranks at planned moments.

Usage: in_place_training.py DIRECTORY FEATURE... The file DIRECTORY/faults.json lists [rank, step,
moment]. Fault N happens once, and waits while DIRECTORY/hold-N exists. Rank 0 writes
DIRECTORY/result.pt, and each process that has trained writes DIRECTORY/process-PID.
"""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch._dynamo  # so that a replica imports it once, and not in each rank
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import train

SAMPLES, BATCH, EPOCHS = 236, 12, int(os.environ.get("EPOCHS", 4))
out, features = Path(sys.argv[1]), set(sys.argv[2:])
faults = json.loads((out / "faults.json").read_text())
distributed.init_process_group("gloo")
rank = distributed.get_rank()


def reach(moment, step):
    for at, (victim, first, planned) in enumerate(faults):
        if planned == moment and victim == distributed.get_rank() and step >= first:
            while (out / f"hold-{at}").exists():
                time.sleep(0.02)
            with contextlib.suppress(FileExistsError):
                (out / f"fault-{at}").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGSTOP if moment == "hang" else signal.SIGKILL)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        noise = [nn.BatchNorm1d(32), nn.Dropout(0.2)] if "dropout" in features else []
        self.layers = nn.Sequential(nn.Linear(8, 32), *noise, nn.Tanh(), nn.Linear(32, 1))
        # Its gradient counts how often each sample was trained on.
        self.seen = nn.Parameter(torch.zeros(SAMPLES))

    def forward(self, inputs, targets, indices):
        return (self.layers(inputs) - targets).pow(2).mean() - self.seen[indices].mean()


name = [f"run-{os.getpid()}"]
distributed.broadcast_object_list(name)
torch.manual_seed(0)
data = TensorDataset(
    *torch.randn(SAMPLES, 9, dtype=torch.float64).split(8, 1), torch.arange(SAMPLES)
)
net = Model().double()
torch.manual_seed(1 + rank)
model = nn.parallel.DistributedDataParallel(
    net, bucket_cap_mb=0.001, gradient_as_bucket_view="views" in features
)
optimizer = torch.optim.AdamW(net.layers.parameters(), 0.01)
counting = torch.optim.SGD([net.seen], 1.0)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=7)
average = torch.optim.swa_utils.AveragedModel(net.layers)
notes = {"steps": 0}
accumulation = 3 if "accumulate" in features else 1

sampler = train.Sampler(data, batch_size=BATCH)
loader = DataLoader(data, batch_sampler=sampler, num_workers=int("workers" in features))
state = train.State(
    out / "state",
    model=model,
    optimizer=optimizer,
    counting=counting,
    scheduler=scheduler,
    scaler=scaler,
    average=average,
    notes=notes,
    sampler=sampler,
)
(out / f"process-{os.getpid()}").write_text(json.dumps([rank, state.step, state.source, name[0]]))
net.layers[0].weight.register_hook(lambda _: reach("backward", state.step))
optimizer.register_step_post_hook(lambda *_: reach("optimizer", state.step))
step = state.step

for epoch in sampler.epochs(EPOCHS):
    for i, batch in enumerate(loader):
        is_last = (i + 1) % accumulation == 0 or i + 1 == len(loader)
        reach("hang", state.step)
        with contextlib.nullcontext() if is_last else model.no_sync():
            loss = model(*batch)
            reach("forward", state.step)
            scaler.scale(loss * sampler.weight).backward()
        if is_last:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.layers.parameters(), 1 + 1 / (1 + step))
            scaler.step(optimizer)
            scaler.step(counting)
            scaler.update()
            model.zero_grad(set_to_none="views" not in features)
            scheduler.step()
            average.update_parameters(net.layers)
            notes["steps"] += 1
        if "logs-loss" in features:
            distributed.all_reduce(loss.detach().clone())
        time.sleep(float(os.environ.get("PAUSE", 0.01)))
        step += 1
        state.commit(loss=loss)
        reach("commit", state.step)
    if "evaluates" in features and rank == 0:
        reach("evaluation", state.step)
        torch.save(net.state_dict(), out / f"epoch-{epoch}.pt")

if rank == 0:
    result = {"model": net.state_dict(), "average": average.state_dict(), "notes": notes}
    torch.save({**result, "scale": scaler.get_scale(), "step": step}, out / "result.pt")
distributed.destroy_process_group()
