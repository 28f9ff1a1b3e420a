"""Runs the operator's process: its health port, its leader election and its shutdown."""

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

from paceline.backends.kubernetes.certificate_authority import AUTHORITY_SECRET, Authority
from paceline.backends.kubernetes.controller import Operator
from paceline.backends.kubernetes.replicas.pod_spec import PORT, Installation
from paceline.controller.observability import logs, metrics, scraping
from paceline.controller.observability.observer import Observer
from paceline.controller.observability.webhook import check_url
from paceline.errors import InputError
from paceline.kube.api import Api, ApiError
from paceline.kube.lease import Lease
from paceline.kube.resources import SECRETS, SERVICES
from paceline.scheduling import model
from paceline.supervisor.tasks import unless

log = logging.getLogger(__name__)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DELIVERY_SECONDS = 0.05  # for the event loop to notice a signal that has already come
_NAME = "paceline"  # of the Service and of the Lease
_HEALTH_PORT = 8080
_REQUESTS_A_SECOND = 500
_RETRY_SECONDS = 1.0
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


class _Service:
    def __init__(self, settings: Settings, api: Api, direct: Api) -> None:
        self._settings, self._api, self._direct = settings, api, direct
        self._problem = "starting"
        self._operator: Operator | None = None

    async def serve_health(self) -> None:
        async def alive(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")  # a task that fails ends the process

        async def ready(_: web.Request) -> web.Response:
            # A leader that cannot see the cluster stays in the Service, where supervisors are.
            said = self._operator and f"leading {self._operator.problem}".strip()
            text = self._problem or said or "standing by"
            return web.Response(text=text + "\n", status=503 if self._problem else 200)

        async def counted() -> str:
            operator = self._operator
            return await operator.metrics() if operator else metrics.identity(leads=False)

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
            await unless(holding, self._operate(installation, term, lease))
        finally:
            holding.cancel()

    async def _operate(self, installation: Installation, term: int, lease: Lease) -> None:
        settings = self._settings
        authority = Authority(self._api, settings.namespace)
        await authority.refresh()
        self._operator = Operator(
            self._api,
            self._direct,
            settings.watched,
            installation,
            authority,
            term,
            lambda: lease.held,
            settings.scheduling,
            Observer(_webhook(settings)),
            settings.served,
        )
        await self._operator.run()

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
        log.error("%s; going on without a webhook", error)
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
            log.warning("no longer the leader; jobs go on, and the next leader adopts them")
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
    # Each TLS record gives the interpreter away, and the scheduler's thread would keep it 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_YOUNG_OBJECTS)  # a restart of thousands would otherwise collect all through
    asyncio.run(_serve(settings))
