"""The `Client` for jobs on this machine."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from paceline.client.base import Job, ReadLog, Update
from paceline.client.logs import LogReader
from paceline.client.standalone.transport import Transport
from paceline.errors import NotFoundError
from paceline.home import Home

_LISTING_SECONDS = 0.25


class LocalClient:
    log_lag = 0.0

    def __init__(self, namespace: str | None = None) -> None:
        self.home = Home()
        self.transport = Transport(self.home)
        self.namespace = namespace or "default"

    def items(self, *, all_namespaces: bool = False, unfinished: bool = False) -> list[Job]:
        namespace = None if all_namespaces else self.namespace
        return list(
            self.transport.call("list", namespace=namespace, unfinished=unfinished)["items"]
        )

    def get(self, name: str) -> Job:
        return self.transport.call("get", namespace=self.namespace, name=name)

    def record(self, job: Job, name: str) -> dict[str, Any] | None:
        found = self.transport.call("record", **_address(job), record=name)["record"]
        return None if found is None else dict(found)

    def listings(
        self, name: str | None, *, all_namespaces: bool = False, brief: bool = False
    ) -> Iterator[list[Job]]:
        everything = self._listings(None if all_namespaces else self.namespace, brief)
        while True:
            yield next(everything) if name is None else [self.get(name)]
            time.sleep(_LISTING_SECONDS)

    def _listings(self, namespace: str | None, brief: bool) -> Iterator[list[Job]]:
        """Only changes travel, except from an older controller, which always sends everything."""
        jobs: dict[str, Job] = {}
        mark: list[Any] = []
        while True:
            reply = self.transport.call("list", namespace=namespace, since=mark, brief=brief)
            changed = {job["metadata"]["uid"]: job for job in reply["items"]}
            mark, uids = reply.get("mark", []), reply.get("uids", changed)
            jobs = {uid: changed.get(uid) or jobs[uid] for uid in (jobs if uids is None else uids)}
            yield list(jobs.values())

    def submit(
        self, jobs: list[Job], submission: dict[str, Any], mode: str, *, dry_run: bool = False
    ) -> list[dict[str, Any]]:
        reply = self.transport.call(
            "submit", id=_token(), jobs=jobs, submission=submission, mode=mode, dry_run=dry_run
        )
        return list(reply["items"])

    def steer(self, job: Job, verb: str, **details: Any) -> Job:
        return self.transport.call("steer", **_address(job), verb=verb, token=_token(), **details)

    def delete(self, job: Job, *, force: bool = False) -> None:
        # It may be gone by the time that a request cut off by a crash is sent again.
        with contextlib.suppress(NotFoundError):
            self.steer(job, "delete", force=force)

    def scale_requests(self, name: str | None, *, all_namespaces: bool = False) -> list[Job]:
        namespace = None if all_namespaces else self.namespace
        return list(self.transport.call("requests", namespace=namespace, name=name)["items"])

    def file(
        self, requests: list[Job], mode: str, *, dry_run: bool = False
    ) -> list[dict[str, Any]]:
        reply = self.transport.call(
            "file", id=_token(), requests=requests, mode=mode, dry_run=dry_run
        )
        return list(reply["items"])

    def withdraw(self, request: Job) -> None:
        self.transport.call("withdraw", uid=request["metadata"]["uid"])

    def share(self, entries: list[Job], submission: Job, *, dry_run: bool) -> list[dict[str, Any]]:
        objects = [entry["native"] for entry in entries]
        return list(self.transport.call("share", objects=objects, dry_run=dry_run)["items"])

    def sharing(self, kind: str, *, all_namespaces: bool = False) -> list[Job]:
        found = (each for each in self.transport.call("sharing")["items"] if each["kind"] == kind)
        here = (None, self.namespace)
        return [o for o in found if all_namespaces or o["metadata"].get("namespace") in here]

    def unshare(self, obj: Job) -> None:
        self.transport.call("unshare", uid=obj["metadata"]["uid"])

    def board(self, jobs: list[Job]) -> dict[str, Any]:
        return self.transport.call("board")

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
        """Each request has a connection of its own, so nothing is held."""


def _address(job: Job) -> dict[str, Any]:
    """With the uid, so that a later job of the same name is never taken for this one."""
    return {field: job["metadata"][field] for field in ("namespace", "name", "uid")}


def _token() -> str:
    return os.urandom(16).hex()
