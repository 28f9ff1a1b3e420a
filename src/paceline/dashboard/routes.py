"""Answers the requests of the page. They are not a public interface: scripts use the client."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Literal, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, ValidationError

from paceline import __version__
from paceline.api.commands import Command, Restart, Resume, Scale, Suspend
from paceline.api.rules import no_such_job
from paceline.client.base import FINAL, Client, Job, in_namespace, is_over
from paceline.client.why import explain, live_stacks
from paceline.dashboard.details import details_of, queues_of
from paceline.dashboard.guard import refusal
from paceline.dashboard.rows import Feed, Rows
from paceline.dashboard.tails import Choice, Tail
from paceline.errors import InputError, NotFoundError, PacelineError, spell
from paceline.json_types import Json

T = TypeVar("T")
_COMMANDS: dict[str, Callable[[], Command]] = {
    "suspend": Suspend,
    "resume": Resume,
    "restart": Restart,
}
_TAIL_SECONDS = 30.0  # for which a log is kept after a page has last asked for it


class _Action(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    uid: str  # so that a later job of the same name is never taken for the one on the page
    verb: Literal["scale", "suspend", "resume", "restart", "delete", "stacks"]
    role: str | None = None
    replicas: int | None = None


class Routes:
    def __init__(self, client: Client, *, context: str | None, all_namespaces: bool) -> None:
        self._client, self._context, self._everywhere = client, context, all_namespaces
        self._feed = Feed(client, all_namespaces=all_namespaces)
        self._rows = Rows()
        self._tails: dict[str, Tail] = {}

    def table(self) -> list[web.RouteDef]:
        job = "/api/jobs/{namespace:[a-z0-9][-a-z0-9]*}/{name}"
        return [
            web.get("/api/jobs", _answering(self._jobs)),
            web.get("/api/queues", _answering(self._queues)),
            web.get(job, _answering(self._job)),
            web.get(f"{job}/why", _answering(self._why)),
            web.get(f"{job}/logs", _answering(self._logs)),
            web.post(job, _answering(self._act)),
        ]

    async def close_idle_tails(self) -> None:
        while True:
            await asyncio.sleep(_TAIL_SECONDS / 3)
            stale = time.monotonic() - _TAIL_SECONDS
            idle = [uid for uid, tail in self._tails.items() if tail.used < stale]
            closing = [_in_thread(self._tails.pop(uid).close) for uid in idle]
            await asyncio.gather(*closing, return_exceptions=True)

    async def _jobs(self, request: web.Request) -> Json:
        self._rows.update(self._feed.jobs)
        namespace = None if self._everywhere else self._client.namespace
        return self._rows.since(request.query.get("since", "")) | {
            "now": time.time(),
            "trouble": self._feed.trouble,
            "scope": {"context": self._context, "namespace": namespace, "version": __version__},
        }

    async def _queues(self, _: web.Request) -> Json:
        jobs = [job for job in self._feed.jobs if job["status"]["phase"] not in FINAL]
        status = await _in_thread(lambda: self._client.queue_status(jobs))
        self._rows.set_queues({uid: each.get("queue", "") for uid, each in status["jobs"].items()})
        return {"queues": queues_of(status, jobs)}

    async def _job(self, request: web.Request) -> Json:
        client = self._client_for(request)
        return await _in_thread(lambda: details_of(client, request.match_info["name"]))

    async def _why(self, request: web.Request) -> Json:
        job = await self._find(request, request.query.get("uid"))
        return await _in_thread(lambda: explain(self._client_for(request), job))

    async def _logs(self, request: web.Request) -> Json:
        query = request.query
        round_ = query.get("round", "")
        if round_ and not (round_.isdecimal() and len(round_) < 20):
            raise InputError(f"round: {round_!r} is not a number")
        number = int(round_) if round_ else None
        choice = Choice(query.get("source", ""), number, query.get("text", ""))
        job = await self._find(request, query.get("uid"))
        if (uid := job["metadata"]["uid"]) not in self._tails:
            self._tails[uid] = Tail(self._client.log_reader(job))
        tail, cursor = self._tails[uid], query.get("since", "")
        tail.used = time.monotonic()
        return await _in_thread(lambda: tail.since(cursor, choice, is_over=is_over(job)))

    async def _act(self, request: web.Request) -> Json:
        try:
            action = _Action.model_validate_json(await request.read())
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{spell(first['loc']) or 'the request'}: {first['msg']}") from None
        client, job = self._client_for(request), await self._find(request, action.uid)
        return await _in_thread(lambda: _perform(client, job, action))

    def _client_for(self, request: web.Request) -> Client:
        namespace, name = request.match_info["namespace"], request.match_info["name"]
        if namespace == self._client.namespace:
            return self._client
        if not self._everywhere:
            raise NotFoundError(f"{name} is in another namespace; start the dashboard with -A")
        return in_namespace(self._client, namespace)

    async def _find(self, request: web.Request, uid: str | None) -> Job:
        client, name = self._client_for(request), request.match_info["name"]
        job = await _in_thread(lambda: client.get(name))
        if uid not in (None, job["metadata"]["uid"]):
            raise no_such_job(client.namespace, name)
        return job


def _perform(client: Client, job: Job, action: _Action) -> Json:
    if action.verb == "stacks":
        return live_stacks(client, job)
    if action.verb == "delete":
        client.delete(job)
    elif action.verb != "scale":
        client.send_command(job, _COMMANDS[action.verb]())
    elif action.replicas is None:
        raise InputError("replicas: give the new number of replicas")
    else:
        job = client.send_command(job, Scale(action.replicas, action.role))
        return {"shortfall": job["status"]["grant"]["shortfall"]}
    return {}


def _answering(
    handle: Callable[[web.Request], Awaitable[Json]],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def answer(request: web.Request) -> web.Response:
        try:
            return web.json_response(await handle(request))
        except NotFoundError as error:
            return refusal(404, str(error))
        except InputError as error:
            return refusal(400, str(error))
        except (PacelineError, OSError) as error:
            return refusal(502, str(error))

    return answer


async def _in_thread(work: Callable[[], T]) -> T:
    """Runs the work in its own thread, so that a slow deletion blocks neither a page nor Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
