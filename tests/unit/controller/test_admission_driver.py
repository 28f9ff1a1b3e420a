"""The admission driver with a third kind of back end: two hosts with one named GPU each."""

import asyncio
import threading
from dataclasses import replace

import pytest
from foreign_jobs import read
from sharing import amounts

from harness import manifest
from paceline.api.plan import RolePlan
from paceline.api.status import Grant, Phase, Status
from paceline.api.submission import Requests
from paceline.controller import admission
from paceline.controller.backend import Demand, Occupancy, ResourceProvider, StoredJob
from paceline.controller.workqueue import JobQueue
from paceline.frameworks import plan_of
from paceline.scheduling.admission.reasons import Obstacle
from paceline.scheduling.admission.start_throttle import StartLimits
from paceline.scheduling.catalog import Catalog
from paceline.scheduling.model import ClusterResources, Node, Settings

SLOT = ("worker", 0)


class Hosts(ResourceProvider):
    catalog, settings = Catalog([]), Settings()

    def __init__(self):
        self.jobs, self.replicas, self.limits = {}, {}, None
        self.driver = admission.AdmissionDriver(self, JobQueue(1))

    def resources(self, counted):
        return ClusterResources([Node(name, {}, devices=("0",)) for name in "ab"])

    def demand(self, job):
        return Demand()

    def occupancy(self, uid):
        return self.replicas.get(uid, Occupancy({}))

    def start_limits(self):
        return self.limits

    def add(self, name, size=1, gpus=1, priority=0):
        ((job, _),) = read(manifest(image="i")).jobs
        job = job.with_metadata(name=name).with_spec(priority=priority)
        roles = {"worker": RolePlan(size, size, resources=amounts(gpus))}
        plan = replace(plan_of(job, Requests()), roles=roles)
        self.jobs[name] = StoredJob(name, len(self.jobs), job, plan, Status())
        self.driver.track(self.jobs[name])

    async def grant(self, name):
        for _ in range(3):  # a pass that changes sizes leads to another
            await self.driver.next_pass()
        return self.driver.grant(self.jobs[name])

    def store(self, name, grant, phase=Phase.STARTING):
        self.jobs[name] = replace(self.jobs[name], status=Status(phase=phase, grant=grant))
        self.driver.committed(self.jobs[name])


@pytest.fixture
def run():
    def run(test):
        hosts = Hosts()

        async def main():
            task = asyncio.create_task(hosts.driver.run())
            await asyncio.wait_for(test(hosts), 60)
            task.cancel()

        asyncio.run(main())

    return run


def test_a_grant_stays_in_use_until_its_withdrawal_is_stored_and_its_replicas_are_gone(run):
    async def test(hosts):
        hosts.add("low", 2)
        first = await hosts.grant("low")
        assert sorted(first.nodes.values()) == ["a", "b"]
        hosts.add("high", priority=1)
        assert not (await hosts.grant("high")).sizes  # the first grant may have been stored
        hosts.store("low", first)
        assert not (await hosts.grant("high")).sizes  # it has been stored
        withdrawn = await hosts.grant("low")
        assert (withdrawn.sizes, withdrawn.reason) == ({}, "Preempted")
        slots = ("worker", 0), ("worker", 1)
        hosts.replicas["low"] = Occupancy(
            dict.fromkeys(slots, ("0",)), dict(zip(slots, "ab", strict=True))
        )
        hosts.store("low", withdrawn)
        assert not (await hosts.grant("high")).sizes  # its replicas are still there
        hosts.replicas["low"] = Occupancy({slots[1]: ("0",)}, {slots[1]: "b"})
        hosts.driver.forget("low")
        assert (await hosts.grant("high")).nodes == {"worker-0": "a"}
        hosts.add("next")
        assert not (await hosts.grant("next")).sizes  # a deleted job's replica counts too
        del hosts.replicas["low"]
        assert (await hosts.grant("next")).nodes == {"worker-0": "b"}

    run(test)


def test_a_long_pass_delays_only_the_jobs_that_ask_for_something_new(run, monkeypatch):
    began, may_end, schedule = threading.Event(), threading.Event(), admission.schedule

    def slow(*arguments):
        began.set()
        may_end.wait(60)
        return schedule(*arguments)

    async def test(hosts):
        hosts.schedules_in_background = True
        hosts.add("running")
        hosts.store("running", grant := await hosts.grant("running"))
        monkeypatch.setattr(admission, "schedule", slow)
        hosts.add("new")
        await asyncio.to_thread(began.wait, 60)
        assert hosts.driver.grant(hosts.jobs["running"]) == grant
        assert hosts.driver.grant(hosts.jobs["new"]) is None
        may_end.set()
        assert (await hosts.grant("new")).sizes

    run(test)


def test_a_new_job_does_not_wait_for_the_rest_after_a_pass_on_the_event_loop(run, monkeypatch):
    monkeypatch.setattr(admission, "_REST_FACTOR", 10**9)

    async def test(hosts):
        hosts.add("first")
        await hosts.grant("first")
        hosts.add("second")
        for _ in range(5):
            if grant := hosts.driver.grant(hosts.jobs["second"]):
                break
            await asyncio.sleep(0)
        assert grant.sizes

    run(test)


def test_the_next_job_starts_when_a_job_runs_or_is_slow_to_start(run, monkeypatch):
    async def test(hosts):
        hosts.limits = StartLimits(1, 100, 100, "")
        for name in "abc":
            hosts.add(name, gpus=0)
        grant = await hosts.grant("a")
        assert (await hosts.grant("b")).reason == "WaitingInLine"
        assert (hosts.driver.queues[""].admitted, hosts.driver.queues[""].waiting) == (
            ["a"],
            ["b", "c"],
        )
        hosts.store("a", grant)
        assert not (await hosts.grant("b")).sizes
        hosts.store("a", grant, Phase.RUNNING)
        assert (await hosts.grant("b")).sizes
        assert not (await hosts.grant("c")).sizes
        monkeypatch.setattr(admission.start_throttle, "START_SECONDS", 0)
        assert (await hosts.grant("c")).sizes

    run(test)


def test_a_job_whose_pod_is_refused_releases_its_grant_and_says_why(run):
    async def test(hosts):
        hosts.add("job", gpus=0)
        grant = await hosts.grant("job")
        hosts.replicas["job"] = Occupancy({SLOT: ()}, {}, {SLOT: Obstacle("exceeded quota", True)})
        hosts.store("job", grant)
        assert await hosts.grant("job") == grant
        hosts.settings = Settings(placement_seconds=0)
        await hosts.driver.next_pass()
        grant = hosts.driver.grant(hosts.jobs["job"])
        assert (grant.sizes, grant.reason, grant.timeouts) == ({}, "PlacementTimeout", 0)
        assert grant.shortfall.endswith("exceeded quota")

    run(test)


def test_jobs_keep_their_grants_while_the_scheduler_fails(run, monkeypatch):
    async def test(hosts):
        hosts.add("job")
        hosts.store("job", stored := Grant({"worker": 1}))
        monkeypatch.setattr(hosts, "resources", lambda counted: 1 / 0)
        await hosts.driver.next_pass()
        assert hosts.driver.grant(hosts.jobs["job"]) == stored

    run(test)
