"""The supervisor server with the runtime of a cluster, over real sockets and a clock that jumps."""

import asyncio
import contextlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from unit.backends.test_cluster_objects import JOB, RUNNING, pod

from paceline.api.status import Group, Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes import job_object
from paceline.backends.kubernetes.replicas import pod_spec, runtime
from paceline.backends.kubernetes.replicas.pod_control import digest
from paceline.backends.standalone.unix_listener import UnixListener
from paceline.controller.backend import StoredJob
from paceline.controller.supervisors import server
from paceline.controller.workqueue import JobQueue
from paceline.lifecycle.replica_actions import Kill
from paceline.protocol.messages import VERSION, encode

STATUS = Status(round=1, group=Group({"worker": "0-1"}, 1, port=1, since=0, running=True))


class Cluster:
    """A new leader, which finds running pods."""

    def __init__(self, path):
        self.now, self.is_leader, self.path, self.objects, self.writers = 0.0, True, path, {}, []
        queue, installation = JobQueue(1), pod_spec.Installation("", "image", ["host"], 1)
        context = SimpleNamespace(
            api=None, namespaces=[], installation=installation, queue=queue, jobs=self.objects
        )
        self.runtime = runtime.PodRuntime(context, direct=None, authority=None)
        listener = UnixListener(path, limit=1 << 16)
        self.server = server.SupervisorServer(
            self.runtime, listener, queue, {}, 1, lambda: self.is_leader
        )

    def add(self, uid="job", namespace="default", node="node-1", index=0):
        obj = JOB | {"metadata": {"name": uid, "namespace": namespace, "uid": uid}}
        self.objects[uid], job = obj, job_object.read_job(obj)
        stored = StoredJob(uid, 0, job, job_object.cluster_plan(job, Requests()), STATUS)
        self.runtime.track(stored)
        self.server.track(stored)
        name = runtime.conventions.pod_name(uid, uid, "worker", index, 1)
        owner = {"job_uid": uid, "job_name": uid, "namespace": namespace, "slot": ("worker", index)}
        facts = {"uid": name, "name": name, "node": node, "address": "a", "credential": digest("t")}
        self.runtime._on_pod(None, replace(pod(RUNNING), **owner, **facts))
        return stored

    async def connect(self, uid="job", index=0, token="t"):
        """Returns a function that sends a heartbeat, and returns the next message that arrives."""
        reader, writer = await asyncio.open_unix_connection(self.path)
        self.writers.append(writer)
        hello = {"job": uid, "role": "worker", "index": index, "incarnation": 1, "token": token}
        writer.write(encode({"hello": hello | {"version": VERSION}}))

        async def exchange(*messages):
            writer.writelines(map(encode, messages))
            return json.loads(await reader.readline() or "null")

        return exchange

    def observe(self):
        return self.server.observe("job", 0, ())[0]


@pytest.fixture
def play(tmp_path_factory, monkeypatch):
    async def main(scenario):
        cluster = Cluster(str(tmp_path_factory.mktemp("s") / "socket"))
        clock = SimpleNamespace(monotonic=lambda: cluster.now, time=lambda: cluster.now)
        for module in (server, runtime):
            monkeypatch.setattr(module, "time", clock)
        serving = asyncio.create_task(cluster.server.run())
        try:
            await scenario(cluster)
        finally:
            for writer in cluster.writers:
                writer.close()
            serving.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await serving

    return lambda scenario: asyncio.run(main(scenario))


@pytest.mark.parametrize(
    ("witness", "connected_for", "is_replaced"),
    [
        (("job", "default", "node-2"), 61, True),
        (("other", "default", "node-1"), 61, True),
        (("job", "default", "node-1"), 30, False),  # as just after a firewall has been lifted
        (("other", "default", "node-2"), 61, False),
        (("other", "elsewhere", "node-1"), 61, False),
    ],
)
def test_a_supervisor_that_never_connects_is_replaced_only_with_a_witness(
    play, witness, connected_for, is_replaced
):
    async def scenario(cluster):
        cluster.add()
        cluster.add(*witness, index=1)
        cluster.now = 100.0 - connected_for
        exchange = await cluster.connect(witness[0], 1)
        await exchange({"lease": 1.0})
        cluster.now = 100.0
        assert not cluster.observe()[0].silent
        await exchange({"lease": 2.0})
        assert cluster.observe()[0].silent is is_replaced

    play(scenario)


def test_a_lease_is_renewed_only_by_the_leader_and_until_the_replica_is_replaced(play):
    async def scenario(cluster):
        job = cluster.add()
        assert "refused" in await (await cluster.connect(token="wrong"))()
        assert await (await cluster.connect("unknown"))() is None
        exchange = await cluster.connect()
        assert await exchange({"lease": 1.0}) == {"lease": 1.0}
        cluster.is_leader = False
        asked = asyncio.create_task(exchange({"lease": 2.0}, {"report": {"round": 7}}))
        while cluster.observe()[0].report.round != 7:
            await asyncio.sleep(0)
        cluster.is_leader = True
        cluster.runtime.apply(job, [Kill(("worker", 0))], [])
        cluster.writers[-1].write(encode({"lease": 3.0}))
        assert await asked == {"refused": "this replica has been replaced"}

    play(scenario)


def test_the_ranks_of_a_deleted_job_keep_their_lease_while_they_save(play):
    async def scenario(cluster):
        cluster.add()
        exchange = await cluster.connect()
        await exchange({"lease": 1.0})
        del cluster.objects["job"]
        cluster.runtime.forget("job")
        cluster.server.forget("job")
        assert await exchange({"lease": 2.0}) == {"lease": 2.0}

    play(scenario)


def test_a_supervisor_that_returns_late_is_adopted_and_gets_each_order_once(play):
    async def scenario(cluster):
        job = cluster.add()
        assert cluster.server.seconds_until_adopted("job") == 10
        cluster.now = 9.0
        exchange = await cluster.connect()
        await exchange({"report": {"round": 1, "state": "running"}, "lease": 1.0})
        assert cluster.server.seconds_until_adopted("job") == 0
        cluster.now = 38.0
        assert not cluster.observe()[0].silent
        for _ in range(2):
            cluster.server.send_orders(job, cluster.observe())
        assert "setup" in await exchange()
        assert (await exchange())["order"]["verb"] == "run"
        assert await exchange({"lease": 2.0}) == {"lease": 2.0}

    play(scenario)
