"""Prepares the job of a drill, and waits for conditions on it."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator

from paceline.api.commands import Command
from paceline.client.base import FINAL, Client, Job
from paceline.client.drill.collector import Collector
from paceline.client.drill.trials import Outcome
from paceline.client.watcher import Watcher
from paceline.errors import PacelineError
from paceline.json_types import Json

_POLL_SECONDS, _ENDING_SECONDS = 0.1, 2.0
_NAME_CHARACTERS = 50
_LIMITS = ("maxJobRestarts", "maxSameError", "maxFailureRate")


class Interrupted(Exception):
    """A signal has interrupted the drill."""


class TrialAborted(Exception):
    """The expected event did not come. The text says what happened instead."""

    def __init__(self, why: str, outcome: Outcome = "unknown") -> None:
        super().__init__(why)
        self.outcome = outcome


def drill_manifest(job: Job, name: str | None, pattern: str | None) -> Job:
    """Returns the job with a unique name, and with unlimited retries unless it forbids retries."""
    metadata, spec = dict(job["metadata"]), job["spec"]
    stem = metadata.pop("generateName", "") or metadata["name"]
    metadata["name"] = name or f"{stem[:_NAME_CHARACTERS].rstrip('-')}-drill-{os.urandom(3).hex()}"
    policy = spec.get("runPolicy", {}) | {"suspend": False}
    policy |= {"backoffLimit": -1} if policy.get("backoffLimit") != 0 else {}
    policy.pop("ttlSecondsAfterFinished", None)
    monitor = {k: v for k, v in spec.get("monitor", {}).items() if not (k in _LIMITS and v)}
    monitor |= {"progressPattern": pattern} if pattern else {}
    # Recovery in place can always fall back to a restart, so a drill must try the restart.
    monitor["inPlace"] = False
    roles = {
        name: role | {"env": role.get("env", {}) | {"PACELINE_DRILL": "1"}}
        for name, role in spec["roles"].items()
    }
    spec = spec | {"roles": roles, "runPolicy": policy, "monitor": monitor, "autoscale": False}
    return job | {"metadata": metadata, "spec": spec}


class DrillJob:
    def __init__(
        self,
        client: Client,
        job: Job,
        amend: Callable[[Json], object],
        say: Callable[[str], None],
        is_interrupted: Callable[[], bool],
    ) -> None:
        """`amend` applies the job again, with these fields of `spec.monitor`."""
        self.client, self.amend, self.say = client, amend, say
        self.rounds: dict[int, Json] = {}  # the last progress of each
        self.own_hang_timeout = job["spec"].get("monitor", {}).get("hangTimeoutSeconds")
        self._watcher, self._is_interrupted = Watcher(client, job), is_interrupted
        self._said = ""
        self.results = Collector(job["spec"].get("monitor", {}).get("progressPattern"))
        self._read_log = client.log_reader(job)

    @property
    def job(self) -> Job:
        return self._watcher.job

    @property
    def status(self) -> Json:
        return dict(self.job["status"])

    @property
    def progress(self) -> Json:
        """Of the present round; empty before its first step."""
        return self.rounds.get(self.status["round"], {})

    @property
    def roles(self) -> dict[str, Json]:
        """Those that train, with the workers first."""
        roles = self.job["spec"]["roles"]
        names = sorted(roles, key=lambda name: name != "worker")
        return {name: roles[name] for name in names if not roles[name].get("helper")}

    @property
    def incidents(self) -> int:
        return int(sum(self.status["counts"].values()))

    def send_command(self, command: Command) -> Job:
        try:
            return self.client.send_command(self.job, command)
        except PacelineError:
            # If that is because the job has just ended, this says so.
            settled = time.monotonic() + _ENDING_SECONDS
            self.wait(lambda: time.monotonic() > settled, math.inf, "")
            raise

    def wait(self, condition: Callable[[], object], timeout: float, lack: str) -> None:
        """Waits for the condition, or raises TrialAborted. Time in a queue does not count."""
        deadline = time.monotonic() + timeout
        while not condition():
            status = self.status
            if self._is_interrupted():
                raise Interrupted
            if self._watcher.deleted:
                raise TrialAborted("the job was deleted")
            if status["phase"] in FINAL:
                failed = f"the job failed: {status['message']}"
                raise TrialAborted(
                    failed if status["phase"] == "Failed" else "the script ended too soon"
                )
            if status["phase"] == "Queued":
                deadline = time.monotonic() + timeout
                self._say_once(status["message"] and f"the job is Queued: {status['message']}")
            if time.monotonic() > deadline:
                doing = "" if status["reason"] == "Running" else f" ({status['message']})"
                raise TrialAborted(f"{lack} in {timeout:g} seconds{doing}")
            if self._watcher.advance(_POLL_SECONDS) and (news := self.status.get("progress")):
                self.rounds[news["round"]] = news
                self.results.note(news)
            self.read_output()

    def read_output(self, *, last: bool = False) -> None:
        """Reads new output. Call it often, because logs rotate and are deleted with pods."""
        self.results.read(self._read_log(last))

    @contextlib.contextmanager
    def hang_timeout(self, seconds: int) -> Iterator[None]:
        """Sets a hang timeout only inside the block, as the script's own pauses may be longer."""
        self.amend({"hangTimeoutSeconds": seconds})
        try:
            yield
        finally:
            if self.status["phase"] not in FINAL and not self._watcher.deleted:
                self.amend({})

    def _say_once(self, text: str) -> None:
        if text and text != self._said:
            self._said = text
            self.say(text)
