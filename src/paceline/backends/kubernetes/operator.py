"""Runs the operator: its health port, its leader election, and the controller while it leads."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiohttp import web

from paceline.backends.kubernetes import job_object
from paceline.backends.kubernetes.admission.resources import KubernetesResources
from paceline.backends.kubernetes.certificate_authority import AUTHORITY_SECRET, Authority
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.events import Events
from paceline.backends.kubernetes.integrations.reconciler import Integrations
from paceline.backends.kubernetes.replicas.pod_spec import PORT, Installation
from paceline.backends.kubernetes.replicas.runtime import PodRuntime
from paceline.backends.kubernetes.scale_requests import ScaleRequests
from paceline.backends.kubernetes.store import CrdStore
from paceline.controller.backend import Backend
from paceline.controller.observability import logs, metrics, scraping
from paceline.controller.observability.observer import Observer
from paceline.controller.observability.webhook import check_url
from paceline.controller.reconciler import Reconciler
from paceline.controller.supervisors.tls_listener import TlsListener
from paceline.controller.workqueue import JobQueue
from paceline.errors import InputError
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.cache import Cache
from paceline.kube.lease import Lease
from paceline.kube.resources import JOBS, SECRETS, SERVICES
from paceline.scheduling import model
from paceline.supervisor.tasks import unless

log = logging.getLogger(__name__)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DELIVERY_SECONDS = 0.05  # for the event loop to notice a signal that has already come
_NAME = "paceline"  # of the Service and of the Lease
_HEALTH_PORT = 8080
_REQUESTS_A_SECOND = 500
_RETRY_SECONDS = 1.0
_WORKERS = 16
_REQUESTS_SECONDS = 10.0
_AUTHORITY_SECONDS = 10.0
_YOUNG_OBJECTS = 20_000
_SWITCH_SECONDS = 0.0002


@dataclass(frozen=True)
class Settings:
    pod: str
    node: str
    namespace: str
    watched: Sequence[str]
    image: str
    pull_policy: str | None
    pull_secrets: Sequence[str]
    scheduling: model.Settings
    served: Sequence[str] = ()  # API groups
    log_format: str = "text"
    metrics_token: str = field(default="", repr=False)
    webhook_url: str = field(default="", repr=False)


class _Leader:
    """Assembles the controller of a cluster from the parts of its back end."""

    def __init__(
        self, settings: Settings, api: Api, direct: Api, site: Installation, lease: Lease, term: int
    ) -> None:
        self._authority = authority = Authority(api, settings.namespace)
        self._observer = Observer(_webhook(settings))
        self._queue = queue = JobQueue(_WORKERS)
        self._events = events = Events(api)
        self._jobs = Cache(
            api, JOBS, settings.watched, self._on_job, slim=job_object.slim, index=job_object.key_of
        )
        context = Context(
            api, settings.watched, site, lambda: lease.held, queue, events, self._jobs
        )
        self._requests = ScaleRequests(context)
        self._store = store = CrdStore(context, self._requests)
        self._runtime = runtime = PodRuntime(context, direct, lambda: authority.certificate)
        self._resources = KubernetesResources(
            context, settings.scheduling, runtime, store.has_read_all
        )
        self._integrations = Integrations(context, settings.served, self._requests.scaler_of)
        backend = Backend(
            store, runtime, self._resources.driver, TlsListener(PORT, authority.context)
        )
        self._reconciler = Reconciler(queue, backend, self._observer, term, context.leads)

    @property
    def problem(self) -> str:
        """Says why the operator cannot see the cluster, or is empty."""
        return str(self._jobs.error or self._runtime.cache.error or "")

    async def metrics(self) -> str:
        phases = [obj.get("status", {}).get("phase", "Queued") for obj in self._jobs.values()]
        return await self._observer.metrics.text(phases, self._resources.driver.queues)

    async def run(self) -> None:
        """Runs until a part fails. All parts then end, because jobs would otherwise hang."""
        await self._authority.refresh()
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
        self._requests.on_job(key := job_object.key_of(obj))
        self._integrations.on_job(key)
        if new is None:
            self._store.forget(uid)
        elif job_object.is_deleting(new) and not (old and job_object.is_deleting(old)):
            self._runtime.resync(uid)


def _differ_only_in_status(old: Json, new: Json) -> bool:
    unversioned = {"resourceVersion": ""}
    return bool(old["metadata"] | unversioned == new["metadata"] | unversioned)


class _Service:
    def __init__(self, settings: Settings, api: Api, direct: Api) -> None:
        self._settings, self._api, self._direct = settings, api, direct
        self._problem = "starting"
        self._leader: _Leader | None = None

    async def serve_health(self) -> None:
        async def alive(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")  # a task that fails ends the process

        async def ready(_: web.Request) -> web.Response:
            # A leader that cannot see the cluster stays in the Service, where supervisors are.
            said = self._leader and f"leading {self._leader.problem}".strip()
            text = self._problem or said or "standing by"
            return web.Response(text=text + "\n", status=503 if self._problem else 200)

        async def counted() -> str:
            return await self._leader.metrics() if self._leader else metrics.identity(leads=False)

        probes = web.get("/healthz", alive), web.get("/readyz", ready)
        scrape = scraping.route(self._settings.metrics_token, counted)
        await scraping.listen(None, _HEALTH_PORT, scrape, *probes)

    async def lead(self, lease: Lease) -> None:
        """Returns when leadership is lost."""
        settings = self._settings
        installation = await self._installation()
        self._problem = ""
        log.info("standing by as %s", settings.pod)
        term = await lease.acquire(never_held=await self._is_first())
        log.info("leading, in term %d", term)
        holding = asyncio.create_task(lease.hold())
        try:
            self._leader = _Leader(settings, self._api, self._direct, installation, lease, term)
            await unless(holding, self._leader.run())
        finally:
            holding.cancel()

    async def _is_first(self) -> bool:
        """Whether no operator has ever led here, so that there is no leader to wait for."""
        try:
            await self._api.get(SECRETS, self._settings.namespace, AUTHORITY_SECRET)
        except ApiError as error:
            return error.code == 404
        return False

    async def _installation(self) -> Installation:
        settings = self._settings
        while True:
            try:
                service = await self._api.get(SERVICES, settings.namespace, _NAME)
                break
            except ApiError as error:
                if self._problem != (problem := f"cannot read its own Service: {error}"):
                    log.warning("%s", problem)
                self._problem = problem
                await asyncio.sleep(_RETRY_SECONDS)
        # The address needs no DNS in the user's pod; the name outlives a new installation.
        hosts = [service["spec"]["clusterIP"], f"{_NAME}.{settings.namespace}.svc"]
        return Installation(
            settings.node, settings.image, hosts, PORT, settings.pull_policy, settings.pull_secrets
        )


def _webhook(settings: Settings) -> str:
    """Returns the URL, or nothing if it is invalid. A typing error must not stop the operator."""
    try:
        if settings.webhook_url:
            check_url(settings.webhook_url)
    except InputError as error:
        log.error("%s; continuing without a webhook", error)
        return ""
    return settings.webhook_url


async def _serve(settings: Settings) -> None:
    signalled = asyncio.Event()
    stopping = asyncio.ensure_future(signalled.wait())
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    async with contextlib.AsyncExitStack() as stack:
        api = await Api.connect(None, rate=_REQUESTS_A_SECOND)
        stack.push_async_callback(api.close)
        # The Lease and the nodes must not wait behind a burst of pods.
        direct = await Api.connect(None, rate=None)
        stack.push_async_callback(direct.close)
        lease = Lease(direct, settings.namespace, _NAME, settings.pod)
        service = _Service(settings, api, direct)
        await service.serve_health()
        leading = asyncio.create_task(service.lead(lease))
        if await unless(stopping, leading):
            log.warning("no longer the leader; jobs continue, and the next leader adopts them")
            # A container's first process drops a signal that it has no handler for yet.
            signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            if await unless(stopping, asyncio.sleep(_DELIVERY_SECONDS)):
                # This resets all state. After an exit, the kubelet would back off.
                os.execv(sys.executable, sys.orig_argv)
            return
        await asyncio.wait([leading])
        await lease.release()


def serve(settings: Settings) -> None:
    logs.use_format(settings.log_format)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one connection for each pod
    # Each TLS record releases the GIL, and the scheduler's thread would hold it for 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_YOUNG_OBJECTS)  # else collections slow a restart of thousands of replicas
    asyncio.run(_serve(settings))
