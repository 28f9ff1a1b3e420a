"""Checks every request, because anyone who can control jobs can stop other people's work."""

import hmac
import re
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Middleware

# With any port, since a tunnel may use another than ours.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # The browser then refuses to parse any string as HTML, whatever our scripts may come to do.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
CHALLENGE = {"WWW-Authenticate": "Bearer"}


def matches(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())


def guard(token: str) -> Middleware:
    """Requires the token in a header. A browser would send a cookie to every port of this host."""

    @web.middleware
    async def check(
        request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        headers = request.headers
        if not _LOOPBACK.fullmatch(host := headers.get("Host", "")):
            return refusal(403, "the dashboard answers only as 127.0.0.1 or localhost")
        # A link from elsewhere may lead to the page, which holds no data.
        is_visit = request.path == "/" and headers.get("Sec-Fetch-Mode") == "navigate"
        is_foreign = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if headers.get("Origin") not in (None, f"http://{host}") or (is_foreign and not is_visit):
            return refusal(403, "the dashboard answers only its own page")
        is_open = request.path == "/" or request.match_info.route.name == "asset"
        if not (is_open or matches(headers.get("Authorization", ""), f"Bearer {token}")):
            response = refusal(401, "open the address that `paceline dashboard` has printed")
            response.headers.update(CHALLENGE)
            return response
        return await handler(request)

    return check


def refusal(status: int, text: str) -> web.Response:
    return web.json_response({"error": text}, status=status)


async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
