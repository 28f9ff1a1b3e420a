"""HTTP to the API server: connections, credentials, the rate limit and retries."""

import asyncio
import contextlib
import json
import os
import socket
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from paceline.errors import PacelineError
from paceline.kube.credentials import Credentials, load_credentials

# Less than the 90 s after which the API server closes an idle connection.
_IDLE_SECONDS = 80
# With these options the kernel detects a dead peer in seconds, on busy, idle and watch connections.
# By default it takes 15 minutes. Not every system has all of the options.
_TCP_OPTIONS = {
    "TCP_USER_TIMEOUT": 3000,
    "TCP_KEEPIDLE": 5,
    "TCP_KEEPALIVE": 5,
    "TCP_KEEPINTVL": 2,
    "TCP_KEEPCNT": 2,
}


class ApiError(PacelineError):
    """A failed request. With `code` 0 there was no answer, and a write may have been made."""

    def __init__(
        self, code: int, reason: str, message: str, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.reason, self.message = code, reason, message
        self.details = details or {}

    @classmethod
    def of_status(cls, status: Mapping[str, Any], code: int = 500) -> "ApiError":
        reason = status.get("reason", "")
        message = status.get("message") or reason or f"HTTP status {code}"
        return cls(status.get("code") or code, reason, message, status.get("details"))


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, str]
    timeout: float  # until the response begins, including retries
    body: bytes | None = None
    content_type: str = "application/json"


class _RateLimit:
    """A token bucket that holds the tokens of two seconds, and serves in order of arrival."""

    def __init__(self, rate: float) -> None:
        self._rate, self._tokens, self._at = rate, 2 * rate, time.monotonic()

    async def wait(self) -> None:
        now = time.monotonic()
        self._tokens = min(self._tokens + (now - self._at) * self._rate, 2 * self._rate) - 1
        self._at = now
        if self._tokens < 0:
            await asyncio.sleep(-self._tokens / self._rate)


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with contextlib.suppress(AttributeError, OSError):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(
        limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_socket
    )
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(),  # none; each request has its own timeout
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "paceline", "Accept": "application/json, */*"},
    )


class Transport:
    def __init__(self, context: str | None, credentials: Credentials, rate: float | None) -> None:
        self._context, self.credentials = context, credentials
        self._limit = _RateLimit(rate) if rate else None
        self._renewing = asyncio.Lock()
        self._session = _session()
        self._users = {self._session: 0}

    async def close(self) -> None:
        for session in list(self._users):
            await session.close()

    @contextlib.asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a successful response. A timeout or a broken connection becomes an ApiError."""
        if self._limit:
            await self._limit.wait()
        if time.monotonic() >= self.credentials.renew_at:
            await self._renew(self.credentials)
        deadline = time.monotonic() + request.timeout
        resent = renewed = answered = False
        while True:
            credentials, pause = self.credentials, 0.0
            try:
                async with self._connections() as session:
                    async with asyncio.timeout(deadline - time.monotonic()):
                        response = await _send(session, credentials, request)
                        failure = None if response.status < 300 else await _error_of(response)
                    if failure is None:
                        answered = True
                        async with response:
                            yield response
                        return
            except (aiohttp.ClientError, TimeoutError) as error:
                # A kept connection may have died since its last use, which only using it shows.
                broke = isinstance(error, aiohttp.ClientOSError | aiohttp.ServerDisconnectedError)
                if answered or resent or not broke:
                    raise self._unreachable(error) from None
                resent = True
                continue
            if failure.code == 401 and not renewed:
                renewed = True
                await self._renew(credentials)
                continue
            if failure.code == 429 or "Retry-After" in response.headers:
                asked = response.headers.get("Retry-After", "")
                pause = max(int(asked), 0.1) if asked.isdecimal() else 1.0
            if not pause or time.monotonic() + pause >= deadline:
                raise failure
            await asyncio.sleep(pause)

    @contextlib.asynccontextmanager
    async def socket(
        self, path: str, query: Sequence[tuple[str, str]], protocols: Sequence[str], timeout: float
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Opens a WebSocket. It never retries, because opening one may start a command."""
        given = self.credentials
        try:
            async with asyncio.timeout(timeout):
                opened = await self._session.ws_connect(
                    given.server + path, params=query, protocols=protocols, **_options(given, {})
                )
        except aiohttp.WSServerHandshakeError as error:
            raise ApiError(error.status, "", f"HTTP status {error.status}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None
        async with opened:
            yield opened

    @contextlib.asynccontextmanager
    async def _connections(self) -> AsyncIterator[aiohttp.ClientSession]:
        """Yields the session. After a failure it replaces it, since idle connections died too."""
        session = self._session
        self._users[session] += 1
        try:
            yield session
        except (aiohttp.ClientError, TimeoutError):
            if session is self._session and not session.closed:
                self._session = _session()
                self._users[self._session] = 0
            raise
        finally:
            self._users[session] -= 1
            if session is not self._session and not self._users[session]:
                del self._users[session]
                await session.close()

    async def _renew(self, stale: Credentials) -> None:
        async with self._renewing:
            if self.credentials is not stale:
                return
            try:
                fresh = await load_credentials(self._context)
            except PacelineError as error:
                raise ApiError(401, "Unauthorized", str(error)) from None
            self.credentials = stale.renewed(fresh)

    def _unreachable(self, error: Exception) -> ApiError:
        cause = getattr(error, "os_error", None) or error
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            why = getattr(error.certificate_error, "verify_message", "")
            why = f"its certificate is not trusted: {why}"
        elif isinstance(cause, socket.gaierror | ssl.SSLError):
            why = cause.strerror or str(cause)
        elif isinstance(cause, OSError) and cause.errno:
            why = os.strerror(cause.errno).lower()
        elif isinstance(error, TimeoutError):
            why = "it did not answer in time"
        else:
            why = str(error) or type(error).__name__
        reason = "Timeout" if isinstance(error, TimeoutError) else "Unreachable"
        return ApiError(0, reason, f"cannot reach the cluster at {self.credentials.server}: {why}")


def _options(credentials: Credentials, headers: dict[str, str]) -> dict[str, Any]:
    """Returns the options of aiohttp that reach the server and authenticate to it."""
    token = {"Authorization": credentials.authorization} if credentials.authorization else {}
    tls = {"ssl": credentials.tls, "server_hostname": credentials.server_name}
    return {"headers": headers | token, "proxy": credentials.proxy, **tls}


async def _send(
    session: aiohttp.ClientSession, credentials: Credentials, request: Request
) -> aiohttp.ClientResponse:
    options = _options(credentials, {"Content-Type": request.content_type})
    url, query, body = credentials.server + request.path, request.query, request.body
    return await session.request(
        request.method, url, params=query, data=body, allow_redirects=False, **options
    )


async def _error_of(response: aiohttp.ClientResponse) -> ApiError:
    async with response:
        body = await response.read()
    with contextlib.suppress(ValueError):
        if isinstance(status := json.loads(body), dict) and status.get("kind") == "Status":
            return ApiError.of_status(status, response.status)
    text = " ".join(body[:200].decode(errors="replace").split())
    return ApiError(response.status, "", text or f"HTTP status {response.status}")
