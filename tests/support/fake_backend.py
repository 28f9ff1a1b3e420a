"""A third back end, whose hosts and supervisors are simulated.

The reconciler, the supervisor server, the admission driver and the SQLite store are the real ones.
The simulated supervisors speak the wire protocol over socket pairs.
"""

import asyncio
import contextlib
import json
import math
import socket
import time
from decimal import Decimal

from virtual_time import VirtualLoop

from paceline.api.commands import apply_command
from paceline.api.manifest import Job
from paceline.api.status import slot_name
from paceline.api.submission import Requests, Submission
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.database import Database
from paceline.backends.standalone.store import SqliteStore
from paceline.controller.admission import AdmissionDriver
from paceline.controller.backend import (
    Authenticated,
    Backend,
    Demand,
    Occupancy,
    ReplicaRuntime,
    ResourceProvider,
)
from paceline.controller.observability.observer import Observer
from paceline.controller.reconciler import Reconciler
from paceline.controller.supervisors.messages import Refusal
from paceline.controller.workqueue import JobQueue
from paceline.frameworks import apply_defaults
from paceline.home import Home
from paceline.lifecycle.health.liveness import ReplicaState, SupervisorState
from paceline.lifecycle.inputs import Gone, last_known
from paceline.lifecycle.replica_actions import Create, Dismiss, Kill
from paceline.protocol.messages import HEARTBEAT_SECONDS, VERSION, Exit, encode
from paceline.scheduling.catalog import Catalog
from paceline.scheduling.model import ClusterResources, Node, Settings


class FakeReplica:
    """A supervisor with one rank. It outlives a controller, as a real supervisor does."""

    def __init__(self, hosts, uid, action, node):
        self.hosts, self.uid, self.node = hosts, uid, node
        self.slot, self.incarnation, self.devices = action.slot, action.incarnation, action.devices
        self.created, self.state = time.monotonic(), SupervisorState()
        self.report = {"ready": True, "address": "127.0.0.1", "port": 29500, "state": "idle"}
        self.starts = []  # the time and the order of each start of the rank
        self.order = self.gone = self._writer = None
        self.is_frozen = self.is_dismissed = self.ignores_sigterm = False
        self.task = asyncio.create_task(self._run(), name="supervisor")

    def exit(self, code, *, asked=False, tail=""):
        """Ends the rank."""
        rank = self.order["place"]["first_rank"]
        exits = [{"rank": rank, "code": code, "time": time.time(), "asked": asked, "tail": tail}]
        self.tell(state="stopped" if code or asked else "finished", exits=exits)

    def end(self, *, lost=False, rejected=False):
        """Ends the supervisor with all of its processes."""
        if not self.gone:
            self.gone = Gone(Exit(None, 137, time.time(), what="the supervisor"), lost, rejected)
            self.task.cancel()
            self.hosts.queue.add(self.uid)

    async def _run(self):
        who = {"job": self.uid, "role": self.slot[0], "index": self.slot[1]}
        hello = who | {"version": VERSION, "incarnation": self.incarnation, "token": "token"}
        while True:
            if self.hosts.accept and not self.is_frozen:
                reader, self._writer = await self.hosts.connect()
                with contextlib.closing(self._writer), contextlib.suppress(ConnectionError):
                    self._send({"hello": hello})
                    self.tell()
                    await self._follow_orders(reader)
            await asyncio.sleep(0.1)

    async def _follow_orders(self, reader):
        while not reader.at_eof():
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    message = json.loads(await reader.readline() or "{}")
            except TimeoutError:
                self._send({})
                continue
            if not self.is_frozen:
                self._receive(message)

    def _receive(self, message):
        if "order" in message:
            self._obey(message["order"])

    def _obey(self, order):
        self.order, is_new = order, order["round"] != self.report.get("round")
        if order["verb"] == "run" and is_new:
            self.starts.append((time.monotonic(), order))
            self.tell(state="running", round=order["round"], exits=[])
        elif order["verb"] == "stop" and is_new:
            self.tell(state="stopped", round=order["round"], exits=[])
        elif order["verb"] == "stop" and self.report["state"] == "running":
            delay = order["grace"] if self.ignores_sigterm else 0
            asyncio.get_running_loop().call_later(delay, self._stop_rank, order["round"])

    def _stop_rank(self, round_):
        if (self.report["round"], self.report["state"]) == (round_, "running"):
            self.exit(143, asked=True)

    def tell(self, **changes):
        """Reports changes to the controller."""
        self.report |= changes
        self._send({"report": self.report})

    def _send(self, message):
        if self._writer and not (self.is_frozen or self._writer.is_closing()):
            self._writer.write(encode(message))


class FakeHosts(ReplicaRuntime, ResourceProvider):
    """The replica runtime, the resource provider and the listener."""

    needs_heartbeats, starved_at = False, -math.inf
    catalog, settings = Catalog([]), Settings()
    replica_class = FakeReplica

    def __init__(self, nodes):
        self.nodes, self.living, self.created = nodes, {}, []
        self.queue = self.accept = None
        self.why_short, self.broken_jobs, self.rejected_slots = "", set(), set()
        self._assigned, self._connections = {}, set()

    # The replica runtime

    def track(self, job):
        self.living.setdefault(job.uid, {})

    def replicas(self, uid):
        for each in self.living[uid].values():
            facts = each.slot, each.incarnation, each.state, None if each.gone else each.created
            yield ReplicaState(*facts, each.node, gone=each.gone, is_dismissed=each.is_dismissed)

    def apply(self, job, actions, replicas):
        if job.uid in self.broken_jobs:
            raise OSError("the host does not answer")
        living = self.living[job.uid]
        for action in actions:
            if isinstance(action, Create):
                node = self._assigned[job.uid].get(action.slot, self.nodes[0].name)
                living[action.slot] = self.replica_class(self, job.uid, action, node)
                self.created.append(living[action.slot])
                if action.slot in self.rejected_slots:
                    living[action.slot].end(lost=True, rejected=True)
            elif isinstance(action, Dismiss):
                living[action.slot].is_dismissed = True
                living[action.slot].end()
            elif isinstance(action, Kill):
                living[action.slot].end(lost=True)
            else:
                del living[action.slot]
            self.queue.add(job.uid)

    def forget(self, job):
        """Keeps everything, so that a test can look at a finished job."""

    def authenticate(self, hello):
        replica = self.living[hello["job"]].get((hello["role"], hello["index"]))
        if replica is None or replica.incarnation != hello["incarnation"]:
            raise Refusal("this replica has been replaced")
        return Authenticated(replica.state, replica.node, lambda message: not replica.gone)

    def setup(self, uid, slot):
        return {}

    def environment(self, uid, slot):
        return {}

    def address(self, uid, slot):
        return "127.0.0.1"

    def shortage(self, count):
        return self.why_short

    # The resource provider

    def resources(self, counted):
        return ClusterResources(self.nodes)

    def demand(self, job):
        return Demand()

    def occupancy(self, uid):
        alive = [each for each in self.living.get(uid, {}).values() if not each.gone]
        return Occupancy({r.slot: r.devices for r in alive}, {r.slot: r.node for r in alive})

    def assign(self, uid, grant, nodes):
        self._assigned.setdefault(uid, {}).update(nodes)

    # The listener

    async def serve(self, handle):
        self.accept = handle
        try:
            await asyncio.Event().wait()
        finally:
            self.accept = None

    async def connect(self):
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=theirs)
        if self.accept:
            self._connections.add(handler := asyncio.create_task(self.accept(reader, writer)))
            # A handler that is cancelled before its first step cannot close the socket itself.
            handler.add_done_callback(lambda _: writer.close())
        else:  # the controller was killed during the wait above
            writer.close()
        return await asyncio.open_connection(sock=ours)


def node(name, cpus=8, gpus=()):
    return Node(name, {"cpu": Decimal(cpus)}, devices=tuple(gpus))


class Site:
    """A controller on the fake back end. The virtual clock runs only inside these methods."""

    def __init__(self, home, nodes):
        self.loop, self.home, self.hosts = VirtualLoop(), home, FakeHosts(nodes)
        self._tasks = []
        self.start_controller()

    def start_controller(self):
        self.call(self._start)

    def kill_controller(self):
        """Ends the controller at once. Only the database and the replicas are left."""
        self._cancel(lambda task: task.get_name() != "supervisor")
        self.database.close()

    def close(self):
        self._cancel(lambda task: True)
        self.database.close()
        self.loop.close()

    def call(self, function, *args, **options):
        """Calls a function on the event loop."""

        async def called():
            return function(*args, **options)

        return self.loop.run_until_complete(called())

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def until(self, condition, limit=900):
        """Returns the virtual seconds that the condition has taken, to a tenth of a second."""

        async def poll():
            began = time.monotonic()
            while not condition():
                assert time.monotonic() < began + limit, [j.view()["status"] for j in self._jobs()]
                await asyncio.sleep(0.1)
            return time.monotonic() - began

        return self.loop.run_until_complete(poll())

    def reaches(self, phase, name="job", *, round=None):
        def is_reached():
            status = self.status(name)
            return status.phase == phase and round in (None, status.round)

        return self.until(is_reached)

    def submit(self, *manifests):
        def save():
            jobs = [apply_defaults(Job.model_validate(each))[0] for each in manifests]
            cached = [CachedJob(job.name, time.time(), job, Submission("/")) for job in jobs]
            self.store.save([(each, each.job, Requests()) for each in cached])

        self.call(save)

    def command(self, command, name="job"):
        cached = self.job(name)
        changed = apply_command(cached.job, cached.requests, cached.status, command)
        self.call(self.store.save, [(cached, *changed)])

    def job(self, name="job"):
        """Returns None for a deleted job. A job's uid is its name."""
        return self.store.find(("default", name))

    def status(self, name="job"):
        return self.job(name).status

    def replica(self, index=0, name="job"):
        return self.hosts.living[name]["worker", index]

    def names(self, name="job"):
        return sorted(slot_name(s) for s, each in self.hosts.living[name].items() if not each.gone)

    def _jobs(self):
        return self.store.jobs.values()

    def _start(self):
        hosts, queue, home = self.hosts, JobQueue(1, 1.0), Home()
        hosts.queue, self.database = queue, Database(str(self.home / "state.db"))
        admitter = AdmissionDriver(hosts, queue)
        self.store = SqliteStore(home, self.database, queue, admitter.track, lambda uid: None)
        backend = Backend(self.store, hosts, admitter, hosts)
        self.reconciler = Reconciler(queue, backend, Observer(), term=len(self._tasks))
        self.store.load()
        for uid, cached in self.store.jobs.items():
            for each in hosts.living.get(uid, {}).values():
                each.state = SupervisorState(last_known(cached.status, each.slot, each.incarnation))
        parts = admitter.run(), self.reconciler.run(), self.store.archive.open()
        self._tasks += map(asyncio.create_task, parts)

    def _cancel(self, is_chosen):
        while tasks := [task for task in asyncio.all_tasks(self.loop) if is_chosen(task)]:
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
