"""Simulates the cluster and the jobs, and leaves every decision to `schedule`.

The scheduler is told only what a controller would know, and never a job's speed at another size.
"""

import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal

from paceline.api.plan import RolePlan
from paceline.api.status import Grant, Slot
from paceline.scheduling.model import (
    Amounts,
    Claim,
    ClusterResources,
    JobProgress,
    Node,
    UnmanagedPod,
)
from paceline.scheduling.scheduler import schedule
from paceline.simulation.policies import Policy
from paceline.simulation.traces import Fault
from paceline.simulation.workload import Job, Workload

_NOISE = 0.05  # a reported rate is off by up to this share
_STEPS_FOR_A_RATE = 2  # a controller times from the end of one step to the end of another
_MAX_PASSES = 10  # at one instant
# After this long with no event, the time between passes grows.
_IDLE_SECONDS, _IDLING = 50, 4


@dataclass(eq=False)
class SimulatedJob:
    """The state and the results of one job."""

    job: Job
    started: float | None = None  # when it first had its nodes
    ended: float | None = None
    resizes: int = 0
    preemptions: int = 0
    faults: int = 0
    step: float = 0
    gpu_seconds: float = 0
    grant: Grant = field(default_factory=Grant)
    members: dict[Slot, str] = field(default_factory=dict)  # with their nodes
    leaving: dict[Slot, tuple[str, float]] = field(default_factory=dict)  # and until when
    unplaced: dict[Slot, float] = field(default_factory=dict)
    speed: float = 0
    ready: float = math.inf  # when it begins to train
    changed: float = -math.inf


@dataclass(frozen=True)
class Sample:
    """The state of the cluster from `time` until the next sample."""

    time: float
    use: float  # as a share of the nodes that are up
    waiting: int


@dataclass(frozen=True)
class Result:
    runs: Sequence[SimulatedJob]
    samples: Sequence[Sample]
    end: float
    faults: int  # that began, on any node
    stuck: Sequence[str]  # a message for each job that can never run


def replay(workload: Workload, policy: Policy, faults: Sequence[Fault] = ()) -> Result:
    return _Replay(workload, policy, faults).run()


class _Replay:
    def __init__(self, workload: Workload, policy: Policy, faults: Sequence[Fault]) -> None:
        self._workload, self._policy = workload, policy
        self._resource = workload.resource
        jobs = sorted(workload.jobs, key=lambda job: job.arrives)
        self._runs = [SimulatedJob(job) for job in jobs]
        self._coming = deque(enumerate(self._runs))
        self._active: dict[str, SimulatedJob] = {}
        self._faults = deque(fault for fault in faults if fault[1] < len(workload.nodes))
        self._load = deque(sorted(workload.load, key=lambda change: change[0]))
        self._nodes = {str(n): Node(str(n), amounts) for n, amounts in enumerate(workload.nodes)}
        self._open_faults: Counter[str] = Counter()
        self._fault_count = 0
        self._pods: list[str] = []  # the node of each pod of the service
        self._pods_wanted = 0
        self._rng = random.Random(0)
        self._now = self._last_event = 0.0

    def run(self) -> Result:
        samples = []
        while True:
            self._apply_events()
            wake = self._schedule()
            samples.append(self._sample())
            if not (self._active or self._coming) and self._workload.until == math.inf:
                break
            due = min(self._event_times(), default=math.inf)
            training = any(run.speed for run in self._active.values())
            if due == math.inf and not (training or any(map(_may_retry, self._active.values()))):
                wake = None
            quiet = self._now - self._last_event
            idle = self._last_event + quiet * _IDLING if quiet > _IDLE_SECONDS else 0
            until = min(due, math.inf if wake is None else max(wake, idle), self._workload.until)
            if until == math.inf:
                break
            self._advance(until)
            self._last_event = until if until == due else self._last_event
            if until == self._workload.until:
                self._finish()
                break
        stuck = [
            f"{run.job.name} never finishes: it {run.grant.shortfall}"
            for run in self._active.values()
            if run.grant.reason == "NeverFits" or self._workload.until == math.inf
        ]
        return Result(self._runs, samples, self._now, self._fault_count, stuck)

    def _event_times(self) -> Iterable[float]:
        demoted_after = self._policy.demoted_after
        if self._coming:
            yield self._coming[0][1].job.arrives
        yield from (events[0][0] for events in (self._faults, self._load) if events)
        for run in self._active.values():
            yield from (until for _, until in run.leaving.values())
            if run.speed:
                yield max(run.ready, self._now) + (run.job.steps - run.step) / run.speed
            if run.gpu_seconds < demoted_after < math.inf and (held := self._held(run)):
                yield self._now + (demoted_after - run.gpu_seconds) / held + 1e-3

    def _held(self, run: SimulatedJob) -> float:
        return len(run.members) * float(run.job.resources.get(self._resource, 0))

    def _advance(self, until: float) -> None:
        for run in self._active.values():
            run.gpu_seconds += self._held(run) * (until - self._now)
            if run.speed and until >= (since := max(run.ready, self._now)):
                ends = since + (run.job.steps - run.step) / run.speed <= until
                run.step = run.job.steps if ends else run.step + run.speed * (until - since)
        self._now = until

    def _finish(self) -> None:
        for key, run in list(self._active.items()):
            if run.step >= run.job.steps:
                run.ended = self._now
                del self._active[key]

    def _apply_events(self) -> None:
        now = self._now
        self._finish()
        while self._coming and self._coming[0][1].job.arrives <= now:
            number, run = self._coming.popleft()
            self._active[f"{number:09}"] = run
        while self._load and self._load[0][0] <= now:
            self._pods_wanted = self._load.popleft()[1]
        while self._faults and self._faults[0][0] <= now:
            _, number, begins = self._faults.popleft()
            name = str(number)
            self._open_faults[name] = max(self._open_faults[name] + (1 if begins else -1), 0)
            self._nodes[name] = replace(self._nodes[name], ready=not self._open_faults[name])
            if begins:
                self._fault_count += 1
                self._fail_node(name)

    def _fail_node(self, node: str) -> None:
        self._pods = [each for each in self._pods if each != node]
        for run in self._active.values():
            if lost := [slot for slot, name in run.members.items() if name == node]:
                run.faults += 1
                unsaved = max(self._now - run.ready, 0) % self._workload.checkpoint_seconds
                run.step = max(run.step - unsaved * run.speed, 0)
                run.unplaced |= dict.fromkeys(lost, self._now)
                self._regroup(run, {s: name for s, name in run.members.items() if name != node})

    def _schedule(self) -> float | None:
        """Makes passes until no more capacity becomes free at this instant."""
        for _ in range(_MAX_PASSES):
            for run in self._active.values():
                run.leaving = {s: each for s, each in run.leaving.items() if each[1] > self._now}
            claims = [self._claim(key, run) for key, run in self._active.items()]
            result = schedule(claims, self._cluster(), self._policy.settings, self._now)
            for key, run in self._active.items():
                self._apply_grant(run, result.grants[key], result.nodes.get(key, {}))
            ends = (until for run in self._active.values() for _, until in run.leaving.values())
            if min(ends, default=math.inf) > self._now:
                break
        return result.wake

    def _claim(self, key: str, run: SimulatedJob) -> Claim:
        job, sizes = run.job, self._policy.sizes
        most = job.most if sizes == "up to maxReplicas" else job.replicas
        least = job.replicas if sizes == "fixed" else job.least
        nodes = run.members | {slot: node for slot, (node, _) in run.leaving.items()}
        trains = run.ready <= self._now and not run.unplaced
        rate = run.speed * (1 + _NOISE * (2 * self._rng.random() - 1)) if trains else 0
        if rate and (self._now - run.ready) * run.speed < _STEPS_FOR_A_RATE:
            rate = 0
        return Claim(
            key,
            job.name,
            {"worker": RolePlan(most, least, resources=job.resources)},
            priority=2 * job.priority - (run.gpu_seconds >= self._policy.demoted_after),
            created=job.arrives,
            grant=run.grant,
            alive=dict.fromkeys([*nodes, *run.unplaced], ()),
            nodes=nodes,
            unplaced=run.unplaced,
            autoscale=least < most,
            training_since=run.ready if trains else None,
            progress=JobProgress(rate, run.step, job.steps) if run.step >= 1 else None,
        )

    def _apply_grant(self, run: SimulatedJob, grant: Grant, chosen: dict[Slot, str]) -> None:
        before, run.grant = run.grant, grant
        is_same = (grant.sizes, grant.skipped) == (before.sizes, before.skipped)
        if is_same and not chosen:
            return
        slots = grant.slots()
        staying = {slot: run.leaving.pop(slot)[0] for slot in slots & run.leaving.keys()}
        for slot in run.members.keys() - slots:
            run.leaving[slot] = run.members[slot], self._now + self._workload.stop_seconds
        members = {s: node for s, node in (run.members | staying | chosen).items() if s in slots}
        run.unplaced = {slot: run.unplaced.get(slot, self._now) for slot in slots - members.keys()}
        if run.members and members != run.members and run.changed < self._now:
            run.resizes += bool(members) and not is_same  # replacing a lost replica is no resize
            run.preemptions += not members
        self._regroup(run, members)

    def _regroup(self, run: SimulatedJob, members: dict[Slot, str]) -> None:
        if members == run.members:
            return
        run.members, run.speed, run.ready = members, 0, math.inf
        run.changed = self._last_event = self._now
        if len(members) >= (run.job.replicas if self._policy.sizes == "fixed" else run.job.least):
            run.speed = run.job.speed(len(members), len(set(members.values())))
            run.ready = self._now + self._workload.resize_seconds
            run.started = self._now if run.started is None else run.started

    def _cluster(self) -> ClusterResources:
        """Places the service's pods wherever there is room now, and returns the nodes."""
        if not (each := self._workload.service):
            return ClusterResources(nodes=list(self._nodes.values()))
        del self._pods[self._pods_wanted :]
        pods, used = Counter(self._pods), self._used_by_jobs()
        for name, node in self._nodes.items():
            while node.ready and len(self._pods) < self._pods_wanted and all(
                used[name, r] + amount * (pods[name] + 1) <= node.amounts.get(r, 0)
                for r, amount in each.items()
            ):  # fmt: skip
                self._pods.append(name)
                pods[name] += 1
        nodes = [replace(node, used=_times(each, pods[name])) for name, node in self._nodes.items()]
        pending = [UnmanagedPod(each)] * (self._pods_wanted - len(self._pods))
        return ClusterResources(nodes=nodes, unmanaged_pods=pending)

    def _used_by_jobs(self) -> dict[tuple[str, str], Decimal]:
        used: dict[tuple[str, str], Decimal] = defaultdict(Decimal)
        for run in self._active.values():
            for node in (*run.members.values(), *(node for node, _ in run.leaving.values())):
                for resource, amount in run.job.resources.items():
                    used[node, resource] += amount
        return used

    def _sample(self) -> Sample:
        runs, resource = self._active.values(), self._resource
        total = sum(node.amounts.get(resource, 0) for node in self._nodes.values() if node.ready)
        service = len(self._pods) * (self._workload.service or {}).get(resource, 0)
        used = sum(map(self._held, runs)) + float(service)
        return Sample(self._now, used / float(total or 1), sum(not run.speed for run in runs))


def _may_retry(run: SimulatedJob) -> bool:
    return bool(run.unplaced or run.grant.not_before)


def _times(amounts: Amounts, count: int) -> Amounts:
    return {resource: amount * count for resource, amount in amounts.items()}
