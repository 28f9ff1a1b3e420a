"""Lets a job train, injects a fault, and follows the job until it trains again."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from paceline.api.commands import InjectFault, Resume, Scale, Suspend
from paceline.client.base import seconds_of
from paceline.client.drill.job import DrillJob, TrialAborted
from paceline.client.drill.states import BATCHES
from paceline.client.drill.trials import Trial, judge, judge_in_round, with_results
from paceline.json_types import Json

TRAIN_SECONDS = 10.0
_SHARE = 1 / 6  # of a script's steps, at most, before each fault
_LEAST_REPORTS = 3
_RETRY_FACTOR = 3  # so many times as long, for a script that may not have saved yet
_LEAST_HANG_SECONDS, _HANG_REPORTS = 3, 3
_LAG_SECONDS = 2  # of a step, on its way to the controller
_ALLOWED_FAILURES = 1  # failures of its own, as it starts again
_RESULT_SECONDS = 3  # at most, for the last round to show enough steps


class Drill:
    def __init__(self, drill_job: DrillJob, train_seconds: float | None, timeout: float) -> None:
        self.frozen = False  # a rank may be, so that it would sit out any grace period
        self._job, self._train_seconds, self._timeout = drill_job, train_seconds, timeout
        self._origin: Json = {}
        self._since = 0, 0.0  # the step and the time at which training last got going
        # Each is told how to see that it has struck, and may settle its trial by itself.
        self._injectors: dict[str, Callable[[Callable[[], bool]], Trial | None]] = {
            "kill": self._kill,
            "freeze": self._freeze,
            "preempt": self._preempt,
            "resize": self._resize,
        }

    def run(self, faults: Sequence[str]) -> list[Trial]:
        drill_job, trials = self._job, list(self._try_each(faults))

        def has_shown_enough() -> bool:
            seen = drill_job.results.steps_in(drill_job.status["round"])
            return seen is None or seen >= BATCHES

        if trials[-1].outcome == "resumed":
            with contextlib.suppress(TrialAborted):
                drill_job.wait(has_shown_enough, _RESULT_SECONDS, "")
        time.sleep(drill_job.client.log_lag)
        drill_job.read_output(last=True)
        return [
            with_results(trial, drill_job.results.compare(trial.round))
            if trial.round and trial.outcome == "resumed"
            else trial
            for trial in trials
        ]

    def _try_each(self, faults: Sequence[str]) -> Iterator[Trial]:
        unsure = self._train_seconds is None  # whether the script has had the time to save
        aborted = False
        for fault in faults:
            if aborted:
                yield Trial(fault, "unknown", "not tried")
                continue
            try:
                trial = self._try(fault)
            except TrialAborted as error:
                trial, aborted = Trial(fault, error.outcome, str(error)), True
            if unsure and trial.outcome == "started-over":
                self._job.say("it began again; trying once more, in case it had not saved yet")
                try:
                    trial = self._try(fault, _RETRY_FACTOR)
                except TrialAborted as error:
                    failed = error.outcome == "failed"
                    trial, aborted = Trial(fault, "failed", str(error)) if failed else trial, True
            unsure = unsure and trial.outcome in ("skipped", "went-on")
            yield trial

    def _try(self, fault: str, factor: int = 1) -> Trial:
        drill_job = self._job
        if fault == "resize" and not self._resizing():
            why = "its size is fixed; give a range with --nnodes MIN:MAX, or maxReplicas"
            return Trial(fault, "skipped", why)
        self._train(factor)
        before, incidents, at = drill_job.progress, drill_job.incidents, time.time()
        failures = drill_job.status["counts"]["failures"] + (fault in ("kill", "freeze"))
        drill_job.say(f"{fault}, at about step {before['step']}")
        if trial := self._injectors[fault](lambda: drill_job.incidents > incidents):
            return trial
        before = drill_job.rounds[before["round"]]
        self._recover(before, failures)
        after = drill_job.progress
        if after["round"] == before["round"]:
            self._since = after["step"], seconds_of(after["time"])
            has_peers = drill_job.status["roles"][next(iter(drill_job.roles))]["desired"] > 1
            return judge_in_round(fault, self._origin, before, after, has_peers=has_peers)
        self._since = after["firstStep"], seconds_of(after["firstTime"])
        trial = judge(fault, at, self._origin, drill_job.rounds[before["round"]], after)
        return replace(trial, message=trial.message + self._caveat(fault), round=after["round"])

    def _train(self, factor: int) -> None:
        drill_job, timeout = self._job, self._timeout
        failures = drill_job.status["counts"]["failures"]

        def advances() -> None:
            step = drill_job.progress.get("step")
            self._wait(lambda: drill_job.progress.get("step") not in (None, step), failures)

        if not self._origin:
            try:
                self._wait(lambda: drill_job.progress, failures)
            except TrialAborted as error:
                if drill_job.status["counts"]["failures"] or not drill_job.status["round"]:
                    raise
                ended = drill_job.status["phase"] == "Succeeded"
                when = "before it ended" if ended else f"in {timeout:g} seconds"
                raise TrialAborted(f"no step was seen in its output {when}") from error
        while not self._has_trained(factor):
            advances()

    def _has_trained(self, factor: int) -> bool:
        progress = self._job.progress
        if not progress or self._job.status["phase"] != "Running":
            return False
        if progress["round"] <= self._origin.get("round", math.inf):
            # Its first count may turn out to have been that of some preparation.
            if progress["firstTime"] != self._origin.get("firstTime"):
                self._since = progress["firstStep"], seconds_of(progress["firstTime"])
            self._origin = progress
        steps = progress["step"] - self._since[0]
        seconds = seconds_of(progress["time"]) - self._since[1]
        if steps < _LEAST_REPORTS * progress.get("stride", 1):
            return False
        if self._train_seconds is not None:
            return seconds >= self._train_seconds
        share = steps / progress.get("total", math.inf)
        return bool(max(seconds / TRAIN_SECONDS, share / _SHARE) >= factor)

    def _wait(self, condition: Callable[[], object], failures: int, lack: str = "no step") -> None:
        """Waits for the condition. Raises TrialAborted after more than `failures` failures."""
        drill_job = self._job

        def has_failed() -> bool:
            return bool(drill_job.status["counts"]["failures"] > failures)

        drill_job.wait(lambda: has_failed() or condition(), self._timeout, f"{lack} was seen")
        if has_failed():
            raise TrialAborted(f"it failed by itself: {drill_job.status['incident']['message']}")

    def _recover(self, before: Json, failures: int) -> None:
        """Waits for two steps, because the first may only report where the script starts."""
        drill_job = self._job
        since = seconds_of(drill_job.status["incident"]["time"])

        def trains() -> bool:
            progress, phase = drill_job.progress, drill_job.status["phase"]
            if progress and progress["round"] == before["round"]:
                return phase == "Running" and seconds_of(progress["time"]) > since + _LAG_SECONDS
            return bool(
                progress and (progress["step"] > progress["firstStep"] or phase == "Succeeded")
            )

        try:
            self._wait(trains, failures + _ALLOWED_FAILURES, "no further step")
        except TrialAborted as error:
            # Only a script that got to run again can be blamed for making no step.
            status = drill_job.status
            failed = status["phase"] == "Failed" or status["counts"]["failures"] > failures
            silent = status["phase"] == "Running" and not drill_job.progress
            raise TrialAborted(str(error), "failed" if failed or silent else "unknown") from None

    def _kill(self, has_effect: Callable[[], bool]) -> None:
        self._signal("KILL")
        self._await_effect(has_effect)

    def _freeze(self, has_effect: Callable[[], bool]) -> Trial | None:
        drill_job, before, seconds = self._job, self._job.progress, self._hang_seconds()
        times: list[float] = []  # of the steps that have been heard of since

        def continues() -> bool:
            if drill_job.progress and drill_job.progress["time"] != before["time"]:
                times.append(seconds_of(drill_job.progress["time"]))
            return bool(times) and times[-1] > times[0] + seconds + _LAG_SECONDS

        self.frozen = True
        self._signal("STOP")
        with drill_job.hang_timeout(seconds):
            self._await_effect(lambda: has_effect() or continues(), seconds)
        if not has_effect():
            self._signal("CONT")
        self.frozen = False
        if has_effect():
            return None
        why = (
            "the other ranks continued without the frozen rank, so no hang timeout would notice it"
        )
        return Trial("freeze", "went-on", why, None, 0, before["step"], drill_job.progress["step"])

    def _preempt(self, has_effect: Callable[[], bool]) -> None:
        drill_job = self._job
        grace = drill_job.job["spec"]["runPolicy"].get("gracePeriodSeconds", 0)
        drill_job.send_command(Suspend())
        self._await_effect(lambda: has_effect() and not drill_job.status["replicas"], grace)
        drill_job.send_command(Resume())

    def _resize(self, has_effect: Callable[[], bool]) -> Trial | None:
        role, size, other = self._resizing()[0]
        job = self._job.send_command(Scale(other, role))
        if shortfall := job["status"]["grant"].get("shortfall"):
            self._job.send_command(Scale(size, role))
            return Trial(
                "resize", "skipped", f"there is no capacity for {other} replicas: {shortfall}"
            )
        self._await_effect(has_effect, job["spec"]["runPolicy"].get("gracePeriodSeconds", 0))
        return None

    def _await_effect(self, condition: Callable[[], object], delay: float = 0) -> None:
        self._job.wait(condition, self._timeout + delay, "the fault had no effect")

    def _signal(self, name: str) -> None:
        self._job.send_command(InjectFault(next(iter(self._job.roles)), name))

    def _resizing(self) -> list[tuple[str, int, int]]:
        """Returns each elastic role with its size and another size, smaller if possible."""
        found = []
        for name, role in self._job.roles.items():
            written: int = role.get("replicas", 1)
            least, most = (role.get(end) or written for end in ("minReplicas", "maxReplicas"))
            size = self._job.status["roles"].get(name, {}).get("desired", written)
            found += [(name, size, size - 1 if size > least else size + 1)] * (least < most)
        return found

    def _hang_seconds(self) -> int:
        progress = self._job.progress
        gap = progress.get("stride", 1) / progress.get("rate", math.inf)
        return max(math.ceil(_HANG_REPORTS * gap), _LEAST_HANG_SECONDS)

    def _caveat(self, fault: str) -> str:
        if fault != "freeze":
            return ""
        own = self._job.own_hang_timeout
        return f"; your job would wait {own}s first" if own else "; your job needs a hang timeout"
