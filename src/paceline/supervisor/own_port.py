"""The port at which peers find this replica's ranks, held so that no other job is given it."""

import contextlib
import socket

_SHARING = (socket.SO_REUSEADDR, socket.SO_REUSEPORT)


class OwnPort:
    """It never listens, so a server that sets either of the `_SHARING` options can."""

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

    def follow(self, number: int) -> None:
        """Takes over a predecessor's, on which its last connections may linger."""
        if number and number != self.number:
            self.number = number
            with contextlib.suppress(OSError):  # the ranks will then say that it is taken
                self._hold(number, shared=True)

    def _hold(self, number: int, *, shared: bool) -> None:
        holder = socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET)
        try:
            # Otherwise set only afterwards, so that binding fails where another replica holds it.
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, shared)
            holder.bind((self._host, number))
            for option in _SHARING:
                holder.setsockopt(socket.SOL_SOCKET, option, 1)
        except OSError:
            holder.close()
            raise
        if self._holder:
            self._holder.close()
        self._holder, self.number = holder, holder.getsockname()[1]
