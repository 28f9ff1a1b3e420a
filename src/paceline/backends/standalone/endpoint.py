"""Where supervisors connect. It takes their reports and pushes their orders."""

import asyncio
import contextlib
import functools
import hmac
from collections.abc import Callable, Iterator, Mapping

from paceline.backends.local.limits import RESERVED_DESCRIPTORS
from paceline.backends.local.machine import LOOPBACK, Machine
from paceline.backends.local.runtime import LocalReplicas, Record
from paceline.backends.local.setup import local_setup
from paceline.backends.local.template import relocated, relocated_path
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.unix_listener import Listener
from paceline.controller.backend import StoredJob
from paceline.controller.recorders.base import Sender
from paceline.controller.recorders.job_recorders import JobRecorders
from paceline.controller.supervisors.messages import Message, Refusal
from paceline.controller.supervisors.orders import Orders
from paceline.controller.supervisors.sessions import BUFFER_BYTES, Hear, Lobby, Session
from paceline.home import Home
from paceline.lifecycle.directives import directives
from paceline.lifecycle.observations import Replica
from paceline.supervisor.protocol import HEARTBEAT_SECONDS

# Counted in our own ticks, so that no time during which we were absent or stalled is held against
# a replica.
SILENT_TICKS = 15
_ADOPTION_SECONDS = 2.0
_ADDRESS = "127.0.0.1"


class Endpoint:
    def __init__(
        self,
        home: Home,
        leader: int,
        entries: Mapping[str, CachedJob],
        recorders: Mapping[str, JobRecorders],
        replicas: LocalReplicas,
        machine: Machine,
        on_change: Callable[[str], None],
    ) -> None:
        self._home, self._leader, self._entries, self._recorders = home, leader, entries, recorders
        self._replicas, self._machine, self._on_change = replicas, machine, on_change
        # With the replica's own variables. Like the next two, by the replica's mark.
        self._sessions: dict[str, tuple[Session, Mapping[str, str]]] = {}
        self._quiet_ticks: dict[str, int] = {}
        self._reported: set[str] = set()
        self._closers: list[Callable[[], object]] = []

    async def open(self) -> None:
        """Returns once those that were here before us are back, so that none is thought missing."""
        converse = functools.partial(Lobby().converse, admit=self._admit)
        # Commands may use half of the reserve without keeping a supervisor out.
        path, free = self._home.supervisor_socket, RESERVED_DESCRIPTORS // 2
        server = Listener(path, converse, limit=BUFFER_BYTES, leave_free=free)
        self._closers = [server.close, asyncio.create_task(self._tick(server)).cancel]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ADOPTION_SECONDS):
                while any(r.mark not in self._reported for r in self._replicas.living()):
                    await asyncio.sleep(0.01)

    def close(self) -> None:
        for close in (*self._closers, *(s.writer.close for s, _ in self._sessions.values())):
            close()

    def observe(self, uid: str) -> list[Replica]:
        return [
            record.observed(silent=self._quiet_ticks.get(record.mark, 0) >= SILENT_TICKS)
            for record in self._replicas.of(uid).values()
        ]

    def seconds_until_adopted(self, uid: str) -> float:
        """`open` has waited for the supervisors of all jobs."""
        return 0

    def send_dismissals(self, uid: str) -> None:
        """The runtime sends a signal."""

    def send_orders(self, job: StoredJob, seen: list[Replica]) -> None:
        entry = self._entries[job.uid]
        records, plan, status = self._replicas.of(entry.uid), job.plan, job.status
        orders = Orders(
            self._leader, entry.job, entry.uid, plan, status, seen, lambda _: _ADDRESS, LOOPBACK
        )
        for slot, directive in directives(plan, status, seen).items():
            if connected := self._sessions.get(records[slot].mark):
                session, env = connected
                order = orders.of(slot, directive, _ADDRESS, env)
                where = entry.job, slot, entry.submission, self._replicas.scratch(entry.uid, slot)
                if errand := order.get("errand"):
                    order["errand"] = relocated(errand, *where)
                if mirror := order.get("mirror"):
                    order["mirror"] = relocated_path(mirror, *where)
                session.order(order, entry.lessons.get(slot[0]))

    async def _tick(self, server: Listener) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            living = self._replicas.living()
            if server.is_starved:  # it is our fault that these are not heard
                self._quiet_ticks |= {r.mark: 0 for r in living if r.mark not in self._sessions}
            self._quiet_ticks = {r.mark: self._quiet_ticks.get(r.mark, 0) + 1 for r in living}
            self._reported &= self._quiet_ticks.keys()
            for record in living:
                if self._quiet_ticks[record.mark] == SILENT_TICKS:
                    self._on_change(record.uid)

    @contextlib.contextmanager
    def _admit(self, hello: Message, session: Session) -> Iterator[Hear]:
        record = self._replicas.of(hello["job"]).get((hello["role"], hello["index"]))
        if record is None or record.gone or record.incarnation != hello["incarnation"]:
            raise Refusal("this replica has been replaced")
        if not hmac.compare_digest(str(hello["token"]).encode(), record.token.encode()):
            raise Refusal("wrong credential")
        entry = self._entries[record.uid]
        setup = local_setup(
            entry.job,
            entry.submission,
            record,
            self._replicas,
            log_folder=self._home.log_folder(record.uid),
            code_folder=self._home.code_folder(record.uid),
            assigns_gpus=bool(self._machine.capacity.gpus)
            and not entry.submission.ignore_resources,
        )
        ours = self._sessions[record.mark] = session, setup["main"]["env"]
        session.send({"setup": setup})
        self._on_change(record.uid)
        try:
            yield functools.partial(self._hear, record, session)
        finally:
            if self._sessions.get(record.mark) is ours:
                del self._sessions[record.mark]

    def _hear(self, record: Record, session: Session, message: Message) -> None:
        self._quiet_ticks[record.mark] = 0
        if record.gone:
            return
        self._recorders[record.uid].on_message(
            Sender(record.slot, record.incarnation), message, session
        )
        if "lessons" in message:
            self._entries[record.uid].lessons[record.role] = message["lessons"]
        if "report" in message:
            record.report = message["report"]
            self._reported.add(record.mark)
            self._on_change(record.uid)
