"""One job that recovers in place: injects each planned fault, and checks the recovery."""

import contextlib
import json
import signal
import sys
import time
from dataclasses import asdict

import psutil

from chaos import processes
from chaos.backend import Backend
from chaos.cluster import ClusterBackend
from chaos.in_place import checks
from chaos.in_place.plan import MAX_RANKS, Action, Fault, Plan
from chaos.invariants import FINAL, Json
from chaos.jobs import ChaosJob, JobConfig, Lost
from chaos.poller import Poller
from chaos.results import Results
from chaos.waiting import until
from chaos.wrapper import INSIDE

_FIRST_STEPS = 6  # before them, a round cannot recover in place
_FAST_STEPS = 4  # after a fault's step, so that a random time falls into work and not into a pause


class InPlaceJob(ChaosJob):
    def __init__(
        self, plan: Plan, number: int, backend: Backend, poller: Poller, results: Results
    ) -> None:
        self.plan, shape = plan, plan.shape
        sizes = (1, MAX_RANKS) if shape.is_elastic else (shape.replicas, shape.replicas)
        config = JobConfig(shape.name, *sizes, trains=True, devices=0, hang_timeout=30)
        super().__init__(config, number, backend, poller, results)
        self.size, self.saved = shape.replicas, self.directory / "out"
        self._ranks: dict[int, Json] = {}  # the latest record of each rank, while all train
        self._round, self.injected = 1, 0

    def arguments(self) -> list[str]:
        """Returns the script's arguments, after its directory."""
        return [str(self.plan.epochs), *self.plan.shape.features]

    def train(self) -> None:
        """Returns when the job has succeeded."""
        (self.directory / "triggers").mkdir(parents=True)
        self._hurry_until(_FIRST_STEPS)
        self.submit()
        self._await_recovery(0, 0)
        for fault in self.plan.faults:
            if self.status()["phase"] not in FINAL:
                self._inject(fault, is_last=fault is self.plan.faults[-1])
        self._hurry_until(sys.maxsize)
        self.last_stable = status = self.wait_for(lambda _: False, "its end")
        if status["phase"] != "Succeeded":
            raise Lost(f"it is {status['phase']}: {status['message']}")
        self.check_released()

    def _inject(self, fault: Fault, *, is_last: bool) -> None:
        before, earlier, began = self._ranks, len(self.notes("fault")), time.time()
        reached = max(each["step"] for each in self._progress(self._round).values())
        step = fault.step if is_last else max(fault.step, reached + 3)
        self.results.write(self.name, f"  at step {step}: {fault}")
        for at, trigger in enumerate(fault.triggers):
            # A later trigger may be reached in a step that was taken back.
            first = step if not at or trigger.moment == "behind" else 0
            self._write(f"triggers/{trigger.moment}.{at}", {**asdict(trigger), "step": first})
        self._hurry_until(step + _FAST_STEPS)

        def has_begun(_: Json) -> object:
            if fault.triggers:
                return self.notes("fault")[earlier:]
            return any(each["step"] >= step for each in self._progress(self._round).values())

        status = self.wait_for(has_begun, f"the moment for: {fault.kind}")
        if status["phase"] in FINAL and not self.notes("fault")[earlier:]:
            return
        time.sleep(fault.delay)
        with contextlib.ExitStack() as afterwards:
            victims = {r for each in fault.actions for r in self._act(*each, afterwards)}
            self._await_recovery(time.time() if fault.actions else began, earlier)
        for path in (self.directory / "triggers").iterdir():
            path.unlink()
        noted = self.notes("fault")[earlier:]
        count = len(noted) or fault.count
        self.injected += count
        for _ in range(count):
            self.results.count_fault(fault.kind, self.name)
        self._judge(before, victims | {each["rank"] for each in noted}, count)

    def _act(self, action: Action, number: int, afterwards: contextlib.ExitStack) -> list[int]:
        """Returns the ranks that lose their processes."""
        backend, ranks = self.backend, self._ranks
        if action == "resize":
            self.size = number
            self.retry(lambda: backend.client.scale(self.name, number), "be resized")
            return []
        if action == "controller":
            with contextlib.suppress(psutil.NoSuchProcess):  # another job's fault was quicker
                processes.end(until(backend.wrapper.controller, "a controller"))
            return []
        if action == "power off":
            assert isinstance(backend, ClusterBackend)
            indexes = backend.indexes_on(number, self.uid)
            self.results.write(self.name, f"  node-{number} has the replicas {indexes}")
            afterwards.enter_context(backend.powered_off(number))
            return [rank for rank, each in ranks.items() if each["index"] in indexes]
        if (process := processes.noted(ranks[number])) is None:
            raise psutil.NoSuchProcess(ranks[number]["pid"])
        if action == "kill":
            process.kill()
            return [number]
        supervisor = processes.supervisor_of(process)
        processes.end(supervisor, signal.SIGTERM if action == "evict" else signal.SIGKILL)
        return [rank for rank, each in ranks.items() if each["index"] == ranks[number]["index"]]

    def _await_recovery(self, since: float, earlier_notes: int) -> None:
        """Waits until every rank has committed a step after the faults, or the job has ended."""
        size = self.size * self.plan.shape.processes

        def is_whole(status: Json) -> bool:
            latest = max([since, *(each["time"] for each in self.notes("fault")[earlier_notes:])])
            ranks = self._progress(status["round"])
            self._ranks = {rank: ranks[rank] for rank in range(size) if rank in ranks}
            spares = status["roles"].get("worker", {}).get("spares", {})
            is_same_round = since and status["round"] == self._round
            return (
                len(self._ranks) == size
                and (status["reason"], spares.get("hot", 0)) == ("Running", self.plan.shape.spares)
                and (is_same_round or self._is_prepared())
                and all(
                    each["time"] > latest and each["size"] == each["present"] == size
                    for each in self._ranks.values()
                )
                and all(map(processes.noted, self._ranks.values()))
            )

        self.poller.wait_for_poll()
        self.last_stable = self.wait_for(is_whole, f"{size} ranks to train")

    def _is_prepared(self) -> bool:
        return any(each["steps"] >= _FIRST_STEPS for each in self._ranks.values())

    def _judge(self, before: dict[int, Json], victims: set[int], count: int) -> None:
        status, earlier = self.last_stable, self._round
        self._round, incident = status["round"], status.get("incident", {})
        if self._round == earlier:
            self.results.count_outcome("recovered in place", self.name, count)
            after = self._progress(earlier)
            self.results.add_violations(self.name, *checks.of_survivors(before, after, victims))
            return
        reason = self.poller.fallbacks.get((self.uid, earlier), "")
        outcome = f"fell back: {checks.without_details(reason or incident.get('message', ''))}"
        self.results.count_outcome(outcome, self.name, count)
        survivors = [each for rank, each in self._progress(earlier).items() if rank not in victims]
        self.results.add_violations(
            self.name,
            *checks.of_fallback(reason, self.plan.shape.features, count),
            *checks.of_kept_work(survivors, self.notes("start", earlier + 1), reason),
        )

    def _progress(self, round_: int) -> dict[int, Json]:
        """Returns each rank's record of its last commit in the round."""
        found = {}
        for path in self.directory.glob(f"progress-{round_}-*"):
            with contextlib.suppress(ValueError):  # the rank has committed nothing yet
                found[int(path.name.rpartition("-")[2])] = json.loads(path.read_text())
        return found

    def _hurry_until(self, step: int) -> None:
        self._write("pace", {"until": step, "by": 4 if self.backend.on_cluster else 1})

    def _write(self, name: str, value: Json) -> None:
        (draft := self.directory / "draft").write_text(json.dumps(value))
        draft.rename(self.directory / name)

    def _manifest(self) -> Json:
        manifest, shape = super()._manifest(), self.plan.shape
        script = [str(INSIDE / "in_place_trainer.py"), str(self.saved), *self.arguments()]
        manifest["spec"]["monitor"]["inPlace"] = None
        manifest["spec"]["monitor"]["logFolder"] = str(self.directory)
        manifest["spec"]["roles"]["worker"] |= {
            "command": [sys.executable, *script],
            "processes": shape.processes,
            "spares": shape.spares,
        }
        return manifest
