"""Faults that only a cluster has."""

import contextlib
import signal
import time
from collections.abc import Iterator
from random import Random

import psutil

from chaos import job_faults, processes
from chaos.backend import Backend
from chaos.cluster import ClusterBackend
from chaos.invariants import Cost, Violation
from chaos.jobs import ChaosJob
from chaos.results import Results
from chaos.waiting import find_leaks, until
from paceline import PacelineError


def restart_api_server(backend: Backend, results: Results, rng: Random) -> Iterator[None]:
    """Restarts the API server, as a system fault."""
    assert isinstance(backend, ClusterBackend)
    yield
    time.sleep(rng.uniform(0, 1))
    backend.control("api", "stop")
    try:
        backend.client.list()
    except PacelineError:
        results.count_fault("restart the API server")
    finally:
        backend.control("api", "start")
    yield


def _has_ended_when_continued(rank: psutil.Process) -> bool:
    """Continues a paused rank so that it can handle a signal, and returns whether it ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        rank.resume()
    return not processes.is_alive(rank)


class Partition:
    """Disconnects node-2 until every job has continued without it. Its ranks must pause."""

    node = 2

    def __init__(self, backend: ClusterBackend, results: Results, rng: Random) -> None:
        self._backend, self._results, self._seed = backend, results, rng.random()
        self._partitioned: dict[ChaosJob, list[psutil.Process]] = {}

    def before(self, job: ChaosJob) -> None:
        here = self._backend.indexes_on(self.node, job.uid)
        self._partitioned[job] = [rank for at, rank in enumerate(job.ranks()) if at in here]

    @contextlib.contextmanager
    def in_effect(self) -> Iterator[None]:
        self._backend.control("node", self.node, "cut")
        try:
            until(lambda: not self._backend.reaches(self.node), "the node to stop answering")
            self._results.count_fault(f"partition node-{self.node}")
            yield
        finally:
            self._backend.control("node", self.node, "mend")
        self._backend.await_node(self.node)

    def during(self, job: ChaosJob) -> None:
        if not (ranks := self._partitioned[job]):
            return
        job.check_recovery(
            job_faults.DISRUPTION
            + job_faults.resizes_after_loss(job)
            + job_faults.resizes_for_late_pods(job, len(ranks))
        )
        for rank in ranks:
            if processes.is_alive(rank) and rank.status() != psutil.STATUS_STOPPED:
                overlap = (
                    f"the partitioned rank {processes.describe(rank)} runs next to its replacement"
                )
                self._results.add_violations(job.name, Violation("superseded", overlap))
        # Its end must have no effect, whether it is refused, exits as if done, or is killed.
        end = Random(f"{self._seed} {job.config.name}").choice(
            [None, signal.SIGUSR1, signal.SIGKILL]
        )
        if end and not job.config.trains and processes.is_alive(ranks[0]):
            ranks[0].send_signal(end)
            until(lambda: _has_ended_when_continued(ranks[0]), "a superseded rank to end")
            self._results.count_fault("end a rank of a superseded round", job.name, end.name)

    def after(self, job: ChaosJob) -> None:
        def alive() -> list[str]:
            return [processes.describe(p) for p in self._partitioned[job] if processes.is_alive(p)]

        for rank in find_leaks(alive):
            self._results.add_violations(
                job.name, Violation("leak", f"the superseded rank {rank} still runs")
            )
        job.check_recovery(Cost())


class OperatorPartition(Partition):
    """Disconnects the operator's node until it loses its Lease. The jobs must lose nothing."""

    node = 1

    def during(self, job: ChaosJob) -> None:
        time.sleep(10)

    def after(self, job: ChaosJob) -> None:
        job.check_recovery(Cost())
