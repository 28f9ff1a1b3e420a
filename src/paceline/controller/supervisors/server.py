"""The server that all supervisors connect to, on every back end.

It authenticates a supervisor through the replica runtime, keeps the supervisor's latest report,
renews its lease, and sends its orders. It also keeps the times from which `lifecycle.health`
decides whether a supervisor is alive.
"""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.api.status import Slot, Status
from paceline.controller.backend import Authenticated, Listener, ReplicaRuntime, StoredJob
from paceline.controller.recorders.base import Sender
from paceline.controller.recorders.job_recorders import JobRecorders
from paceline.controller.supervisors.messages import Message
from paceline.controller.supervisors.orders import Orders
from paceline.controller.supervisors.sessions import Connections, OnMessage, Session
from paceline.controller.workqueue import JobQueue
from paceline.lifecycle.health import liveness
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.rounds.directives import directives, rendezvous_addresses
from paceline.protocol.messages import HEARTBEAT_SECONDS, Hello, Preloads

_HEARTBEAT_BATCHES = 10


@dataclass(eq=False)
class _Job:
    """What the server keeps for one job. None of it needs to be stored."""

    uid: str
    namespace: str
    status: Status
    sessions: dict[tuple[Slot, int], Session] = field(default_factory=dict)  # with the incarnation
    preload_lists: dict[str, Preloads] = field(default_factory=dict)  # by role
    adoption_began: float | None = None
    is_adopted: bool = False
    witnessed: float = -math.inf  # when a supervisor of the job last served as a witness
    stopping: set[Slot] = field(default_factory=set)  # members that were told to stop, and have not
    order_inputs: object = None


class SupervisorServer:
    def __init__(
        self,
        runtime: ReplicaRuntime,
        listener: Listener,
        queue: JobQueue,
        recorders: Mapping[str, JobRecorders],
        term: int,
        is_leader: Callable[[], bool] = lambda: True,
    ) -> None:
        """`term` is higher for each new controller. A supervisor ignores orders of a lower term."""
        self._runtime, self._listener, self._queue = runtime, listener, queue
        self._recorders, self._term, self._is_leader = recorders, term, is_leader
        self._jobs: dict[str, _Job] = {}
        self._sessions: set[Session] = set()  # also of deleted jobs, whose ranks may still save
        self._witnessed: dict[tuple[str, str], float] = {}  # by namespace and node
        self._last_return = -math.inf

    async def run(self) -> None:
        """Serves supervisors until it is cancelled."""
        serve = functools.partial(Connections().serve, open_session=self._open_session)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._listener.serve(serve))
                if self._listener.needs_heartbeats:
                    tasks.create_task(self._send_heartbeats())
        finally:
            for session in self._sessions:
                session.writer.close()

    def track(self, job: StoredJob) -> None:
        """Takes the latest version of a job. Only then can the job's supervisors connect."""
        if job.uid not in self._jobs:
            self._jobs[job.uid] = _Job(job.uid, job.job.namespace, job.status)
        self._jobs[job.uid].status = job.status

    def forget(self, uid: str) -> None:
        self._jobs.pop(uid, None)

    def seconds_until_adopted(self, uid: str) -> float:
        """Returns how long a new controller still waits for the job's supervisors to connect."""
        job, now = self._jobs[uid], time.monotonic()
        if job.is_adopted:
            return 0
        if job.adoption_began is None:
            job.adoption_began = now
        deadline = liveness.adoption_deadline(
            self._runtime.replicas(uid), self._runtime.limits, job.adoption_began, self._last_return
        )
        job.is_adopted = deadline <= now
        return max(deadline - now, 0)

    def observe(
        self, uid: str, wall_time: float, stalls: Sequence[tuple[float, float]]
    ) -> tuple[list[Replica], float]:
        """Returns the job's replicas, and the seconds after which time alone may change them."""
        job, now = self._jobs[uid], time.monotonic()
        replicas, recheck = liveness.assess_job(
            self._runtime.replicas(uid),
            job.status,
            self._runtime.limits,
            liveness.Moment(now, wall_time, stalls, self._listener.starved_at),
            lambda node: max(job.witnessed, self._witnessed.get((job.namespace, node), -math.inf)),
        )
        return replicas, recheck - now

    def send_orders(self, stored: StoredJob, replicas: list[Replica]) -> None:
        """Sends each replica the order that follows from the stored status, if that is new."""
        uid, plan, status, runtime = stored.uid, stored.plan, stored.status, self._runtime
        job = self._jobs[uid]
        job.status, job.stopping = status, _stopping(status, replicas)
        peers = functools.partial(runtime.peer_address, uid)
        orders = Orders(self._term, stored.job, uid, plan, status, replicas, peers, runtime.traits)
        line, receivers = orders.membership(functools.partial(runtime.address, uid))
        for (slot, _), each in job.sessions.items() if receivers else ():
            if slot in receivers:
                each.publish_line("membership", line)
        if (inputs := orders.shared_inputs) != job.order_inputs:
            job.order_inputs = inputs
            for each in job.sessions.values():
                each.order_inputs = None
        found = directives(plan, status, replicas)
        hosts = rendezvous_addresses(plan, status, found, functools.partial(runtime.address, uid))
        for replica in replicas:
            if (host := hosts.get(slot := replica.slot)) is None:
                continue
            directive, session = found[slot], job.sessions.get((slot, replica.incarnation))
            if not plan.roles[replica.role].supervised:
                order = orders.of(slot, directive, host, runtime.environment(uid, slot))
                runtime.deliver(uid, slot, order)
            elif session and session.order_inputs != (directive, host):
                if not session.has_sent("setup"):
                    session.publish("setup", runtime.setup(uid, slot))
                order = orders.of(slot, directive, host, runtime.environment(uid, slot))
                session.order(runtime.localize(uid, slot, order), job.preload_lists.get(slot[0]))
                session.order_inputs = directive, host

    def send_dismissals(self, uid: str) -> None:
        """Tells the supervisors to end that the runtime does not reach with a signal."""
        for key in self._runtime.leaving(uid):
            if session := self._jobs[uid].sessions.get(key):
                session.publish("dismissed", True)

    @contextlib.contextmanager
    def _open_session(self, hello: Hello, session: Session) -> Iterator[OnMessage]:
        caller = self._runtime.authenticate(hello)
        if (job := self._jobs.get(hello["job"])) is None:
            raise ConnectionError  # the supervisor connects again, and its ranks go on
        sender = Sender((hello["role"], hello["index"]), hello["incarnation"])
        key, supervisor = (sender.slot, sender.incarnation), caller.supervisor
        supervisor.connected_since = supervisor.last_heard = time.monotonic()
        if supervisor.report.round and not supervisor.has_reported:
            self._last_return = supervisor.last_heard
        job.sessions[key] = session
        self._sessions.add(session)
        if self._listener.needs_heartbeats:
            session.send({})
        try:
            yield functools.partial(self._on_message, job, sender, caller, session)
        finally:
            self._sessions.discard(session)
            if job.sessions.get(key) is session:
                del job.sessions[key]
                supervisor.connected_since = None
                self._queue.add(job.uid)

    def _on_message(
        self, job: _Job, sender: Sender, caller: Authenticated, session: Session, message: Message
    ) -> None:
        if not caller.accept(message):
            return
        supervisor = caller.supervisor
        now = supervisor.last_heard = time.monotonic()
        if liveness.is_witness(supervisor, self._runtime.limits, now):
            job.witnessed = self._witnessed[job.namespace, caller.node] = now
        # A leader that was frozen does not know what its successor has decided meanwhile.
        if "lease" in message and self._is_leader():
            session.publish("witnesses", self._runtime.witnesses(caller.node))
            session.send({"lease": message["lease"]})
            session.renewed = now
        if recorders := self._recorders.get(job.uid):
            recorders.on_message(sender, message, session)
        if "lessons" in message:
            job.preload_lists[sender.slot[0]] = message["lessons"]
        if "report" in message:
            supervisor.report, supervisor.has_reported = message["report"], True
            if supervisor.report.state not in ("starting", "running"):
                job.stopping.discard(sender.slot)
            self._enqueue(job)

    def _enqueue(self, job: _Job) -> None:
        """While a job starts or a round stops, only the last of many reports changes much."""
        if job.stopping or job.status.is_first_start:
            self._queue.add_throttled(job.uid)
        else:
            self._queue.add(job.uid)

    async def _send_heartbeats(self) -> None:
        """Sends them in batches, so that no order waits behind thousands of heartbeats."""
        while True:
            sessions, began = list(self._sessions), time.monotonic()
            oldest = began - liveness.WITNESS_SECONDS
            self._witnessed = {key: at for key, at in self._witnessed.items() if at > oldest}
            for batch in range(_HEARTBEAT_BATCHES):
                for session in sessions[batch::_HEARTBEAT_BATCHES]:
                    if session.renewed < began - HEARTBEAT_SECONDS and not session.is_busy:
                        session.send({})
                due = began + HEARTBEAT_SECONDS * (batch + 1) / _HEARTBEAT_BATCHES
                await asyncio.sleep(due - time.monotonic())


def _stopping(status: Status, replicas: list[Replica]) -> set[Slot]:
    group = status.group
    if not (group and group.ending and group.ending.grace is not None):
        return set()
    return {each.slot for each in replicas if not each.has_ended(status.round)} & group.present
