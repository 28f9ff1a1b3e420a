"""Where supervisors connect. It takes their reports and pushes their orders."""

import asyncio
import contextlib
import hmac
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from paceline.backends.local.machine import LOOPBACK, Machine
from paceline.backends.local.replicas import REPORT, LocalReplicas, Record
from paceline.backends.local.setup import local_setup
from paceline.controller.entry import Entry
from paceline.frameworks import framework_of
from paceline.frameworks.contract import Seat
from paceline.home import Home
from paceline.lifecycle.directives import directives
from paceline.lifecycle.observations import Replica
from paceline.supervisor.protocol import (
    HEARTBEAT_SECONDS,
    MAX_MESSAGE_BYTES,
    VERSION,
    Order,
    encode,
)

log = logging.getLogger(__name__)
# Counted in our own ticks, so that no time during which we were absent or stalled is held against
# a replica.
SILENT_TICKS = 15
_ADOPTION_SECONDS = 2.0
_HELLO_SECONDS = 10.0


@dataclass
class _Session:
    writer: asyncio.StreamWriter
    env: Mapping[str, str]
    sent: dict[str, Any] = field(default_factory=dict)

    def publish(self, kind: str, state: Any) -> None:
        if self.sent.get(kind) != state and not self.writer.is_closing():
            self.sent[kind] = state
            self.writer.write(encode({kind: state}))


class Endpoint:
    def __init__(
        self,
        home: Home,
        leader: int,
        entries: Mapping[str, Entry],
        replicas: LocalReplicas,
        machine: Machine,
        on_change: Callable[[str], None],
    ) -> None:
        self._home, self._leader, self._entries = home, leader, entries
        self._replicas, self._machine, self._on_change = replicas, machine, on_change
        self._sessions: dict[str, _Session] = {}  # like the next, by the replica's mark
        self._quiet_ticks: dict[str, int] = {}
        self._reported: set[str] = set()
        self._closers: list[Callable[[], object]] = []

    async def open(self) -> None:
        """Returns once those that were here before us are back, so that none is thought missing."""
        server = await asyncio.start_unix_server(
            self._converse, self._home.supervisor_socket, limit=MAX_MESSAGE_BYTES, backlog=1024
        )
        self._closers = [server.close, asyncio.create_task(self._tick()).cancel]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ADOPTION_SECONDS):
                while any(r.mark not in self._reported for r in self._replicas.living()):
                    await asyncio.sleep(0.01)

    def close(self) -> None:
        for close in (*self._closers, *(s.writer.close for s in self._sessions.values())):
            close()

    def observe(self, uid: str) -> list[Replica]:
        return [
            record.observed(silent=self._quiet_ticks.get(record.mark, 0) >= SILENT_TICKS)
            for record in self._replicas.of(uid).values()
        ]

    def send_orders(self, entry: Entry) -> None:
        job, records = entry.job, self._replicas.of(entry.uid)
        wire = framework_of(job).wire
        for slot, directive in directives(
            entry.plan, entry.status, self.observe(entry.uid)
        ).items():
            if session := self._sessions.get(records[slot].mark):
                if directive.verb == "prepare" and "order" not in session.sent:
                    session.publish("lessons", entry.lessons.get(slot[0]))
                seat = Seat(
                    job,
                    entry.uid,
                    *slot,
                    directive.round,
                    "127.0.0.1",
                    directive.port,
                    session.env,
                    LOOPBACK,
                )
                order = Order(
                    leader=self._leader,
                    verb=directive.verb,
                    round=directive.round,
                    launch=entry.status.ledger.launch,
                    grace=directive.grace,
                    hang_timeout=entry.plan.hang_timeout,
                    place=directive.place,
                    wiring=wire(seat),
                )
                session.publish("order", order)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            living = self._replicas.living()
            self._quiet_ticks = {r.mark: self._quiet_ticks.get(r.mark, 0) + 1 for r in living}
            self._reported &= self._quiet_ticks.keys()
            for record in living:
                if self._quiet_ticks[record.mark] == SILENT_TICKS:
                    self._on_change(record.uid)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        record = session = None
        try:
            hello = json.loads(await asyncio.wait_for(reader.readline(), _HELLO_SECONDS))["hello"]
            if isinstance(found := self._identify(hello), str):
                writer.write(encode({"refused": found}))
                return
            record, session = found, self._welcome(found, writer)
            while (line := await reader.readline()).endswith(b"\n"):
                self._hear(record, json.loads(line))
        except (OSError, asyncio.CancelledError):
            pass
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            log.warning("dropped a connection for a malformed message: %s", type(error).__name__)
        finally:
            if record and self._sessions.get(record.mark) is session:
                self._sessions.pop(record.mark, None)
            writer.close()

    def _identify(self, hello: dict[str, Any]) -> Record | str:
        if hello["version"] != VERSION:
            return f"this controller speaks protocol version {VERSION}"
        record = self._replicas.of(hello["job"]).get((hello["role"], hello["index"]))
        if record is None or record.gone or record.incarnation != hello["incarnation"]:
            return "this replica has been replaced"
        if not hmac.compare_digest(str(hello["token"]).encode(), record.token.encode()):
            return "wrong credential"
        return record

    def _welcome(self, record: Record, writer: asyncio.StreamWriter) -> _Session:
        entry = self._entries[record.uid]
        setup = local_setup(
            entry.job,
            entry.submission,
            record,
            self._replicas,
            log_folder=self._home.log_folder(record.uid),
            assigns_gpus=bool(self._machine.capacity.gpus)
            and not entry.submission.ignore_resources,
        )
        session = self._sessions[record.mark] = _Session(writer, setup["main"]["env"])
        writer.write(encode({"setup": setup}))
        self._on_change(record.uid)
        return session

    def _hear(self, record: Record, message: dict[str, Any]) -> None:
        self._quiet_ticks[record.mark] = 0
        if record.gone:
            return
        if "lessons" in message:
            self._entries[record.uid].lessons[record.role] = message["lessons"]
        if "report" in message:
            record.report = REPORT.validate_python(message["report"])
            self._reported.add(record.mark)
            self._on_change(record.uid)
