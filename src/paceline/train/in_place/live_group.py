"""Connects the members of one membership version, in a group that another thread can abort."""

from __future__ import annotations

import contextlib
import gc
import os
import socket
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import distributed

from ..peers import Peers
from .membership import Member

# The members have met in the store just before, so a longer wait means that one has died since.
_CONNECT_TIMEOUT = timedelta(seconds=10)
_NCCL_VARIABLE = "TORCH_NCCL_ASYNC_ERROR_HANDLING"

# An old group may be garbage. A worker that freed it would wait for threads that it does not have.
os.register_at_fork(after_in_child=gc.freeze)


class Settings(NamedTuple):
    """What the script has chosen for its own process group."""

    backends: dict[str, str]  # by type of device
    timeout: timedelta


class LiveGroup:
    """A plain process group. Its ranks are the positions in `members`."""

    def __init__(
        self, store: Any, version: int, members: Sequence[Member], rank: int, settings: Settings
    ) -> None:
        self.version, self.members, self.is_aborted = version, tuple(members), False
        self.ranks = [member.rank for member in members]
        self.position = position = self.ranks.index(rank)
        store, kinds = distributed.PrefixStore(f"{version}/", store), distributed.ProcessGroup
        self.group = distributed.ProcessGroup(store, position, len(members))
        earlier = {inode for inode, _ in _sockets()}
        gloo = distributed.ProcessGroupGloo(store, position, len(members), _CONNECT_TIMEOUT)
        new = [(inode, ports) for inode, ports in _sockets() if inode not in earlier]
        self.group._set_default_backend(kinds.BackendType.GLOO)
        self._nccl = None
        for device, name in {**settings.backends, "cpu": "gloo"}.items():
            kind, backend = kinds.BackendType.GLOO, gloo
            if name == "nccl":
                self._nccl = _nccl(store, position, len(members), settings.timeout)
                kind, backend = kinds.BackendType.NCCL, self._nccl
            self.group._register_backend(torch.device(device), kind, backend)
        # Another thread of the script may have opened a socket meanwhile.
        listening = [ports[0] for _, ports in new if len(ports) == 1]
        known = {port for each in Peers.of(self.group).all_gather(listening) for port in each}
        self._connections = {inode for inode, ports in new if ports[1:] and known & set(ports)}
        gloo.set_timeout(settings.timeout)

    def abort(self) -> None:
        """Fails every collective of this group, here and on the ranks that wait for this rank."""
        if self.is_aborted:
            return
        self.is_aborted = True
        # gloo's own `abort` does nothing.
        for inode, each in _open_sockets():
            if inode in self._connections:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
        if self._nccl:
            self._nccl.abort()

    def wait(self, work: Any) -> None:
        """Waits for a collective. Raises RuntimeError if the collective has failed."""
        work.wait()
        if self._nccl:
            # NCCL has only queued the work, and an aborted kernel ends as if it had succeeded.
            while not (work.is_completed() or self.is_aborted):
                time.sleep(0)
            if self.is_aborted:
                raise RuntimeError("the collective was aborted, because a rank is lost")
            work.wait()  # work that has failed is completed too, and only this call raises


def _nccl(store: Any, position: int, size: int, timeout: timedelta) -> Any:
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    earlier = os.environ.get(_NCCL_VARIABLE, "3")  # PyTorch's default
    os.environ[_NCCL_VARIABLE] = "0"  # or PyTorch's watchdog would end this process on an error
    try:
        store = distributed.PrefixStore("nccl/", store)
        return distributed.ProcessGroupNCCL(store, position, size, options)
    finally:
        os.environ[_NCCL_VARIABLE] = earlier


def _open_sockets() -> Iterator[tuple[str, socket.socket]]:
    """Yields each socket of this process, with a name that no other socket has."""
    for name in os.listdir("/proc/self/fd"):
        try:
            if not (inode := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:"):
                continue
            # With this flag, Python does not apply the script's default timeout to the socket.
            each = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=int(name))
        except OSError:
            continue
        try:
            yield inode, each
        finally:
            each.detach()


def _sockets() -> Iterator[tuple[str, list[int]]]:
    """Yields each network socket with its own port, and its peer's port if it is connected."""
    for inode, each in _open_sockets():
        ports = []
        with contextlib.suppress(OSError):
            if isinstance(own := each.getsockname(), tuple):
                ports.append(own[1])
                ports.append(each.getpeername()[1])
        if ports:
            yield inode, ports
