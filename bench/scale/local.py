"""Measures one machine under a burst of short jobs, and with many finished jobs stored.

Each is measured at a tenth of its size and at its full size. Exits 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from bench.stopwatch import Trial, trial
from paceline.backends.standalone.archive import Archive
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.database import Database
from paceline.client.standalone.transport import Transport
from paceline.home import Home
from paceline.lifecycle.failures.failure_policy import FAST_FAILURE_SECONDS

_BURST, _STORED = 1000, 10_000
_BURST_SECONDS = 600
_RUNS = 5
_CORES = os.cpu_count() or 1
_MB = 1 << 20

# Ten times the work may cost 13 times as much, as in bench/scheduler.py: the rest is for noise.
_GROWTH = 13
_DELAY_SECONDS = 1.0
_AGAINST_EMPTY = 1.5
_LISTING_AGAINST_EMPTY = 10  # it has a row to print for every job

Json = dict[str, Any]
Figures = dict[str, float]


def _job(name: str, command: list[str], **role: object) -> Json:
    return {
        "apiVersion": "paceline.dev/v1",
        "kind": "PacelineJob",
        "metadata": {"name": name},
        "spec": {
            "framework": "generic",
            "roles": {"worker": {"command": command, **role}},
            "runPolicy": {"backoffLimit": -1},
        },
    }


class _Machine:
    """A separate state directory and its controller."""

    def __init__(self, run: Trial) -> None:
        self.folder, self.paceline, self.start = run.folder, run.paceline, run.start
        self.home = Home(run.env["PACELINE_HOME"])
        self.call = Transport(self.home).call

    def file(self, jobs: list[Json]) -> str:
        path = self.folder / f"{jobs[0]['metadata']['name']}.yaml"
        path.write_text("\n---\n".join(map(json.dumps, jobs)))
        return str(path)

    def status(self, name: str) -> Json:
        return dict(self.call("get", namespace="default", name=name)["status"])

    def controller(self) -> psutil.Process:
        return psutil.Process(self.call("status")["pid"])

    def unfinished(self) -> list[str]:
        jobs = self.call("list", namespace=None, unfinished=True)["items"]
        return [job["metadata"]["name"] for job in jobs]


@contextlib.contextmanager
def _machine() -> Iterator[_Machine]:
    with trial() as run:
        machine = _Machine(run)
        try:
            yield machine
        finally:
            for name in reversed(machine.unfinished()):
                machine.call("delete", namespace="default", name=name, force=True)


def _until(condition: Callable[[], object], seconds: float = 60, pause: float = 0.005) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"no progress in {seconds} s")
        time.sleep(pause)


def _seconds(act: Callable[..., object], *arguments: str) -> float:
    began = time.monotonic()
    act(*arguments)
    return time.monotonic() - began


class _Bystander:
    """A job that runs during the whole burst, and whose rank is killed at intervals."""

    SECONDS_APART = FAST_FAILURE_SECONDS + 1  # or back-off would delay its restarts

    def __init__(self, machine: _Machine) -> None:
        self._pids = machine.folder / "pids"
        self._pids.touch()
        command = ["sh", "-c", f"echo $$ >> {self._pids}; exec sleep 3600"]
        machine.paceline("apply", "-f", machine.file([_job("bystander", command)]))
        _until(self._started)

    def recover(self) -> float:
        """Kills the rank, and returns the seconds until it runs again or the wait times out."""
        before, began = self._started(), time.monotonic()
        with contextlib.suppress(ProcessLookupError):  # it has yet to recover from the last time
            os.kill(int(before[-1]), signal.SIGKILL)
        with contextlib.suppress(TimeoutError):
            _until(lambda: self._started() != before)
        return time.monotonic() - began

    def _started(self) -> list[str]:
        return self._pids.read_text().split("\n")[:-1]


def _bare_pool(count: int) -> float:
    """Times a process pool with one process per core. Like a supervisor, each is a new Python."""
    command = [sys.executable, "-I", "-S", "-c", "import subprocess; subprocess.run('true')"]
    with ThreadPoolExecutor(_CORES) as pool:
        return _seconds(lambda: list(pool.map(subprocess.check_call, [command] * count)))


def _burst(count: int) -> Figures:
    """Submits `count` jobs at once. Half of them request capacity and must wait for it."""
    pool = _bare_pool(count)
    with _machine() as machine:
        machine.paceline("controller", "start", "--capacity", f"cpu={_CORES}")
        bystander, controller = _Bystander(machine), machine.controller()
        jobs = [
            _job(f"job-{n}", ["true"], resources={"cpu": 1} if n % 2 else {}) for n in range(count)
        ]
        began, spent = time.monotonic(), sum(controller.cpu_times()[:2])
        applying = machine.start(["paceline", "apply", "-f", machine.file(jobs)])
        last = [job["metadata"]["name"] for job in jobs[-2:]]
        recoveries: list[float] = []
        answers: list[float] = []
        memory = processes = 0
        next_kill = began

        def is_over() -> bool:
            nonlocal memory, processes, next_kill
            memory = max(memory, controller.memory_info().rss)
            processes = max(processes, len(controller.children(recursive=True)))
            answers.append(_seconds(machine.status, "bystander"))
            if time.monotonic() >= next_kill:
                recoveries.append(bystander.recover())
                next_kill = time.monotonic() + bystander.SECONDS_APART
            if applying.poll() != 0:
                return applying.returncode is not None
            # Wait for the last jobs first, because listing all jobs would load the controller.
            ended = all(machine.status(name).get("completionTime") for name in last)
            return ended and machine.unfinished() == ["bystander"]

        with contextlib.suppress(TimeoutError):
            _until(is_over, _BURST_SECONDS, pause=0.2)
        seconds, spent = time.monotonic() - began, sum(controller.cpu_times()[:2]) - spent
        statuses = [job["status"] for job in machine.call("list", namespace=None)["items"]]
        return {
            "jobs that succeeded in one round": sum(
                (status["phase"], status["round"]) == ("Succeeded", 1) for status in statuses
            ),
            "time, s": seconds,
            "a process pool's time, s": pool,
            "time against the pool's": seconds / pool,
            "controller's CPU, s": spent,
            "controller's peak memory, MB": memory / _MB,
            "peak processes": processes,
            "another job's slowest recovery, s": max(recoveries),
            "controller's slowest response, s": max(answers),
        }


def _fill(machine: _Machine, count: int) -> None:
    """Fills the archive with copies of a job that has really run."""
    machine.paceline("apply", "-f", machine.file([_job("job", ["echo", "hello"])]))
    _until(lambda: not machine.unfinished())
    original = machine.call("get", namespace="default", name="job")["metadata"]["uid"]
    machine.paceline("controller", "stop")
    with contextlib.closing(Database(machine.home.database)) as store:
        archive = Archive(machine.home, store, lambda uid, key: None)
        _, created, manifest, submission, requests, status = store.job(original)
        (replica,), history = store.replicas(original), store.record(original, "history")
        assert history
        for number in range(1, count):
            uid, manifest["metadata"]["name"] = str(uuid.uuid4()), f"job-{number}"
            store.save_job(uid, created - number, manifest, submission, requests)
            store.save_status(uid, status, new_incident=False)
            store.save_replica(uid, "worker-0", replica | {"uid": uid})
            store.save_record(uid, "history", history)
            shutil.copytree(machine.home.log_folder(original), machine.home.log_folder(uid))
            archive.add(CachedJob.load(store.job(uid)))


def _commands(machine: _Machine, run: int) -> Figures:
    machine.paceline("controller", "stop")
    job = _job(f"new-{run}", ["true"])
    figures = {
        "`get NAME` with no controller, s": _seconds(machine.paceline, "get", "job"),
        "`get NAME`, s": _seconds(machine.paceline, "get", "job"),
        "`get`, s": _seconds(machine.paceline, "get"),
        "`queue`, s": _seconds(machine.paceline, "queue"),
        "`apply`, s": _seconds(machine.paceline, "apply", "-f", machine.file([job])),
        "controller's memory, MB": machine.controller().memory_info().rss / _MB,
    }
    machine.paceline("wait", f"new-{run}")
    return figures


def _stored(counts: list[int]) -> dict[int, Figures]:
    """Times the commands on each state directory alternately, so that all get the same noise."""
    with contextlib.ExitStack() as stack:
        machines = {count: stack.enter_context(_machine()) for count in counts}
        figures: dict[int, Figures] = {}
        for count, machine in machines.items():
            _fill(machine, count)
            listed = len(machine.paceline("get").splitlines()) - 1
            figures[count] = {"jobs listed": listed}
        runs = [{n: _commands(m, run) for n, m in machines.items()} for run in range(_RUNS)]
        for count, machine in machines.items():
            for name in runs[0][count]:
                figures[count][name] = statistics.median(run[count][name] for run in runs)
            figures[count]["state.db, MB"] = Path(machine.home.database).stat().st_size / _MB
        return figures


def _print(title: str, columns: Mapping[int, Figures]) -> None:
    first, *_, last = columns
    heads = [title, *(f"{size:,}" for size in columns), f"{last:,} against {first:,}"]
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, base in columns[first].items():
        values = [*(each[name] for each in columns.values()), columns[last][name] / (base or 1)]
        cells = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _missed_in_burst(tenth: Figures, full: Figures, count: int) -> Iterator[str]:
    if full["jobs that succeeded in one round"] != count:
        yield "not every job succeeded"
    for name in ("time, s", "controller's CPU, s", "controller's peak memory, MB"):
        if full[name] > _GROWTH * tenth[name]:
            yield f"{name}: over {_GROWTH} times that of a tenth"
    if full["peak processes"] > 2 * tenth["peak processes"]:
        yield "the processes grow with the burst"
    for name in ("another job's slowest recovery, s", "controller's slowest response, s"):
        if full[name] > _DELAY_SECONDS:
            yield f"{name}: over {_DELAY_SECONDS:g}"


def _missed_with_stored(empty: Figures, tenth: Figures, full: Figures, count: int) -> Iterator[str]:
    if full["jobs listed"] != count:
        yield "not every stored job is listed"
    for name in full:
        if full[name] > _GROWTH * tenth[name]:
            yield f"{name}: over {_GROWTH} times that of a tenth"
        limit = _LISTING_AGAINST_EMPTY if name == "`get`, s" else _AGAINST_EMPTY
        if name.startswith(("`", "controller")) and full[name] > limit * empty[name]:
            yield f"{name}: over {limit} times that with one job stored"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--burst", type=int, default=_BURST, help="jobs at once; 0 for none")
    parser.add_argument("--stored", type=int, default=_STORED, help="finished jobs; 0 for none")
    sizes = parser.parse_args(argv)
    if any(size and size < 20 for size in (sizes.burst, sizes.stored)):
        parser.error("a size is 0, or at least 20")
    missed: list[str] = []
    if count := sizes.burst:
        bursts = {size: _burst(size) for size in (count // 10, count)}
        _print("Jobs at once", bursts)
        missed += _missed_in_burst(bursts[count // 10], bursts[count], count)
    if count := sizes.stored:
        stored = _stored([1, count // 10, count])
        _print("Finished jobs stored", stored)
        missed += _missed_with_stored(stored[1], stored[count // 10], stored[count], count)
    for each in missed:
        print(f"Missed: {each}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
