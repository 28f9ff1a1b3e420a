"""The calls that the commands are made of. Jobs are the plain dicts that `get -o json` prints."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from paceline.client.transport import Transport
from paceline.errors import NotFoundError
from paceline.home import Home

Job = dict[str, Any]
FINAL = ("Succeeded", "Failed")


def is_over(job: Job) -> bool:
    """Finished, with no process left."""
    return job["status"]["phase"] in FINAL and not job["status"]["replicas"]


class Client:
    def __init__(self, namespace: str | None = None) -> None:
        self.home = Home()
        self.transport = Transport(self.home)
        self.namespace = namespace or "default"

    def items(self, *, all_namespaces: bool = False) -> list[Job]:
        namespace = None if all_namespaces else self.namespace
        return list(self.transport.call("list", namespace=namespace)["items"])

    def get(self, name: str) -> Job:
        return self.transport.call("get", namespace=self.namespace, name=name)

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

    def watch(self, job: Job) -> Iterator[dict[str, Any]]:
        """Yields `job`, `incidents` and `deleted` on each change, across changes of controller."""
        after = 0
        with contextlib.suppress(NotFoundError):
            while True:
                for update in self.transport.stream("watch", **_address(job), after=after):
                    job = update["job"]
                    after = max([after, *(each["number"] for each in update["incidents"])])
                    yield update
                    if update["deleted"]:
                        return
        yield {"job": job, "incidents": [], "deleted": True}


def _address(job: Job) -> dict[str, Any]:
    """With the uid, so that a later job of the same name is never taken for this one."""
    return {field: job["metadata"][field] for field in ("namespace", "name", "uid")}


def _token() -> str:
    return os.urandom(16).hex()
