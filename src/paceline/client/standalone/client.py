"""The `Client` for jobs of the standalone controller."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from paceline.client.base import SCALE_REQUEST, ExecRequest, Job, ReadLog, Update
from paceline.client.logs import LogReader
from paceline.client.standalone.transport import Transport
from paceline.errors import NotFoundError
from paceline.home import Home
from paceline.json_types import Json

if TYPE_CHECKING:
    from paceline.api.commands import Command
    from paceline.api.rules import Mode

_LISTING_SECONDS = 0.25


class LocalClient:
    log_lag = 0.0

    def __init__(self, namespace: str | None = None) -> None:
        self.home = Home()
        self.transport = Transport(self.home)
        self.namespace = namespace or "default"

    def list_jobs(self, *, all_namespaces: bool = False, unfinished: bool = False) -> list[Job]:
        namespace = None if all_namespaces else self.namespace
        return self._items("list", namespace=namespace, unfinished=unfinished)

    def get(self, name: str) -> Job:
        return self.transport.call("get", namespace=self.namespace, name=name)

    def record(self, job: Job, name: str) -> Json | None:
        found = self.transport.call("record", **_address(job), record=name)["record"]
        return None if found is None else dict(found)

    def listings(self, *, all_namespaces: bool = False, brief: bool = False) -> Iterator[list[Job]]:
        namespace = None if all_namespaces else self.namespace
        jobs: dict[str, Job] = {}
        mark: list[Any] = []  # so that the controller sends only the jobs that have changed
        while True:
            reply = self.transport.call("list", namespace=namespace, since=mark, brief=brief)
            changed = {job["metadata"]["uid"]: job for job in reply["items"]}
            mark, uids = reply["mark"], reply["uids"]
            jobs = {uid: changed.get(uid) or jobs[uid] for uid in (jobs if uids is None else uids)}
            yield list(jobs.values())
            time.sleep(_LISTING_SECONDS)

    def submit(
        self, jobs: list[Job], submission: Json, mode: "Mode", *, dry_run: bool = False
    ) -> list[Json]:
        return self._items(
            "submit", id=_token(), jobs=jobs, submission=submission, mode=mode, dry_run=dry_run
        )

    def send_command(self, job: Job, command: "Command") -> Job:
        kind, fields = type(command).__name__, vars(command)
        return self.transport.call("command", **_address(job), kind=kind, fields=fields)

    def exec(self, request: ExecRequest) -> int:
        from paceline.client.standalone.exec import run_in_replica  # slow to import

        return run_in_replica(self.home, request)

    def delete(self, job: Job, *, force: bool = False) -> None:
        # It may be gone by the time that a request cut off by a crash is sent again.
        with contextlib.suppress(NotFoundError):
            self.transport.call("delete", **_address(job), force=force)

    def list_objects(
        self, kind: str, name: str | None = None, *, all_namespaces: bool = False
    ) -> list[Json]:
        namespace = None if all_namespaces else self.namespace
        if kind == SCALE_REQUEST:
            return self._items("list_scale_requests", namespace=namespace, name=name)
        return [
            each
            for each in self._items("list_queue_objects")
            if each["kind"] == kind and name in (None, each["metadata"]["name"])
            if all_namespaces or each["metadata"].get("namespace") in (None, namespace)
        ]

    def delete_object(self, obj: Json) -> None:
        call = "delete_scale_request" if obj["kind"] == SCALE_REQUEST else "delete_queue_object"
        self.transport.call(call, uid=obj["metadata"]["uid"])

    def apply_scale_requests(
        self, requests: list[Job], mode: "Mode", *, dry_run: bool = False
    ) -> list[Json]:
        return self._items(
            "apply_scale_requests", id=_token(), requests=requests, mode=mode, dry_run=dry_run
        )

    def apply_queue_objects(
        self, entries: list[Json], submission: Json, *, dry_run: bool
    ) -> list[Json]:
        objects = [entry["native"] for entry in entries]
        return self._items("apply_queue_objects", objects=objects, dry_run=dry_run)

    def queue_status(self, jobs: list[Job]) -> Json:
        return self.transport.call("queue_status")

    def watch(self, job: Job, stop: threading.Event | None = None) -> Iterator[Update]:
        after = 0
        with contextlib.suppress(NotFoundError):
            while not (stop and stop.is_set()):
                updates = self.transport.stream("watch", stop=stop, **_address(job), after=after)
                for update in updates:
                    job = update["job"]
                    after = max([after, *(each["number"] for each in update["incidents"])])
                    polls = update.pop("polls", False)  # the controller is short of descriptors
                    yield update
                    time.sleep(_LISTING_SECONDS if polls else 0)
                    if update["deleted"]:
                        return
            return
        yield {"job": job, "incidents": [], "deleted": True}

    def log_reader(self, job: Job) -> ReadLog:
        reader = LogReader(self.home.log_folder(job["metadata"]["uid"]))
        return lambda last: reader.read()

    def close(self) -> None:
        """Does nothing, because each request has its own connection."""

    def _items(self, call: str, /, **arguments: Any) -> list[Json]:
        return list(self.transport.call(call, **arguments)["items"])


def _address(job: Job) -> Json:
    """Identifies a job. The uid distinguishes it from a later job of the same name."""
    return {field: job["metadata"][field] for field in ("namespace", "name", "uid")}


def _token() -> str:
    return os.urandom(16).hex()
