"""A TLS transport that holds no buffers of its own while it is idle.

asyncio's TLS transport holds 256 KiB for reading, and the operator has a connection for every pod.
"""

import asyncio
import contextlib
import socket
import ssl

_RECORD_BYTES = 16 << 10  # the size of a TLS record, so that OpenSSL keeps nothing unread
_HANDSHAKE_SECONDS, _LINGER_SECONDS = 10.0, 2.0
_WOULD_BLOCK = ssl.SSLWantReadError, ssl.SSLWantWriteError


class TlsTransport(asyncio.Transport):
    """The server side of one connection. Closing it drops data that the kernel has not taken."""

    def __init__(
        self, connection: ssl.SSLSocket, protocol: asyncio.Protocol, handshakes: "Handshakes"
    ) -> None:
        """Starts the handshake. The transport is in `handshakes` until `protocol` is connected."""
        super().__init__()
        self._connection, self._protocol, self._number = connection, protocol, connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._is_open = self._is_closed = False
        self._deadline = self._loop.call_later(_HANDSHAKE_SECONDS, self.abort)
        self._handshakes = handshakes
        handshakes[self] = None
        self._handshake()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._is_closed:
            is_waiting = bool(self._unsent)
            self._unsent += data
            if not is_waiting and not self._send():
                self._loop.add_writer(self._number, self._on_writable)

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
        """Keeps reading for a moment, because a reset could make the peer lose the last message."""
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

    def _handshake(self) -> None:
        self._loop.remove_writer(self._number)
        try:
            self._connection.do_handshake()
        except ssl.SSLWantReadError:
            self._loop.add_reader(self._number, self._handshake)
        except ssl.SSLWantWriteError:
            self._loop.add_writer(self._number, self._handshake)
        except OSError:
            self.abort()
        else:
            self._deadline.cancel()
            del self._handshakes[self]
            self._is_open = True
            self.resume_reading()
            self._protocol.connection_made(self)

    def _read(self) -> None:
        """Reads one record. The socket stays readable while there are more."""
        try:
            data = self._connection.recv(_RECORD_BYTES)
        except (*_WOULD_BLOCK, BlockingIOError):  # the second after a shutdown
            return
        except OSError:
            data = b""
        if not data:
            self.abort()
        elif not self._is_closed:
            self._protocol.data_received(data)

    def _send(self) -> bool:
        """Sends what the kernel takes, and returns whether that was everything."""
        try:
            while self._unsent:
                del self._unsent[: self._connection.send(self._unsent)]
        except _WOULD_BLOCK:
            return False
        except OSError:
            self.abort()
        return True

    def _on_writable(self) -> None:
        if self._send() and not self._is_closed:
            self._loop.remove_writer(self._number)


Handshakes = dict[TlsTransport, None]  # that are under way, the oldest first
