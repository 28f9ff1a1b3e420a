"""Requests to the Kubernetes API. Objects are plain decoded JSON.

A request whose connection breaks is sent once more, so a write can conflict with its own first
copy. Callers handle that as they handle a write that timed out: they read the object again.
"""

import asyncio
import builtins
import contextlib
import json
import random
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass
from typing import Literal, Self, TypeVar
from urllib.parse import quote

import aiohttp

from paceline.json_types import Json
from paceline.kube.credentials import load_credentials
from paceline.kube.transport import ApiError, Request, Transport

__all__ = ["Api", "ApiError", "Json", "Resource", "unless_absent"]


T = TypeVar("T")
_TIMEOUT = 15.0
_PAGE_TIMEOUT = 60.0
_PAGE_ITEMS = 500
_MAX_DEPTH = 100  # deeper than a valid manifest, so a manifest that is cut here is still refused
_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\[\]{}]')
_MANAGER = "paceline"
_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
    "apply": "application/apply-patch+yaml",
}


@dataclass(frozen=True)
class Resource:
    group_version: str
    plural: str
    kind: str
    namespaced: bool = True

    def path(self, namespace: str | None, *rest: str) -> str:
        root = "/apis/" if "/" in self.group_version else "/api/"
        scope = ["namespaces", namespace] if namespace and self.namespaced else []
        parts = (quote(part, safe="") for part in (*scope, self.plural, *rest) if part)
        return "/".join([root + quote(self.group_version), *parts])

    def typed(self, obj: Json) -> Json:
        return {"apiVersion": self.group_version, "kind": self.kind} | obj


class Api:
    """A client with its own connections and its own rate limit. Every failure is an ApiError."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.namespace = transport.credentials.namespace
        self.server = transport.credentials.server

    @classmethod
    async def connect(cls, context: str | None, *, rate: float | None = 200) -> Self:
        """Connects to a context, or as this pod's service account. `rate` is per second."""
        return cls(Transport(context, await load_credentials(context), rate))

    async def close(self) -> None:
        await self._transport.close()

    async def get(
        self, resource: Resource, namespace: str | None, name: str, *, timeout: float | None = None
    ) -> Json:
        return await self._call("GET", resource.path(namespace, name), {}, timeout)

    async def find(
        self, resource: Resource, namespace: str | None, name: str, *, timeout: float | None = None
    ) -> Json | None:
        """Returns the object, or None if it does not exist."""
        return await unless_absent(self.get(resource, namespace, name, timeout=timeout))

    async def discover(self, group_version: str) -> builtins.list[Json]:
        """Returns the kinds of an API group, without subresources. It needs no permission."""
        path = Resource(group_version, "", "").path(None)
        found = await unless_absent(self._call("GET", path, {}, None))
        return [each for each in found["resources"] if "/" not in each["name"]] if found else []

    async def list(
        self, resource: Resource, namespace: str | None, selector: str = "", *, fields: str = ""
    ) -> builtins.list[Json]:
        restarts = 0
        while True:
            pages = self.pages(resource, namespace, selector, fields=fields)
            try:
                return [item async for items, _ in pages for item in items]
            except ApiError as error:
                restarts += 1  # a list can expire between two pages
                if error.code != 410 or restarts > 2:
                    raise

    async def pages(
        self, resource: Resource, namespace: str | None, selector: str = "", *, fields: str = ""
    ) -> AsyncGenerator[tuple[builtins.list[Json], str], None]:
        """Yields the objects a page at a time, with the version from which to watch."""
        query = _query(labelSelector=selector, fieldSelector=fields, limit=_PAGE_ITEMS)
        while True:
            page = await self._call("GET", resource.path(namespace), query, _PAGE_TIMEOUT)
            items = [resource.typed(item) for item in page["items"] or ()]
            yield items, page["metadata"]["resourceVersion"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def watch(
        self,
        resource: Resource,
        namespace: str | None,
        version: str,
        selector: str = "",
        *,
        fields: str = "",
        seconds: float = 60,
        opened: Callable[[], None] = lambda: None,
    ) -> AsyncGenerator[tuple[str, Json], None]:
        """Yields the type and object of each event, including bookmarks, for about `seconds`."""
        lasts = max(round(seconds * random.uniform(0.75, 1.25)), 1)
        query = _query(
            watch=True,
            resourceVersion=version,
            allowWatchBookmarks=True,
            timeoutSeconds=lasts,
            labelSelector=selector,
            fieldSelector=fields,
        )
        # A stream that lasts longer than requested has stalled, even if its connection is alive.
        overdue = lasts + min(lasts, 5)
        deadline = asyncio.get_running_loop().time() + overdue
        request = Request("GET", resource.path(namespace), query, min(overdue, _TIMEOUT))
        async with (
            self._transport.open(request) as response,
            aclosing(_lines(response, deadline=deadline)) as lines,
        ):
            opened()
            async for line in lines:
                event = self._decode(line)
                if event["type"] == "ERROR":
                    raise ApiError.of_status(event["object"])
                yield event["type"], event["object"]

    async def create(
        self,
        resource: Resource,
        obj: Json,
        *,
        strict: bool = False,
        dry_run: bool = False,
        timeout: float | None = None,
    ) -> Json:
        """Creates an object. Unless `strict`, the server drops fields that it does not know."""
        path = resource.path(self._namespace_of(obj))
        query = _writing(dry_run) | _query(fieldValidation=strict and "Strict")
        return await self._call("POST", path, query, timeout, resource.typed(obj))

    async def add(self, resource: Resource, obj: Json, *, strict: bool = True) -> Json | None:
        """Creates an object. Returns None if an object of that name exists."""
        try:
            return await self.create(resource, obj, strict=strict)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
            return None

    async def replace(
        self,
        resource: Resource,
        obj: Json,
        subresource: str = "",
        *,
        dry_run: bool = False,
        timeout: float | None = None,
    ) -> Json:
        path = resource.path(self._namespace_of(obj), obj["metadata"]["name"], subresource)
        return await self._call("PUT", path, _writing(dry_run), timeout, resource.typed(obj))

    async def write(self, resource: Resource, obj: Json, *, timeout: float | None = None) -> Json:
        """Replaces an object that has a `resourceVersion`, and creates any other object."""
        write = self.replace if "resourceVersion" in obj["metadata"] else self.create
        return await write(resource, obj, timeout=timeout)

    async def patch(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        patch: Json | builtins.list[Json],
        kind: Literal["merge", "strategic", "json"] = "merge",
        *,
        subresource: str = "",
        dry_run: bool = False,
    ) -> Json:
        path = resource.path(namespace, name, subresource)
        return await self._call("PATCH", path, _writing(dry_run), None, patch, kind)

    async def apply(self, resource: Resource, obj: Json, *, dry_run: bool = False) -> Json:
        """Applies an object on the server, and takes over fields that another manager has set."""
        path = resource.path(self._namespace_of(obj), obj["metadata"]["name"])
        query = _writing(dry_run) | _query(force=True)
        return await self._call("PATCH", path, query, None, resource.typed(obj), "apply")

    async def delete(
        self,
        resource: Resource,
        namespace: str | None,
        name: str,
        *,
        uid: str | None = None,
        grace: int | None = None,
        propagation: str | None = None,
        dry_run: bool = False,
    ) -> Json:
        """Returns the object, or for some kinds a Status. A wrong `uid` is a conflict (409)."""
        options = {
            "preconditions": uid and {"uid": uid},
            "gracePeriodSeconds": grace,
            "propagationPolicy": propagation,
            "dryRun": ["All"] if dry_run else None,
        }
        return await self._call("DELETE", resource.path(namespace, name), {}, None, options)

    async def logs(
        self,
        namespace: str,
        pod: str,
        container: str,
        *,
        follow: bool = False,
        tail_lines: int | None = None,
        since_time: str | None = None,
        timeout: float | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Yields lines of a timestamp, a space and the text. Only the last may lack its newline.

        `since_time` is in RFC 3339, and counts in whole seconds. `timeout` limits the wait for the
        start of the log and, unless following, for each further part.
        """
        query = _query(
            container=container,
            timestamps=True,
            follow=follow,
            tailLines=tail_lines,
            sinceTime=since_time,
        )
        path = Resource("v1", "pods", "Pod").path(namespace, pod, "log")
        request = Request("GET", path, query, timeout or _TIMEOUT)
        async with (
            self._transport.open(request) as response,
            aclosing(_lines(response, read_timeout=None if follow else request.timeout)) as lines,
        ):
            async for line in lines:
                yield line

    def socket(
        self, path: str, query: Sequence[tuple[str, str]], protocols: Sequence[str]
    ) -> AbstractAsyncContextManager[aiohttp.ClientWebSocketResponse]:
        return self._transport.socket(path, query, protocols, _TIMEOUT)

    def _namespace_of(self, obj: Json) -> str:
        return str(obj["metadata"].get("namespace") or self.namespace)

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        timeout: float | None,
        body: object = None,
        patch_type: str = "",
    ) -> Json:
        request = Request(
            method,
            path,
            query,
            _TIMEOUT if timeout is None else timeout,
            None if body is None else _encode(body),
            _PATCH_TYPES.get(patch_type, "application/json"),
        )
        async with self._transport.open(request) as response, asyncio.timeout(request.timeout):
            return self._decode(await response.read())

    def _decode(self, data: bytes) -> Json:
        try:
            if isinstance(decoded := _parse(data), dict):
                return decoded
        except ValueError:
            pass
        raise ApiError(0, "Unreachable", f"{self.server} does not answer as Kubernetes does")


async def unless_absent(request: Awaitable[T]) -> T | None:
    """Returns the request's result, or None if its object or its kind does not exist."""
    try:
        return await request
    except ApiError as error:
        if error.code != 404:
            raise
        return None


def _parse(data: bytes) -> object:
    """Parses JSON. It cuts an object that is too deep for Python, so that a list still loads."""
    with contextlib.suppress(RecursionError):
        return json.loads(data)
    kept, depth, at = [], 0, 0
    for token in _TOKEN.finditer(data):
        if token[0] in b"[{":
            depth += 1
            if depth == _MAX_DEPTH:
                kept += [data[at : token.start()], b"null"]
        elif token[0] in b"]}":
            at = token.end() if depth == _MAX_DEPTH else at
            depth -= 1
    return json.loads(b"".join([*kept, data[at:]]))


def _encode(body: object) -> bytes:
    """Encodes JSON that is also valid YAML, with no surrogate pairs or bare control codes."""
    text = json.dumps(body, ensure_ascii=False)
    text = re.sub("[\x7f-\x9f\u2028\u2029\ufffe\uffff]", lambda c: f"\\u{ord(c[0]):04x}", text)
    return text.encode(errors="replace")


def _query(**values: object) -> dict[str, str]:
    return {
        name: "true" if value is True else str(value)
        for name, value in values.items()
        if value is not None and value is not False and value != ""
    }


def _writing(dry_run: bool) -> dict[str, str]:
    return _query(fieldManager=_MANAGER, dryRun="All" if dry_run else None)


async def _lines(
    response: aiohttp.ClientResponse,
    *,
    deadline: float | None = None,
    read_timeout: float | None = None,
) -> AsyncGenerator[bytes, None]:
    """Yields lines of any length. aiohttp's own limit is less than the largest legal object."""
    begun: list[bytes] = []
    while True:
        async with asyncio.timeout_at(deadline) if deadline else asyncio.timeout(read_timeout):
            chunk = await response.content.readany()
        if not chunk:
            break
        *ended, rest = chunk.split(b"\n")
        for end in ended:
            yield b"".join([*begun, end, b"\n"])
            begun = []
        if rest:
            begun.append(rest)
    if begun:
        yield b"".join(begun)
