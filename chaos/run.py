"""Runs episodes of faults over a few concurrent jobs, and then the final checks.

An episode begins with every job training. Each job gets a job fault, and all jobs get one system
fault. The episode ends when each job trains again or has ended. The seed determines all faults.
"""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeVar

from chaos import cluster_faults, invariants, job_faults, system_faults
from chaos.backend import Backend
from chaos.cluster import ClusterBackend
from chaos.invariants import Cost, Violation
from chaos.job_faults import JobFault
from chaos.jobs import ChaosJob, JobConfig, recording_errors
from chaos.poller import Poller
from chaos.results import Results
from chaos.system_faults import SystemFault
from chaos.waiting import TIMEOUT_SECONDS, find_leaks
from chaos.wrapper import INSIDE

T = TypeVar("T")
CONFIGS = (
    JobConfig("trainer", 1, 3, trains=True, devices=0),
    JobConfig("elastic", 1, 3, spreads=True),
    JobConfig("minimum-two", 2, 3, warm=False, spreads=True),
    JobConfig("two-retries", 1, 1, backoff_limit=2, warm=False),
    JobConfig("hang-timeout", 1, 2, warm=False, hang_timeout=30),
)
DEVICES = sum(config.most * config.devices for config in CONFIGS)
_SLOW_EVERY = 12  # episodes


def shuffled_cycle(items: Sequence[T], rng: Random) -> Iterator[T]:
    """Yields all items in random order before it repeats any, so a short run has many kinds."""
    while True:
        yield from rng.sample(items, len(items))


class Run:
    def __init__(self, backend: Backend, results: Results, seed: int, *, quick: bool) -> None:
        self._backend, self._results, self._seed, self._quick = backend, results, seed, quick
        self._poller = Poller(backend, results)
        self._numbers = itertools.count(1)
        self._configs = [replace(each, hang_timeout=None) if quick else each for each in CONFIGS]
        self._jobs: dict[JobConfig, ChaosJob] = {}
        self._ended: dict[JobConfig, ChaosJob] = {}  # kept to check that they stay ended
        self._all: list[ChaosJob] = []

    def run_episodes(self, faults: int, deadline: float) -> None:
        """Runs episodes. No episode starts after `deadline`, which is on the monotonic clock."""
        with self._poller.running():
            episodes = self._episodes()
            while self._results.faults.total() < faults and time.monotonic() < deadline:
                self._results.episode += 1
                self._in_parallel(
                    partial(self._replace_if_ended, config) for config in self._configs
                )
                next(episodes)
            self._final_checks()

    def _rng(self, *purpose: object) -> Random:
        return Random(f"{self._seed} {purpose}")

    def _episodes(self) -> Iterator[None]:
        backend = self._backend
        faults_by_job = {
            config: shuffled_cycle(
                job_faults.quick_faults(config, on_cluster=backend.on_cluster),
                self._rng(config.name),
            )
            for config in self._configs
        }
        quick = [
            *system_faults.QUICK_FAULTS,
            *[cluster_faults.restart_api_server] * backend.on_cluster,
        ]
        system = shuffled_cycle(quick, self._rng("system"))

        def run_quick(system_fault: SystemFault | None = None) -> None:
            self._inject(
                {config: next(each) for config, each in faults_by_job.items()},
                system_fault or next(system),
            )

        slow: list[Callable[[], None]] = [
            lambda: self._inject(dict.fromkeys(faults_by_job, job_faults.slow), next(system)),
            lambda: run_quick(system_faults.LONG_PAUSE),
        ]
        if isinstance(backend, ClusterBackend):
            kinds = [cluster_faults.Partition] * 2 + [cluster_faults.OperatorPartition]
            slow += [partial(self._partition, backend, kind) for kind in kinds]
        slow_episodes = shuffled_cycle(slow, self._rng("slow"))
        every = _SLOW_EVERY // 2 if backend.on_cluster else _SLOW_EVERY
        for number in itertools.count(1):
            run_quick() if self._quick or number % every else next(slow_episodes)()
            yield

    def _inject(self, faults: dict[JobConfig, JobFault], system_fault: SystemFault) -> None:
        episode = self._results.episode
        stages = system_fault(self._backend, self._results, self._rng("system", episode))

        def inject(job: ChaosJob) -> None:
            rng = self._rng(job.config.name, episode)
            time.sleep(rng.uniform(0, 0.6))
            with recording_errors(self._results, job):
                cost = faults[job.config](job, rng)
                is_finishing = job.config.trains and faults[job.config] is job_faults.finish
                if is_finishing and system_fault is system_faults.fill_disk:
                    cost += job_faults.UNWRITTEN_LAST_CHECKPOINT
                if not job.is_deleted:
                    job.check_recovery(cost)

        def next_stage() -> None:
            with recording_errors(self._results, None):
                next(stages, None)

        next_stage()
        self._in_parallel([next_stage, *(partial(inject, job) for job in self._training())])
        next_stage()

    def _partition(self, backend: ClusterBackend, kind: type[cluster_faults.Partition]) -> None:
        partition = kind(backend, self._results, self._rng("partition", self._results.episode))

        def each(stage: Callable[[ChaosJob], None]) -> None:
            def run_stage(job: ChaosJob) -> None:
                with recording_errors(self._results, job):
                    stage(job)

            self._in_parallel(partial(run_stage, job) for job in self._training())

        each(partition.before)
        with recording_errors(self._results, None), partition.in_effect():
            each(partition.during)
        each(partition.after)

    def _training(self) -> list[ChaosJob]:
        return [job for job in self._jobs.values() if not job.ended and not job.is_deleted]

    def _replace_if_ended(self, config: JobConfig) -> None:
        if (old := self._jobs.get(config)) in self._training():
            return
        if old and not old.is_deleted:
            self._delete(self._ended.get(config))
            self._ended[config] = old
        job = self._jobs[config] = self._new_job(config)
        with recording_errors(self._results, job):
            job.submit()
            job.check_recovery(job_faults.resizes_for_late_pods(job, job.size))

    def _new_job(self, config: JobConfig) -> ChaosJob:
        job = ChaosJob(config, next(self._numbers), self._backend, self._poller, self._results)
        self._all.append(job)
        return job

    def _delete(self, job: ChaosJob | None) -> None:
        if job and not job.is_deleted:
            with recording_errors(self._results, job):
                job.status()  # it must still be listed
                job.delete()

    def _finish(self, job: ChaosJob) -> None:
        with recording_errors(self._results, job):
            job.set_flag("finish")
            job.check_recovery(Cost())

    def _final_checks(self) -> None:
        self._in_parallel(partial(self._finish, job) for job in self._training())
        self._in_parallel([self._compare_weights, self._clear_and_probe])
        for job in self._all:
            job.check_notes()
        self._results.add_violations(
            "", *(Violation("leak", each) for each in find_leaks(self._backend.leftovers))
        )

    def _clear_and_probe(self) -> None:
        """Deletes all jobs, and checks for leaked devices with a job that needs every device."""
        self._in_parallel(partial(self._delete, job) for job in self._all)
        places = 2 if self._backend.on_cluster else 1
        probe = self._new_job(JobConfig("all-devices", places, places, warm=False, devices=DEVICES))
        with recording_errors(self._results, probe, stuck="leak"):
            probe.submit()
            probe.check_recovery(Cost())
            probe.delete(force=True)

    def _compare_weights(self) -> None:
        trainers = [job for job in self._all if job.config.trains and job.ended]
        done = [
            (job, note) for job in trainers for note in job.notes("done", job.last_stable["round"])
        ]
        if not done:
            return
        epochs = {str(note["epochs"]) for _, note in done}
        printed = subprocess.check_output(
            [sys.executable, INSIDE / "trainer.py", *epochs], timeout=2 * TIMEOUT_SECONDS
        )
        undisturbed = {int(count): weights for count, weights in json.loads(printed).items()}
        for job, note in done:
            self._results.add_violations(job.name, *invariants.of_weights(note, undisturbed))
        self._results.compared = len({job for job, _ in done})

    @staticmethod
    def _in_parallel(tasks: Iterable[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(16) as pool:
            for future in [pool.submit(task) for task in tasks]:
                future.result()
