"""One job of a run: submits and controls it, waits until it is stable, and checks it."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from chaos import invariants, processes
from chaos.backend import Backend
from chaos.invariants import FINAL, Cost, Json, Violation
from chaos.poller import Poller
from chaos.results import Results
from chaos.waiting import Stuck, call_with_timeout, find_leaks, until
from chaos.wrapper import INSIDE
from paceline import InputError, PacelineError


@dataclass(frozen=True)
class JobConfig:
    name: str
    least: int
    most: int
    trains: bool = False
    backoff_limit: int = -1
    warm: bool = True
    hang_timeout: int | None = None
    devices: int = 1  # of each replica
    spreads: bool = False  # on a cluster it requests no devices, which would pack it onto one node


class Lost(Exception):
    pass


class ChaosJob:
    def __init__(
        self, config: JobConfig, number: int, backend: Backend, poller: Poller, results: Results
    ) -> None:
        self.config, self.backend, self.poller, self.results = config, backend, poller, results
        self.name = f"{config.name}-{number}"
        self.directory = backend.directory / "jobs" / self.name
        self.saved = backend.disk / self.name
        self.size = min(2, config.most)
        self.uid = ""
        self.last_stable: Json = {"round": 1, "counts": dict.fromkeys(invariants.KINDS, 0)}
        self.ended: float | None = None
        self.is_deleted = False

    def submit(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        client, manifest = self.backend.client, self.backend.adapt(self._manifest())

        def submit() -> None:
            with contextlib.suppress(InputError):  # an earlier try was stored, or `get` fails
                client.submit(manifest)
            self.uid = client.get(self.name).uid

        self.retry(submit, "be submitted")
        self.poller.wait_for_poll()

    def retry(self, call: Callable[[], object], what: str) -> int:
        """Retries a call while the controller is down or the disk full. Returns the attempts."""
        errors: list[str] = []

        def is_accepted() -> bool:
            try:
                call_with_timeout(call, f"the job to {what}")
            except PacelineError as error:
                errors.append(str(error))
                self.results.write(self.name, f"  cannot {what}: {error}")
                time.sleep(0.2)
                return False
            return True

        until(is_accepted, f"the job to {what}")
        return len(errors) + 1

    def status(self) -> Json:
        if (status := self.poller.status(self.uid)) is None:
            raise Lost("the job is no longer listed")
        return status

    def wait_for(self, holds: Callable[[Json], object], what: str) -> Json:
        """Waits until the status meets the condition, or until the job has ended."""

        def look() -> Json | None:
            status = self.status()
            is_over = status["phase"] in FINAL and not status["replicas"]
            return status if is_over or holds(status) else None

        try:
            return until(look, what)
        except Stuck as stuck:
            status = self.status()
            seen = self.poller.error or f"{status['phase']}: {status['message']}"
            raise Stuck(f"{stuck}; round {status['round']} is {seen}") from None

    def notes(self, kind: str | None = None, round_: int | None = None) -> list[Json]:
        path = self.directory / "notes"
        found = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [n for n in found if kind in (None, n["kind"]) and round_ in (None, n["round"])]

    def ranks(self, round_: int | None = None) -> list[psutil.Process]:
        """Returns the ranks by index. Raises NoSuchProcess unless all of them are alive."""
        starts = self.notes("start", round_ or self.last_stable["round"])
        found = [(processes.noted(n), n) for n in sorted(starts, key=lambda n: n["index"])]
        if dead := [note["pid"] for process, note in found if process is None]:
            raise psutil.NoSuchProcess(dead[0])
        return [process for process, _ in found if process]

    def set_flag(self, word: str, *, holds: bool = True) -> None:
        path = self.directory / word
        path.touch() if holds else path.unlink()

    def check_recovery(self, cost: Cost) -> None:
        """Waits until the job trains at its size or has ended, and checks what that has cost."""
        finishing, due = (
            (self.directory / "finish").exists(),
            self.last_stable["round"] + cost.rounds,
        )

        def trains(status: Json) -> bool:
            round_, active = status["round"], status["roles"].get("worker", {}).get("active")
            return (
                status["reason"] == "Running"
                and round_ >= due
                and active == status["replicas"] == self.size
                and status.get("progress", {}).get("round") == round_
                and len(self.notes("start", round_)) >= self.size
            )

        self.poller.wait_for_poll()
        goal = "its end" if finishing else f"{self.size} replicas to train in round {due} or later"
        status = self.wait_for(lambda status: not finishing and trains(status), goal)
        self.results.add_violations(
            self.name,
            *invariants.of_counts(self.last_stable, status, cost),
            *invariants.of_outcome(status, self.config.backoff_limit, told_to_finish=finishing),
        )
        self.last_stable = status
        if status["phase"] in FINAL:
            self.ended = time.time()
            self.check_released()
        if status["phase"] == "Succeeded":
            done = self.notes("done", status["round"])
            self.results.add_violations(self.name, *invariants.of_success(done, self.size))

    def check_released(self) -> None:
        def held() -> list[str]:
            running = [
                f"process {processes.describe(p)}"
                for p in self.backend.job_processes(self.directory)
            ]
            return running + self.backend.held_by(self.uid)

        self.results.add_violations(
            self.name, *(Violation("leak", each) for each in find_leaks(held))
        )

    def delete(self, *, force: bool = False) -> None:
        client = self.backend.client

        def delete() -> None:
            for job in client.list():
                if job.uid == self.uid:
                    client.delete(job, force=force)

        self.is_deleted = True
        self.retry(delete, "be deleted")
        self.ended = self.ended or time.time()
        self.check_released()

    def check_notes(self) -> None:
        """Checks the job's notes. It runs last, so that it also finds a rank that started late."""
        last = self.last_stable["round"] if self.last_stable.get("phase") in FINAL else sys.maxsize
        self.results.add_violations(self.name, *invariants.of_notes(self.notes(), last, self.ended))

    def _manifest(self) -> Json:
        config = self.config
        devices = 0 if config.spreads and self.backend.on_cluster else config.devices
        worker = {
            "command": [
                sys.executable,
                str(INSIDE / f"{'trainer' if config.trains else 'counter'}.py"),
            ],
            "replicas": self.size,
            "minReplicas": config.least,
            "maxReplicas": config.most,
            "resources": {self.backend.device: devices} if devices else None,
            "env": {
                "CHAOS_JOB": str(self.directory),
                "CHAOS_SAVED": str(self.saved),
                "RES_OPTIONS": "attempts:0",
                "OMP_NUM_THREADS": "1",
            },
        }
        monitor = {
            "hangTimeoutSeconds": config.hang_timeout,
            "nodeFailureLimit": 0,  # or kills would move replicas, at an unpredictable cost
            "inPlace": False,  # the invariants expect a new round for each incident
            "logFolder": str(self.backend.disk / "logs"),
        }
        spec = {
            "framework": "pytorch" if config.trains else "generic",
            "roles": {"worker": worker},
            "warmStart": config.warm,
            "runPolicy": {"backoffLimit": config.backoff_limit, "gracePeriodSeconds": 10},
            "monitor": monitor,
        }
        kind = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob"}
        return kind | {"metadata": {"name": self.name}, "spec": spec}


@contextlib.contextmanager
def recording_errors(
    results: Results, job: ChaosJob | None, stuck: invariants.Invariant = "stuck"
) -> Iterator[None]:
    """Records an error as a violation, and deletes the job, whose state is then unknown."""
    try:
        yield
        return
    except Stuck as error:
        violation = Violation(stuck, str(error))
    except Lost as error:
        violation = Violation("lost", str(error))
    except psutil.NoSuchProcess as error:
        violation = Violation("counts", f"process {error.pid} has ended, although it got no fault")
    results.add_violations(job.name if job else "", violation)
    if job:
        (job.directory / "status.json").write_text(json.dumps(job.poller.status(job.uid)))
        with contextlib.suppress(Stuck):
            job.delete(force=True)
