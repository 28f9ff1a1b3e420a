"""Runs `in_place_trainer.py` without a controller and without faults, once for each line of input.

A line is [directory of the disturbed run, ranks, arguments]. The answer has both runs' files.
Every rank is a fork of this process, because importing PyTorch takes longer than the training.
"""

import json
import os
import runpy
import sys
from pathlib import Path

import torch._dynamo
from torch import distributed


def _train(size: int, arguments: list[str]) -> None:
    """It ends this process."""
    os.dup2(2, 1)
    os.environ |= {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # this process serves the store
    sys.argv[1:], (port, told) = arguments, os.pipe()
    for rank in range(size):
        if not os.fork():
            os.environ |= {"RANK": str(rank), "MASTER_PORT": str(int(os.read(port, 5)))}
            runpy.run_path(str(Path(__file__).with_name("in_place_trainer.py")), None, "__main__")
            os._exit(0)
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.write(told, f"{store.port:5}".encode() * size)
    os._exit(any(os.wait()[1] for _ in range(size)))


def _files(directory: str) -> dict[str, dict[str, list[float]]]:
    paths = sorted(Path(directory).glob("*.pt"), key=lambda path: path.stat().st_mtime)
    return {
        path.name: {name: each.flatten().tolist() for name, each in torch.load(path).items()}
        for path in paths
    }


for disturbed, size, arguments in map(json.loads, sys.stdin):
    if not os.fork():
        _train(size, arguments)
    if os.wait()[1]:
        sys.exit("the undisturbed run has failed")
    print(json.dumps([_files(disturbed), _files(arguments[0])]), flush=True)
