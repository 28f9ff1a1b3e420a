"""Watches a cluster's scale requests of every kind, and writes their status."""

import asyncio
import contextlib
import logging
import time
from operator import attrgetter

from pydantic import ValidationError

from paceline.api import rules
from paceline.api.manifest import KIND
from paceline.api.scaling import RequestStatus, ScaleRequest, StoredScaleRequest
from paceline.api.status import Status
from paceline.backends.kubernetes import job_object
from paceline.backends.kubernetes.context import Context
from paceline.controller.workqueue import WorkQueue
from paceline.errors import FieldError
from paceline.formats import requests as formats
from paceline.json_types import Json
from paceline.kube.api import ApiError, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import SCALE_REQUESTS, served_requests
from paceline.lifecycle.scale_requests import pending, refused, status_of

log = logging.getLogger(__name__)
_WORKERS = 4
_DISCOVERY_SECONDS = 10.0
# `kubectl apply` may create a request just before its job.
_JOB_SECONDS = 5.0


class _CachedRequest:
    def __init__(self, obj: Json) -> None:
        self.obj, metadata, job = job_object.slim(obj), obj["metadata"], formats.job_in(obj)
        self.uid, self.created = _uid(obj), job_object.creation_time(obj)
        self.key = f"{metadata['namespace']}/{job}"
        self.status = formats.status_in(obj)
        # The uid of the job that it is bound to. A later job of that name is not its owner.
        owners = (o for o in metadata.get("ownerReferences", []) if o["kind"] == KIND)
        self.owner: str | None = next((o["uid"] for o in owners if o["name"] == job), None)
        self.request: ScaleRequest | None = None
        self.problem = ""  # why there is no `request`
        try:
            self.request = formats.request_in(obj)
        except FieldError as error:
            self.problem = str(error)

    @property
    def final(self) -> bool:
        return bool(self.status and self.status.final)


class ScaleRequests:
    def __init__(self, context: Context) -> None:
        self.synced = asyncio.Event()
        self._context, self._api = context, context.api
        self._caches: dict[str, Cache[_CachedRequest]] = {}  # by kind
        self._queue = WorkQueue(self._sync, _WORKERS)
        self._jobless_since: dict[str, float] = {}

    async def run(self) -> None:
        """Watches the requests, as their definitions come and go. Call it when jobs are known."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run())
            while True:
                with contextlib.suppress(ApiError, TimeoutError):
                    self._watch(await served_requests(self._api), tasks)
                    async with asyncio.timeout(_DISCOVERY_SECONDS):
                        for cache in self._caches.values():
                            await cache.synced.wait()
                    if not self.synced.is_set():
                        self.synced.set()
                        for key in {s.key for c in self._caches.values() for s in c.values()}:
                            self._enqueue(key)
                await asyncio.sleep(_DISCOVERY_SECONDS if self.synced.is_set() else 1)

    def on_job(self, key: str) -> None:
        if any(cache.with_key(key) for cache in self._caches.values()):
            self._queue.add(key)

    def queue_of(self, job: Json) -> list[StoredScaleRequest] | None:
        """Returns the job's requests, oldest first, or None while they are not known."""
        if not self.synced.is_set():
            return None
        return [
            StoredScaleRequest(seen.uid, seen.created, seen.request, seen.status)
            for seen in self._in_order(job_object.key_of(job))
            if seen.request and seen.status and seen.owner == _uid(job)
        ]

    def scaler_of(self, job: Json) -> str:
        """Returns the running request's name, in et-operator's form."""
        progress = job_object.read_requests(job).scaling
        seen = progress and self._find(job_object.key_of(job), progress.request)
        if not (progress and seen) or progress.status.final:
            return ""
        return f"{seen.obj['kind']}:{job_object.key_of(seen.obj)}"

    async def is_next(self, job: Json, uid: str) -> bool:
        """Whether the request is the oldest. It asks the server, because each watch lags."""
        for cache in list(self._caches.values()):
            for obj in await self._api.list(cache.resource, job["metadata"]["namespace"]):
                cache.put(obj)
        waiting = (
            seen.uid
            for seen in self._in_order(job_object.key_of(job))
            if seen.request and not seen.final and seen.owner in (None, _uid(job))
        )
        return next(waiting, None) == uid

    async def fail(self, job: Json, uid: str, reason: str, message: str) -> None:
        seen = self._find(job_object.key_of(job), uid)
        if seen and seen.status and not seen.final:
            await self._write(seen, seen.status.ended("Failed", reason, message, time.time()))

    def _watch(self, served: list[Resource], tasks: asyncio.TaskGroup) -> None:
        api, namespaces, key_of = self._api, self._context.namespaces, attrgetter("key")
        for kind in self._caches.keys() - {resource.kind for resource in served}:
            log.info(
                "no longer serving %s: its definition is gone, or belongs to another operator", kind
            )
            self._caches.pop(kind).stop()
        for resource in served:
            if resource.kind not in self._caches:
                cache = self._caches[resource.kind] = Cache(
                    api, resource, namespaces, self._on_request, slim=_CachedRequest, index=key_of
                )
                cache.start(tasks)
        if SCALE_REQUESTS not in served and not self.synced.is_set():
            log.warning("the cluster does not define ScaleRequest; run `paceline install` again")

    def _on_request(self, old: _CachedRequest | None, new: _CachedRequest | None) -> None:
        if old and not new:
            self._jobless_since.pop(old.uid, None)
        for key in {seen.key for seen in (old, new) if seen}:
            self._enqueue(key)

    def _enqueue(self, key: str) -> None:
        self._queue.add(key)
        if job := self._context.job_named(key):
            self._context.queue.add(_uid(job))

    def _in_order(self, key: str) -> list[_CachedRequest]:
        found = (seen for cache in self._caches.values() for seen in cache.with_key(key))
        return sorted(found, key=lambda seen: formats.age_of(seen.obj))

    def _find(self, key: str, uid: str) -> _CachedRequest | None:
        found = (cache.get(uid) for cache in self._caches.values())
        return next((seen for seen in found if seen and seen.key == key), None)

    async def _sync(self, key: str) -> None:
        """Updates the requests of one job. An error for one request does not delay the others."""
        failure = None
        for uid in [seen.uid for seen in self._in_order(key)]:
            seen = self._find(key, uid)
            if not (seen and self.synced.is_set() and self._context.leads()):
                continue
            try:
                await self._sync_request(seen, self._context.job_named(key))
            except ApiError as error:
                # Otherwise someone else has written to it, and the watch will bring that.
                failure = failure if error.code in (404, 409) else error
        if failure:
            raise failure

    async def _sync_request(self, seen: _CachedRequest, job: Json | None) -> None:
        now = time.time()
        if seen.owner and job and seen.owner != _uid(job):
            job = None
        if seen.status is None:
            # Before any other write, which would hide the version at which it arrived.
            invalid = refused(seen.created, "Invalid", seen.problem, now)
            await self._write(seen, invalid if seen.problem else pending(seen.created))
        elif job and not seen.owner:
            await self._bind(seen, job)
        elif not seen.final:
            await self._write(seen, self._status(seen, seen.status, job, now))

    def _status(
        self, seen: _CachedRequest, status: RequestStatus, job: Json | None, now: float
    ) -> RequestStatus:
        if seen.problem:
            return status.ended("Failed", "Invalid", seen.problem, now)
        if job is None:
            why = str(rules.no_such_job(*seen.key.split("/", 1)))
            since = self._jobless_since.setdefault(seen.uid, time.monotonic())
            if (left := since + _JOB_SECONDS - time.monotonic()) <= 0:
                return status.ended("Failed", "NoSuchJob", why, now)
            self._queue.add_after(seen.key, left)
            return status if seen.owner else pending(seen.created, "NoSuchJob", why)
        try:
            state = Status.load(job.get("status", {}))
        except ValidationError:
            state = Status()
        queue = self.queue_of(job) or []
        filed = next(each for each in queue if each.uid == seen.uid)
        return status_of(filed, queue, state, job_object.read_requests(job).scaling, now)

    async def _bind(self, seen: _CachedRequest, job: Json) -> None:
        """Makes the job own the request, so that the request is deleted with the job."""
        metadata, cache = seen.obj["metadata"], self._caches[seen.obj["kind"]]
        owner = job_object.Owner.of(job).reference | {"blockOwnerDeletion": True}
        patch = {
            "ownerReferences": [*metadata.get("ownerReferences", []), owner],
            "resourceVersion": metadata["resourceVersion"],
        }
        place = metadata["namespace"], metadata["name"]
        cache.put(await self._api.patch(cache.resource, *place, {"metadata": patch}))

    async def _write(self, seen: _CachedRequest, status: RequestStatus) -> None:
        body = formats.status_for(seen.obj, status)
        if body != seen.obj.get("status"):
            cache, changed = self._caches[seen.obj["kind"]], seen.obj | {"status": body}
            cache.put(await self._api.replace(cache.resource, changed, "status"))


def _uid(obj: Json) -> str:
    return str(obj["metadata"]["uid"])
