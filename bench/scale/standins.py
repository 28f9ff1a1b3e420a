"""Fake supervisors that use the real protocol over real TLS, and run no ranks."""

import asyncio
import contextlib
import json
import random
import ssl
import time
from collections.abc import Callable
from typing import Any, cast

from paceline.backends.kubernetes.replicas.pod_spec import PORT
from paceline.protocol import messages
from paceline.protocol.messages import Hello, Order, encode

_TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 1, in f\nOSError: lost {}\n'
_HANDSHAKE_SECONDS = 2.0  # as in `supervisor.platform.tls`
_IDLE = vars(messages.Report())
_STOPPED = vars(messages.Exit(None, 143, 0, "SIGTERM", asked=True))


def _pause(away: float) -> float:
    """Returns the pause before reconnecting. It is long because all fakes share one core."""
    return min(0.5 + away / 2, 3) * random.uniform(0.5, 1.5)


def trusting(authority: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    context.set_ecdh_curve("X25519")  # OpenSSL's own first choice, whatever this machine prefers
    return context


class StandIn(asyncio.Protocol):
    """A fake supervisor that sends all real reports. Its ranks start and stop instantly."""

    def __init__(
        self, hello: Hello, address: str, tls: ssl.SSLContext, on_round: Callable[[int], None]
    ) -> None:
        self.hello, self._tls, self._on_round = hello, tls, on_round
        self.is_adopted = False
        self._report: dict[str, Any] = _IDLE | {"address": address}
        self._transport: asyncio.Transport | None = None
        self._lost = asyncio.Event()
        self._unread = b""
        self._rank = 0
        self._refusal = ""
        self._began = 0.0

    @property
    def round(self) -> int:
        return int(self._report["round"])

    async def live(self) -> None:
        loop, since = asyncio.get_running_loop(), time.monotonic()
        while not self._refusal:
            with contextlib.suppress(OSError):
                await loop.create_connection(
                    lambda: self,
                    "127.0.0.1",
                    PORT,
                    ssl=self._tls,
                    server_hostname=messages.SERVER_NAME,
                    ssl_handshake_timeout=_HANDSHAKE_SECONDS,
                )
                await self._lost.wait()
                since = time.monotonic()
            await asyncio.sleep(_pause(time.monotonic() - since))
        raise RuntimeError(f"a fake supervisor was refused: {self._refusal}")

    def beat(self) -> None:
        self._send({})

    def step(self) -> None:
        """Sends the progress report that a real supervisor sends once per second."""
        now = time.time()
        count = {"step": int(10 * (now - self._began)) + 1, "total": 10**6, "weight": 1}
        trace = {"rank": self._rank, "count": count, "time": now, "stride": 1}
        trace |= {"first_step": 1, "first_time": self._began, "seconds": [0.1, 0.1]}
        self._send({"progress": {"round": self.round, "traces": [trace]}})

    def fail(self) -> None:
        tail = _TRACEBACK.format("abcdefghijklmnopqrstuvwxyz"[self.round % 26])
        self._end(code=1, signal="", asked=False, tail=tail, erred=time.time())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._unread = cast(asyncio.Transport, transport), b""
        self._lost.clear()
        for message in ({"hello": self.hello}, {"report": self._report}, {}):
            self._send(message)

    def connection_lost(self, _: Exception | None) -> None:
        self._transport, self.is_adopted = None, False
        self._lost.set()

    def data_received(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            message = json.loads(line)
            if "refused" in message:
                self._refusal = message["refused"]
            if "order" in message:
                self.is_adopted = True
                self._obey(message["order"])

    def _obey(self, order: Order) -> None:
        if not self._report["ready"]:
            self._update({"ready": True, "port": 20000})
        elif order["verb"] == "run" and order["round"] > self.round:
            self._rank, self._began = order["place"]["first_rank"], time.time()
            begun = {"round": order["round"], "exits": [], "port": 20000 + order["round"]}
            self._update(begun | {"state": "starting"}, {"state": "running"})
            self._on_round(order["round"])
        elif order["verb"] == "stop" and self._report["state"] == "running":
            self._end()

    def _end(self, **how: object) -> None:
        exit_ = _STOPPED | {"rank": self._rank, "time": time.time()} | how
        self._update({"exits": [exit_]}, {"state": "stopped"})

    def _update(self, *changes: dict[str, Any]) -> None:
        for change in changes:
            self._report = self._report | change
            self._send({"report": self._report})

    def _send(self, message: dict[str, Any]) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(encode(message))
