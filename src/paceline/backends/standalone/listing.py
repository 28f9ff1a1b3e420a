"""Lists jobs in batches. A repeated request gets only the jobs that have changed."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping
from itertools import takewhile
from typing import Any

from paceline.backends.standalone.archive import Archive
from paceline.backends.standalone.cached_job import CachedJob

_BATCH = 200  # jobs; the event loop runs between two batches


class Listing:
    def __init__(self, archive: Archive, jobs: Mapping[str, CachedJob]) -> None:
        self._archive, self._jobs = archive, jobs
        self._epoch = os.urandom(8).hex()
        self._revision = 0
        self._membership_revision = 0  # the revision at which a job last came or went
        self._changed: dict[str, int] = {}  # the revision, by uid; the latest last

    def note(self, uid: str, *, is_new: bool = False, is_gone: bool = False) -> None:
        self._revision += 1
        self._changed.pop(uid, None)
        if not is_gone:
            self._changed[uid] = self._revision
        if is_new or is_gone:
            self._membership_revision = self._revision

    async def answer(
        self, namespace: str | None, since: list[Any], *, brief: bool, unfinished: bool
    ) -> AsyncIterator[str]:
        """Yields the pieces of one JSON object. `since` is an earlier answer's `mark`, or empty.

        `uids` come only if they may have changed.
        """
        mark = [self._epoch, self._revision]
        after = since[1] if since and since[0] == self._epoch else -1
        uids = self._uids(namespace, unfinished) if self._membership_revision > after else None
        if after < 0:
            wanted = uids or []
        else:
            latest = takewhile(lambda uid: self._changed[uid] > after, reversed(self._changed))
            wanted = [uid for uid in latest if namespace in (None, self._namespace_of(uid))]
        yield '{"items":['
        gone, comma = set[str](), ""
        for first in range(0, len(wanted), _BATCH):
            batch = wanted[first : first + _BATCH]
            views = self._archive.views(batch, brief=brief)
            views |= {u: json.dumps(self._jobs[u].view()) for u in batch if u in self._jobs}
            gone.update(uid for uid in batch if uid not in views)
            if views:
                yield comma + ",".join(views[uid] for uid in batch if uid in views)
                comma = ","
            await asyncio.sleep(0)
        uids = uids and [uid for uid in uids if uid not in gone]
        yield f'],"mark":{json.dumps(mark)},"uids":{json.dumps(uids)}}}'

    def _uids(self, namespace: str | None, unfinished: bool) -> list[str]:
        """Returns the uids, oldest first."""
        held = (e for e in self._jobs.values() if namespace in (None, e.job.namespace))
        archived = [] if unfinished else self._archive.within(namespace)
        return [uid for _, uid in sorted([*archived, *((e.created, e.uid) for e in held)])]

    def _namespace_of(self, uid: str) -> str | None:
        key = self._jobs[uid].key if uid in self._jobs else self._archive.key_of(uid)
        return key[0] if key else None
