"""The controller's side of the supervisors' protocol, on either back end."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from paceline.supervisor.protocol import MAX_MESSAGE_BYTES, VERSION, Lessons, Order, encode

log = logging.getLogger(__name__)
BUFFER_BYTES = 32 << 10  # a server's `limit`: all that a caller can cost before it is known
_HELLO_SECONDS = 10.0
# Each message may cause a decision and a write, so no job may send them without end.
_MESSAGES_A_SECOND, _MESSAGES_AT_ONCE = 20, 2000
Message = dict[str, Any]
Hear = Callable[[Message], None]


class Refusal(Exception):
    """The supervisor is told why, and stops."""


@dataclass(eq=False)
class Session:
    writer: asyncio.StreamWriter
    _sent: Message = field(default_factory=dict)

    def send(self, message: Message) -> None:
        if not self.writer.is_closing():
            self.writer.write(encode(message))

    def has_sent(self, kind: str) -> bool:
        return kind in self._sent

    def publish(self, kind: str, state: Any) -> None:
        if self._sent.get(kind) != state:
            self._sent[kind] = state
            self.send({kind: state})

    def order(self, order: Order, lessons: Lessons | None) -> None:
        if order["verb"] == "prepare" and not self.has_sent("order"):
            self.publish("lessons", lessons)
        self.publish("order", order)


async def _long_line(reader: asyncio.StreamReader) -> bytes:
    line = b""
    while len(line) < MAX_MESSAGE_BYTES:
        try:
            return line + await reader.readuntil()
        except asyncio.LimitOverrunError as overrun:
            line += await reader.readexactly(overrun.consumed)
    raise ValueError("too long")


async def converse(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    admit: Callable[[Message, Session], AbstractContextManager[Hear]],
) -> None:
    """`admit` gets the hello and raises Refusal, or is entered for as long as the session lasts."""
    try:
        hello = json.loads(await asyncio.wait_for(reader.readline(), _HELLO_SECONDS))["hello"]
        if hello["version"] != VERSION:
            raise Refusal(f"this controller speaks protocol version {VERSION}")
        with admit(hello, Session(writer)) as hear:
            paid_until = 0.0
            while True:
                hear(json.loads(await _long_line(reader)))
                paid_until = max(paid_until, time.monotonic()) + 1 / _MESSAGES_A_SECOND
                debt = paid_until - time.monotonic() - _MESSAGES_AT_ONCE / _MESSAGES_A_SECOND
                if debt > 0:
                    await asyncio.sleep(debt)
    except Refusal as refusal:
        writer.write(encode({"refused": str(refusal)}))
    except (OSError, EOFError, asyncio.CancelledError):
        pass
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        log.warning("dropped a connection for a malformed message: %s", type(error).__name__)
    finally:
        writer.close()
