"""The `Client` for a cluster. Its requests run in a thread, so that commands need no event loop."""

import asyncio
import atexit
import contextlib
import logging
import re
import signal
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeVar

from paceline.api import history, rules
from paceline.api.commands import Command, new_token
from paceline.client.base import SCALE_REQUEST, ExecRequest, Job, ReadLog, Update
from paceline.client.kubernetes import commands, queues, scale_requests
from paceline.client.kubernetes.connection import Connection
from paceline.client.kubernetes.logs import PodLogReader
from paceline.client.kubernetes.submit import Submission, submit
from paceline.client.kubernetes.view import NO_OPERATOR, is_observed, view_of
from paceline.client.logs import Record
from paceline.errors import InputError, NotFoundError, PacelineError
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import JOBS

T = TypeVar("T")
_CLOSING_SECONDS = 5
_CLOSED = "the connection to the cluster has been closed"

# The log messages that matter to a user also go to `warn`.
logging.getLogger("paceline.kube").addHandler(logging.NullHandler())


class ClusterClient:
    log_lag = 1.5  # a kubelet may look at a log only once a second

    def __init__(self, context: str, namespace: str | None, warn: Callable[[str], None]) -> None:
        if namespace and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace):
            raise InputError(
                f"-n: {namespace!r} is not allowed: "
                "use at most 63 lower-case letters, digits and inner hyphens"
            )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            api = asyncio.run_coroutine_threadsafe(Api.connect(context), self._loop).result()
        except BaseException:
            self._stop_loop()
            raise
        self._connection = Connection(api, context, warn)
        self.namespace = namespace or api.namespace
        atexit.register(self.close)

    def list_jobs(self, *, all_namespaces: bool = False, unfinished: bool = False) -> list[Job]:
        connection = self._connection
        stored = self._run(connection.api.list(JOBS, None if all_namespaces else self.namespace))
        is_empty = not (stored or all_namespaces)
        if is_empty and (problem := self._run(connection.namespace_problem(self.namespace))):
            connection.warn(problem)
        return _oldest_first([view_of(each) for each in stored])

    def get(self, name: str) -> Job:
        if stored := self._run(self._connection.find(self.namespace, name)):
            return view_of(stored)
        problem = self._run(self._connection.namespace_problem(self.namespace))
        raise NotFoundError(problem) if problem else rules.no_such_job(self.namespace, name)

    def record(self, job: Job, name: str) -> Json | None:
        return self._run(self._connection.record(job, name))

    def listings(self, *, all_namespaces: bool = False, brief: bool = False) -> Iterator[list[Job]]:
        # A plain request first, which fails at once where a watch would try again.
        yield self.list_jobs(all_namespaces=all_namespaces)
        yield from self._iterate(self._listings(None if all_namespaces else self.namespace))

    async def _listings(self, namespace: str | None) -> AsyncGenerator[list[Job], None]:
        views: dict[str, Job] = {}
        begun = False
        async with contextlib.aclosing(self._connection.changes(namespace, None)) as changes:
            async for _, change in changes:
                old, new = change or (None, None)
                if new:
                    views[new["metadata"]["uid"]] = view_of(new)
                elif old:
                    del views[old["metadata"]["uid"]]
                if bool(change) == begun:  # once the first list is whole, and at each change after
                    begun = True
                    yield _oldest_first(list(views.values()))

    def submit(
        self, jobs: list[Job], submission: Json, mode: rules.Mode, *, dry_run: bool = False
    ) -> list[Json]:
        request = rules.SubmitRequest(new_token(), jobs, Submission(**submission), mode, dry_run)
        return self._run(submit(self._connection, request, self.namespace))

    def send_command(self, job: Job, command: Command) -> Job:
        return view_of(self._run(commands.send(self._connection, job, command)))

    def delete(self, job: Job, *, force: bool = False) -> None:
        self._run(commands.delete(self._connection, job, force=force))

    def list_objects(
        self, kind: str, name: str | None = None, *, all_namespaces: bool = False
    ) -> list[Json]:
        namespace = None if all_namespaces else self.namespace
        if kind == SCALE_REQUEST:
            return self._run(scale_requests.views(self._connection, namespace, name))
        found = self._run(queues.views(self._connection, kind, namespace))
        return [each for each in found if name in (None, each["metadata"]["name"])]

    def delete_object(self, obj: Json) -> None:
        delete = scale_requests.delete if obj["kind"] == SCALE_REQUEST else queues.delete
        self._run(delete(self._connection, obj))

    def apply_scale_requests(
        self, requests: list[Job], mode: rules.Mode, *, dry_run: bool = False
    ) -> list[Json]:
        return self._run(
            scale_requests.apply(self._connection, requests, self.namespace, mode, dry_run=dry_run)
        )

    def apply_queue_objects(
        self, entries: list[Json], submission: Json, *, dry_run: bool
    ) -> list[Json]:
        others = submission.get("objects", [])
        return self._run(queues.apply(self._connection, entries, others, dry_run=dry_run))

    def queue_status(self, jobs: list[Job]) -> Json:
        return self._run(queues.status(self._connection, jobs))

    def watch(self, job: Job, stop: threading.Event | None = None) -> Iterator[Update]:
        return self._iterate(self._watch(job, stop))

    async def _watch(self, job: Job, stop: threading.Event | None) -> AsyncGenerator[Update, None]:
        namespace, name, uid = (job["metadata"][key] for key in ("namespace", "name", "uid"))
        told, observed_at, said = 0, self._loop.time(), False
        async with contextlib.aclosing(self._connection.changes(namespace, name)) as changes:
            async for cache, change in changes:
                if stop and stop.is_set():
                    return
                if change and (stored := change[1]) and stored["metadata"]["uid"] == uid:
                    job = view_of(stored)
                    incidents = await self._incidents(job, after=told)
                    told = max([told, *(each["number"] for each in incidents)])
                    yield {"job": job, "incidents": incidents, "deleted": False}
                if change:
                    continue
                if (stored := cache.get(uid)) is None:
                    yield {"job": job, "incidents": [], "deleted": True}
                    return
                if is_observed(stored) or cache.error:
                    observed_at, said = self._loop.time(), False
                elif self._loop.time() > observed_at + commands.OPERATOR_SECONDS and not said:
                    what = f"the latest change to {name}" if "status" in stored else name
                    self._connection.warn(f"no operator has seen {what}; {NO_OPERATOR}")
                    said = True

    async def _incidents(self, job: Job, after: int) -> list[Json]:
        """Reads the history only if the watch has missed an incident, as a status has just one."""
        recorded = []
        if sum(job["status"]["counts"].values()) > after + 1:
            # The user may have no right to read the record, or may have edited it.
            with contextlib.suppress(ApiError, ValueError):
                record = await self._connection.record(job, history.RECORD)
                recorded = history.History.load(record).dump()["incidents"]
        return incidents_since(job["status"], recorded, after)

    def log_reader(self, job: Job) -> ReadLog:
        reader = PodLogReader(self._connection, job)

        def read(last: bool) -> Iterator[Record]:
            return self._run(reader.read(last))

        # If the caller stops reading before the end, the streams must still be closed.
        weakref.finalize(read, self._soon, reader.abandon)
        return read

    def exec(self, request: ExecRequest) -> int:
        from paceline.client.kubernetes.exec import run_in_pod

        # Exit through an exception, so that the terminal's modes are restored.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        return self._run(run_in_pod(self._connection, request))

    def _soon(self, action: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # closed, which has ended all work
            self._loop.call_soon_threadsafe(action)

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            work.close()
            raise PacelineError(_CLOSED)
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except ApiError as error:
            raise self._connection.explain(error) from None
        except CancelledError:
            raise PacelineError(_CLOSED) from None

    def _iterate(self, source: AsyncGenerator[T, None]) -> Iterator[T]:
        async def step() -> T | None:
            return await anext(source, None)

        while (item := self._run(step())) is not None:
            yield item

    def close(self) -> None:
        """Closes the connection. Work that Ctrl-C has interrupted gets time to clean up."""

        async def close() -> None:
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=_CLOSING_SECONDS)
            await self._loop.shutdown_asyncgens()
            await self._connection.api.close()

        atexit.unregister(self.close)
        with contextlib.suppress(KeyboardInterrupt, PacelineError):
            self._run(close())
            self._stop_loop()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _oldest_first(jobs: list[Job]) -> list[Job]:
    fields = ("creationTimestamp", "namespace", "name")
    return sorted(jobs, key=lambda job: [job["metadata"][field] for field in fields])


def incidents_since(status: Json, recorded: list[Json], after: int) -> list[Json]:
    """Returns the incidents with a number above `after`, from the status and from the history."""
    counts = dict(status["counts"])
    number = sum(counts.values())
    if number <= after or "incident" not in status:
        return []
    earlier = [each for each in recorded if after < each["number"] < number]
    found = []
    for incident in reversed([*earlier, status["incident"] | {"number": number}]):
        found.append(incident | {"counts": dict(counts)})
        counts[incident["kind"] + "s"] -= 1
    return found[::-1]
