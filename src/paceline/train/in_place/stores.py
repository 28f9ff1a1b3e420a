"""Gives each rank a store of its own, so that no group depends on one rank or one node."""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from torch import distributed

from . import sealing
from .membership import Member

_TIMEOUT = timedelta(seconds=10)
_CONNECT_SECONDS = 1.5  # TCP repeats a lost first packet after 1 s
_CHUNK_BYTES = 4 << 20  # PyTorch's server refuses a value of more than 8 MB


class Stores:
    """Serves this rank's store, and connects to the stores of other ranks."""

    def __init__(self, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
        listener.setblocking(True)  # whatever the script's default timeout is
        self.address, self.port = address, listener.getsockname()[1]
        self.own = _store(address, self.port, is_master=True, master_listen_fd=listener.detach())
        self._clients = {(address, self.port): self.own}

    def of(self, member: Member) -> Any:
        """Returns the member's store. Raises OSError if that member does not answer."""
        if (where := member[1:]) not in self._clients:
            # PyTorch would try again until its timeout, and print a backtrace each time.
            socket.create_connection(where, _CONNECT_SECONDS).close()
            self._clients[where] = _store(*where)
        return self._clients[where]

    def keep_only(self, members: Iterable[Member]) -> None:
        wanted = {(self.address, self.port), *(member[1:] for member in members)}
        self._clients = {where: each for where, each in self._clients.items() if where in wanted}

    def find(self, key: str, members: Iterable[Member]) -> Any:
        """Returns the value from the first member that has it, or None."""
        for member in members:
            with contextlib.suppress(OSError, RuntimeError):
                if (value := get(self.of(member), key)) is not None:
                    return value
        return None


_store = functools.partial(distributed.TCPStore, timeout=_TIMEOUT, wait_for_workers=False)


def put(store: Any, key: str, value: object) -> None:
    data = sealing.dumps(value)
    starts = range(0, len(data), _CHUNK_BYTES)
    for at, start in enumerate(starts):
        store.set(f"{key}/{at}", data[start : start + _CHUNK_BYTES])
    store.set(key, str(len(starts)))


def get(store: Any, key: str) -> Any:
    if not store.check([key]):
        return None
    return sealing.loads(b"".join(store.get(f"{key}/{at}") for at in range(int(store.get(key)))))
