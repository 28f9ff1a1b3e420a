"""Other systems' job kinds: watching those that are ours to serve, and giving each object turns."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.events import Events
from paceline.backends.kubernetes.integrations.reconciler import Means, Served
from paceline.controller.workqueue import WorkQueue
from paceline.formats.served.kinds import JOB_KINDS, Kind, kind_of
from paceline.kube.api import Api, ApiError, Json, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import DEFINITIONS

log = logging.getLogger(__name__)
_WORKERS = 4


class Serving:
    def __init__(
        self,
        api: Api,
        namespaces: Sequence[str],
        groups: Sequence[str],
        jobs: Cache[Json],
        events: Events,
        scaler: Callable[[Json], str],
        leads: Callable[[], bool],
    ) -> None:
        self._means = Means(api, jobs, events, scaler)
        self._api, self._namespaces, self._leads = api, namespaces, leads
        self._kinds = {kind.definition: kind for kind in JOB_KINDS if kind.group in groups}
        self._caches: dict[Kind, tuple[Cache[Json], asyncio.Task[None]]] = {}
        # By namespace and name, which an object shares with its job, and perhaps with a rival.
        self._served: dict[str, dict[str, Served]] = {}
        self._jobs: dict[str, Json] = {}
        self._queue = WorkQueue(self._tend, _WORKERS)

    async def run(self) -> None:
        """Call it once the jobs are known. Definitions may come, go or be taken over meanwhile."""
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

    def see_job(self, old: Json | None, new: Json | None) -> None:
        job = new or old
        assert job
        key = job_object.key_of(job)
        if new:
            self._jobs[key] = new
        elif key in self._jobs and self._jobs[key]["metadata"]["uid"] == job["metadata"]["uid"]:
            del self._jobs[key]
        if key in self._served:
            self._queue.add(key)

    def _kind_defined(self, definition: Json) -> Kind | None:
        conditions = definition.get("status", {}).get("conditions") or ()
        ready = any((c["type"], c["status"]) == ("Established", "True") for c in conditions)
        ours = ready and conventions.is_our_definition(definition)
        return self._kinds.get(definition["metadata"]["name"]) if ours else None

    def _watch(self, old: Kind | None, new: Kind | None, tasks: asyncio.TaskGroup) -> None:
        if old and old != new:
            log.info("no longer serving %s: it is gone, or is another's", old.definition)
            cache, task = self._caches.pop(old)
            task.cancel()
            for obj in cache.values():
                self._see(obj, None)
        if new and new not in self._caches:
            resource = Resource(*new.resource)
            cache = Cache(self._api, resource, self._namespaces, self._see, slim=job_object.slim)
            self._caches[new] = cache, tasks.create_task(cache.run())

    def _see(self, old: Json | None, new: Json | None) -> None:
        obj = new or old
        assert obj
        key, uid, kind = job_object.key_of(obj), obj["metadata"]["uid"], kind_of(obj)
        namesakes = self._served.setdefault(key, {})
        if new and kind in self._caches:
            if uid not in namesakes:
                namesakes[uid] = Served(self._means, kind, self._caches[kind][0], new)
            namesakes[uid].obj = new
            self._queue.add(key)
        else:
            namesakes.pop(uid, None)
        if not namesakes:
            del self._served[key]

    async def _tend(self, key: str) -> None:
        for served in list(self._served.get(key, {}).values()):
            try:
                again = await served.take_turn(self._jobs.get(key)) if self._leads() else None
            except ApiError as error:
                if error.code not in (404, 409):
                    raise
                again = 1  # someone else has written to it, or a watch is lagging
            if again:
                self._queue.add_after(key, again)
