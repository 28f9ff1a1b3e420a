"""Watches the job kinds of other systems that Paceline runs, and reconciles each object."""

import asyncio
import logging
from collections.abc import Sequence

from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.integrations.reconciler import ForeignJob, Scaler
from paceline.controller.workqueue import WorkQueue
from paceline.formats.integrations.kinds import JOB_KINDS, Kind, kind_of
from paceline.json_types import Json
from paceline.kube.api import ApiError, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import DEFINITIONS, condition

log = logging.getLogger(__name__)
_WORKERS = 4


class Integrations:
    def __init__(self, context: Context, groups: Sequence[str], scaler: Scaler) -> None:
        self._context, self._api, self._scaler = context, context.api, scaler
        self._kinds = {kind.definition: kind for kind in JOB_KINDS if kind.group in groups}
        self._caches: dict[Kind, Cache[Json]] = {}
        # By namespace and name, which an object shares with its job and with other kinds.
        self._served: dict[str, dict[str, ForeignJob]] = {}
        self._queue = WorkQueue(self._reconcile, _WORKERS)

    async def run(self) -> None:
        """Watches the kinds, as their definitions come and go. Call it when jobs are known."""
        if not self._kinds:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run())
            await Cache(
                self._api,
                DEFINITIONS,
                [],
                lambda old, new: self._watch(old, new, tasks),
                selector=conventions.INSTALLED,
                slim=self._kind_defined,
            ).run()

    def on_job(self, key: str) -> None:
        if key in self._served:
            self._queue.add(key)

    def _kind_defined(self, definition: Json) -> Kind | None:
        ours = condition(definition, "Established") and conventions.is_our_definition(definition)
        return self._kinds.get(definition["metadata"]["name"]) if ours else None

    def _watch(self, old: Kind | None, new: Kind | None, tasks: asyncio.TaskGroup) -> None:
        if old and old != new:
            log.info(
                "no longer serving %s: its definition is gone, or belongs to another operator",
                old.definition,
            )
            cache = self._caches.pop(old)
            cache.stop()
            for obj in cache.values():
                self._on_object(obj, None)
        if new and new not in self._caches:
            resource, namespaces = Resource(*new.resource), self._context.namespaces
            self._caches[new] = Cache(
                self._api, resource, namespaces, self._on_object, slim=job_object.slim
            )
            self._caches[new].start(tasks)

    def _on_object(self, old: Json | None, new: Json | None) -> None:
        obj = new or old
        assert obj
        key, uid, kind = job_object.key_of(obj), obj["metadata"]["uid"], kind_of(obj)
        same_name = self._served.setdefault(key, {})
        if new and kind and (cache := self._caches.get(kind)):
            if uid not in same_name:
                same_name[uid] = ForeignJob(self._context, kind, cache, new, self._scaler)
            same_name[uid].obj = new
            self._queue.add(key)
        else:
            same_name.pop(uid, None)
        if not same_name:
            del self._served[key]

    async def _reconcile(self, key: str) -> None:
        for served in list(self._served.get(key, {}).values()):
            job = self._context.jobs_by_name.get(key)
            try:
                again = await served.reconcile(job) if self._context.leads() else None
            except ApiError as error:
                if error.code not in (404, 409):
                    raise
                again = 1  # someone else has written to it, or a watch is lagging
            if again:
                self._queue.add_after(key, again)
