"""Tells the webhook when a job ends, hangs, starts over or cannot continue in place.

A notice is stored in the same write as the status that causes it, so a crash loses no notice. Each
try is counted in the status first, so a controller that keeps crashing does not retry without end.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

from paceline.api.status import Notice, Status, format_time
from paceline.controller.observability.logs import fields
from paceline.controller.observability.metrics import Metrics
from paceline.controller.observability.webhook import Webhook
from paceline.controller.recorders.base import Recorder, StatusChange
from paceline.diagnosis.causes import FALLBACK, HANG, STARTED_OVER
from paceline.json_types import Json
from paceline.lifecycle.failures.fallback import new_fallback
from paceline.lifecycle.failures.hangs import SUSPECTED
from paceline.records.progress import new_start_over

log = logging.getLogger(__name__)
VERSION = 1
PAUSES = (1, 5, 15, 60, 120, 300, 600)  # in seconds, after each try but the last
_MAX_NOTICES = 8
_MESSAGE_CHARACTERS = 1000
_SUSPICIONS_APART_SECONDS = 600  # a very slow job is suspected and cleared again and again


class Notices(Recorder):
    def __init__(
        self, enqueue: Callable[[], None], uid: str, webhook: Webhook, metrics: Metrics
    ) -> None:
        self._enqueue, self._uid, self._webhook, self._metrics = enqueue, uid, webhook, metrics
        self._tries: dict[str, int | None] = {}  # to be stored, by id; None once it is settled
        self._stored: dict[str, int] = {}
        self._changed = asyncio.Event()
        self._is_closed = False
        self._suspected = -math.inf

    def before_store(self, change: StatusChange) -> Status:
        status = change.status
        if not (self._webhook.url or status.internal.notices):
            return status
        notices = [
            replace(notice, tries=tries)
            for notice in status.internal.notices or ()
            # A notice that is not in `_tries` is from an earlier controller.
            if (tries := self._tries.get(self._id(notice), notice.tries + 1)) is not None
            and tries <= len(PAUSES) + 2
        ]
        notices += self._new_notices(change)
        kept = tuple(notices[-_MAX_NOTICES:]) if self._webhook.url else ()
        return status.with_internal(notices=kept or None)

    def after_store(self, change: StatusChange) -> None:
        notices = {self._id(notice): notice for notice in change.status.internal.notices or ()}
        if not (notices or self._tries):
            return
        self._stored = {id_: notice.tries for id_, notice in notices.items()}
        self._tries = {i: n for i, n in self._tries.items() if n is not None or i in notices}
        self._changed.set()
        for id_ in notices.keys() - self._tries.keys():
            notice = notices[id_]
            self._tries[id_] = notice.tries
            if notice.event == SUSPECTED:
                self._suspected = notice.time
            task = asyncio.create_task(self._deliver(self._body(change, notice), notice.tries))
            self._webhook.deliveries.add(task)
            task.add_done_callback(self._webhook.deliveries.discard)

    def close(self) -> None:
        """Lets deliveries go on, because a short time to live deletes a job as it ends."""
        self._is_closed = True
        self._changed.set()

    def _new_notices(self, change: StatusChange) -> Iterator[Notice]:
        before, status = change.before, change.status

        def notice(event: str, round_: int, reason: str, message: str) -> Notice:
            now = round(change.now, 3)  # so that it is the same once it has been read back
            return Notice(event, now, round_, reason, message[:_MESSAGE_CHARACTERS])

        if before.final or change.plan.requests.delete:
            return
        is_new = not (before.group and before.group.suspected_hang)
        is_due = is_new and change.now > self._suspected + _SUSPICIONS_APART_SECONDS
        if is_due and status.group and (it := status.group.suspected_hang):
            yield notice(SUSPECTED, it.round, it.reason, it.message)
        incident = status.incident if status.counts != before.counts else None
        if incident and HANG in (incident.reason, incident.cause):
            yield notice(HANG, incident.round, incident.reason, incident.message)
        if message := new_fallback(before, status):
            assert status.incident
            yield notice(FALLBACK, status.incident.round, status.incident.reason, message)
        if start_over := new_start_over(before, status):
            yield notice(STARTED_OVER, start_over.round, STARTED_OVER, start_over.message)
        if status.final:
            yield notice(status.phase.value, status.round, status.reason, status.message)

    def _id(self, notice: Notice) -> str:
        return f"{self._uid}-{notice.event}-{round(notice.time * 1000)}"

    def _body(self, change: StatusChange, notice: Notice) -> Json:
        job, status = change.job, change.status
        who = {"namespace": job.namespace, "name": job.name, "uid": self._uid}
        return {
            "version": VERSION,
            "id": self._id(notice),
            "event": notice.event,
            "time": format_time(notice.time),
            # Chat services show this, and act on markup in it. So it has no free text of a job's.
            "text": f"Paceline job {job.namespace}/{job.name}: {notice.event}",
            "job": who | {"labels": job.metadata.labels},
            "round": notice.round,
            "reason": notice.reason,
            "message": notice.message,
            "exitCode": status.exit_code if notice.event == status.phase else None,
            "counts": asdict(status.counts),
        }

    async def _deliver(self, body: Json, first: int) -> None:
        id_, why = body["id"], "the controller kept being restarted"
        for tries in range(first, len(PAUSES) + 2):
            if not await self._is_counted(id_, tries):
                why = "it was withdrawn"
                break
            if (refusal := await self._webhook.post(body)) is None:
                return self._finish(body, "delivered", "")
            why = refusal.why
            if not refusal.is_temporary or tries > len(PAUSES):
                break
            self._log(body, "retried", why)
            await asyncio.sleep(PAUSES[tries - 1])
        return self._finish(body, "dropped", why)

    async def _is_counted(self, id_: str, tries: int) -> bool:
        self._tries[id_] = tries
        while not self._is_closed and self._stored.get(id_, tries) < tries:
            self._changed.clear()
            self._enqueue()
            await self._changed.wait()
        return bool(self._webhook.url) and id_ in self._stored

    def _finish(self, body: Json, result: str, why: str) -> None:
        self._tries[body["id"]] = None
        self._log(body, result, why)
        if not self._is_closed:
            self._enqueue()

    def _log(self, body: Json, result: str, why: str) -> None:
        self._metrics.deliveries[result] += 1
        job = body["job"]
        where = {"namespace": job["namespace"], "job": job["name"], "uid": self._uid}
        log.log(
            logging.WARNING if why else logging.INFO,
            "%s/%s: its notice %s to the webhook is %s%s",
            *(job["namespace"], job["name"], body["event"], result, why and f": {why}"),
            extra=fields(event="webhook", **where, result=result, id=body["id"]),
        )
