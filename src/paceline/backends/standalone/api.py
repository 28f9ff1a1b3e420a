"""Serves the local API on a Unix socket that only its owner can use. The API is internal.

A connection carries one request, a JSON line `{"version", "call", "arguments"}`, and gets JSON
lines back: `{"result"}`, several for a watch, or one `{"error", "kind"}`. It is not HTTP because
importing a server for that would nearly double the time that the controller takes to start.
"""

import asyncio
import contextlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import AsyncGenerator, Callable
from functools import cache
from traceback import format_tb
from typing import Any, get_args

from pydantic import TypeAdapter

from paceline import __version__
from paceline.api.commands import Command
from paceline.api.model import GPU
from paceline.api.quantities import format_quantity
from paceline.api.rules import SubmitRequest, no_such_job
from paceline.api.submission import Submission
from paceline.backends.local import limits
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.controller import Controller
from paceline.backends.standalone.scale_requests import Filing
from paceline.backends.standalone.submit import submit
from paceline.errors import FieldError, PacelineError
from paceline.home import API_VERSION, VERSION_MISMATCH
from paceline.json_types import Json
from paceline.protocol.messages import encode
from paceline.supervisor.tasks import unless

log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 32 << 20
_REQUEST_SECONDS = 30
_COMMANDS = {kind.__name__: kind for kind in get_args(Command)}
# Built on first use, because a command may be waiting for the controller to start.
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Api:
    """Each method `_call_NAME` answers the call NAME. Only `list` and `watch` answer in parts."""

    def __init__(self, controller: Controller) -> None:
        self.stays = False
        self.stopping = asyncio.Event()
        self._controller = controller
        self._open_requests = 0
        self._last_request = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        if self._open_requests or self._controller.busy:
            self._last_request = time.monotonic()
        return time.monotonic() - self._last_request

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open_requests += 1
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                await self._answer(reader, writer)
        finally:
            writer.close()
            self._open_requests -= 1
            self._last_request = time.monotonic()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if not (line := await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS)):
                return
            request = json.loads(line)
            call, arguments = request["call"], request["arguments"]
            method: Any = getattr(self, f"_call_{call}", None)
            known = request["version"] == API_VERSION and (method or call in ("list", "watch"))
            if not known and call != "stop":
                raise PacelineError(VERSION_MISMATCH)
            if call == "list":
                await self._list(arguments, writer)
            elif call == "watch":
                async with contextlib.aclosing(self._watch(arguments, reader)) as updates:
                    async for update in updates:
                        writer.write(encode({"result": update}))
                        await writer.drain()
            else:
                writer.write(encode({"result": await method(arguments)}))
        except ConnectionError:
            raise
        except Exception as error:
            writer.write(encode(_describe(error)))

    def _job(self, arguments: Json) -> CachedJob:
        namespace, name = arguments["namespace"], arguments["name"]
        cached = self._controller.store.find((namespace, name))
        if cached is None or arguments.get("uid", cached.uid) != cached.uid:
            raise no_such_job(namespace, name)
        return cached

    async def _call_status(self, _: Json) -> Json:
        capacity = self._controller.machine.capacity
        amounts = {name: format_quantity(amount) for name, amount in capacity.amounts.items()}
        return {
            "running": True,
            "pid": os.getpid(),
            "version": __version__,
            "stays": self.stays,
            "capacity": amounts | ({GPU: str(len(capacity.gpus))} if capacity.gpus else {}),
            "autoscaler": self._controller.resources.settings.autoscaler,
            "maxLoad": self._controller.resources.settings.max_load,
            "jobs": self._controller.store.phases().total(),
            "replicas": len(self._controller.runtime.living()),
            **self._controller.store.archive.describe(),
            **self._controller.observer.describe(),
        }

    async def _call_configure(self, arguments: Json) -> Json:
        await self._controller.observer.configure(arguments.get("observing", {}))
        if arguments["capacity"] is not None:
            await self._controller.declare_capacity(arguments["capacity"])
        self._controller.resources.configure(arguments.get("scheduling", {}))
        self._controller.store.archive.configure(arguments.get("keeping", {}))
        self.stays = True
        return await self._call_status(arguments)

    async def _call_stop(self, arguments: Json) -> Json:
        self.stopping.set()
        return await self._call_status(arguments)

    async def _list(self, arguments: Json, writer: asyncio.StreamWriter) -> None:
        pieces = self._controller.store.listing.answer(
            arguments["namespace"],
            arguments.get("since", []),
            brief=bool(arguments.get("brief")),
            unfinished=bool(arguments.get("unfinished")),
        )
        writer.write(b'{"result":' + (await anext(pieces)).encode())
        try:
            async for piece in pieces:
                writer.write(piece.encode())
                await writer.drain()
        except sqlite3.Error as error:
            log.error("cannot list the jobs: %s", error)
            return  # with the line unfinished, so that the client repeats the call
        writer.write(b"}\n")

    async def _call_submit(self, arguments: Json) -> Json:
        request = _adapter(SubmitRequest[Submission]).validate_python(arguments)
        return {"items": await submit(self._controller, request)}

    async def _call_get(self, arguments: Json) -> Json:
        return self._job(arguments).view()

    async def _call_record(self, arguments: Json) -> Json:
        uid = self._job(arguments).uid
        return {"record": self._controller.database.record(uid, str(arguments["record"]))}

    async def _call_command(self, arguments: Json) -> Json:
        cached = self._job(arguments)
        command = _adapter(_COMMANDS[arguments["kind"]]).validate_python(arguments["fields"])
        await self._controller.command(cached, command)
        return cached.view()

    async def _call_delete(self, arguments: Json) -> Json:
        await self._controller.delete([self._job(arguments)], force=bool(arguments.get("force")))
        return {}

    async def _call_apply_scale_requests(self, arguments: Json) -> Json:
        controller, requests = self._controller, self._controller.store.scale_requests
        steps = requests.file(_adapter(Filing).validate_python(arguments), controller.store.find)
        await controller.refresh_scale_requests()
        items = [
            {"result": result, "request": requests.current(filed).view(), "warnings": warnings}
            for filed, result, warnings in steps
        ]
        return {"items": items}

    async def _call_list_scale_requests(self, arguments: Json) -> Json:
        namespace, name = arguments["namespace"], arguments["name"]
        items = [
            filed.view()
            for filed in self._controller.store.scale_requests.all()
            if namespace in (None, filed.request.namespace) and name in (None, filed.request.name)
        ]
        return {"items": items}

    async def _call_delete_scale_request(self, arguments: Json) -> Json:
        requests = self._controller.store.scale_requests
        requests.delete([filed for filed in requests.all() if filed.uid == arguments["uid"]])
        await self._controller.refresh_scale_requests()
        return {}

    async def _call_apply_queue_objects(self, arguments: Json) -> Json:
        resources = self._controller.resources
        return {"items": resources.apply_queues(arguments["objects"], dry_run=arguments["dry_run"])}

    async def _call_list_queue_objects(self, _: Json) -> Json:
        return {"items": self._controller.resources.list_queues()}

    async def _call_delete_queue_object(self, arguments: Json) -> Json:
        self._controller.resources.delete_queue(arguments["uid"])
        return {}

    async def _call_queue_status(self, _: Json) -> Json:
        return await self._controller.resources.queue_report()

    async def _watch(
        self, arguments: Json, reader: asyncio.StreamReader
    ) -> AsyncGenerator[Json, None]:
        """Yields an update for each change, with the incidents since the previous update."""
        cached, after = self._job(arguments), int(arguments["after"])
        left = asyncio.ensure_future(reader.read(1))
        cached.watchers += 1
        try:
            while True:
                changed, deleted = cached.changed, cached.deleted
                incidents = self._controller.database.incidents(cached.uid, after)
                after = incidents[-1]["number"] if incidents else after
                # A connection that stays open must not take the place of another command's.
                polls = not limits.has_free_descriptors(limits.RESERVED_DESCRIPTORS - 2)
                update = {"job": cached.view(), "incidents": incidents, "deleted": deleted}
                yield update | ({"polls": True} if polls else {})
                if deleted or polls or not await unless(left, changed.wait()):
                    return
        finally:
            cached.watchers -= 1
            left.cancel()


def _describe(error: Exception) -> Json:
    if isinstance(error, FieldError):
        return {"kind": "FieldError", "error": error.problem, "path": error.path, "job": error.job}
    if isinstance(error, PacelineError):
        return {"kind": type(error).__name__, "error": str(error)}
    if isinstance(error, sqlite3.Error):
        return {"kind": "PacelineError", "error": f"cannot store the request: {error}"}
    why = limits.shortage(error) if isinstance(error, OSError) else limits.missing_installation()
    if why:
        return {"kind": "PacelineError", "error": why}
    # Without its text, which may quote the request and so the user's environment.
    log.error("a request failed: %s\n%s", type(error), "".join(format_tb(error.__traceback__)))
    return {"kind": "PacelineError", "error": f"the request failed ({type(error).__name__})"}
