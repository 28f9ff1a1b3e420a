"""Follows a job over time: reads its output, or waits for a phase."""

import contextlib
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import get_args

from paceline.client.base import FINAL, Client, Job, is_over
from paceline.client.logs import LineJoiner, Record
from paceline.client.results import JobFailedError, LogLine, Phase, job_of
from paceline.client.watcher import POLL_SECONDS, Watcher
from paceline.errors import InputError, NotFoundError, WaitTimeoutError

PHASES: tuple[str, ...] = get_args(Phase)
_STOPPED = (*FINAL, "Suspended")
_LONGEST_SECONDS = 10**9


def deadline_after(timeout: float | None) -> float:
    if timeout is not None and not timeout >= 0:
        raise InputError(f"a timeout is a number of seconds, at least 0, not {timeout}")
    seconds = _LONGEST_SECONDS if timeout is None else min(timeout, _LONGEST_SECONDS)
    return time.monotonic() + seconds


def wait_for(client: Client, job: Job, phase: str, deadline: float) -> Job:
    name = job["metadata"]["name"]
    with contextlib.closing(Watcher(client, job)) as watcher:
        while True:
            status = watcher.job["status"]
            now = " ".join([f"{status['phase']}:", *status["message"].splitlines()])
            # The caller wants the job's GPUs and files, so no process may be left.
            is_stopping = status["phase"] in _STOPPED and status["replicas"]
            if status["phase"] == phase and not is_stopping:
                return watcher.job
            if watcher.deleted or (status["reason"] == "Deleted" and not is_stopping):
                raise JobFailedError(f"{name} was deleted", job_of(watcher.job, deleted=True))
            if status["phase"] in FINAL and not is_stopping:
                raise JobFailedError(f"{name} {now}", job_of(watcher.job))
            if not watcher.advance(max(deadline - time.monotonic(), 0)):
                raise WaitTimeoutError(f"timed out; {name} is {now}")


def same_job(client: Client, job: Job) -> Job:
    """Reads the job again. Raises NotFoundError if another job has taken its name."""
    name = job["metadata"]["name"]
    if (found := client.get(name))["metadata"]["uid"] != job["metadata"]["uid"]:
        raise NotFoundError(f"the job {name!r} was deleted, and another job has its name now")
    return found


class Output:
    """The output of one job, or of some of its ranks and rounds."""

    def __init__(
        self,
        client: Client,
        job: Job,
        *,
        follow: bool,
        role: str | None,
        rank: int | None,
        round_: int | None,
    ) -> None:
        if role and role not in (roles := job["spec"]["roles"]):
            name = job["metadata"]["name"]
            raise InputError(f"{name} has no role {role}; it has {', '.join(roles)}")
        self.ended = False
        self._role, self._rank, self._round = role, rank, round_
        self._read = client.log_reader(job)
        self._watcher = Watcher(client, job) if follow else None

    def read(self) -> Iterator[Record]:
        """Returns the output since the previous call. Call it until `ended` is true."""
        watcher = self._watcher
        while watcher and watcher.advance(0):
            pass
        self.ended = watcher is None or watcher.deleted or is_over(watcher.job)
        return filter(self._is_wanted, self._read(self.ended))

    def lines(self) -> Iterator[LogLine]:
        joiner = LineJoiner()
        with contextlib.closing(self):
            while not self.ended:
                for record in self.read():
                    yield from map(_line, joiner.add(record))
                time.sleep(0 if self.ended else POLL_SECONDS)
        yield from map(_line, joiner.end_all())

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _is_wanted(self, record: Record) -> bool:
        of_rank = self._rank is None or record.source == str(self._rank)
        of_role = self._role in (None, record.role)
        return of_rank and of_role and self._round in (None, record.round)


def _line(record: Record) -> LogLine:
    return LogLine(
        text=record.text.strip(b"\r").decode(errors="replace"),
        rank=int(record.source) if record.source.isdecimal() else None,
        role=record.role,
        replica=record.replica,
        round=record.round,
        time=datetime.fromtimestamp(record.time, UTC),
    )
