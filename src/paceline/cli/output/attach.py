"""Shows a job for `run`: its output, a line for each incident, and a summary."""

import os
import signal
import sys
import threading
import time

from paceline.cli.output.printer import Printer
from paceline.cli.output.terminal import duration, plain, silence, warn
from paceline.client.base import (
    FINAL,
    NO_STATUS_YET,
    Client,
    Job,
    failures_so_far,
    is_over,
    seconds_of,
)
from paceline.client.standalone.stdin import StdinForwarder
from paceline.client.watcher import POLL_SECONDS, Watcher
from paceline.errors import NotFoundError, PacelineError
from paceline.json_types import Json

# A wait shorter than this is not worth a line.
_NOTABLE_SECONDS = 2.0
_NOTABLE_AFTER_THE_END_SECONDS = 10.0


class Interruptions:
    """Handles Ctrl-C: the first stops the job, the second kills it, the third stops waiting.

    Until `set_job` is called, it only records the first two signals.
    """

    def __init__(self, client: Client, *other_signals: int) -> None:
        self.signals: list[int] = []
        self._client = client
        self._job: Job | None = None
        for number in (signal.SIGINT, signal.SIGTERM, *other_signals):
            signal.signal(number, self._handle)

    def set_job(self, job: Job) -> None:
        self._job = job
        if self.signals:
            self._cancel()

    def _handle(self, number: int, _: object) -> None:
        self.signals.append(number)
        if len(self.signals) > 2:  # a cluster or its operator may be out of reach
            os.write(2, b"paceline: not waiting any longer; the job may still be running\n")
            os._exit(128 + number)
        # From a thread, because the main thread may be stuck writing to a pipe that nobody reads.
        threading.Thread(target=self._cancel, daemon=True).start()

    def _cancel(self) -> None:
        from paceline.api.commands import Cancel  # most runs never need it

        try:
            if self._job:
                self._client.send_command(self._job, Cancel(force=len(self.signals) > 1))
        except NotFoundError:
            pass  # the watch also notices that, and reports it
        except PacelineError as error:
            warn(f"cannot stop the job: {error}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class Attachment:
    def __init__(
        self, client: Client, job: Job, stdin: StdinForwarder | None, stops: Interruptions
    ) -> None:
        self._client = client
        self._watcher = Watcher(client, job)
        self._read = client.log_reader(job)
        self._lag, self._due = client.log_lag, 0.0
        self._printer = Printer(sys.stdout.buffer, sys.stderr.buffer)
        self._stdin, self._stops = stdin, stops
        self._name = job["metadata"]["name"]
        self._wait, self._waiting_since, self._said = "", 0.0, ""
        self._warned: set[tuple[str, int]] = set()

    def follow(self) -> int:
        """Returns the exit code of `run`."""
        try:
            return self._follow()
        except OSError as error:
            if not self._stops.signals:
                raise PacelineError(
                    f"cannot write the output ({error.strerror}); {self._name} is left running"
                ) from None
        # The same Ctrl-C has ended whatever read our output, but the job must still be stopped.
        silence(1, 2)
        return self._follow()

    def _follow(self) -> int:
        watcher = self._watcher
        while True:
            while not is_over(watcher.job) and watcher.advance(0):
                pass
            last = watcher.deleted or is_over(watcher.job)
            self._print_output(last)
            if not watcher.incidents:
                self._explain_fallback(watcher.job["status"].get("incident", {}))
            self._warn_of_lost_training()
            if last:
                self._printer.end_all()
                return self._summarise()
            if self._stdin and watcher.job["status"].get("group", {}).get("running"):
                self._stdin.start()
            self._explain_wait()
            self._printer.show_unended()
            watcher.advance(POLL_SECONDS)

    def _print_output(self, last: bool) -> None:
        incidents = self._watcher.incidents
        if self._stdin and self._stdin.typed_line.is_set():
            self._stdin.typed_line.clear()
            self._printer.typed_line()
        for record in self._read(last):
            while incidents and seconds_of(incidents[0]["time"]) <= record.time:
                self._announce(incidents.pop(0))
            self._printer.add(record)
        # An incident's line belongs after the output that led to it.
        if not incidents:
            self._due = time.monotonic() + self._lag
        while incidents and (last or time.monotonic() >= self._due):
            self._announce(incidents.pop(0))

    def _announce(self, incident: Json) -> None:
        job, text = self._watcher.job, plain(incident["message"])
        status = job["status"]
        fatal = status["phase"] in FINAL and status["message"].startswith(incident["message"])
        if fatal and incident["counts"] == status["counts"]:
            return  # the summary is its line
        if incident.get("inPlace"):
            text += "; the other ranks keep running"
        elif incident["kind"] == "failure":
            text += "; restarting"
        if incident["kind"] == "failure":
            text += f" ({failures_so_far(job, incident['counts']['failures'])})"
        self._printer.end_all()
        self._printer.say(f"round {incident['round']}: {text}" if incident["round"] else text)
        self._explain_fallback(incident)

    def _explain_fallback(self, incident: Json) -> None:
        """An incident that has been announced gets a fallback if its recovery in place fails."""
        key = "fallback", incident.get("round", 0)
        if (why := incident.get("fallback")) and key not in self._warned:
            self._warned.add(key)
            if not incident["message"].endswith(why):
                self._printer.end_all()
                self._printer.say(f"round {key[1]} could not continue in place: {plain(why)}")

    def _warn_of_lost_training(self) -> None:
        """Says once in a round that it has started over, or that its values are not finite."""
        progress = self._watcher.job["status"].get("progress", {})
        # The line of the incident that led to it comes first.
        for field in () if self._watcher.incidents else ("startedOver", "notFinite"):
            problem = progress.get(field) or {}
            key = field, problem.get("round", progress.get("round"))
            if problem and key not in self._warned:
                self._warned.add(key)
                self._printer.end_all()
                self._printer.say(f"warning: {plain(problem['message'])}")

    def _explain_wait(self) -> None:
        status = self._watcher.job["status"]
        wait = "" if status["reason"] in ("Running", "Finishing") else plain(status["message"])
        if self._stops.signals:
            wait = "stopping the job; Ctrl-C again ends the grace period"
        elif status["phase"] in FINAL:
            wait = "the job has ended; waiting for its replicas to exit"
        elif status["reason"] == NO_STATUS_YET:
            wait = ""  # this is usually brief, and the client warns if it lasts
        elif status["phase"] in ("Queued", "Suspended"):
            wait = f"{self._name} is {status['phase']}: {wait}"
        if wait != self._wait:
            self._wait, self._waiting_since = wait, time.monotonic()
        urgent = self._stops.signals or status["phase"] in ("Queued", "Suspended")
        notable = _NOTABLE_AFTER_THE_END_SECONDS if status["phase"] in FINAL else _NOTABLE_SECONDS
        if wait != self._said and (urgent or time.monotonic() > self._waiting_since + notable):
            self._said = wait
            if wait:
                self._printer.say(wait)

    def _summarise(self) -> int:
        job = self._watcher.job
        status = job["status"]
        ended = seconds_of(status["completionTime"]) if "completionTime" in status else time.time()
        took = duration(ended - seconds_of(job["metadata"]["creationTimestamp"]))
        counts = [_count(n, kind.removesuffix("s")) for kind, n in status["counts"].items() if n]
        history = ", ".join([_count(status["round"], "round"), *counts])
        outcome = {"Cancelled": "was stopped", "Deleted": "was deleted"}.get(status["reason"])
        if outcome is None and status["phase"] not in FINAL:
            outcome = "was deleted"
        line = f"{self._name} {outcome or status['phase'].lower()} after {took} ({history})"
        failed = status["phase"] == "Failed" and not outcome
        adds_message = failed or (not outcome and ", but " in status["message"])
        self._printer.say(f"{line}: {plain(status['message'])}" if adds_message else line)
        if failed:
            from paceline.cli.commands.why import why_lines  # most runs never need it
            from paceline.client.why import explain

            for line in why_lines(job, explain(self._client, job)):
                self._printer.say(line)
        self._printer.end_all()
        if self._stops.signals and status["reason"] == "Cancelled":
            return 128 + self._stops.signals[0]
        return int(status.get("exitCode", 1))
