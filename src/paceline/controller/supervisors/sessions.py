"""The controller's side of the supervisors' connections, on either back end.

One process serves every job, so each caller's claim on its time and memory has a limit. A
supervisor that is dropped connects again and repeats its state, so dropping one loses nothing.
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
from paceline.supervisor.protocol import MAX_MESSAGE_BYTES, Lessons, Order, encode

log = logging.getLogger(__name__)
BUFFER_BYTES = 32 << 10  # a server's `limit`: all that a caller can cost before it is known
_MAX_STRANGERS = 2048
_LINE_SECONDS = 10.0  # for a hello, and for the rest of a line that has filled the buffer
_LONG_LINES = 8  # of one job, that are on their way in at a time
# Each message may cause a decision and a write, so no replica may send them without end.
_MESSAGES_A_SECOND, _BURST_SECONDS = 20, 100.0
_SLICE_SECONDS = 0.2  # of one job's messages, before all else gets a turn
_UNREAD_BYTES, _UNREAD_MESSAGES = 1 << 20, 4  # the latter for those that are large
_COMPLAIN_SECONDS = 10.0
_HEARTBEAT = encode({})
Hear = Callable[[Message], None]
_Task = asyncio.Task[Any]


@dataclass(eq=False)
class Session:
    writer: asyncio.StreamWriter
    renewed: float = -math.inf  # when its supervisor's lease last was
    _sent: dict[str, int] = field(default_factory=dict)  # hashes, as there may be many sessions
    _largest: int = 0

    def send(self, message: Message) -> None:
        self._write(encode(message) if message else _HEARTBEAT)

    def _write(self, line: bytes) -> None:
        if self.writer.is_closing():
            return
        unread = self.writer.transport.get_write_buffer_size()
        if unread > _UNREAD_BYTES + _UNREAD_MESSAGES * self._largest:
            self.writer.transport.abort()
        else:
            self.writer.write(line)
            self._largest = max(self._largest, len(line))

    def has_sent(self, kind: str) -> bool:
        return kind in self._sent

    def publish(self, kind: str, state: Any) -> None:
        is_news = state is not None or kind in self._sent
        if is_news and self._sent.get(kind) != hash(line := encode({kind: state})):
            self._sent[kind] = hash(line)
            self._write(line)

    def order(self, order: Order, lessons: Lessons | None) -> None:
        if order["verb"] == "prepare" and not self.has_sent("order"):
            self.publish("lessons", lessons)
        self.publish("order", order)


Admit = Callable[[Message, Session], AbstractContextManager[Hear]]


class _Share:
    """What the supervisors of one job may take together."""

    def __init__(self) -> None:
        self.listeners: dict[tuple[str, int, int], _Task] = {}  # by role, index and incarnation
        self.paid_until: dict[tuple[str, int], float] = {}
        self.review: asyncio.TimerHandle | None = None  # of whether it is still needed
        self._long_lines = asyncio.Semaphore(_LONG_LINES)
        self._spent = 0.0
        self._next_slice = asyncio.Event()

    async def listen(self, slot: tuple[str, int], reader: asyncio.StreamReader, hear: Hear) -> None:
        """Ends only by raising."""
        while True:
            try:
                line = await reader.readuntil()
            except asyncio.LimitOverrunError:
                async with self._long_lines:
                    now = await self._take(await _long_line(reader), hear)
            else:
                now = await self._take(line, hear)
            paid_until = max(self.paid_until.get(slot, 0), now) + 1 / _MESSAGES_A_SECOND
            self.paid_until[slot] = paid_until
            if paid_until > now + _BURST_SECONDS:
                await asyncio.sleep(paid_until - now - _BURST_SECONDS)

    async def _take(self, line: bytes, hear: Hear) -> float:
        """Returns the time. No job is slowed for being large, but it lets others in between."""
        while self._spent > _SLICE_SECONDS:
            await self._next_slice.wait()
        began = time.monotonic()
        try:
            hear(read_message(line))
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


class Lobby:
    """All the connections of one server."""

    def __init__(self) -> None:
        self._strangers: dict[_Task, None] = {}  # that have not said hello yet, the oldest first
        self._shares: dict[str, _Share] = {}  # by job
        self._quiet_until = 0.0

    async def converse(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, admit: Admit
    ) -> None:
        """`admit` gets the hello and raises Refusal, or is entered while the session lasts."""
        task = asyncio.current_task()
        assert task
        try:
            hello = await self._hello(task, reader)
            with admit(hello, Session(writer)) as hear:
                await self._listen(task, hello, reader, hear)
        except Refusal as refusal:
            writer.write(encode({"refused": str(refusal)}))
        except (OSError, EOFError, asyncio.CancelledError):
            pass
        except MALFORMED as error:
            self._complain(error)
        finally:
            # Closing would wait for as long as the caller chooses not to read.
            if not writer.is_closing() and not writer.transport.get_write_buffer_size():
                writer.close()
            else:
                writer.transport.abort()

    async def _hello(self, task: _Task, reader: asyncio.StreamReader) -> Message:
        # A supervisor speaks at once, so it is never the one that has waited longest.
        if len(self._strangers) >= _MAX_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()
        self._strangers[task] = None
        try:
            async with asyncio.timeout(_LINE_SECONDS):
                if not (line := await reader.readline()):
                    raise EOFError
        finally:
            self._strangers.pop(task, None)
        return read_hello(line)

    async def _listen(
        self, task: _Task, hello: Message, reader: asyncio.StreamReader, hear: Hear
    ) -> None:
        job, who = hello["job"], (hello["role"], hello["index"], hello["incarnation"])
        share = self._shares[job] = self._shares.get(job) or _Share()
        # What it has yet to read is older than what this connection brings.
        if earlier := share.listeners.get(who):
            earlier.cancel()
        share.listeners[who] = task
        try:
            await share.listen(who[:2], reader, hear)
        finally:
            if share.listeners.get(who) is task:
                del share.listeners[who]
                self._forget(job)

    def _forget(self, job: str) -> None:
        """Not while it is in debt, or connecting again would be a way out of that."""
        if (share := self._shares.get(job)) is None or share.listeners:
            return
        if share.review:
            share.review.cancel()
        if (debt := max(share.paid_until.values(), default=0) - time.monotonic()) > 0:
            share.review = asyncio.get_running_loop().call_later(debt, self._forget, job)
        else:
            del self._shares[job]

    def _complain(self, error: Exception) -> None:
        """Seldom, and without the error's text, which the caller has had a hand in."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _COMPLAIN_SECONDS
            log.warning("dropped a connection for a malformed message: %s", type(error).__name__)
