"""Reads from and writes to the supervisors' connections, with limits for each job.

One process serves every job, so no caller may take unlimited time or memory. Closing a connection
loses nothing, because the supervisor connects again and repeats its state.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from paceline.controller.supervisors.messages import (
    MALFORMED,
    Message,
    Refusal,
    read_hello,
    read_message,
)
from paceline.protocol.messages import MAX_MESSAGE_BYTES, Hello, Order, Preloads, encode

log = logging.getLogger(__name__)
BUFFER_BYTES = 32 << 10  # a listener's `limit`: the memory that an unauthenticated caller can take
_MAX_ANONYMOUS = 2048
_LINE_SECONDS = 10.0  # for a hello, and for the rest of a line that has filled the buffer
_LONG_LINES = 8  # that one job may send at the same time
# Each message may cause a decision and a write, so the rate of each replica is limited.
_MESSAGES_A_SECOND, _BURST_SECONDS = 20, 100.0
_SLICE_SECONDS = 0.2  # for one job's messages, before other tasks run
_UNREAD_BYTES, _UNREAD_MESSAGES = 1 << 20, 4  # the second limit is for large messages
_WARNING_SECONDS = 10.0
_HEARTBEAT = encode({})
OnMessage = Callable[[Message], None]
_Task = asyncio.Task[Any]


@dataclass(eq=False)
class Session:
    """The sending side of one supervisor's connection."""

    writer: asyncio.StreamWriter
    renewed: float = -math.inf  # when the supervisor's lease was last renewed
    order_inputs: object = None  # from which its latest order was built
    _sent: dict[str, int] = field(default_factory=dict)  # hashes, as there may be many sessions
    _largest: int = 0

    @property
    def is_busy(self) -> bool:
        return self.writer.is_closing() or bool(self.writer.transport.get_write_buffer_size())

    def send(self, message: Message) -> None:
        self._write(encode(message) if message else _HEARTBEAT)

    def has_sent(self, kind: str) -> bool:
        return kind in self._sent

    def publish(self, kind: str, state: Any) -> None:
        """Sends a state, unless this connection has carried the same state last."""
        if state is not None or kind in self._sent:
            self.publish_line(kind, encode({kind: state}))

    def publish_line(self, kind: str, line: bytes) -> None:
        """Like `publish`, for a message that is encoded once for many connections."""
        if self._sent.get(kind) != hash(line):
            self._sent[kind] = hash(line)
            self._write(line)

    def order(self, order: Order, preload_list: Preloads | None) -> None:
        """Sends an order. A new replica first gets the modules that it should import."""
        if order["verb"] == "prepare" and not self.has_sent("order"):
            self.publish("lessons", preload_list)
        self.publish("order", order)

    def _write(self, line: bytes) -> None:
        if self.writer.is_closing():
            return
        unread = self.writer.transport.get_write_buffer_size()
        if unread > _UNREAD_BYTES + _UNREAD_MESSAGES * self._largest:
            self.writer.transport.abort()
        else:
            self.writer.write(line)
            self._largest = max(self._largest, len(line))


OpenSession = Callable[[Hello, Session], AbstractContextManager[OnMessage]]


class _JobLimits:
    """Limits what the supervisors of one job take together."""

    def __init__(self) -> None:
        self.readers: dict[tuple[str, int, int], _Task] = {}  # by role, index and incarnation
        self.spent_until: dict[tuple[str, int], float] = {}  # each replica's budget of messages
        self.expiry: asyncio.TimerHandle | None = None
        self._long_lines = asyncio.Semaphore(_LONG_LINES)
        self._spent = 0.0
        self._next_slice = asyncio.Event()

    async def read(
        self, slot: tuple[str, int], reader: asyncio.StreamReader, on_message: OnMessage
    ) -> None:
        """Passes on one connection's messages. It ends only by raising."""
        while True:
            try:
                line = await reader.readuntil()
            except asyncio.LimitOverrunError:
                async with self._long_lines:
                    now = await self._handle(await _long_line(reader), on_message)
            else:
                now = await self._handle(line, on_message)
            spent_until = max(self.spent_until.get(slot, 0), now) + 1 / _MESSAGES_A_SECOND
            self.spent_until[slot] = spent_until
            if spent_until > now + _BURST_SECONDS:
                await asyncio.sleep(spent_until - now - _BURST_SECONDS)

    async def _handle(self, line: bytes, on_message: OnMessage) -> float:
        """Handles one line and returns the time. A large job lets other tasks run in between."""
        while self._spent > _SLICE_SECONDS:
            await self._next_slice.wait()
        began = time.monotonic()
        try:
            on_message(read_message(line))
        finally:
            now = time.monotonic()
            self._spent += now - began
            if self._spent > _SLICE_SECONDS:
                asyncio.get_running_loop().call_soon(self._begin_slice)
        return now

    def _begin_slice(self) -> None:
        self._spent = 0
        self._next_slice.set()
        self._next_slice.clear()


async def _long_line(reader: asyncio.StreamReader) -> bytes:
    line = bytearray()
    async with asyncio.timeout(_LINE_SECONDS):
        while len(line) < MAX_MESSAGE_BYTES:
            try:
                return bytes(line + await reader.readuntil())
            except asyncio.LimitOverrunError as overrun:
                line += await reader.readexactly(overrun.consumed)
    raise ValueError("too long")


class Connections:
    """All the connections of one server."""

    def __init__(self) -> None:
        self._anonymous: dict[_Task, None] = {}  # that have sent no hello yet, the oldest first
        self._limits: dict[str, _JobLimits] = {}  # by job
        self._next_warning = 0.0

    async def serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, open_session: OpenSession
    ) -> None:
        """Serves one connection. `open_session` raises Refusal, or lasts as long as the session."""
        task = asyncio.current_task()
        assert task
        try:
            hello = await self._read_hello(task, reader)
            with open_session(hello, Session(writer)) as on_message:
                await self._read_messages(task, hello, reader, on_message)
        except Refusal as refusal:
            writer.write(encode({"refused": str(refusal)}))
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        except MALFORMED as error:
            self._warn(error)
        finally:
            # With unsent data, `close` would wait for as long as the caller does not read.
            if not writer.is_closing() and not writer.transport.get_write_buffer_size():
                writer.close()
            else:
                writer.transport.abort()

    async def _read_hello(self, task: _Task, reader: asyncio.StreamReader) -> Hello:
        # A supervisor sends its hello at once, so it is never the caller that has waited longest.
        if len(self._anonymous) >= _MAX_ANONYMOUS:
            oldest = next(iter(self._anonymous))
            del self._anonymous[oldest]
            oldest.cancel()
        self._anonymous[task] = None
        try:
            async with asyncio.timeout(_LINE_SECONDS):
                if not (line := await reader.readline()):
                    raise EOFError
        finally:
            self._anonymous.pop(task, None)
        return read_hello(line)

    async def _read_messages(
        self, task: _Task, hello: Hello, reader: asyncio.StreamReader, on_message: OnMessage
    ) -> None:
        job, caller = hello["job"], (hello["role"], hello["index"], hello["incarnation"])
        limits = self._limits[job] = self._limits.get(job) or _JobLimits()
        # The unread messages of an earlier connection are older than those of this connection.
        if earlier := limits.readers.get(caller):
            earlier.cancel()
        limits.readers[caller] = task
        try:
            await limits.read(caller[:2], reader, on_message)
        finally:
            if limits.readers.get(caller) is task:
                del limits.readers[caller]
                self._expire(job)

    def _expire(self, job: str) -> None:
        """Drops a job's limits once its budget is full, so that reconnecting gains nothing."""
        if (limits := self._limits.get(job)) is None or limits.readers:
            return
        if limits.expiry:
            limits.expiry.cancel()
        if (left := max(limits.spent_until.values(), default=0) - time.monotonic()) > 0:
            limits.expiry = asyncio.get_running_loop().call_later(left, self._expire, job)
        else:
            del self._limits[job]

    def _warn(self, error: Exception) -> None:
        """Logs rarely, and without the error's text, because the caller controls that text."""
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            log.warning("dropped a connection for a malformed message: %s", type(error).__name__)
