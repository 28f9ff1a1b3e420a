"""Trains jobs through their planned faults, and compares each job with an undisturbed run."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from functools import partial

from chaos.backend import Backend
from chaos.in_place import checks
from chaos.in_place.job import InPlaceJob
from chaos.in_place.plan import plan
from chaos.invariants import Violation
from chaos.jobs import recording_errors
from chaos.poller import Poller
from chaos.results import Results
from chaos.waiting import find_leaks, in_background
from chaos.wrapper import INSIDE

_UNDISTURBED_SECONDS = 900
_JOBS_AT_ONCE = 4  # locally. On a cluster, a node that is powered off would affect them all


class InPlaceRun:
    def __init__(
        self, backend: Backend, results: Results, seed: int, first_job: int, *, quick: bool
    ) -> None:
        self._backend, self._results, self._seed, self._quick = backend, results, seed, quick
        self._poller, self._numbers = Poller(backend, results), itertools.count(first_job)
        self._planned, self._lock, self._server_lock = 0, threading.Lock(), threading.Lock()

    def run_episodes(self, faults: int, deadline: float) -> None:
        """An episode is one job. No job starts after `deadline`, on the monotonic clock."""

        def work(server: subprocess.Popen[str]) -> None:
            while time.monotonic() < deadline and (job := self._next_job(faults)):
                with recording_errors(self._results, job):
                    job.train()
                    job.delete()
                    self._compare(job, server)
                with self._lock:
                    self._planned -= len(job.plan.faults) - job.injected

        at_once = 1 if self._backend.on_cluster else _JOBS_AT_ONCE
        with self._poller.running():
            with self._undisturbed() as server:
                for future in [in_background(partial(work, server)) for _ in range(at_once)]:
                    future.result()
            leaks = find_leaks(self._backend.leftovers)
        self._results.add_violations("", *(Violation("leak", each) for each in leaks))

    def _undisturbed(self) -> subprocess.Popen[str]:
        with (self._backend.directory / "undisturbed.log").open("w") as log:
            return subprocess.Popen(
                [sys.executable, INSIDE / "undisturbed.py"],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def _next_job(self, faults: int) -> InPlaceJob | None:
        with self._lock:
            if self._planned >= faults:
                return None
            number, backend = next(self._numbers), self._backend
            planned = plan(self._seed, number, quick=self._quick, on_cluster=backend.on_cluster)
            self._planned += len(planned.faults)
            self._results.episode += 1
        return InPlaceJob(planned, number, backend, self._poller, self._results)

    def _compare(self, job: InPlaceJob, server: subprocess.Popen[str]) -> None:
        shape, undisturbed = job.plan.shape, job.directory / "undisturbed"
        is_exact = "dropout" in shape.features  # other results do not depend on the size
        size = shape.replicas * shape.processes if is_exact else 1
        request = [str(job.saved), size, [str(undisturbed), *job.arguments()]]
        assert server.stdin
        assert server.stdout
        with self._server_lock:
            print(json.dumps(request), file=server.stdin, flush=True)
            found, due = json.loads(
                in_background(server.stdout.readline).result(_UNDISTURBED_SECONDS)
            )
        # In a round's first step DDP has other buckets, so it adds the gradients in another order.
        # That changes nothing in a sum of two numbers.
        is_exact &= job.last_stable["round"] == 1 or size == 2
        self._results.add_violations(
            job.name,
            *checks.of_samples(found.get("result.pt", {}).get("seen", ()), job.plan.epochs),
            *checks.of_files(found, due, is_exact=is_exact),
        )
        self._results.write(job.name, "compared bit by bit" if is_exact else "compared")
        with self._lock:
            self._results.compared += 1
