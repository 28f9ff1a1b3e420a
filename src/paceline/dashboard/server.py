"""Serves the page and its requests on loopback, until it is told to stop."""

import asyncio
import errno
import os
import secrets
import signal
import socket
from collections.abc import Callable
from importlib import resources

from aiohttp import web

from paceline.dashboard import guard
from paceline.dashboard.routes import Routes
from paceline.errors import InputError

_HOST = "127.0.0.1"
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_REQUEST_BYTES = 4096


def listen(port: int, *, or_any: bool) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        if or_any and error.errno == errno.EADDRINUSE:
            return listen(0, or_any=False)
        problem = os.strerror(error.errno or 0).lower()
        raise InputError(f"--port {port}: {problem}; choose another, or 0 for any") from None


def application(routes: Routes, token: str) -> web.Application:
    directory = resources.files("paceline.dashboard") / "static"
    files = {each.name: each.read_bytes() for each in directory.iterdir() if _type_of(each.name)}

    def file(name: str) -> web.Response:
        return web.Response(body=files[name], content_type=_type_of(name), charset="utf-8")

    async def page(request: web.Request) -> web.Response:
        """Returns the page even without a token, which is in the browser after a reload."""
        response = file("index.html")
        if not guard.matches(request.query.get("token", ""), token):
            response.set_status(401)
            response.headers.update(guard.CHALLENGE)
        return response

    async def asset(request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return file(name) if name in files else guard.refusal(404, "there is no such file")

    app = web.Application(middlewares=[guard.guard(token)], client_max_size=_REQUEST_BYTES)
    app.add_routes([web.get("/", page), web.get("/static/{name}", asset, name="asset")])
    app.add_routes(routes.table())
    app.on_response_prepare.append(guard.add_headers)
    return app


def _type_of(name: str) -> str | None:
    return _TYPES.get(name.rpartition(".")[2])


async def serve(routes: Routes, listener: socket.socket, announce: Callable[[str], None]) -> None:
    """Serves until a signal comes. `announce` gets the address when the server is ready."""
    token, stop = secrets.token_urlsafe(24), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(application(routes, token), access_log=None, shutdown_timeout=0.5)
    await runner.setup()
    closing_tails = asyncio.create_task(routes.close_idle_tails())
    try:
        await web.SockSite(runner, listener).start()
        announce(f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}")
        await stop.wait()
    finally:
        closing_tails.cancel()
        await runner.cleanup()
