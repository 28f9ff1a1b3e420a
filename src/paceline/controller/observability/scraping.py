"""Serves GET /metrics to callers that have the token. This module is slow to import."""

import hmac
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4 as CONTENT_TYPE

_NO_TOKEN = "no token has been set; see `paceline install --metrics-secret`\n"


def route(token: str, text: Callable[[], Awaitable[str]]) -> web.RouteDef:
    async def metrics(request: web.Request) -> web.Response:
        if not token:
            return web.Response(status=403, text=_NO_TOKEN)
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        is_equal = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        if scheme.lower() != "bearer" or not is_equal:
            advice = "send the token, as Authorization: Bearer TOKEN\n"
            return web.Response(status=401, text=advice, headers={"WWW-Authenticate": "Bearer"})
        return web.Response(body=(await text()).encode(), headers={"Content-Type": CONTENT_TYPE})

    return web.get("/metrics", metrics)


async def listen(host: str | None, port: int, *routes: web.RouteDef) -> web.AppRunner:
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, host, port).start()
    return runner
