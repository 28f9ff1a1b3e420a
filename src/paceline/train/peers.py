"""The ranks of a run, and the little that they say to each other. It is all said on the CPU."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed

from .messages import say as say
from .messages import say_once as say_once

_Result = TypeVar("_Result")
_CHUNK_BYTES = 1 << 30
_SIZE_VARIABLES = ("WORLD_SIZE", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE")
# Or one of gloo's threads would be the last to hold a collective, and need the GIL to free it. A
# script that then ends its process group waits for that thread, with the GIL, for ever.
_recent: deque[Any] = deque(maxlen=8)


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for name in _SIZE_VARIABLES:
        # Each rank would take itself for the only one, and all would write the same files.
        if int(os.environ.get(name) or 1) > 1:
            raise RuntimeError(
                f"{name} is {os.environ[name]}, but there is no process group yet; "
                "call torch.distributed.init_process_group first"
            )
    return 0, 1


class Peers:
    """For the thread that trains: its own collectives and these then have one order everywhere."""

    def __init__(self) -> None:
        self.rank, self.size = place()
        self._group = None
        # Making a group would slow every restart, so the script's own is used where it can be.
        if self.size > 1 and "gloo" not in distributed.get_backend_config():
            self._group = distributed.new_group(backend="gloo")

    def tell_user(self, text: str) -> None:
        """What every rank knows is said by one."""
        if self.rank == 0:
            say(text)

    def highest(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        work = distributed.all_reduce(tensor, distributed.ReduceOp.MAX, self._group, async_op=True)
        _recent.append(work)
        work.wait()
        return list(tensor.tolist())

    def barrier(self) -> None:
        self.highest([0])

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self._group)
        return values

    def on_first(self, work: Callable[[], _Result]) -> _Result | None:
        """Rank 0 does the work, and alone gets its result. Every rank raises its refusal."""
        result, refusal = None, None
        try:
            result = work() if self.rank == 0 else None
        except RuntimeError as error:
            refusal = error
        if self.highest([refusal is not None])[0]:
            raise self.gather(refusal)[0]
        return result

    def send(self, data: memoryview, rank: int) -> None:
        distributed.send(torch.tensor([len(data)], device="cpu"), rank, self._group)
        for chunk in torch.frombuffer(data, dtype=torch.uint8).split(_CHUNK_BYTES):
            distributed.send(chunk, rank, self._group)

    def receive(self, rank: int) -> memoryview:
        length = torch.tensor([0], device="cpu")
        distributed.recv(length, rank, self._group)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        for chunk in data.split(_CHUNK_BYTES):
            distributed.recv(chunk, rank, self._group)
        return memoryview(data.numpy())
