"""Counts what the controller does, for Prometheus.

No label holds text from a job, so a job's author cannot multiply the number of series.
"""

import asyncio
import contextlib
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Literal, get_args

from paceline import __version__
from paceline.api.history import Activity, History
from paceline.api.status import Kind, Phase, SpareStatus, Status
from paceline.records.history import add_up, intervals
from paceline.scheduling.model import QueueStatus

_RECOVERY_BOUNDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
_RECONCILE_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ACTIVITIES = [each for each in get_args(Activity) if each != "unrecorded"]


Labels = dict[str, str]


class Histogram:
    """Counts observations. The library's own class would slow the start of the controller."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


def family(
    name: str,
    kind: Literal["counter", "gauge", "histogram"],
    meaning: str,
    series: Iterable[tuple[Labels, float | Histogram]],
) -> str:
    """Returns one metric family in the Prometheus text format."""
    from prometheus_client import core, generate_latest  # slow to import

    series = list(series)
    names = list(series[0][0]) if series else []
    metric = getattr(core, f"{kind.title()}MetricFamily")(f"paceline_{name}", meaning, labels=names)
    for labels, value in series:
        if isinstance(value, Histogram):
            bounds = [*(str(float(bound)) for bound in value.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(value.counts), strict=True))
            metric.add_metric(labels.values(), buckets, value.sum)
        else:
            metric.add_metric(labels.values(), value)
    return generate_latest(SimpleNamespace(collect=lambda: [metric])).decode()


def identity(*, leads: bool) -> str:
    """Returns the metrics that a standby operator also serves."""
    return family("build_info", "gauge", "Always 1.", [({"version": __version__}, 1)]) + family(
        "leader", "gauge", "Whether this process decides about jobs.", [({}, int(leads))]
    )


class Metrics:
    def __init__(self) -> None:
        self.histories: dict[str, Callable[[], History | None]] = {}  # of unfinished jobs, by uid
        self.suspected: set[str] = set()
        self.spares: dict[str, list[SpareStatus]] = {}  # of running jobs, by uid
        self.deliveries = dict.fromkeys(("delivered", "retried", "dropped"), 0)
        self._incidents = dict.fromkeys(get_args(Kind), 0)
        self._ended = dict.fromkeys((Phase.SUCCEEDED.value, Phase.FAILED.value), 0)
        self._ended_seconds: dict[str, float] = dict.fromkeys(_ACTIVITIES, 0.0)
        self._recoveries = {kind: Histogram(_RECOVERY_BOUNDS) for kind in get_args(Kind)}
        self._reconciles = Histogram(_RECONCILE_BOUNDS)

    @contextlib.contextmanager
    def reconciling(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._reconciles.observe(time.perf_counter() - began)

    def count(self, before: Status, status: Status, now: float) -> None:
        for kind in self._incidents:
            more = getattr(status.counts, f"{kind}s") - getattr(before.counts, f"{kind}s")
            self._incidents[kind] += max(more, 0)
        was_down = before.phase in (Phase.RESTARTING, Phase.SCALING)
        if was_down and status.phase is Phase.RUNNING and status.incident:
            for condition in before.conditions:
                if condition.type == Phase.RUNNING:
                    seconds = max(now - condition.last_transition_time, 0)
                    self._recoveries[status.incident.kind].observe(seconds)

    def count_end(self, phase: Phase, history: History | None, now: float) -> None:
        self._ended[phase.value] += 1
        _add_seconds(self._ended_seconds, history, now)

    async def text(self, phases: Iterable[str], queues: Mapping[str, QueueStatus]) -> str:
        counted = Counter(phases)
        jobs = {phase.value: counted[phase.value] for phase in Phase}
        seconds: dict[str, float] = dict.fromkeys(_ACTIVITIES, 0.0)
        for latest in list(self.histories.values()):
            _add_seconds(seconds, latest(), time.time())
            await asyncio.sleep(0)  # so that no decision waits for a thousand jobs' sums
        # One job that was suspended and forgotten would otherwise pull the ratio towards 0.
        total = sum(length for activity, length in seconds.items() if activity != "suspended")
        goodput = [seconds["training"] / total] if total else []
        roles = [each for of_job in self.spares.values() for each in of_job]
        spares = {key: sum(getattr(r, key) for r in roles) for key in ("desired", "ready", "hot")}
        return "".join([
            identity(leads=True),
            family("jobs", "gauge", "Jobs that exist.", _by("phase", jobs)),
            family(
                "jobs_suspected_of_hanging", "gauge", "Running jobs that seem to hang.",
                [({}, len(self.suspected))],
            ),
            family("spares", "gauge", "The spares of jobs that run.", _by("state", spares)),
            family("jobs_ended_total", "counter", "Jobs that ended.", _by("phase", self._ended)),
            family(
                "incidents_total", "counter", "Incidents that ended a round or a replica.",
                _by("kind", self._incidents),
            ),
            family(
                "recovery_seconds", "histogram", "The time until a job runs again.",
                _by("kind", self._recoveries),
            ),
            family(
                "goodput_ratio", "gauge", "Training's share of unfinished jobs' unsuspended time.",
                [({}, share) for share in goodput],
            ),
            family(
                "unfinished_job_seconds", "gauge", "Where the time of unfinished jobs has gone.",
                _by("activity", seconds),
            ),
            family(
                "ended_job_seconds_total", "counter", "Where the time of ended jobs went.",
                _by("activity", self._ended_seconds),
            ),
            *_of_queues(queues),
            family(
                "reconcile_seconds", "histogram", "One reconcile of one job, with its writes.",
                [({}, self._reconciles)],
            ),
            family(
                "webhook_attempts_total", "counter", "Requests to the webhook, by their result.",
                _by("result", self.deliveries),
            ),
        ])  # fmt: skip


def _by(
    label: str, values: Mapping[str, float | Histogram]
) -> list[tuple[Labels, float | Histogram]]:
    return [({label: key}, value) for key, value in values.items()]


def _add_seconds(seconds: dict[str, float], history: History | None, now: float) -> None:
    if history:
        end = history.end or max(now, history.spans[-1].since)
        totals = add_up(history.totals, intervals(history, history.spans, end))
        for activity in _ACTIVITIES:
            seconds[activity] += totals.get(activity, 0)


def _of_queues(queues: Mapping[str, QueueStatus]) -> Iterator[str]:
    jobs = [
        ({"queue": name, "state": state}, len(keys))
        for name, status in queues.items()
        for state, keys in (("admitted", status.admitted), ("waiting", status.waiting))
    ]
    uses = [
        ({"queue": name, "flavor": use.flavor, "resource": use.resource}, use)
        for name, status in queues.items()
        for use in status.use
    ]
    yield family("queue_jobs", "gauge", "Jobs in each queue.", jobs)
    used = [(labels, float(use.used)) for labels, use in uses]
    yield family("queue_used", "gauge", "What a queue's jobs hold.", used)
    quotas = [(labels, float(use.quota.nominal)) for labels, use in uses]
    yield family("queue_quota", "gauge", "What a queue may hold without borrowing.", quotas)
