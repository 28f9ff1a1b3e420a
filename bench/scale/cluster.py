"""Creates, runs and fails jobs on an empty control plane, and prints the figures as JSON."""

import argparse
import asyncio
import gc
import json
import math
import resource
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import uvloop

from bench.scale import plane
from bench.scale.kubelet import Kubelet
from paceline.backends.kubernetes import job_object
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.json_types import Json
from paceline.kube.cache import Cache
from paceline.kube.resources import JOBS, LEASES, PODS
from paceline.lifecycle.failures.failure_policy import FAST_FAILURE_SECONDS

_NAMESPACE, _LATE = "jobs", "late"
_BARE_PODS, _WARM_UP_PODS = 1500, 200
_IDLE_SECONDS, _STEPPING_SECONDS, _QUIET_SECONDS = 12.0, 12.0, 3.0
_FAILURES = 5


def _say(text: str) -> None:
    print(f"  {time.strftime('%X')} {text}", file=sys.stderr, flush=True)


def _ours(writes: Counter[str]) -> dict[str, int]:
    return {kind: count for kind, count in writes.most_common() if kind != "leases"}


def _costs(before: dict[str, float], after: dict[str, float], count: int) -> dict[str, float]:
    """Returns each program's CPU milliseconds per pod. All programs share the same cores."""
    return {name: 1000 * (after[name] - spent) / count for name, spent in before.items()}


async def _bare_client(api: plane.Admin, folder: Path) -> Json:
    """Measures a minimal client that only sends prepared pods like the operator's pods."""
    await plane.add_namespace(api, "bare")
    owner = job_object.Owner("bare", "bare", "0" * 36)
    site = pod_spec.Installation(
        "", plane.IMAGE, ["10.96.0.1", "paceline.paceline-system.svc"], 8443
    )
    job = job_object.read_job(plane.job(owner.name, owner.namespace, 1))
    pod = pod_spec.PodBuilder(job, owner, ("worker", 0), 1, site, "", ()).supervised(
        "x" * 500, "0" * 64
    )
    # Kubernetes would collect a pod whose owner does not exist.
    del pod["metadata"]["ownerReferences"], pod["metadata"]["finalizers"]

    async def create(number: int) -> None:
        await api.create(PODS, pod | {"metadata": pod["metadata"] | {"name": f"bare-{number}"}})

    def clocks() -> dict[str, float]:
        return plane.processor_seconds(folder) | {"client": time.process_time()}

    await plane.each(create, range(_WARM_UP_PODS))
    began, spent = time.monotonic(), clocks()
    await plane.each(create, range(_WARM_UP_PODS, _WARM_UP_PODS + _BARE_PODS))
    rate, costs = _BARE_PODS / (time.monotonic() - began), _costs(spent, clocks(), _BARE_PODS)
    while await api.count_pods("bare"):
        plane.kubectl("delete", "--raw", PODS.path("bare") + "?limit=500")
    return {"bare": rate, "bare_costs": costs}


class _Run:
    def __init__(
        self, api: plane.Admin, tasks: asyncio.TaskGroup, folder: Path, shape: list[int]
    ) -> None:
        self.figures: Json = {}
        self._api, (self._count, self._replicas) = api, shape
        self._operator = plane.Operator(api.server, folder)
        self._kubelet = Kubelet(api, _NAMESPACE, tasks)
        self._jobs = Cache(api, JOBS, [_NAMESPACE], lambda *_: None, slim=job_object.slim)
        self._tasks, self._folder = tasks, folder

    async def measure(self) -> None:
        jobs = (plane.job(f"job-{n}", _NAMESPACE, self._replicas) for n in range(self._count))
        await plane.each(lambda job: self._api.create(JOBS, job), jobs)
        self._operator.start()
        for step in (self._create, self._start, self._idle, self._fail, self._step, self._restart):
            known = set(self.figures)
            await step()
            _say(json.dumps({k: v for k, v in self.figures.items() if k not in known}))

    def close(self) -> None:
        self._kubelet.close()
        self._operator.kill()
        self.figures["memory"] = self._operator.peak / 1e6

    async def _create(self) -> None:
        """Times pod creation from the moment when the operator becomes the leader."""

        async def leads() -> bool:
            return bool(await self._api.list(LEASES, plane.HOME))

        async def all_exist() -> bool:
            return await self._api.count_pods(_NAMESPACE) == self._count * self._replicas

        def clocks() -> dict[str, float]:
            own = {"client": self._operator.processor_seconds}
            return plane.processor_seconds(self._folder) | own

        before = await plane.writes()
        await plane.until("a leader", leads, 0.02)
        began, spent = time.monotonic(), clocks()
        await plane.until("the pods", all_exist, 0.25)
        self.figures["create"] = time.monotonic() - began
        self.figures["create_processor"] = self._operator.processor_seconds - spent["client"]
        self.figures["create_costs"] = _costs(spent, clocks(), self._count * self._replicas)
        self.figures["create_writes"] = _ours(await plane.writes() - before)

    async def _start(self) -> None:
        before, began = await plane.writes(), time.monotonic()
        spent = self._operator.processor_seconds
        await self._kubelet.run_pods()
        self._watching = self._tasks.create_task(self._jobs.run())
        await self._all_run()
        self.figures["start"] = time.monotonic() - began
        self.figures["start_processor"] = self._operator.processor_seconds - spent
        self.figures["start_writes"] = _ours(await plane.writes() - before)

    async def _idle(self) -> None:
        seen = await plane.writes()

        async def has_caught_up() -> bool:
            nonlocal seen
            await asyncio.sleep(_QUIET_SECONDS)
            earlier, seen = seen, await plane.writes()
            return not _ours(seen - earlier)

        await plane.until("the records and events of the start", has_caught_up, 0)
        self.figures["idle_share"] = await self._share_of_a_core(_IDLE_SECONDS)
        self.figures["idle_writes"] = _ours(await plane.writes() - seen)

    async def _fail(self) -> None:
        times, standins = [], self._kubelet.standins
        for number in range(_FAILURES):
            culprit = standins[number * (len(standins) - 1) // (_FAILURES - 1)]
            times.append(await self._kubelet.recover(culprit, self._replicas))
            await self._all_run()
            await asyncio.sleep(FAST_FAILURE_SECONDS + 1)  # or back-off would delay the next round
        self.figures["recoveries"] = times
        self.figures["recover"] = statistics.median(times)
        failures = sum(job["status"]["counts"]["failures"] for job in self._jobs.values())
        assert failures == _FAILURES, f"{failures} failures were counted"

    async def _step(self) -> None:
        self._kubelet.reports_steps = True
        self.figures["stepping_share"] = await self._share_of_a_core(_STEPPING_SECONDS)
        self._kubelet.reports_steps = False

    async def _restart(self) -> None:
        """Times an operator restart, during which one job is submitted and another job fails."""
        standins = self._kubelet.standins
        self._operator.kill()
        await self._api.create(JOBS, plane.job("late", _LATE, 1))
        began, culprit = time.monotonic(), standins[len(standins) // 3]
        self._operator.start()
        recovery = self._tasks.create_task(self._kubelet.recover(culprit, self._replicas))
        await plane.until("the new job's pod", lambda: self._api.count_pods(_LATE), 0.25)
        self.figures["deciding"] = time.monotonic() - began
        self.figures["resuming"] = await recovery

        async def all_adopted() -> bool:
            return all(standin.is_adopted for standin in standins)

        await plane.until("adoption", all_adopted)
        self.figures["restart"] = time.monotonic() - began
        await self._all_run()
        counts = sum((Counter(job["status"]["counts"]) for job in self._jobs.values()), Counter())
        assert counts == {"failures": _FAILURES + 1}, f"the counts are {dict(counts)}"
        self._watching.cancel()

    async def _all_run(self) -> None:
        async def they_do() -> bool:
            held = {each.hello["job"]: each.round for each in self._kubelet.standins}
            statuses = ((self._jobs.get(uid) or {}).get("status", {}) for uid in held)
            found = [(status.get("phase"), status.get("round")) for status in statuses]
            return found == [("Running", round_) for round_ in held.values()]

        await plane.until("every job to be Running", they_do, 0.25)

    async def _share_of_a_core(self, seconds: float) -> float:
        spent = self._operator.processor_seconds
        await asyncio.sleep(seconds)
        return (self._operator.processor_seconds - spent) / seconds


async def _measure(folder: Path, jobs: int, replicas: int) -> Json:
    plane.install()
    async with plane.connected() as api, asyncio.TaskGroup() as tasks:
        await plane.add_nodes(api, math.ceil(jobs * replicas / plane.PODS_A_NODE) + 1)
        bare = await _bare_client(api, folder)
        _say(json.dumps(bare))
        await plane.add_namespace(api, _NAMESPACE)
        await plane.add_namespace(api, _LATE)
        run = _Run(api, tasks, folder, [jobs, replicas])
        try:
            await run.measure()
        finally:
            run.close()
    return run.figures | bare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the control plane's directory")
    parser.add_argument("jobs", type=int)
    parser.add_argument("replicas", type=int)
    gc.set_threshold(100_000)  # real supervisors share no collector
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(json.dumps(uvloop.run(_measure(**vars(parser.parse_args())))))


if __name__ == "__main__":
    main()
