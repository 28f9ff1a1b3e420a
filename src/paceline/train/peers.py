"""Runs the library's own collectives between the ranks, all on the CPU."""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import distributed

from .messages import log

_Result = TypeVar("_Result")
_CHUNK_BYTES = 1 << 30
_SIZE_VARIABLES = ("WORLD_SIZE", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE")
# Otherwise a thread of gloo could hold the last reference to a collective, and need the GIL to
# free it. A script that destroys its process group waits for that thread with the GIL: a deadlock.
_recent: deque[Any] = deque(maxlen=8)


def rank_and_size() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks."""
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


def _raise(error: Exception) -> NoReturn:
    raise error


class Peers:
    """The ranks of a run. Use it only on the training thread, so collectives keep one order."""

    def __init__(self, *, alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if alone else rank_and_size()
        self.on_failure: Callable[[Exception], NoReturn] = _raise
        self._group: Any = None
        # Making a group would slow every restart, so the script's own is used where it can be.
        self.has_own_group = self.size > 1 and "gloo" not in distributed.get_backend_config()
        if self.has_own_group:
            self._group = distributed.new_group(backend="gloo")

    @classmethod
    def of(cls, group: Any) -> Peers:
        peers = cls(alone=True)
        peers.use(group)
        return peers

    def use(self, group: Any) -> None:
        """From now on, `rank` and `size` are those within this group."""
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def log_on_rank0(self, text: str) -> None:
        """Logs, on rank 0 alone, a message that every rank has."""
        if self.rank == 0:
            log(text)

    def all_max(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        options = distributed.AllreduceOptions()
        options.reduceOp = distributed.ReduceOp.MAX
        self._run("allreduce", [tensor], options)
        return list(tensor.tolist())

    def barrier(self) -> None:
        self.all_max([0])

    def all_gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        longest = int(self.all_max([len(data)])[0])
        mine = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        buffers = [bytearray(longest) for _ in range(self.size)]
        each = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]
        self._run("allgather", [each], [mine], distributed.distributed_c10d.AllgatherOptions())
        return [pickle.loads(buffer) for buffer in buffers]  # which ignores the padding

    def run_on_rank0(self, work: Callable[[], _Result]) -> _Result | None:
        """Runs `work` on rank 0, which alone gets the result. All ranks raise its RuntimeError."""
        result, refusal = None, None
        try:
            result = work() if self.rank == 0 else None
        except RuntimeError as error:
            refusal = error
        if self.all_max([refusal is not None])[0]:
            raise self.all_gather(refusal)[0]
        return result

    def send(self, data: memoryview, rank: int) -> None:
        self._run("send", [torch.tensor([len(data)], device="cpu")], rank, 0)
        for chunk in torch.frombuffer(data, dtype=torch.uint8).split(_CHUNK_BYTES):
            self._run("send", [chunk], rank, 0)

    def receive(self, rank: int) -> memoryview:
        length = torch.tensor([0], device="cpu")
        self._run("recv", [length], rank, 0)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        for chunk in data.split(_CHUNK_BYTES):
            self._run("recv", [chunk], rank, 0)
        return memoryview(data.numpy())

    def _run(self, name: str, *arguments: Any) -> None:
        group = self._group or distributed.distributed_c10d._get_default_group()
        try:
            _recent.append(work := getattr(group, name)(*arguments))
            work.wait()
        except RuntimeError as error:
            self.on_failure(error)
