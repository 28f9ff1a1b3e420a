"""One for each controller: its metrics and its webhook, and the clerks that feed them."""

from collections.abc import Callable

from paceline.controller.observability.journal import Journal
from paceline.controller.observability.metrics import Metrics
from paceline.controller.observability.notices import Notices
from paceline.controller.observability.webhook import Webhook
from paceline.controller.recorders.base import Records
from paceline.controller.recorders.history import HistoryClerk
from paceline.controller.recorders.job_recorders import Office


class Observer:
    def __init__(self, webhook_url: str = "") -> None:
        self.metrics, self.webhook = Metrics(), Webhook(webhook_url)

    def office(self, uid: str, records: Records, touch: Callable[[], None]) -> Office:
        office = Office(records, touch)
        history = office.clerks["history"]
        assert isinstance(history, HistoryClerk)
        office.clerks["journal"] = Journal(records, touch, uid, self.metrics, history.latest)
        office.clerks["notices"] = Notices(records, touch, uid, self.webhook, self.metrics)
        return office
