"""Holds a controller's metrics and webhook, and makes the recorders that feed them."""

import logging
from collections.abc import Callable

from paceline.api.history import History
from paceline.api.status import Phase
from paceline.controller.backend import Records
from paceline.controller.observability.logs import fields
from paceline.controller.observability.metrics import Metrics
from paceline.controller.observability.notices import Notices
from paceline.controller.observability.webhook import Webhook
from paceline.controller.recorders.base import Recorder, StatusChange
from paceline.controller.recorders.caches import CacheBudget
from paceline.controller.recorders.job_recorders import JobRecorders
from paceline.diagnosis.causes import FALLBACK, STARTED_OVER
from paceline.json_types import Json
from paceline.lifecycle.failures.fallback import new_fallback
from paceline.records.progress import new_start_over

log = logging.getLogger(__name__)


class Observer:
    def __init__(self, webhook_url: str = "") -> None:
        self.metrics, self.webhook = Metrics(), Webhook(webhook_url)
        self._cache_budget = CacheBudget()

    def recorders(self, uid: str, records: Records, enqueue: Callable[[], None]) -> JobRecorders:
        recorders = JobRecorders(records, enqueue, self._cache_budget)
        recorders.by_topic["journal"] = Journal(uid, self.metrics, recorders.history.latest)
        recorders.by_topic["notices"] = Notices(enqueue, uid, self.webhook, self.metrics)
        return recorders


class Journal(Recorder):
    """Counts what happens to a job in the metrics, and writes it to the log."""

    def __init__(self, uid: str, metrics: Metrics, history: Callable[[], History | None]) -> None:
        self._uid, self._metrics, self._history = uid, metrics, history
        self._is_closed = False

    def after_store(self, change: StatusChange) -> None:
        before, status, metrics = change.before, change.status, self._metrics
        if before.final or self._is_closed:
            self.close()
            return
        metrics.count(before, status, change.now)
        metrics.histories[self._uid] = self._history
        metrics.suspected.discard(self._uid)
        roles = status.roles.values() if status.grant.sizes else ()
        metrics.spares[self._uid] = [role.spares for role in roles if role.spares]
        if status.counts != before.counts and (it := status.incident):
            where = {"role": it.role, "index": it.index, "rank": it.rank}
            what = {"kind": it.kind, "reason": it.reason, "cause": it.cause, "round": it.round}
            self._log(change, it.kind == "failure", "incident", it.kind, it.message, what | where)
        if message := new_fallback(before, status):
            self._log(change, False, "fallback", FALLBACK, message, {"round": before.round})
        if start_over := new_start_over(before, status):
            more = {"round": start_over.round}
            self._log(change, True, "startOver", STARTED_OVER, start_over.message, more)
        if status.group and (it := status.group.suspected_hang):
            metrics.suspected.add(self._uid)
            if not (before.group and before.group.suspected_hang):
                self._log(change, True, "suspicion", it.reason, it.message, {"round": it.round})
        if status.phase != before.phase or not before.conditions:
            phase, has_failed = status.phase.value, status.phase is Phase.FAILED
            state = {"phase": phase, "reason": status.reason, "round": status.round}
            self._log(change, has_failed, "phase", phase, status.message, state)
        if status.final:
            if not change.plan.requests.delete:
                metrics.count_end(status.phase, self._history(), change.now)
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self._metrics.histories.pop(self._uid, None)
        self._metrics.spares.pop(self._uid, None)
        self._metrics.suspected.discard(self._uid)

    def _log(
        self, change: StatusChange, is_bad: bool, event: str, word: str, text: str, more: Json
    ) -> None:
        job = change.job
        extra = fields(event=event, namespace=job.namespace, job=job.name, uid=self._uid, **more)
        level = logging.WARNING if is_bad else logging.INFO
        log.log(level, "%s/%s: %s: %s", job.namespace, job.name, word, text, extra=extra)
