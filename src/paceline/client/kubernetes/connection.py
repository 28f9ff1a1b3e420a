"""Finds and watches the jobs of one cluster, and explains the errors of its API."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass

from paceline.api.rules import no_such_job
from paceline.backends.kubernetes import conventions
from paceline.client.base import Job
from paceline.errors import InputError, NotFoundError, PacelineError
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import CONFIG_MAPS, JOBS, NAMESPACES

_TICK_SECONDS = 0.5
_OUTAGE_SECONDS = 3
_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?")

Change = tuple[Json | None, Json | None]


@dataclass(frozen=True)
class Connection:
    api: Api
    context: str
    warn: Callable[[str], None]

    async def find(self, namespace: str, name: str) -> Json | None:
        try:
            return await self.api.get(JOBS, namespace, name) if _NAME.fullmatch(name) else None
        except ApiError as error:
            if is_missing(error):
                return None
            raise

    async def read_again(self, job: Job) -> Json:
        """Returns the stored object with the job's uid, or raises NotFoundError."""
        namespace, name, uid = (job["metadata"][key] for key in ("namespace", "name", "uid"))
        stored = await self.find(namespace, name)
        if stored is None or stored["metadata"]["uid"] != uid:
            raise no_such_job(namespace, name)
        return stored

    async def record(self, job: Job, name: str) -> Json | None:
        metadata = job["metadata"]
        name = conventions.record_name(metadata["name"], metadata["uid"], name)
        found = await self.api.find(CONFIG_MAPS, metadata["namespace"], name)
        return found and conventions.record_in(found)

    async def namespace_problem(self, namespace: str) -> str:
        """Returns a message if the namespace does not exist and the user may know that."""
        with contextlib.suppress(ApiError):
            if not await self.api.find(NAMESPACES, None, namespace):
                return self._no_namespace(namespace)
        return ""

    async def delete(self, resource: Resource, obj: Json, *, dry_run: bool = False) -> None:
        """Deletes the object with this uid, unless it is gone already."""
        namespace, name, uid = (obj["metadata"].get(key) for key in ("namespace", "name", "uid"))
        try:
            await self.api.delete(resource, namespace, name, uid=uid, dry_run=dry_run)
        except ApiError as error:
            if not (error.code == 409 or is_missing(error)):
                raise

    async def changes(
        self, namespace: str | None, name: str | None
    ) -> AsyncGenerator[tuple[Cache[Json], Change | None], None]:
        """Yields each change, and None periodically while no change is pending.

        It continues after an outage, and warns about the outage.
        """
        queue: asyncio.Queue[Change] = asyncio.Queue()
        cache: Cache[Json] = Cache(
            self.api,
            JOBS,
            [namespace] if namespace else [],
            lambda old, new: queue.put_nowait((old, new)),
            fields=f"metadata.name={name}" if name else "",
            slim=lambda stored: stored,
        )
        running = asyncio.create_task(cache.run())
        now, failing_since, warned = asyncio.get_running_loop().time, None, False
        try:
            while not running.done():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_TICK_SECONDS if cache.synced.is_set() else 0.05):
                        change = await queue.get()
                    yield cache, change
                if cache.synced.is_set() and queue.empty():
                    yield cache, None
                if not (error := cache.error):
                    failing_since, warned = None, False
                    continue
                failing_since = failing_since or now()
                # A server that is starting refuses everyone for a moment.
                if now() > failing_since + _OUTAGE_SECONDS and not warned:
                    if error.code in (401, 403, 404):
                        raise error
                    self.warn(f"{error}; trying again")
                    warned = True
            running.result()
        finally:
            running.cancel()

    def explain(self, error: ApiError) -> PacelineError:
        cluster = f"the cluster of the context {self.context}"
        if error.code == 404 and error.details.get("kind") == "namespaces":
            return InputError(self._no_namespace(error.details["name"]))
        if is_missing(error):
            return NotFoundError(error.message)
        if error.code == 404:
            return PacelineError(
                f"Paceline is not installed on {cluster}; "
                f"an administrator can run `paceline install --context {self.context}`"
            )
        if error.code == 401:
            return PacelineError(f"{cluster} does not accept your credentials: {error}")
        if error.code == 403 and " cannot " in error.message:
            return PacelineError(f"{error}; ask an administrator of {cluster} for that right")
        if error.code in (400, 413, 422):
            return InputError(f"{cluster} refuses the request: {error}")
        return PacelineError(
            f"{cluster} refuses the request: {error}" if error.code else error.message
        )

    def _no_namespace(self, namespace: str) -> str:
        return (
            f"there is no namespace {namespace} in the context {self.context}; "
            f"choose another with -n, or run `kubectl create namespace {namespace}`"
        )


def is_missing(error: ApiError) -> bool:
    """Returns whether the error is about a missing object of a known kind."""
    return error.code == 404 and "name" in error.details


async def polls(seconds: float) -> AsyncIterator[None]:
    """Yields at once, and then with growing pauses until the time is over."""
    pause, clock = 0.02, asyncio.get_running_loop().time
    deadline = clock() + seconds
    while clock() < deadline:
        yield
        await asyncio.sleep(pause := min(pause * 1.5, 0.5))
