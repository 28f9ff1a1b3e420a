"""Computes what the page shows of one job, and of the queues."""

import contextlib
import shlex
import time
from collections.abc import Iterator

from paceline.api import manifest
from paceline.api.model import load
from paceline.api.quantities import parse_quantity
from paceline.api.status import Slot, from_ranges, slot_name
from paceline.client.base import Client, Job, backoff_limit
from paceline.client.report import assemble, job_and_history
from paceline.dashboard.rows import row_of
from paceline.errors import FieldError
from paceline.json_types import Json

MAX_LANES = 24
_WAITING_SHOWN = 3


def details_of(client: Client, name: str) -> Json:
    job, record = job_and_history(client, name)
    report, spec = assemble(job, record, time.time()), job["spec"]
    return row_of(job) | {
        "message": job["status"]["message"],
        "framework": spec["framework"],
        "priority": spec.get("priority", 0),
        "autoscale": spec.get("autoscale", False),
        "suspend": spec["runPolicy"]["suspend"],
        "backoffLimit": backoff_limit(job),
        "roles": _roles(job),
        "report": report,
        **replicas_over_time(report, (record or {}).get("lineups", [])),
    }


def _roles(job: Job) -> list[Json]:
    """Returns the roles, or no roles for an invalid job, which only kubectl can create."""
    with contextlib.suppress(FieldError):
        statuses = job["status"]["roles"]
        return [
            {"name": name, "least": role.least, "most": role.most}
            | {"desired": statuses.get(name, {}).get("desired", role.replicas)}
            | {"command": _line(job["spec"]["roles"][name].get("command"))}
            for name, role in load(manifest.Job, job).spec.roles.items()
        ]
    return []


def _line(command: str | list[str] | None) -> str:
    return command if isinstance(command, str) else shlex.join(command or [])


def replicas_over_time(report: Json, lineups: list[Json]) -> Json:
    """Returns when each replica was a member, and the sizes. Culprits get their lanes first."""
    spans: dict[Slot, list[Json]] = {}
    sizes = []
    for span, members in _memberships(report, lineups):
        sizes.append(span | {"size": len(members)})
        for slot in members:
            own = spans.setdefault(slot, [])
            if own and (own[-1]["round"], own[-1]["end"]) == (span["round"], span["start"]):
                own[-1] = own[-1] | {"end": span["end"]}
            else:
                own.append(span)
    blamed = {(each.get("role"), each.get("index")) for each in report["incidents"]}
    shown = sorted(sorted(spans, key=lambda slot: (slot not in blamed, slot[1]))[:MAX_LANES])
    return {
        "lanes": [{"name": slot_name(slot), "spans": spans[slot]} for slot in shown],
        "hiddenLanes": len(spans) - len(shown),
        "sizes": sizes,
    }


def _memberships(report: Json, lineups: list[Json]) -> Iterator[tuple[Json, set[Slot]]]:
    """Yields each period with its members. All times have one format, so they compare as text."""
    for round_ in report["rounds"]:
        number, end = round_["number"], round_.get("end", report["end"])
        own = [each for each in lineups if each["round"] == number]
        dense = {(role, index) for role, size in round_["sizes"].items() for index in range(size)}
        members = [from_ranges(each["members"]) for each in own] or [dense]
        starts = [round_["start"], *(min(each["since"], end) for each in own[1:])]
        for start, until, slots in zip(starts, [*starts[1:], end], members, strict=True):
            if start < until:
                yield {"round": number, "start": start, "end": until}, slots


def queues_of(queue_status: Json, jobs: list[Job]) -> list[Json]:
    """Returns each queue with its use, and the first of `jobs` that wait in it."""
    lines: dict[str, list[Json]] = {}
    for job in jobs:
        metadata = job["metadata"]
        if "place" in (scheduled := queue_status["jobs"].get(metadata["uid"], {})):
            entry = {field: metadata[field] for field in ("namespace", "name")} | scheduled
            lines.setdefault(scheduled["queue"], []).append(entry)
    return [
        queue
        | {"use": [use | {"share": _share(use)} for use in queue["use"]]}
        | {"next": sorted(lines.get(queue["name"], []), key=lambda e: e["place"])[:_WAITING_SHOWN]}
        for queue in queue_status["queues"]
    ]


def _share(use: Json) -> float:
    used, quota = parse_quantity(use["used"]), parse_quantity(use["quota"])
    return float(used / quota) if quota else float(used > 0)
