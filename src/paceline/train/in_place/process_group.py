"""The process group that the script sees. Ranks keep their numbers while the members change."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import distributed
from torch.distributed import distributed_c10d as c10d

from .live_group import LiveGroup
from .startup import collectives

# In a void step these can do nothing, because their input has the form of their result.
SKIPPABLE = ("allreduce", "barrier", "broadcast")
_OF_DDP = ("torch.nn.parallel.distributed", "torch.distributed.utils", "torch.autograd.graph")
_SKIPPED = (f"{__package__}.", "torch._dynamo.")
_work_of = torch._C._distributed_c10d._create_work_from_future


class Listener(Protocol):
    """Decides about what the group cannot decide alone."""

    def answers(self, name: str, arguments: tuple[Any, ...]) -> bool:
        """Is told of a collective of the script. Returns True if the collective must not run."""

    def on_gradients(self) -> None:
        """Is told before DDP sends the first gradients of a backward pass."""

    def on_failure(self, error: Exception, *, can_go_on: bool, is_own: bool = False) -> None:
        """Returns only if the script may go on without the result of the collective."""


class ReplaceableGroup(distributed.ProcessGroup):  # type: ignore[misc]
    """Sends each collective to `live`. Without `live`, DDP's collectives change nothing."""

    def __init__(self, rank: int, size: int, like: Any, listener: Listener) -> None:
        super().__init__(rank, size)
        self.own_rank, self.world_size, self.listener = rank, size, listener
        self.live: LiveGroup | None = None
        # DDP's order of buckets, as rank 0 has sent it. The key is the module.
        self.bucket_orders: dict[int, list[Any]] = {}
        self._devices, self._name = list(like._device_types), like.group_name
        self._pending: list[tuple[Any, Any, Any]] = []
        self._count, self._has_new_module = 0, False
        self._first: Any = None  # the group to which `bypass_to` sends collectives
        self._first_count = 0
        self.bound_device_id = like.bound_device_id

    @property
    def obstacle(self) -> str:
        if self._has_new_module:
            return "the script makes a DDP module after its first commit"
        if self._first and self._first._get_sequence_number_for_group() != self._first_count:
            return "the script uses a collective that only the first process group can run"
        return ""

    def bypass_to(self, first: Any) -> None:
        """Lets `first` run what C++ does not pass to Python, such as the gather of a DTensor.

        After a change of the members, such a collective fails.
        """
        self._first, self._first_count = first, first._get_sequence_number_for_group()
        for device in self._devices:
            backend = first._get_backend(device)
            kind = getattr(self.BackendType, backend.name().upper())
            self._register_backend(device, kind, backend)
            self._set_default_backend(kind)

    def make_default(self) -> None:
        """Takes the place of the default group, which stays valid for a script that has kept it."""
        world, old = c10d._world, c10d._world.default_pg
        for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
            table[self] = table[old]
        for groups in world.tags_to_pg.values():
            groups[:] = [self if each is old else each for each in groups]
        c10d._unregister_process_group(self._name)
        c10d._register_process_group(self._name, self)
        world.default_pg = self
        self._replaced = old
        self.renumber(self.own_rank, self.world_size)

    def renumber(self, rank: int, size: int) -> None:
        self.own_rank, self.world_size = rank, size
        c10d._world.pg_group_ranks[self] = {each: each for each in range(size)}
        torch._C._distributed_c10d._set_global_rank(rank)

    # PyTorch calls the names with "get" from C++.
    def rank(self) -> int:
        return self.own_rank

    def size(self) -> int:
        return self.world_size

    def getBackendName(self) -> str:
        return "paceline"  # with "gloo", DDP would look for that back end inside this group

    def getGroupName(self) -> str:
        return str(self._name)

    getRank, getSize, group_name = rank, size, property(getGroupName)

    @property
    def _device_types(self) -> list[Any]:
        return self._devices

    def _get_backend(self, device: Any) -> Any:
        return (self.live.group if self.live else self._replaced)._get_backend(device)

    def get_group_store(self) -> Any:
        return self._replaced.get_group_store()

    def _get_sequence_number_for_group(self) -> int:
        return self._count

    def shutdown(self) -> None:
        if self.live:
            self.live.group.shutdown()

    def _collective(self, name: str, *arguments: Any, **named: Any) -> Any:
        arguments = (*arguments, *named.values())
        caller = _caller()
        if caller is None or caller.f_globals.get("__name__") in _OF_DDP:
            if name == "allreduce":
                return self._reduce_gradients(*arguments)
            if caller and caller.f_code.co_name == "_pre_forward":
                return self._send_bucket_order(id(caller.f_locals["self"]), *arguments)
            if not self.live:  # a joiner gets its weights and buffers later
                for output in arguments[0][0] if name == "allgather" else ():
                    output.copy_(arguments[1][0])
                return _finished(arguments[0] if name == "broadcast" else None)
            self._has_new_module |= name == "allgather"  # it compares the ranks' parameters
            if caller and caller.f_code.co_name == "_distributed_broadcast_coalesced":
                if len(self.live.members) < self.world_size:
                    arguments[1].rootRank = 0  # the first rank that is present
                return self._run(name, arguments, can_go_on=True)
        self._count += 1
        if self.listener.answers(name, arguments):
            return _finished(arguments[0] if name in ("allreduce", "broadcast") else None)
        if getattr(arguments[-1], "asyncOp", name[:4] in ("send", "recv")):
            assert self.live
            return getattr(self.live.group, name)(*arguments)
        return self._run(name, arguments, can_go_on=name in SKIPPABLE, is_own=True)

    def _run(self, name: str, arguments: tuple[Any, ...], **about: bool) -> Any:
        assert self.live
        if hasattr(arguments[-1], "asyncOp"):
            arguments[-1].asyncOp = True  # or NCCL would return nothing to wait for
        work = None
        try:
            if (work := getattr(self.live.group, name)(*arguments)) is not None:
                self.live.wait(work)
            return work
        except RuntimeError as error:
            has_begun = work is not None or name == "monitored_barrier"
            if not (has_begun or self.live.is_aborted or isinstance(error, distributed.DistError)):
                raise  # the arguments are wrong, and the script may try other arguments
            self.listener.on_failure(error, **about)
            return _finished(arguments[0] if name != "barrier" else None)

    def _send_bucket_order(self, module: int, tensors: list[Any], options: Any) -> Any:
        order = self.bucket_orders.setdefault(module, [])
        if self.live:
            work = self._run("broadcast", (tensors, options), can_go_on=False)
            order[:] = [*order[-1:], tensors[0].cpu().clone()]
            return work
        if order:
            tensors[0].copy_(order[0])
            order.append(order.pop(0))
        return _finished(tensors)

    def _reduce_gradients(self, tensors: list[Any], options: Any) -> Any:
        if not self.live:
            return _finished(tensors)
        if self._has_new_module:  # with `static_graph` it would wait before the callback has run
            return self.live.group.allreduce(tensors, options)
        if not self._pending:
            self.listener.on_gradients()
        future = torch.futures.Future()
        self._pending.append((self.live.group.allreduce(tensors, options), future, tensors))
        if torch._C._current_graph_task_id() < 0:
            self._finish_gradients()
        else:  # DDP queues its own wait later, so this runs first
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_gradients)
        return _work_of(future)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _finish_gradients(self) -> None:
        pending, self._pending, failure = self._pending, [], None
        for work, future, tensors in pending:
            assert self.live
            try:
                self.live.wait(work)
            except RuntimeError as error:
                self.live.abort()
                failure = failure or error
            future.set_result(tensors)
        if failure:
            self.listener.on_failure(failure, can_go_on=True)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **named: self._collective(name, *arguments, **named)


for _name in collectives():
    setattr(ReplaceableGroup, _name, torch.compiler.disable(_method(_name)))


def _caller() -> FrameType | None:
    """Returns the frame that has called a collective, or None in a thread of autograd."""
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_SKIPPED):
        frame = frame.f_back
    return frame


def _finished(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return _work_of(future)
