"""Computes where a job's time went, as the data that `paceline report -o json` prints."""

import time
from collections.abc import Iterator

from pydantic import ValidationError

from paceline.api.history import RECORD, VERSION, Activity, History, Span
from paceline.api.status import Status, format_time
from paceline.client.base import Client, Job, seconds_of
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.records.history import Interval, add_up, intervals, update_history
from paceline.records.savings import costs, savings

PARTS: tuple[Activity, ...] = (
    "queueing",
    "starting",
    "setup",
    "training",
    "repeated",
    "hanging",
    "recovering",
)
_ROUND_FIELDS = (
    *("number", "start", "end", "sizes", "reason"),
    *("firstStep", "firstTime", "lastStep", "lastTime", "stride", "resumedStep", "earlierStep"),
    "startedOverFrom",
)


def report_of(client: Client, name: str) -> Json:
    return assemble(*job_and_history(client, name), time.time())


def job_and_history(client: Client, name: str) -> tuple[Job, Json | None]:
    while True:
        uid = (job := client.get(name))["metadata"]["uid"]
        record = client.record(job, RECORD)
        # Read again, because a status that is older than the record would move its time backwards.
        if (job := client.get(name))["metadata"]["uid"] == uid:
            return job, record


def assemble(job: Job, record: Json | None, now: float) -> Json:
    """Returns the report. `job` must have been read after `record`."""
    metadata, status = job["metadata"], Status.load(job["status"])
    created = seconds_of(metadata["creationTimestamp"])
    history = _history(status, record, created)
    start = min(created, history.began)
    end = history.end or max(now, history.spans[-1].since)
    opening = Interval(start, history.began, history.opening, 0)
    listed = list(intervals(history, history.spans, end))
    spent = add_up(history.totals, [opening, *listed])
    seconds = {part: spent.get(part, 0) for part in PARTS}
    seconds["queueing"] += spent.get("suspended", 0)
    recorded = sum(seconds.values())
    if unrecorded := spent.get("unrecorded"):
        seconds["unrecorded"] = unrecorded
    is_known = recorded > 0 and not (history.end and history.spans[-1].activity == "unrecorded")
    data, lost = history.dump(), costs(history, listed)
    for incident in data["incidents"]:
        is_measured = "seconds" in incident.pop("pause", {})
        if (cost := lost.get(incident["number"])) or is_measured:
            incident["lostSeconds"] = round(cost.seconds, 3) if cost else 0
    return {
        "version": 1,
        "name": metadata["name"],
        "namespace": metadata["namespace"],
        "phase": status.phase.value,
        "start": format_time(start),
        "end": format_time(end),
        "wallSeconds": round(end - start, 6),
        "seconds": {part: round(value, 6) for part, value in seconds.items()},
        "suspendedSeconds": round(spent.get("suspended", 0), 6),
        "goodputPercent": round(100 * seconds["training"] / recorded, 1) if is_known else None,
        "hasSteps": history.rate is not None,
        "rounds": [{k: each[k] for k in _ROUND_FIELDS if k in each} for each in data["rounds"]],
        "incidents": data["incidents"],
        "timeline": _timeline(
            [opening, *listed] if history.spans[0].since == history.began else listed
        ),
        "samples": data["samples"],
        "savings": list(savings(history, lost, job.get("spec", {}))),
        "notes": list(_notes(history, status, bool(unrecorded))),
    }


def _history(status: Status, record: Json | None, created: float) -> History:
    if record and record.get("version") != VERSION:
        raise PacelineError("this job's history is in a newer format; upgrade Paceline")
    try:
        history = History.load(record) if record else None
    except ValidationError:
        history = None
    if not status.conditions:  # no controller has looked at it yet
        end = created if status.final else None
        return History(created, "queueing", (Span(created, "queueing"),), end=end)
    return update_history(history, status)


def _timeline(listed: list[Interval]) -> list[Json]:
    entries: list[Json] = []
    for each in listed:
        if entries and entries[-1]["activity"] == each.activity:
            entries[-1]["end"] = format_time(each.end)
        elif each.end > each.start:
            times = {"start": format_time(each.start), "end": format_time(each.end)}
            entries.append(times | {"activity": each.activity})
    return entries


def _notes(history: History, status: Status, unrecorded: bool) -> Iterator[str]:
    if unrecorded:
        yield "No history was recorded for some of this job's time; goodput leaves that time out."
    if history.rate is None and history.rounds:
        yield (
            "No step rate was seen, so all the time in which ranks ran counts as training; "
            "spec.monitor.progressPattern can tell how to find the steps."
        )
    if again := [str(each.number) for each in history.rounds if each.started_over_from is not None]:
        yield (
            f"The training started over in round{'s' * (len(again) > 1)} {', '.join(again)}; "
            "`paceline drill` checks whether a script resumes."
        )
    counts = status.counts
    incidents = counts.failures + counts.disruptions + counts.resizes
    missing = {"round": status.round - len(history.rounds)}
    missing["incident"] = incidents - len(history.incidents)
    if words := [f"{n} {noun}{'s' * (n > 1)}" for noun, n in missing.items() if n > 0]:
        yield f"Not listed: {' and '.join(words)}."
