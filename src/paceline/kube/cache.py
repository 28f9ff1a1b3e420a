"""A watched cache of the objects of one kind. It never goes back to an older version.

Resource versions are compared as numbers. Within one kind they are the store's revisions, so they
order the writes to different objects as well as the writes to one object.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from paceline.json_types import Json
from paceline.kube.api import Api, ApiError, Resource

T = TypeVar("T")
U = TypeVar("U")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0

_log = logging.getLogger(__name__)


@dataclass
class _Scope:
    """One list and watch, of one namespace or of all namespaces."""

    namespace: str | None
    version: int = 0  # every change up to this one has been seen, deletions too
    listed: bool = False
    error: ApiError | None = None


@dataclass(frozen=True, slots=True)
class _Entry(Generic[T]):
    scope: _Scope
    version: int
    view: T


@dataclass(eq=False)
class _View(Generic[T]):
    """What one reader keeps of each object."""

    _kind: str
    _on_change: Callable[[T | None, T | None], None]
    _slim: Callable[[Json], T]
    _key_of: Callable[[T], str] | None = None
    entries: dict[str, _Entry[T]] = field(default_factory=dict)
    index: dict[str, dict[str, T]] = field(default_factory=dict)  # by key, and then by uid

    def entry_for(self, scope: _Scope, obj: Json) -> _Entry[T] | None:
        """Returns a new entry, or None if this version is known or cannot be read."""
        metadata, version = obj["metadata"], _version(obj)
        if (cached := self.entries.get(metadata["uid"])) and cached.version >= version:
            return None
        try:
            return _Entry(scope, version, self._slim(obj))
        except Exception:
            where = metadata.get("namespace"), metadata.get("name")
            _log.exception("cannot read the %s %s/%s", self._kind, *where)
            return None

    def replace(self, scope: _Scope, found: dict[str, _Entry[T] | None]) -> None:
        for uid, cached in list(self.entries.items()):
            if cached.scope is scope and uid not in found:
                self.remove(uid, scope.version)
        for uid, entry in found.items():
            self.store(uid, entry)

    def store(self, uid: str, entry: _Entry[T] | None) -> None:
        cached = self.entries.get(uid)
        if entry and (cached is None or cached.version < entry.version):
            self.entries[uid] = entry
            self._notify(uid, cached.view if cached else None, entry.view)

    def remove(self, uid: str, version: int) -> None:
        if (cached := self.entries.get(uid)) and cached.version <= version:
            del self.entries[uid]
            self._notify(uid, cached.view, None)

    def _notify(self, uid: str, old: T | None, new: T | None) -> None:
        try:
            if key_of := self._key_of:
                if old and (not new or key_of(new) != key_of(old)):
                    del self.index[key := key_of(old)][uid]
                    if not self.index[key]:
                        del self.index[key]
                if new:
                    self.index.setdefault(key_of(new), {})[uid] = new
            self._on_change(old, new)
        except Exception:
            _log.exception("cannot handle a change to a %s", self._kind)


class Cache(Generic[T]):
    """Keeps `slim(object)` by uid, and calls `on_change(old, new)` once it has changed.

    Where `slim` raises, that is logged, and the entry stays as it was. With `index`, which
    gives a kept object's key, `with_key` finds objects by that key.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        namespaces: Sequence[str],
        on_change: Callable[[T | None, T | None], None],
        *,
        selector: str = "",
        slim: Callable[[Json], T],
        index: Callable[[T], str] | None = None,
        fields: str = "",
        watch_seconds: float = 60,
    ) -> None:
        self.synced = asyncio.Event()
        self._api, self.resource = api, resource
        self._selector, self._fields, self._watch_seconds = selector, fields, watch_seconds
        self._scopes = {name: _Scope(name) for name in namespaces} or {"": _Scope(None)}
        self._own = _View(resource.kind, on_change, slim, index)
        self._views: list[_View[Any]] = [self._own]
        self._task: asyncio.Task[None] | None = None

    def share(
        self, on_change: Callable[[U | None, U | None], None], slim: Callable[[Json], U]
    ) -> None:
        """Adds a reader that uses the same list and watch. Call it before `run`."""
        self._views.append(_View(self.resource.kind, on_change, slim))

    @property
    def error(self) -> ApiError | None:
        """Why the cache may be out of date, or None."""
        return next((scope.error for scope in self._scopes.values() if scope.error), None)

    def get(self, uid: str) -> T | None:
        entry = self._own.entries.get(uid)
        return entry.view if entry else None

    def with_key(self, key: str) -> list[T]:
        """Returns the objects that have this key in the index, the latest to appear first."""
        return [*reversed(self._own.index.get(key, {}).values())]

    def values(self) -> list[T]:
        return [entry.view for entry in self._own.entries.values()]

    def put(self, obj: Json) -> None:
        """Records the response to our own write. The object must match the selector."""
        metadata = obj["metadata"]
        scope = self._scopes.get("") or self._scopes.get(metadata.get("namespace"))
        # If the watch has got that far, the entry is this or newer, or has been deleted since.
        if scope and "uid" in metadata and _version(obj) > scope.version:
            self._store(scope, obj)

    async def run(self) -> None:
        """Lists and watches until it is cancelled. It retries after every ApiError."""
        async with asyncio.TaskGroup() as tasks:
            for scope in self._scopes.values():
                tasks.create_task(self._list_and_watch(scope))

    def start(self, tasks: asyncio.TaskGroup) -> None:
        """Runs the cache until `stop` is called. It is for a kind that may be uninstalled."""
        self._task = tasks.create_task(self.run())

    def stop(self) -> None:
        """Ends the watch, and tells `on_change` that each object is gone."""
        if self._task:
            self._task.cancel()
        for uid, entry in list(self._own.entries.items()):
            self._own.remove(uid, entry.version)

    async def _list_and_watch(self, scope: _Scope) -> None:
        pause, must_list = 0.0, True
        while True:
            began = time.monotonic()
            try:
                if must_list:
                    await self._list(scope)
                    must_list = False
                await self._watch(scope)
            except ApiError as error:
                if error.code == 410 or "Too large resource version" in error.message:
                    must_list = True
                else:
                    if scope.error is None or scope.error.message != error.message:
                        _log.warning("cannot watch %s: %s", self.resource.plural, error)
                    scope.error = error
            # Attempts that end quickly must not overload the server, whatever ended them.
            if time.monotonic() - began > _LONGEST_PAUSE:
                pause = 0.0
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)

    async def _list(self, scope: _Scope) -> None:
        found: dict[_View[Any], dict[str, _Entry[Any] | None]] = {view: {} for view in self._views}
        pages = self._api.pages(self.resource, scope.namespace, self._selector, fields=self._fields)
        async for items, version in pages:
            for view, entries in found.items():
                entries |= {obj["metadata"]["uid"]: view.entry_for(scope, obj) for obj in items}
            listed_at = int(version)
        if listed_at < scope.version:
            problem = "the cluster's state is older than before; after a restore, restart Paceline"
            raise ApiError(0, "Stale", problem)
        scope.version, scope.listed, scope.error = listed_at, True, None
        for view, entries in found.items():
            view.replace(scope, entries)
        if all(each.listed for each in self._scopes.values()):
            self.synced.set()

    async def _watch(self, scope: _Scope) -> None:
        def opened() -> None:
            scope.error = None

        events = self._api.watch(
            self.resource,
            scope.namespace,
            str(scope.version),
            self._selector,
            fields=self._fields,
            seconds=self._watch_seconds,
            opened=opened,
        )
        async with aclosing(events):
            async for kind, obj in events:
                if (version := _version(obj)) <= scope.version:
                    continue
                scope.version = version
                if kind == "DELETED":
                    for view in self._views:
                        view.remove(obj["metadata"]["uid"], version)
                elif kind != "BOOKMARK":
                    self._store(scope, obj)

    def _store(self, scope: _Scope, obj: Json) -> None:
        for view in self._views:
            view.store(obj["metadata"]["uid"], view.entry_for(scope, obj))


def _version(obj: Json) -> int:
    return int(obj["metadata"].get("resourceVersion") or 0)
