"""Holds a controller's metrics and webhook, and makes the recorders that feed them."""

from collections.abc import Callable

from paceline.controller.backend import Records
from paceline.controller.observability.journal import Journal
from paceline.controller.observability.metrics import Metrics
from paceline.controller.observability.notices import Notices
from paceline.controller.observability.webhook import Webhook
from paceline.controller.recorders.job_recorders import JobRecorders


class Observer:
    def __init__(self, webhook_url: str = "") -> None:
        self.metrics, self.webhook = Metrics(), Webhook(webhook_url)

    def recorders(self, uid: str, records: Records, enqueue: Callable[[], None]) -> JobRecorders:
        recorders = JobRecorders(records, enqueue)
        recorders.by_topic["journal"] = Journal(uid, self.metrics, recorders.history.latest)
        recorders.by_topic["notices"] = Notices(enqueue, uid, self.webhook, self.metrics)
        return recorders
