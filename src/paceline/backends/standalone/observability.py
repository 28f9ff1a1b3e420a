"""Applies and stores the standalone controller's settings for metrics, logs and the webhook."""

import asyncio
import contextlib
import importlib
import json
import logging
import os
import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from paceline.backends.standalone.database import Database
from paceline.controller.observability import logs
from paceline.controller.observability.observer import Observer
from paceline.controller.observability.webhook import check_url
from paceline.errors import InputError
from paceline.home import Home
from paceline.json_types import Json

if TYPE_CHECKING:
    from aiohttp import web

log = logging.getLogger(__name__)
_SETTING = "observing"
_DEFAULTS: Json = {"version": 1, "logFormat": "text", "webhook": "", "metrics": []}


class LocalObserver(Observer):
    def __init__(self, home: Home, database: Database, text: Callable[[], Awaitable[str]]) -> None:
        """`text` gives the metrics."""
        self._database, self._text = database, text
        stored = json.loads(database.setting(_SETTING) or "{}")
        self._settings = _DEFAULTS | (stored if stored.get("version") == 1 else {})
        super().__init__(self._settings["webhook"])
        logs.use_format(self._settings["logFormat"])
        self._token_file = os.path.join(home.state, "metrics-token")
        self._server: web.AppRunner | None = None
        self._problem = ""
        self._lock = asyncio.Lock()

    async def open(self) -> None:
        """Starts the metrics server. Call it when the API serves, so that no command waits."""
        async with self._lock:
            try:
                if self._settings["metrics"] and not self._server:
                    await self._listen(*self._settings["metrics"])
            except InputError as error:
                self._problem = str(error)
                log.warning("%s", error)
            await self._load_webhook()

    async def _load_webhook(self) -> None:
        """Imports now, because the installation may be gone by the time of the first notice."""
        if self.webhook.url:
            await self.webhook.load()

    async def configure(self, changes: Json) -> None:
        async with self._lock:
            chosen, old = self._settings | changes, self._settings["metrics"]
            if chosen["webhook"]:
                check_url(chosen["webhook"])
            if "metrics" in changes and (chosen["metrics"] != old or not self._server):
                await self._move(old, chosen["metrics"])
            self._database.set_setting(_SETTING, json.dumps(chosen))
            self._settings, self.webhook.url = chosen, chosen["webhook"]
            logs.use_format(chosen["logFormat"])
            await self._load_webhook()

    def describe(self) -> Json:
        metrics = {"problem": self._problem} if self._problem else None
        if self._server:
            host, port, *_ = self._server.addresses[0]
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"
            metrics = {"url": url, "tokenFile": self._token_file}
        shown = {"logFormat": self._settings["logFormat"], "webhook": bool(self.webhook.url)}
        return shown | {"metrics": metrics}

    async def _move(self, old: list[str | int], new: list[str | int]) -> None:
        """Moves the metrics server. If the new address cannot be used, the old one stays."""
        if self._server:
            server, self._server = self._server, None
            await server.cleanup()
        try:
            if new:
                await self._listen(str(new[0]), int(new[1]))
        except InputError:
            with contextlib.suppress(InputError):
                if old:
                    await self._listen(str(old[0]), int(old[1]))
            raise
        self._problem = ""

    async def _listen(self, host: str, port: int) -> None:
        # In a thread, because decisions must not wait for a slow import.
        await asyncio.to_thread(
            importlib.import_module, "paceline.controller.observability.scraping"
        )
        from paceline.controller.observability import scraping

        try:
            route = scraping.route(self._token(), self._text)
            self._server = await scraping.listen(host, port, route)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            raise InputError(f"cannot serve metrics at {host}:{port}: {why}") from None

    def _token(self) -> str:
        with open(os.open(self._token_file, os.O_CREAT | os.O_RDWR, 0o600), "r+") as file:
            if not (token := file.read().strip()):
                file.write(token := secrets.token_urlsafe(32))
        return token
