"""Checks that all ranks are in the same round, notes that, and all-reduces until killed."""

import json
import os
import time

import torch
from torch import distributed

distributed.init_process_group("gloo")
round_ = int(os.environ["PACELINE_ROUND"])
rounds = torch.tensor([round_])
distributed.all_reduce(rounds)
assert rounds.item() == round_ * distributed.get_world_size()
event = {"kind": "start", "job": os.environ["PACELINE_JOB"], "round": round_, "pid": os.getpid()}
with open("events", "a") as events:
    place = {"rank": distributed.get_rank(), "supervisor": os.getsid(0)}
    events.write(json.dumps({**event, **place, "port": os.environ["MASTER_PORT"]}) + "\n")
while not os.path.exists(f"raise-{os.getpid()}"):
    distributed.all_reduce(torch.ones(1))
    time.sleep(0.02)
raise SystemExit(42)
