"""Reserves a replica's ports: one for the rendezvous of the next round, and one for its ranks."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from ..paths import TORCH_STORE
from ..process.children import Child
from ..tasks import background

StartServer = Callable[[int, str], Awaitable[Child | None]]
_SHARING = (socket.SO_REUSEADDR, socket.SO_REUSEPORT)


def _bound(host: str, port: int, *, reuse: bool = False) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if reuse:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError:
        listener.close()
        raise
    return listener


class Rendezvous:
    """Offers a port for the next round, and serves PyTorch's store on the current round's port."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._offer = _bound(host, 0)
        self._port = 0
        self._listener: socket.socket | None = None
        self._server: tuple[Child, socket.socket] | None = None
        self._serving: asyncio.Task[None] | None = None

    @property
    def offer(self) -> int:
        return int(self._offer.getsockname()[1])

    def listen_early(self) -> None:
        """Lets ranks wait in the queue. A rank that finds the port closed sleeps for 0.5 s."""
        self._offer.listen(socket.SOMAXCONN)

    def begin_round(self, hosting: bool) -> None:
        self.release()
        if hosting:
            self._port, self._listener = self.offer, self._offer
            self._offer = _bound(self._host, 0)

    def release(self) -> None:
        """Frees the round's port, for the ranks to bind it themselves."""
        if self._serving:
            self._serving.cancel()
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
        self._listener = self._serving = None

    def listen(self) -> None:
        """Listens on the round's port. Raises OSError if the port was released and is now taken."""
        self._listener = self._listener or _bound(self._host, self._port, reuse=True)
        self._listener.listen(socket.SOMAXCONN)

    def serve(self, start: StartServer) -> None:
        """Starts the store only when a rank connects, because the store must import PyTorch."""
        if self._listener:
            self._serving = background(self._serve(self._listener, start))

    async def _serve(self, listener: socket.socket, start: StartServer) -> None:
        if not self._server or self._server[0].ended.done():
            called = asyncio.Event()
            asyncio.get_running_loop().add_reader(listener, called.set)
            await called.wait()
            asyncio.get_running_loop().remove_reader(listener)
            with open(TORCH_STORE) as code:
                source = code.read()
            control, theirs = socket.socketpair()
            with theirs:
                child = await start(theirs.fileno(), source)
            self._server = (child, control) if child else None
        if self._server:
            with contextlib.suppress(OSError):
                socket.send_fds(self._server[1], [b"."], [listener.fileno()])
        # Now only the server holds the port, so that its death fails the ranks and hangs none.
        listener.close()
        self._listener = None


class ReservedPort:
    """Holds the port at which peers find this replica's ranks, so that no other job gets it.

    It never listens, so a server that sets either of the `_SHARING` options can listen there.
    """

    def __init__(self, host: str, wanted: int | None) -> None:
        """Holds nothing for None, and any port if `wanted` is 0 or taken."""
        self.number = 0
        self._host = host
        self._holder: socket.socket | None = None
        if wanted is not None:
            try:
                self._hold(wanted, shared=False)
            except OSError:
                self._hold(0, shared=False)

    def move_to(self, number: int) -> None:
        """Takes over a predecessor's port, on which its last connections may linger."""
        if number and number != self.number:
            self.number = number
            with contextlib.suppress(OSError):  # the ranks will then say that it is taken
                self._hold(number, shared=True)

    def _hold(self, number: int, *, shared: bool) -> None:
        # Otherwise set only afterwards, so that binding fails where another replica holds it.
        holder = _bound(self._host, number, reuse=shared)
        for option in _SHARING:
            holder.setsockopt(socket.SOL_SOCKET, option, 1)
        if self._holder:
            self._holder.close()
        self._holder, self.number = holder, holder.getsockname()[1]
