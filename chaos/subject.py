"""One job of a run: submits and controls it, waits until it is stable, and checks it."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from chaos import invariants, processes
from chaos.invariants import FINAL, Breach, Cost, Json
from chaos.rig import INSIDE
from chaos.site import Site
from chaos.tally import Tally
from chaos.waiting import Stuck, bounded, until, what_stays
from chaos.watch import Watch
from paceline import InputError, PacelineError


@dataclass(frozen=True)
class Shape:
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


class Subject:
    def __init__(self, shape: Shape, number: int, site: Site, watch: Watch, tally: Tally) -> None:
        self.shape, self.site, self.watch, self.tally = shape, site, watch, tally
        self.name = f"{shape.name}-{number}"
        self.folder = site.folder / "jobs" / self.name
        self.saved = site.disk / self.name
        self.size = min(2, shape.most)
        self.uid = ""
        self.settled: Json = {"round": 1, "counts": dict.fromkeys(invariants.KINDS, 0)}
        self.ended: float | None = None
        self.is_deleted = False

    def submit(self) -> None:
        self.folder.mkdir(parents=True)
        client, manifest = self.site.client, self.site.fitted(self._manifest())

        def submit() -> None:
            with contextlib.suppress(InputError):  # then an answer was lost, or the next will say
                client.submit(manifest)
            self.uid = client.get(self.name).uid

        self.insist(submit, "be submitted")
        self.watch.catch_up()

    def insist(self, call: Callable[[], object], what: str) -> int:
        """Retries a call while the controller is down or the disk full. Returns the attempts."""
        errors: list[str] = []

        def is_accepted() -> bool:
            try:
                bounded(call, f"the job to {what}")
            except PacelineError as error:
                errors.append(str(error))
                self.tally.write(self.name, f"  cannot {what}: {error}")
                time.sleep(0.2)
                return False
            return True

        until(is_accepted, f"the job to {what}")
        return len(errors) + 1

    def status(self) -> Json:
        if (status := self.watch.status(self.uid)) is None:
            raise Lost("the job is no longer listed")
        return status

    def awaits(self, holds: Callable[[Json], object], what: str) -> Json:
        """Waits until the status meets the condition, or until the job has ended."""

        def look() -> Json | None:
            status = self.status()
            is_over = status["phase"] in FINAL and not status["replicas"]
            return status if is_over or holds(status) else None

        try:
            return until(look, what)
        except Stuck as stuck:
            status = self.status()
            seen = self.watch.error or f"{status['phase']}: {status['message']}"
            raise Stuck(f"{stuck}; round {status['round']} is {seen}") from None

    def notes(self, kind: str | None = None, round_: int | None = None) -> list[Json]:
        path = self.folder / "notes"
        found = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [n for n in found if kind in (None, n["kind"]) and round_ in (None, n["round"])]

    def ranks(self, round_: int | None = None) -> list[psutil.Process]:
        """Returns the ranks by index. Raises NoSuchProcess unless all of them are alive."""
        starts = self.notes("start", round_ or self.settled["round"])
        found = [(processes.noted(n), n) for n in sorted(starts, key=lambda n: n["index"])]
        if dead := [note["pid"] for process, note in found if process is None]:
            raise psutil.NoSuchProcess(dead[0])
        return [process for process, _ in found if process]

    def tell(self, word: str, *, holds: bool = True) -> None:
        path = self.folder / word
        path.touch() if holds else path.unlink()

    def settle(self, cost: Cost) -> None:
        """Waits until the job trains at its size or has ended, and checks what that has cost."""
        finishing, due = (self.folder / "finish").exists(), self.settled["round"] + cost.rounds

        def trains(status: Json) -> bool:
            round_, active = status["round"], status["roles"].get("worker", {}).get("active")
            return (
                status["reason"] == "Running"
                and round_ >= due
                and active == status["replicas"] == self.size
                and status.get("progress", {}).get("round") == round_
                and len(self.notes("start", round_)) >= self.size
            )

        self.watch.catch_up()
        goal = "its end" if finishing else f"{self.size} replicas to train in round {due} or later"
        status = self.awaits(lambda status: not finishing and trains(status), goal)
        self.tally.broken(
            self.name,
            *invariants.of_counts(self.settled, status, cost),
            *invariants.of_outcome(status, self.shape.backoff_limit, told_to_finish=finishing),
        )
        self.settled = status
        if status["phase"] in FINAL:
            self.ended = time.time()
            self.check_rest()
        if status["phase"] == "Succeeded":
            done = self.notes("done", status["round"])
            self.tally.broken(self.name, *invariants.of_success(done, self.size))

    def check_rest(self) -> None:
        def held() -> list[str]:
            running = [f"process {processes.describe(p)}" for p in self.site.marked(self.folder)]
            return running + self.site.held_by(self.uid)

        self.tally.broken(self.name, *(Breach("leak", each) for each in what_stays(held)))

    def delete(self, *, force: bool = False) -> None:
        client = self.site.client

        def delete() -> None:
            for job in client.list():
                if job.uid == self.uid:
                    client.delete(job, force=force)

        self.is_deleted = True
        self.insist(delete, "be deleted")
        self.ended = self.ended or time.time()
        self.check_rest()

    def audit(self) -> None:
        """Checks the job's notes. It runs last, so that it also finds a rank that started late."""
        last = self.settled["round"] if self.settled.get("phase") in FINAL else sys.maxsize
        self.tally.broken(self.name, *invariants.of_notes(self.notes(), last, self.ended))

    def _manifest(self) -> Json:
        shape = self.shape
        devices = 0 if shape.spreads and self.site.on_cluster else shape.devices
        worker = {
            "command": [
                sys.executable,
                str(INSIDE / f"{'trainer' if shape.trains else 'counter'}.py"),
            ],
            "replicas": self.size,
            "minReplicas": shape.least,
            "maxReplicas": shape.most,
            "resources": {self.site.device: devices} if devices else None,
            "env": {
                "CHAOS_JOB": str(self.folder),
                "CHAOS_SAVED": str(self.saved),
                "RES_OPTIONS": "attempts:0",
                "OMP_NUM_THREADS": "1",
            },
        }
        monitor = {
            "hangTimeoutSeconds": shape.hang_timeout,
            "nodeFailureLimit": 0,  # or kills would move replicas, at an unpredictable cost
            "logFolder": str(self.site.disk / "logs"),
        }
        spec = {
            "framework": "pytorch" if shape.trains else "generic",
            "roles": {"worker": worker},
            "warmStart": shape.warm,
            "runPolicy": {"backoffLimit": shape.backoff_limit, "gracePeriodSeconds": 10},
            "monitor": monitor,
        }
        kind = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob"}
        return kind | {"metadata": {"name": self.name}, "spec": spec}
