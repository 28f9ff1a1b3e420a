"""Assembles the controller of a cluster from the parts of its back end."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from paceline.backends.kubernetes import job_object
from paceline.backends.kubernetes.admission.resources import KubernetesResources
from paceline.backends.kubernetes.certificate_authority import Authority
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.events import Events
from paceline.backends.kubernetes.integrations.watcher import Integrations
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.replicas.runtime import PodRuntime
from paceline.backends.kubernetes.scale_requests import ScaleRequests
from paceline.backends.kubernetes.store import CrdStore
from paceline.controller.backend import Backend
from paceline.controller.observability.observer import Observer
from paceline.controller.reconciler import Reconciler
from paceline.controller.supervisors.tls_listener import TlsListener
from paceline.controller.workqueue import JobQueue
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.cache import Cache
from paceline.kube.resources import JOBS
from paceline.scheduling.model import Settings

_WORKERS = 16
_REQUESTS_SECONDS = 10.0
_AUTHORITY_SECONDS = 10.0


class Operator:
    def __init__(
        self,
        api: Api,
        direct: Api,
        namespaces: Sequence[str],
        installation: pod_spec.Installation,
        authority: Authority,
        leader: int,
        leads: Callable[[], bool],
        scheduling: Settings,
        observer: Observer,
        served: Sequence[str],
    ) -> None:
        self._authority, self._observer = authority, observer
        self._queue, self._events = JobQueue(_WORKERS), Events(api)
        self._jobs = Cache(api, JOBS, namespaces, self._on_job, slim=job_object.slim)
        self._jobs_by_name: dict[str, Json] = {}
        context = Context(
            api=api,
            namespaces=namespaces,
            installation=installation,
            leads=leads,
            queue=self._queue,
            events=self._events,
            jobs=self._jobs,
            jobs_by_name=self._jobs_by_name,
        )
        self._requests = ScaleRequests(context)
        self._store = store = CrdStore(context, self._requests)
        self._runtime = runtime = PodRuntime(context, direct, lambda: authority.certificate)
        self._resources = KubernetesResources(context, scheduling, runtime, store.has_read_all)
        self._integrations = Integrations(context, served, self._requests.scaler_of)
        listener = TlsListener(installation.port, authority.context)
        backend = Backend(store, runtime, self._resources.driver, listener)
        self._reconciler = Reconciler(self._queue, backend, observer, leader, leads)

    @property
    def problem(self) -> str:
        """Says why the operator cannot see the cluster, or is empty."""
        return str(self._jobs.error or self._runtime.cache.error or "")

    async def metrics(self) -> str:
        phases = [obj.get("status", {}).get("phase", "Queued") for obj in self._jobs.values()]
        return await self._observer.metrics.text(phases, self._resources.driver.queues)

    async def run(self) -> None:
        """Runs until a part fails. All parts then end, because jobs would otherwise hang."""
        async with asyncio.TaskGroup() as tasks:
            for cache in (self._jobs, self._runtime.cache):
                tasks.create_task(cache.run())
                await cache.synced.wait()
            tasks.create_task(self._resources.run())
            tasks.create_task(self._requests.run())
            tasks.create_task(self._integrations.run())
            # An order without a request's script would stop the script. Jobs must not wait long.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._requests.synced.wait(), _REQUESTS_SECONDS)
            tasks.create_task(self._runtime.run())
            tasks.create_task(self._reconciler.run())
            tasks.create_task(self._events.run())
            while True:
                await asyncio.sleep(_AUTHORITY_SECONDS)
                with contextlib.suppress(ApiError):
                    if await self._authority.refresh():
                        self._runtime.resync_all()

    def _on_job(self, old: Json | None, new: Json | None) -> None:
        obj = new or old
        assert obj
        pods = self._runtime.jobs.get(uid := obj["metadata"]["uid"])
        if pods and old and new and _differ_only_in_status(old, new):
            # After the reconcile that wrote the status, when the runtime has that status.
            asyncio.get_running_loop().call_soon(
                lambda: self._runtime.enqueue(pods, can_defer=True)
            )
        else:
            self._queue.add(uid)
        key = job_object.key_of(obj)
        if new:
            self._jobs_by_name[key] = new
        elif key in self._jobs_by_name and self._jobs_by_name[key]["metadata"]["uid"] == uid:
            del self._jobs_by_name[key]
        self._requests.on_job(key)
        self._integrations.on_job(key)
        if new is None:
            self._store.forget(uid)
        elif job_object.is_deleting(new) and not (old and job_object.is_deleting(old)):
            self._runtime.resync(uid)


def _differ_only_in_status(old: Json, new: Json) -> bool:
    unversioned = {"resourceVersion": ""}
    return bool(old["metadata"] | unversioned == new["metadata"] | unversioned)
