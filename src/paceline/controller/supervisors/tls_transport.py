"""A supervisor's connection, as a transport that holds no buffers of its own while it is idle.

asyncio's own TLS holds 256 KiB for reading, and the operator has a connection for every pod.
"""

import asyncio
import contextlib
import socket
import ssl

_RECORD_BYTES = 16 << 10  # the most that one can hold, so a read leaves nothing with OpenSSL
_HANDSHAKE_SECONDS, _LINGER_SECONDS = 10.0, 2.0
_WOULD_BLOCK = ssl.SSLWantReadError, ssl.SSLWantWriteError


class TlsTransport(asyncio.Transport):
    """Closing it drops whatever the kernel has not taken yet."""

    def __init__(
        self, connection: ssl.SSLSocket, protocol: asyncio.Protocol, handshakes: "Handshakes"
    ) -> None:
        """`protocol` hears of it only after a handshake. Until then it is among `handshakes`."""
        super().__init__()
        self._connection, self._protocol, self._number = connection, protocol, connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._is_open = self._is_closed = False
        self._deadline = self._loop.call_later(_HANDSHAKE_SECONDS, self.abort)
        self._handshakes = handshakes
        handshakes[self] = None
        self._shake_hands()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._is_closed:
            is_waiting = bool(self._unsent)
            self._unsent += data
            if not is_waiting and not self._send():
                self._loop.add_writer(self._number, self._catch_up)

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def pause_reading(self) -> None:
        if not self._is_closed:
            self._loop.remove_reader(self._number)

    def resume_reading(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._number, self._read)

    def is_closing(self) -> bool:
        return self._is_closed

    def close(self) -> None:
        """Hears the peer out for a moment, since a reset could cost it our last words."""
        if not self._is_closed:
            self.resume_reading()
            self._loop.remove_writer(self._number)
            self._is_closed = True
            self._deadline = self._loop.call_later(_LINGER_SECONDS, self.abort)
            with contextlib.suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        if self._connection.fileno() < 0:
            return
        self._is_closed = True
        self._deadline.cancel()
        self._handshakes.pop(self, None)
        self._loop.remove_reader(self._number)
        self._loop.remove_writer(self._number)
        self._unsent.clear()
        self._connection.close()
        if self._is_open:
            self._loop.call_soon(self._protocol.connection_lost, None)

    def _shake_hands(self) -> None:
        self._loop.remove_writer(self._number)
        try:
            self._connection.do_handshake()
        except ssl.SSLWantReadError:
            self._loop.add_reader(self._number, self._shake_hands)
        except ssl.SSLWantWriteError:
            self._loop.add_writer(self._number, self._shake_hands)
        except OSError:
            self.abort()
        else:
            self._deadline.cancel()
            del self._handshakes[self]
            self._is_open = True
            self.resume_reading()
            self._protocol.connection_made(self)

    def _read(self) -> None:
        """One record. While there are more, the socket stays readable."""
        try:
            data = self._connection.recv(_RECORD_BYTES)
        except (*_WOULD_BLOCK, BlockingIOError):  # the last once it has been shut down
            return
        except OSError:
            data = b""
        if not data:
            self.abort()
        elif not self._is_closed:
            self._protocol.data_received(data)

    def _send(self) -> bool:
        """Whether nothing is left to send."""
        try:
            while self._unsent:
                del self._unsent[: self._connection.send(self._unsent)]
        except _WOULD_BLOCK:
            return False
        except OSError:
            self.abort()
        return True

    def _catch_up(self) -> None:
        if self._send() and not self._is_closed:
            self._loop.remove_writer(self._number)


Handshakes = dict[TlsTransport, None]  # that are under way, the oldest first
