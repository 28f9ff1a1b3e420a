"""The calls that the commands are made of. Jobs are the plain dicts that `get -o json` prints."""

import copy
import threading
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, Protocol

from paceline.client.logs import Record

Job = dict[str, Any]
Update = dict[str, Any]  # `job`, `deleted`, and the `incidents` since the update before
# Gives the output since the call before. Its argument says that no call will follow.
ReadLog = Callable[[bool], Iterator[Record]]

FINAL = ("Succeeded", "Failed")
UNSEEN = "WaitingForOperator"  # the reason of a job on a cluster that has no status yet


def backoff_limit(job: Job) -> int:
    """How many failures the job is forgiven; -1 for all."""
    default = job["status"].get("defaultBackoffLimit", 0)
    return int(job["spec"]["runPolicy"].get("backoffLimit", default))


def failures_so_far(job: Job, failures: int) -> str:
    limit = backoff_limit(job)
    return f"failure {failures}" + (f" of {limit} allowed" if limit >= failures else "")


def seconds_of(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def is_over(job: Job) -> bool:
    """Finished, with no process left."""
    return job["status"]["phase"] in FINAL and not job["status"]["replicas"]


class Client(Protocol):
    """The jobs of this machine, or of one cluster. Any thread may call it."""

    namespace: str
    log_lag: float  # the seconds by which output may trail the status

    def items(self, *, all_namespaces: bool = False, unfinished: bool = False) -> list[Job]:
        """With `unfinished`, finished jobs may be left out."""

    def get(self, name: str) -> Job: ...

    def record(self, job: Job, name: str) -> dict[str, Any] | None:
        """One of the documents that the controller keeps for it, if it has been written."""

    def listings(
        self, name: str | None, *, all_namespaces: bool = False, brief: bool = False
    ) -> Iterator[list[Job]]:
        """The one job or all of them: now, and again whenever they may have changed.

        With `brief`, a finished job may have only what its row in `get` shows.
        """

    def submit(
        self, jobs: list[Job], submission: dict[str, Any], mode: str, *, dry_run: bool = False
    ) -> list[dict[str, Any]]:
        """Each job's `result`, `job` and `warnings`, and in a dry run its `replicas`."""

    def steer(self, job: Job, verb: str, **details: Any) -> Job: ...

    def delete(self, job: Job, *, force: bool = False) -> None:
        """Returns when nothing of it is left."""

    def scale_requests(self, name: str | None, *, all_namespaces: bool = False) -> list[Job]:
        """Those of that name, or all; oldest first, native, and as plain dicts like jobs."""

    def file(
        self, requests: list[Job], mode: str, *, dry_run: bool = False
    ) -> list[dict[str, Any]]:
        """Each scale request's `result`, `request` and `warnings`."""

    def withdraw(self, request: Job) -> None: ...

    def share(self, entries: list[Job], submission: Job, *, dry_run: bool) -> list[dict[str, Any]]:
        """Applies queues and their like, each `native` and as `written`: `result` and `object`."""

    def sharing(self, kind: str, *, all_namespaces: bool = False) -> list[Job]: ...

    def unshare(self, obj: Job) -> None: ...

    def board(self, jobs: list[Job]) -> dict[str, Any]:
        """The scheduler's view of its queues and of these unfinished jobs. See `client.queues`."""

    def watch(self, job: Job, stop: threading.Event | None = None) -> Iterator[Update]:
        """One update for each change until it is deleted, across changes of controller.

        With `stop`, another thread can end it; that takes up to a second.
        """

    def log_reader(self, job: Job) -> ReadLog: ...

    def close(self) -> None: ...


def in_namespace(client: Client, namespace: str) -> Client:
    """It shares the connection."""
    other = copy.copy(client)
    other.namespace = namespace
    return other
