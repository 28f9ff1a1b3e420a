"""Keeps what `why` and `stacks` show, in two records that outlive the job's replicas."""

import asyncio
import json
import logging

from paceline.api.status import format_time
from paceline.controller.backend import Records
from paceline.controller.recorders.base import Recorder, StatusChange
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.lifecycle.failures.root_cause import stacks_of
from paceline.records.findings import of_incident, stack_groups

log = logging.getLogger(__name__)
VERSION = 1
_MAX_INCIDENTS, _MAX_BYTES = 5, 256 << 10
_RETRY_SECONDS = (1, 2, 5, 10, 30, 60)


class FindingsRecorder(Recorder):
    def __init__(self, records: Records) -> None:
        self._records = records
        self._incidents: list[Json] | None = None  # as stored, once that has been read
        self._lock = asyncio.Lock()
        self._writes: set[asyncio.Task[None]] = set()

    def after_store(self, change: StatusChange) -> None:
        before, status = change.before, change.status
        counted = status.counts != before.counts and status.incident
        if counted and counted.kind != "resize":
            self._write_later("why", change)
        probe = before.group and before.group.stack_request
        if probe and not (status.group and status.group.stack_request == probe):
            self._write_later("stacks", change)

    def close(self) -> None:
        for write in self._writes:
            write.cancel()

    def _write_later(self, name: str, change: StatusChange) -> None:
        write = asyncio.create_task(self._write(name, change))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)

    async def _write(self, name: str, change: StatusChange) -> None:
        async with self._lock:
            for pause in _RETRY_SECONDS:
                try:
                    body = await self._why(change) if name == "why" else _stacks(change)
                    await self._records.save(name, {"version": VERSION} | body)
                except PacelineError as error:
                    log.warning("%s: cannot store its record %r: %s", change.job.name, name, error)
                    await asyncio.sleep(pause if len(self._writes) < _MAX_INCIDENTS else 0)
                else:
                    self._incidents = body.get("incidents", self._incidents)
                    return

    async def _why(self, change: StatusChange) -> Json:
        assert change.status.incident
        if self._incidents is None:
            stored = await self._records.load("why") or {}
            known = stored.get("incidents") if stored.get("version") == VERSION else None
            self._incidents = known if isinstance(known, list) else []
        latest = of_incident(change.plan, change.status.incident, change.replicas)
        _fit(latest["stacks"])
        incidents = [*self._incidents, latest][-_MAX_INCIDENTS:]
        while incidents[1:] and len(json.dumps(incidents)) > _MAX_BYTES:
            del incidents[0]
        return {"incidents": incidents}


def _stacks(change: StatusChange) -> Json:
    group, round_ = change.before.group, change.before.round
    assert group and group.stack_request
    request = group.stack_request
    members = (r for r in change.replicas if r.slot in group.present and not r.gone)
    running = [r for r in members if r.state_in(round_) == "running"]
    answered = [r for r in change.replicas if r.report.stacks_for == request.id]
    return {
        "request": change.before.internal.stacks,
        "time": format_time(request.since),
        "round": round_,
        "groups": _fit(stack_groups(stacks_of(answered), None, limit=32)),
        "unanswered": [r.name for r in running if r.report.stacks_for != request.id][:100],
    }


def _fit(groups: list[Json]) -> list[Json]:
    """Shortens the stacks to fit in a record. The other threads are dropped first."""
    for key, keep in (("threads", 0), ("frames", 8), ("frames", 0)):
        if len(json.dumps(groups)) > _MAX_BYTES:
            for group in groups:
                group[key] = group[key][-keep:] if keep else []
    return groups
