"""The `Client` protocol that every back end implements, and helpers for its jobs."""

import copy
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple, Protocol

from paceline.client.logs import Record
from paceline.errors import InputError, PacelineError
from paceline.json_types import Json

if TYPE_CHECKING:
    from paceline.api.commands import Command
    from paceline.api.rules import Mode

Job = Json  # as `paceline get -o json` prints it
Update = Json  # `job`, `deleted`, and the `incidents` since the previous update
# Returns the output since the previous call. Pass True on the last call, to release its resources.
ReadLog = Callable[[bool], Iterator[Record]]

JOB, SCALE_REQUEST = "PacelineJob", "ScaleRequest"  # the other kinds are queue objects
FINAL = ("Succeeded", "Failed")
NO_STATUS_YET = "WaitingForOperator"  # the reason of a job on a cluster that has no status yet


def backoff_limit(job: Job) -> int:
    """Returns how many failures are retried, or -1 for no limit."""
    default = job["status"].get("defaultBackoffLimit", 0)
    return int(job["spec"]["runPolicy"].get("backoffLimit", default))


def failures_so_far(job: Job, failures: int) -> str:
    limit = backoff_limit(job)
    return f"failure {failures}" + (f" of {limit} allowed" if limit >= failures else "")


def seconds_of(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


def replica_counts(job: Job) -> tuple[int, int]:
    """Returns the numbers of active and of desired replicas, in all roles together."""
    roles = job["status"]["roles"].values()
    return sum(role["active"] for role in roles), sum(role["desired"] for role in roles)


def current_progress(job: Job) -> Json:
    """Returns the job's progress if it belongs to a round that is running, or else nothing."""
    status, progress = job["status"], job["status"].get("progress", {})
    is_current = status["phase"] == "Running" and progress.get("round") == status["round"]
    return progress if is_current else {}


def is_over(job: Job) -> bool:
    """Returns whether the job has finished and has no replica left."""
    return job["status"]["phase"] in FINAL and not job["status"]["replicas"]


class ExecRequest(NamedTuple):
    """The arguments of `paceline exec`."""

    job: Job
    replica: str | None
    role: str | None
    command: Sequence[str]  # empty means a shell
    terminal: bool

    def choose(self, running: Collection[tuple[str, int]]) -> tuple[str, int]:
        """Returns the role and index of a replica: by default, that of the launcher or rank 0."""
        name, roles = self.job["metadata"]["name"], self.job["spec"]["roles"]
        if self.role and self.role not in roles:
            raise InputError(f"{name} has no role {self.role}; it has {', '.join(roles)}")
        if not running:
            phase = self.job["status"]["phase"]
            raise PacelineError(f"{name} is {phase}, and none of its replicas is running")
        order = ["launcher", "chief", "master", "worker", *roles]
        slots = sorted(running, key=lambda slot: (order.index(slot[0]), slot[1]))
        for role, index in slots:
            if self.role in (None, role) and self.replica in (None, f"{role}-{index}", str(index)):
                return role, index
        known = ", ".join(f"{role}-{index}" for role, index in slots)
        raise InputError(f"{name} has no running replica {self.replica or self.role}; try {known}")


class Client(Protocol):
    """A connection to the jobs of one back end. `targets.py` says how to add a back end.

    Any thread may call any method. A method that takes a job acts on the job with that uid, never
    on a later job of the same name. A wrong request raises InputError, and any other problem
    raises PacelineError.
    """

    namespace: str  # where names are looked up, and the default for new objects
    log_lag: float  # the seconds by which output may arrive later than the status

    def list_jobs(self, *, all_namespaces: bool = False, unfinished: bool = False) -> list[Job]:
        """Returns the jobs, oldest first. With `unfinished`, finished jobs may be left out."""

    def get(self, name: str) -> Job:
        """Returns the job with this name, or raises NotFoundError."""

    def record(self, job: Job, name: str) -> Json | None:
        """Returns a record of the job, such as "history", or None if it has not been written."""

    def listings(self, *, all_namespaces: bool = False, brief: bool = False) -> Iterator[list[Job]]:
        """Yields all jobs: at once, and again whenever they may have changed. It can skip states.

        With `brief`, a finished job may have only the fields that its row in `paceline get` shows.
        """

    def watch(self, job: Job, stop: threading.Event | None = None) -> Iterator[Update]:
        """Yields the job at once and after each change, until an update says that it is deleted.

        Each stored incident comes once, in order, with its `number` and the job's `counts` at that
        time. The watch survives a restart of the controller. It ends within a second after another
        thread sets `stop`.
        """

    def log_reader(self, job: Job) -> ReadLog:
        """Returns a reader of the output of all rounds, from the beginning and in time order."""

    def submit(
        self, jobs: list[Job], submission: Json, mode: "Mode", *, dry_run: bool = False
    ) -> list[Json]:
        """Creates, updates or replaces jobs. `submission` comes from this back end's `Target`.

        It checks all jobs before it changes any, and a FieldError has the position of its job.
        Returns each job's `result`, `job` and `warnings`, and in a dry run its `replicas`.
        """

    def send_command(self, job: Job, command: "Command") -> Job:
        """Stores the effect of the command, and returns the job without waiting for its ranks.

        Except after Cancel, the controller has seen the command, so that a wait which follows
        does not see a stale phase. If no controller answers in time, there is a warning. For
        Delete, call `delete`, which also removes the job.
        """

    def delete(self, job: Job, *, force: bool = False) -> None:
        """Deletes the job, and returns when its replicas are gone. A missing job is no error.

        With `force`, the ranks get no grace period.
        """

    def exec(self, request: ExecRequest) -> int:
        """Runs a command in a replica, with our standard streams, and returns its exit code.

        It installs signal handlers, so only the main thread may call it.
        """

    def list_objects(
        self, kind: str, name: str | None = None, *, all_namespaces: bool = False
    ) -> list[Json]:
        """Returns the scale requests or the queue objects of a kind, in the native format.

        Scale requests come oldest first.
        """

    def delete_object(self, obj: Json) -> None:
        """Deletes an object that `list_objects` has returned. A missing object is no error."""

    def apply_scale_requests(
        self, requests: list[Json], mode: "Mode", *, dry_run: bool = False
    ) -> list[Json]:
        """Creates or replaces scale requests. Returns each `result`, `request` and `warnings`."""

    def apply_queue_objects(
        self, entries: list[Json], submission: Json, *, dry_run: bool
    ) -> list[Json]:
        """Creates or updates queue objects. It checks all of them before it changes any.

        An entry has the object as `native` and as `written`. Returns each `result` and `object`.
        """

    def queue_status(self, jobs: list[Job]) -> Json:
        """Returns the scheduler's view of its `queues`, and of these unfinished `jobs` by uid."""

    def close(self) -> None:
        """Releases the connection. Jobs keep running."""


def in_namespace(client: Client, namespace: str) -> Client:
    """Returns a client for another namespace that shares the connection."""
    other = copy.copy(client)
    other.namespace = namespace
    return other
