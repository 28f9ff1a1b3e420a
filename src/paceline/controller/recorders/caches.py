"""Holds the compiler caches of a job's pods, for the pods that replace them or join later.

A cache holds compiled code, so it goes only to the same role of the same job, and is kept only in
memory. The pods give it to the next operator. `protocol/caches.py` has the questions.
"""

import base64
import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from paceline.controller.recorders.base import Recorder, Sender, StatusChange
from paceline.protocol.caches import MAX_JOB_BYTES, PART_BYTES
from paceline.protocol.messages import RankRequest

MAX_TOTAL_BYTES = 128 << 20
UPLOAD_SECONDS = 120.0  # after which another pod may begin to upload the same directory
# Orders share the event loop with the downloads, so a pod compiles rather than waits for long.
BYTES_A_SECOND, BACKLOG_SECONDS = 32 << 20, 5.0
_MAX_ARCHIVES = 64
_Key = tuple[str, str, str]  # a role, a machine and a directory


@dataclass
class CacheBudget:
    """What the caches of all jobs take from the operator."""

    used: int = 0
    busy_until: float = 0.0
    # From the clock, so that an id of the last operator means nothing to this operator.
    ids: "itertools.count[int]" = field(default_factory=lambda: itertools.count(time.time_ns()))


@dataclass
class _Archive:
    id: int
    size: int
    began: float
    data: bytearray = field(default_factory=bytearray)


class CacheRecorder(Recorder):
    def __init__(self, budget: CacheBudget) -> None:
        self._budget = budget
        self._held: dict[_Key, _Archive] = {}
        self._uploads: dict[_Key, _Archive] = {}
        self._is_closed = False

    def after_store(self, change: StatusChange) -> None:
        self._is_closed = change.status.final
        # A `restart` may bring other sources for an extension, with the same dates.
        if self._is_closed or change.status.internal.restart != change.before.internal.restart:
            self._clear()

    def close(self) -> None:
        self._is_closed = True
        self._clear()

    async def answer(self, sender: Sender, question: RankRequest) -> Any:
        body = question["body"]
        group = sender.slot[0], str(body["machine"])[:64]
        if "directory" not in body:
            return self._list(group, body["has"])
        key = (*group, str(body["directory"])[:500])
        if "size" in body:
            return self._begin_upload(key, int(body["size"]))
        if "data" in body:
            return self._append(key, body["id"], base64.b64decode(body["data"]), body["last"])
        if not (archive := self._held.get(key)) or archive.id != body["id"]:
            return None
        return base64.b64encode(archive.data[body["offset"] : body["offset"] + PART_BYTES]).decode()

    def _list(self, group: tuple[str, str], has: list[int]) -> list[tuple[str, int, int]]:
        found = [
            (key[2], archive.id, len(archive.data))
            for key, archive in self._held.items()
            if key[:2] == group and archive.id not in has
        ]
        now, budget = time.monotonic(), self._budget
        if budget.busy_until > now + BACKLOG_SECONDS:
            return []
        seconds = sum(length for _, _, length in found) / BYTES_A_SECOND
        budget.busy_until = max(budget.busy_until, now) + seconds
        return found

    def _begin_upload(self, key: _Key, size: int) -> int | None:
        now = time.monotonic()
        for stale in [k for k, it in self._uploads.items() if now > it.began + UPLOAD_SECONDS]:
            self._drop(self._uploads, stale)
        is_full = len({*self._held, *self._uploads, key}) > _MAX_ARCHIVES
        has_better = key in self._held and self._held[key].size >= size
        if self._is_closed or is_full or has_better or key in self._uploads:
            return None
        self._uploads[key] = _Archive(next(self._budget.ids), size, now)
        return self._uploads[key].id

    def _append(self, key: _Key, id_: int, data: bytes, is_last: bool) -> bool:
        if not (upload := self._uploads.get(key)) or upload.id != id_:
            return False
        # The archive that this upload will replace does not count against the job.
        kept = (self._held | self._uploads).values()
        is_too_much = sum(len(each.data) for each in kept) + len(data) > MAX_JOB_BYTES
        if is_too_much or self._budget.used + len(data) > MAX_TOTAL_BYTES:
            self._drop(self._uploads, key)
            return False
        upload.data += data
        self._budget.used += len(data)
        if is_last:
            self._drop(self._held, key)
            self._held[key] = self._uploads.pop(key)
        return True

    def _drop(self, archives: dict[_Key, _Archive], key: _Key) -> None:
        if archive := archives.pop(key, None):
            self._budget.used -= len(archive.data)

    def _clear(self) -> None:
        for archives in (self._held, self._uploads):
            for key in [*archives]:
                self._drop(archives, key)
