"""Where the supervisors of pods connect, over TLS."""

import asyncio
import contextlib
import functools
import hmac
import ssl
import time
import weakref
from collections.abc import Callable, Iterator, Mapping

from paceline.api.overlay import pod_of
from paceline.api.status import Slot
from paceline.backends.kubernetes.adoption import Adoption
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.replicas.job_pods import Crew
from paceline.backends.kubernetes.replicas.pod_control import digest
from paceline.backends.kubernetes.replicas.pod_replica import Member
from paceline.backends.kubernetes.replicas.runtime import Fleet
from paceline.controller.backend import StoredJob
from paceline.controller.recorders.base import Sender
from paceline.controller.recorders.job_recorders import JobRecorders
from paceline.controller.supervisors.messages import Message, Refusal
from paceline.controller.supervisors.orders import Orders
from paceline.controller.supervisors.sessions import Hear, Lobby, Session
from paceline.controller.supervisors.tls_listener import listen, open_port
from paceline.lifecycle.directives import Directive, directives
from paceline.lifecycle.observations import Replica
from paceline.supervisor.console import last_lines
from paceline.supervisor.protocol import ADDRESS_VARIABLE, HEARTBEAT_SECONDS

PORT = 8443
_BEATS = 10


class Endpoint:
    def __init__(
        self,
        fleet: Fleet,
        recorders: Mapping[str, JobRecorders],
        leader: int,
        leads: Callable[[], bool],
    ) -> None:
        self._leads = leads
        self._fleet, self._recorders, self._leader = fleet, recorders, leader
        self.last_return = 0.0  # when a supervisor that an earlier leader knew last came to us
        self._lobby = Lobby()
        self._adoptions: weakref.WeakKeyDictionary[Crew, Adoption] = weakref.WeakKeyDictionary()
        self._sessions: dict[Member, Session] = {}

    async def run(self, context: ssl.SSLContext) -> None:
        with open_port(PORT) as port:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(listen(port, context, self._converse))
                tasks.create_task(self._beat())

    async def _beat(self) -> None:
        """A part at a time, so that no order waits behind thousands of heartbeats."""
        while True:
            sessions, began = list(self._sessions.values()), time.monotonic()
            for part in range(_BEATS):
                for session in sessions[part::_BEATS]:
                    writer = session.writer
                    is_busy = writer.is_closing() or writer.transport.get_write_buffer_size()
                    if not is_busy and session.renewed < began - HEARTBEAT_SECONDS:
                        session.send({})
                due = began + HEARTBEAT_SECONDS * (part + 1) / _BEATS
                await asyncio.sleep(due - time.monotonic())

    def seconds_until_adopted(self, uid: str) -> float:
        crew = self._fleet.crews[uid]
        adoption = self._adoptions.setdefault(crew, Adoption())
        return adoption.seconds_left(crew, self.last_return, self._fleet.nodes.lost)

    def observe(self, uid: str) -> list[Replica]:
        return self._fleet.observe(self._fleet.crews[uid])

    def send_orders(self, stored: StoredJob, replicas: list[Replica], /) -> None:
        crew = self._fleet.crews[stored.uid]
        job, plan, status = crew.job, crew.plan, crew.status
        orders = Orders(
            self._leader, job, crew.owner.uid, plan, status, replicas, crew.address, loopback=None
        )
        found = directives(plan, status, replicas)
        host = _host(crew, found)
        if (basis := orders.basis) != crew.basis:
            crew.basis = basis
            for each in crew.members.values():
                each.ordered = None
        env = functools.cache(lambda role: {v.name: v.value for v in pod_of(job, role).main.env})
        helpers = plan.helpers
        for slot, directive in found.items():
            if (member := crew.members.get(slot)) is None:
                continue
            address = host
            if directive.verb != "run" or slot[0] in helpers:
                address = host or member.report.address
            elif not member.supervised and directive.place["group_rank"] == 0:
                address = f"$({ADDRESS_VARIABLE})"
            elif not host:
                continue  # until the first member's pod has an address
            session, terms = self._sessions.get(member), (directive, address)
            if member.supervised and (session is None or member.ordered == terms):
                continue
            order, member.ordered = orders.of(slot, directive, address, env(slot[0])), terms
            if not member.supervised and order != member.order:
                member.order = order
                self._fleet.tend(crew, member)
                self._fleet.on_change(crew.owner.uid)
            elif session:
                if not session.has_sent("setup"):
                    session.publish("setup", pod_spec.setup(job, crew.owner, slot))
                session.order(order, crew.lessons.get(slot[0]))

    def send_dismissals(self, uid: str) -> None:
        for member in self._fleet.crews[uid].members.values():
            # A container's first process misses a SIGTERM that comes before it has its handler.
            missed = member.pod and member.pod.deleting and not member.report.round
            if (member.dismiss_by or missed) and (session := self._sessions.get(member)):
                session.publish("dismissed", True)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._lobby.converse(reader, writer, self._admit)

    @contextlib.contextmanager
    def _admit(self, hello: Message, session: Session) -> Iterator[Hear]:
        wanted = (hello["role"], hello["index"]), hello["incarnation"]
        if (crew := self._fleet.crews.get(hello["job"])) is None:
            # Its job is not read yet, or not ours to watch. Either way its ranks should train on.
            raise ConnectionError
        pod = self._fleet.pod(hello["job"], *wanted)
        if not (pod and hmac.compare_digest(digest(str(hello["token"])), pod.credential)):
            raise Refusal("no such replica, or wrong credential")
        if (member := crew.member_of(pod)) is None or self._is_replaced(member):
            raise Refusal("this replica has been replaced")
        self._sessions[member], member.connected, member.ordered = session, True, None
        member.connected_since = member.heard = time.monotonic()
        if member.report.round and not member.reported:
            self.last_return = member.connected_since
        session.send({})
        try:
            yield functools.partial(self._hear, crew, member, session)
        finally:
            if self._sessions.get(member) is session:
                del self._sessions[member]
                member.connected = False
                self._fleet.on_change(pod.job)

    def _is_replaced(self, member: Member) -> bool:
        assert member.pod
        is_given_up = self._fleet.predecessors.is_given_up(member.pod, time.monotonic())
        return member.fence or member.pod.fenced or is_given_up

    def _hear(self, crew: Crew, member: Member, session: Session, message: Message) -> None:
        assert member.pod
        if self._is_replaced(member):
            raise Refusal("this replica has been replaced")
        self._fleet.hear(crew, member)
        # A leader that has just been thawed does not know what its successor has decided.
        if "lease" in message and self._leads():
            session.publish("witnesses", self._fleet.witnesses.for_pod_on(member.pod.node))
            session.send({"lease": message["lease"]})
            session.renewed = member.heard
        if recorders := self._recorders.get(crew.owner.uid):
            recorders.on_message(Sender(member.slot, member.incarnation), message, session)
        if "lessons" in message:
            crew.lessons[member.slot[0]] = message["lessons"]
        if output := message.get("output"):
            member.tail = last_lines(("" if output["whole"] else member.tail) + output["text"])
            member.tail_complete = member.has_left = output["last"]
        if "report" in message and not member.pod.result:
            member.report, member.reported = message["report"], True
            self._fleet.tell(crew, member)


def _host(crew: Crew, found: dict[Slot, Directive]) -> str:
    """The address of the round's first member, or of whoever is likely to be that."""
    helpers, is_open = crew.plan.helpers, bool(crew.status.group)
    ranks = {
        slot: each.place["group_rank"]
        for slot, each in found.items()
        if (each.verb != "prepare") == is_open and slot[0] not in helpers
    }
    first = min(ranks, key=ranks.__getitem__, default=None)
    member = crew.members.get(first) if first else None
    return member.report.address or member.pod.address if member and member.pod else ""
