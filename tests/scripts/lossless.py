"""DDP with `paceline.train` on 53 samples, noting each batch. It ends at the end of an epoch.

That is the epoch given as its argument, or else the one in which the file finish-job appears. With
NO_COLLECTIVE it is epoch N for a file last-epoch-N, so that no fault can hit a collective.
"""

import json
import os
import sys
import time

import torch
import torch._dynamo  # or the first rank would import it later, and then its warm parent again
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import train

is_calm = len(sys.argv) > 1
has_collective = not is_calm and "NO_COLLECTIVE" not in os.environ
if not is_calm:
    distributed.init_process_group("gloo")
rank, world = (0, 1) if is_calm else (distributed.get_rank(), distributed.get_world_size())


def note(kind, **details):
    event = {"kind": kind, "job": "job", "round": int(os.environ.get("PACELINE_ROUND", 0))}
    event |= {"rank": rank, "world": world, "time": time.time(), **details}
    with open("calm-events" if is_calm else "events", "a") as events:
        events.write(json.dumps(event) + "\n")


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
data = TensorDataset(torch.arange(53), torch.randn(53, 4), torch.randn(53, 1))
layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model = layers if is_calm else nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
# The last batch is one sample, so some ranks have no share of it.
sampler = train.Sampler(data, batch_size=13)
loader = DataLoader(data, batch_sampler=sampler, num_workers=1, persistent_workers=True)
folder = "calm" if is_calm else "saved"
state = train.State(folder, model=model, optimizer=optimizer, schedule=schedule, sampler=sampler)
# A rank that joins takes the loop's variables from a peer, so this is kept elsewhere.
os.environ["FIRST_STEP"] = str(state.step)

for epoch in sampler.epochs(int(sys.argv[1]) if is_calm else 10**6):
    for ids, inputs, targets in loader:
        loss = nn.functional.mse_loss(model(inputs), targets)
        optimizer.zero_grad()
        (loss * sampler.weight).backward()
        optimizer.step()
        note("step", step=state.step + 1, epoch=epoch, ids=ids.tolist() if sampler.weight else [])
        state.commit(loss=loss)
        time.sleep(0 if is_calm else 0.03)
        if state.step == int(os.environ["FIRST_STEP"]) + 1:
            process = {"pid": os.getpid(), "pids": os.readlink("/proc/self/ns/pid")}
            memory = os.environ.get("PACELINE_MEMORY")
            note("start", resumed=state.step - 1, source=state.source, memory=memory, **process)
    schedule.step()
    if not is_calm and os.path.exists(f"last-epoch-{epoch}"):
        break
    if has_collective:
        done = torch.tensor(float(os.path.exists("finish-job")))
        distributed.all_reduce(done)
        if done:
            break
weights = torch.cat([parameter.flatten() for parameter in model.parameters()])
note("done", epochs=epoch + 1, weights=weights.tolist())
