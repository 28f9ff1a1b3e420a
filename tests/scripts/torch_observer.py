"""Notes what PyTorch, NumPy and DataLoader workers see, then all-reduces until told to stop."""

import os

os.environ["OMP_NUM_THREADS"] = "2"

import json
import time

import numpy as np
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset


class Seen(Dataset):
    def __init__(self, round_):
        self.round = round_

    def __len__(self):
        return 4

    def __getitem__(self, index):
        is_current = os.environ["PACELINE_ROUND"] == str(self.round)
        return f"{index} {os.environ['RANK']} {is_current} {torch.rand(1).item()}"


if __name__ == "__main__":
    fresh = [torch.rand(1, dtype=torch.float64).item(), np.random.random()]
    distributed.init_process_group("gloo")
    rank, round_ = distributed.get_rank(), int(os.environ["PACELINE_ROUND"])
    torch.manual_seed(rank)
    total = torch.tensor([round_])
    distributed.all_reduce(total)
    seen = {"total": total.item() / round_, "threads": torch.get_num_threads()}
    seen["fork"] = list(DataLoader(Seen(round_), batch_size=None, num_workers=2))
    if rank == 0 and (round_ == 2 or os.environ["PACELINE_JOB"] == "cold"):
        seen["spawn"] = list(
            DataLoader(
                Seen(round_), batch_size=None, num_workers=1, multiprocessing_context="spawn"
            )
        )
    event = {"kind": "start", "job": os.environ["PACELINE_JOB"], "round": round_, "rank": rank}
    with open("events", "a") as events:
        events.write(json.dumps({**event, "pid": os.getpid(), "seen": seen, "fresh": fresh}) + "\n")
    while True:
        distributed.barrier()
        time.sleep(0.05)
