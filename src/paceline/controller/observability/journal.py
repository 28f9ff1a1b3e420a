"""The clerk that counts and logs what happens to a job."""

import logging
from collections.abc import Callable

from paceline.api.history import History
from paceline.api.status import Phase
from paceline.controller.observability.logs import fields
from paceline.controller.observability.metrics import Metrics
from paceline.controller.recorders.base import Clerk, Decided, Json, Records
from paceline.diagnosis.causes import STARTED_OVER
from paceline.lifecycle.start_over import new_start_over

log = logging.getLogger(__name__)


class Journal(Clerk):
    def __init__(
        self,
        records: Records,
        touch: Callable[[], None],
        uid: str,
        metrics: Metrics,
        history: Callable[[], History | None],
    ) -> None:
        super().__init__(records, touch)
        self._uid, self._metrics, self._history = uid, metrics, history
        self._is_closed = False

    def follow(self, decided: Decided) -> None:
        before, status, metrics = decided.before, decided.status, self._metrics
        if before.final or self._is_closed:
            self.close()
            return
        metrics.count(before, status, decided.now)
        metrics.histories[self._uid] = self._history
        metrics.suspected.discard(self._uid)
        if status.counts != before.counts and (it := status.incident):
            where = {"role": it.role, "index": it.index, "rank": it.rank}
            what = {"kind": it.kind, "reason": it.reason, "cause": it.cause, "round": it.round}
            self._say(decided, it.kind == "failure", "incident", it.kind, it.message, what | where)
        if start_over := new_start_over(before, status):
            more = {"round": start_over.round}
            self._say(decided, True, "startOver", STARTED_OVER, start_over.message, more)
        if status.group and (it := status.group.suspicion):
            metrics.suspected.add(self._uid)
            if not (before.group and before.group.suspicion):
                self._say(decided, True, "suspicion", it.reason, it.message, {"round": it.round})
        if status.phase != before.phase or not before.conditions:
            phase, has_failed = status.phase.value, status.phase is Phase.FAILED
            state = {"phase": phase, "reason": status.reason, "round": status.round}
            self._say(decided, has_failed, "phase", phase, status.message, state)
        if status.final:
            if not decided.plan.requests.delete:
                metrics.count_end(status.phase, self._history(), decided.now)
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self._metrics.histories.pop(self._uid, None)
        self._metrics.suspected.discard(self._uid)

    def _say(
        self, decided: Decided, is_bad: bool, event: str, word: str, text: str, more: Json
    ) -> None:
        job = decided.job
        extra = fields(event=event, namespace=job.namespace, job=job.name, uid=self._uid, **more)
        level = logging.WARNING if is_bad else logging.INFO
        log.log(level, "%s/%s: %s: %s", job.namespace, job.name, word, text, extra=extra)
