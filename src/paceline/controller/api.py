"""The local HTTP API. It is internal: only the client of the same installation speaks it."""

import asyncio
import contextlib
import json
import os
import sqlite3
import time
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import TypeAdapter, ValidationError

from paceline import __version__
from paceline.api.model import GPU
from paceline.api.quantities import format_quantity
from paceline.controller import steering
from paceline.controller.entry import Entry
from paceline.controller.loop import Controller
from paceline.controller.submitting import Application, submit
from paceline.errors import FieldError, InputError, NotFoundError

_MAX_REQUEST_BYTES = 32 << 20
_APPLICATION = TypeAdapter(Application)


class Api:
    def __init__(self, controller: Controller) -> None:
        self.stays = False
        self.stopping = asyncio.Event()
        self._controller = controller
        self._open_requests = 0
        self._last_request = time.monotonic()
        self.application = web.Application(
            middlewares=[self._guard], client_max_size=_MAX_REQUEST_BYTES
        )
        job = "/v1/jobs/{namespace}/{name}"
        self.application.add_routes(
            [
                web.get("/v1/controller", self._status),
                web.post("/v1/controller/keep", self._keep),
                web.post("/v1/controller/stop", self._stop),
                web.get("/v1/jobs", self._list),
                web.post("/v1/jobs", self._submit),
                web.get(job, self._get),
                web.get(job + "/watch", self._watch),
                web.post(job + "/{verb}", self._steer),
            ]
        )

    @property
    def idle_seconds(self) -> float:
        if self._open_requests or self._controller.busy:
            self._last_request = time.monotonic()
        return time.monotonic() - self._last_request

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._open_requests += 1
        try:
            return await handler(request)
        except FieldError as error:
            body = {"error": error.problem, "path": error.path, "job": error.job}
            return web.json_response(body, status=400)
        except InputError as error:
            status = 404 if isinstance(error, NotFoundError) else 400
            return web.json_response({"error": str(error)}, status=status)
        except (ValidationError, json.JSONDecodeError):
            return web.json_response({"error": "the request is malformed"}, status=400)
        except sqlite3.Error as error:
            return web.json_response({"error": f"cannot store the request: {error}"}, status=500)
        finally:
            self._open_requests -= 1
            self._last_request = time.monotonic()

    def _entry(self, request: web.Request) -> Entry:
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        entry = self._controller.by_name.get((namespace, name))
        if entry is None or request.query.get("uid", entry.uid) != entry.uid:
            where = "" if namespace == "default" else f" in the namespace {namespace}"
            raise NotFoundError(f"there is no job {name}{where}; `paceline get` lists them")
        return entry

    async def _status(self, _: web.Request) -> web.Response:
        capacity = self._controller.machine.capacity
        amounts = {name: format_quantity(amount) for name, amount in capacity.amounts.items()}
        return web.json_response(
            {
                "running": True,
                "pid": os.getpid(),
                "version": __version__,
                "stays": self.stays,
                "capacity": amounts | ({GPU: str(len(capacity.gpus))} if capacity.gpus else {}),
                "jobs": len(self._controller.entries),
                "replicas": len(self._controller.replicas.living()),
            }
        )

    async def _keep(self, request: web.Request) -> web.Response:
        if (capacity := (await request.json()).get("capacity")) is not None:
            self._controller.declare_capacity(str(capacity))
        self.stays = True
        return await self._status(request)

    async def _stop(self, request: web.Request) -> web.Response:
        self.stopping.set()
        return await self._status(request)

    async def _list(self, request: web.Request) -> web.Response:
        wanted = request.query.get("namespace")
        entries = sorted(self._controller.entries.values(), key=lambda entry: entry.created)
        items = [entry.view() for entry in entries if wanted in (None, entry.job.namespace)]
        return web.json_response({"items": items})

    async def _submit(self, request: web.Request) -> web.Response:
        application = _APPLICATION.validate_python(await request.json())
        # Shielded: a replacement that has deleted the old job must go on to create the new one.
        return web.json_response(
            {"items": await asyncio.shield(submit(self._controller, application))}
        )

    async def _get(self, request: web.Request) -> web.Response:
        return web.json_response(self._entry(request).view())

    async def _watch(self, request: web.Request) -> web.StreamResponse:
        """One line for each change, with the incidents since the line before."""
        entry, response = self._entry(request), web.StreamResponse()
        after = int(request.query.get("after", 0))
        entry.watchers += 1
        try:
            await response.prepare(request)
            while True:
                changed, incidents = (
                    entry.changed,
                    self._controller.store.incidents(entry.uid, after),
                )
                after = incidents[-1]["number"] if incidents else after
                update = {"job": entry.view(), "incidents": incidents, "deleted": entry.deleted}
                with contextlib.suppress(ConnectionError):
                    await response.write(json.dumps(update).encode() + b"\n")
                    if not update["deleted"]:
                        await changed.wait()
                        continue
                return response
        finally:
            entry.watchers -= 1

    async def _steer(self, request: web.Request) -> web.Response:
        controller, verb = self._controller, request.match_info["verb"]
        body: dict[str, Any] = await request.json()
        entry, force = self._entry(request), bool(body.get("force"))
        if verb == "scale":
            steering.scale(controller, entry, body.get("role"), int(body["replicas"]))
        elif verb in ("suspend", "resume"):
            steering.set_suspended(controller, entry, verb == "suspend")
        elif verb == "restart":
            steering.restart(controller, entry, str(body["token"]))
        elif verb == "cancel":
            steering.cancel(controller, entry, force=force)
        elif verb == "delete":
            await steering.delete(controller, [entry], force=force)
        else:
            raise InputError(f"this controller cannot {verb}; restart it with `controller stop`")
        return web.json_response(entry.view())
