"""Writes Kubernetes Events for `kubectl describe`. An Event that cannot be written is dropped."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from paceline.api.status import Phase, Status, format_time
from paceline.backends.kubernetes.job_object import Owner
from paceline.diagnosis.causes import FALLBACK, STARTED_OVER
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import EVENTS
from paceline.lifecycle.failures.fallback import new_fallback
from paceline.records.progress import new_start_over

log = logging.getLogger(__name__)
_BACKLOG = 1000
_WORTH_AN_EVENT = (Phase.STARTING, Phase.RUNNING, Phase.SUSPENDED, Phase.SUCCEEDED, Phase.FAILED)


def events_between(before: Status, after: Status) -> Iterator[tuple[bool, str, str]]:
    """Yields for each Event whether it is a warning, its reason and its message."""
    if after.counts != before.counts and (incident := after.incident):
        is_warning = incident.kind != "resize"
        how = "; the other ranks keep running" if incident.in_place else ""
        yield is_warning, incident.reason, f"round {incident.round}: {incident.message}{how}"
    if message := new_fallback(before, after):
        yield True, FALLBACK, message
    if start_over := new_start_over(before, after):
        yield True, STARTED_OVER, start_over.message
    new_round = after.phase is Phase.RUNNING and after.round != before.round
    if (after.phase != before.phase or new_round) and after.phase in _WORTH_AN_EVENT:
        yield after.phase is Phase.FAILED, after.phase.value, after.message


class Events:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: asyncio.Queue[Json] = asyncio.Queue(_BACKLOG)

    def add(
        self, owner: Owner, warning: bool, reason: str, message: str, *, is_logged: bool = False
    ) -> None:
        if not is_logged:
            job = {"namespace": owner.namespace, "job": owner.name, "uid": owner.uid}
            extra = {"fields": {"event": "note", **job, "reason": reason}}
            log.info("%s/%s: %s: %s", owner.namespace, owner.name, reason, message, extra=extra)
        now = format_time(time.time())
        event = {
            "metadata": {"name": f"{owner.name}.{time.time_ns():x}", "namespace": owner.namespace},
            "involvedObject": owner.reference | {"namespace": owner.namespace},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": "paceline"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(asyncio.QueueFull):
            self._waiting.put_nowait(event)

    async def run(self) -> None:
        while True:
            event = await self._waiting.get()
            with contextlib.suppress(ApiError):
                await self._api.create(EVENTS, event)
