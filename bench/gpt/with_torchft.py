"""Trains the GPT under torchft, on two replicas. Usage: with_torchft.py DIR STEPS

torchft's servers listen on every interface, so `bench.fault_cost` runs this in a network namespace.
While a replica is absent, its half of each batch is dropped, as is usual with torchft.
"""

import multiprocessing
import multiprocessing.connection
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torchft
from torch.nn.utils import parameters_to_vector

from bench import step_log
from bench.gpt.model import build, corpus, share

_REPLICAS = 2
_HOST = "127.0.0.1"
_LIGHTHOUSE = f"{_HOST}:29600"
# A survivor waits until the lost replica's heartbeat has expired, which takes 5 s by default.
_HEARTBEAT = timedelta(milliseconds=25)
_LIGHTHOUSE_FLAGS = ["--heartbeat_timeout_ms=150", "--quorum_tick_ms=10", "--join_timeout_ms=1000"]


def replica(folder: Path, steps: int, index: int) -> None:
    rows, (model, optimizer) = corpus(), build()
    parts = {"model": model, "optimizer": optimizer}
    # A replica that compiled after joining would make the other replica wait.
    model(share(rows, 0, index, _REPLICAS)).backward()
    store = torch.distributed.TCPStore(_HOST, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load_state_dict=lambda saved: [parts[key].load_state_dict(saved[key]) for key in parts],
        state_dict=lambda: {key: part.state_dict() for key, part in parts.items()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        replica_id=str(index),
        hostname=_HOST,
        store_addr=_HOST,
        store_port=store.port,
        lighthouse_addr=f"http://{_LIGHTHOUSE}",
        heartbeat_interval=_HEARTBEAT,
    )
    # torchft's DDP wrapper crashes the survivor with PyTorch 2.13. So the gradients are views of
    # one buffer, which is reduced without a copy.
    gradients = parameters_to_vector(model.parameters()).detach()
    views = gradients.split([each.numel() for each in model.parameters()])
    for parameter, view in zip(model.parameters(), views, strict=True):
        parameter.grad = view.view(parameter.shape)
    while manager.current_step() < steps:
        manager.start_quorum()
        gradients.zero_()
        model(share(rows, manager.current_step(), index, _REPLICAS)).backward()
        manager.allreduce(gradients).wait()
        if manager.should_commit():
            optimizer.step()
            step_log.append(folder, index, manager.num_participants(), manager.current_step())


def main(folder: Path, steps: int) -> None:
    """Starts each replica again when it is killed. A fork has the imports, as a warm rank does."""
    program = Path(sys.executable).with_name("torchft_lighthouse")
    flags = [f"--bind={_LIGHTHOUSE}", "--min_replicas=1", *_LIGHTHOUSE_FLAGS]
    lighthouse = subprocess.Popen([program, *flags])
    context = multiprocessing.get_context("fork")

    def start(index: int) -> multiprocessing.process.BaseProcess:
        process = context.Process(target=replica, args=(folder, steps, index))
        process.start()
        return process

    processes = [start(index) for index in range(_REPLICAS)]
    try:
        while all(each.exitcode is None or each.exitcode < 0 for each in processes):
            processes = [p if p.is_alive() else start(at) for at, p in enumerate(processes)]
            multiprocessing.connection.wait([each.sentinel for each in processes], timeout=1)
    finally:
        for process in processes:
            process.kill()
        lighthouse.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
