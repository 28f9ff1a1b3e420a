"""The calls that the commands are made of. Jobs are the plain dicts that `get -o json` prints."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from paceline.client.transport import Transport
from paceline.errors import NotFoundError
from paceline.home import Home

Job = dict[str, Any]
FINAL = ("Succeeded", "Failed")


def is_over(job: Job) -> bool:
    """Finished, with no process left."""
    return job["status"]["phase"] in FINAL and not job["status"]["replicas"]


class Client:
    def __init__(self, namespace: str = "default") -> None:
        self.home = Home()
        self.transport = Transport(self.home)
        self.namespace = namespace

    def items(self, *, all_namespaces: bool = False) -> list[Job]:
        query = "" if all_namespaces else f"?namespace={_quote(self.namespace)}"
        return list(self.transport.call(f"/v1/jobs{query}")["items"])

    def get(self, name: str) -> Job:
        return self.transport.call(self._path(name))

    def submit(
        self, jobs: list[Job], submission: dict[str, Any], mode: str, *, dry_run: bool = False
    ) -> list[dict[str, Any]]:
        body = {"jobs": jobs, "submission": submission, "mode": mode, "dry_run": dry_run}
        return list(self.transport.call("/v1/jobs", body | {"id": os.urandom(16).hex()})["items"])

    def steer(self, name: str, verb: str, *, uid: str = "", **details: Any) -> Job:
        path = f"{self._path(name)}/{verb}" + (f"?uid={uid}" if uid else "")
        return self.transport.call(path, details | {"token": os.urandom(8).hex()})

    def delete(self, job: Job, *, force: bool = False) -> None:
        # It may be gone by the time that a request cut off by a crash is sent again.
        with contextlib.suppress(NotFoundError):
            self.steer(job["metadata"]["name"], "delete", uid=job["metadata"]["uid"], force=force)

    def watch(self, job: Job) -> Iterator[dict[str, Any]]:
        """Yields `job`, `incidents` and `deleted` on each change, across changes of controller."""
        name, uid, after = job["metadata"]["name"], job["metadata"]["uid"], 0
        while True:
            path = f"{self._path(name)}/watch?uid={uid}&after={after}"
            try:
                with contextlib.suppress(ConnectionError), self.transport.open(path) as reply:
                    while (line := reply.readline()).endswith(b"\n"):
                        update = json.loads(line)
                        job = update["job"]
                        after = max([after, *(each["number"] for each in update["incidents"])])
                        yield update
                        if update["deleted"]:
                            return
            except NotFoundError:
                yield {"job": job, "incidents": [], "deleted": True}
                return

    def _path(self, name: str) -> str:
        if not name.strip("."):
            raise NotFoundError(f"there is no job {name!r}; `paceline get` lists them")
        return f"/v1/jobs/{_quote(self.namespace)}/{_quote(name)}"


def _quote(text: str) -> str:
    return quote(text, safe="", errors="replace")
