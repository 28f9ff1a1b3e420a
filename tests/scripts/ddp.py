"""Fits a line with real DDP, resuming from its checkpoint, until the file finish-JOB appears."""

import json
import os
import time

import torch
import torch._dynamo  # or the first rank would import it later, and then its warm parent again
from torch import distributed

job = os.environ["PACELINE_JOB"]
distributed.init_process_group("gloo")
rank, world = distributed.get_rank(), distributed.get_world_size()


def note(kind, **details):
    event = {"kind": kind, "job": job, "round": int(os.environ["PACELINE_ROUND"]), "rank": rank}
    event |= {"pid": os.getpid(), "pids": os.readlink("/proc/self/ns/pid"), "time": time.time()}
    with open("events", "a") as events:
        events.write(json.dumps({**event, "world": world, **details}) + "\n")


model, step = torch.nn.Linear(4, 1, bias=False), 0
if os.path.exists("checkpoint"):
    weights, step = torch.load("checkpoint")
    model.load_state_dict(weights)
parallel, first = torch.nn.parallel.DistributedDataParallel(model), step
done = torch.zeros(1)
while not done:
    inputs = torch.randn(32, 4)
    (parallel(inputs) - inputs @ torch.arange(4.0)[:, None]).square().mean().backward()
    with torch.no_grad():
        model.weight -= 0.1 * model.weight.grad
    model.zero_grad()
    step += 1
    if rank == 0:
        torch.save((model.state_dict(), step), f"checkpoint-{job}.new")
        os.replace(f"checkpoint-{job}.new", "checkpoint")
    if step == first + 3:
        note("start", resumed=first)
    done[0] = step > max(60, first + 3) and os.path.exists(f"finish-{job}")
    distributed.all_reduce(done)
    time.sleep(0.05)
note("done", weights=model.weight[0].tolist())
