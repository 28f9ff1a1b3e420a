"""The command `report`."""

import textwrap
from collections.abc import Iterator

import click

from paceline.cli import options, selection
from paceline.cli.output.terminal import duration, plain
from paceline.client.base import seconds_of
from paceline.client.report import report_of
from paceline.client.results import Job
from paceline.json_types import Json

_LABELS = {"repeated": "repeated work", "setup": "script set-up"}
_BAR_WIDTH = 30
_MESSAGE_WIDTH, _NOTE_WIDTH = 160, 100


@click.command()
@selection.job_name
@options.output
@selection.flags
def report(output: str | None, selected: selection.Selection) -> None:
    """Show a job's rounds and incidents, and where its time went.

    \b
    paceline report digits
    paceline report digits -o json
    """
    selected.show_each(output, lambda job: report_of(selected.backend, job.name), _print)


def _print(_: Job, data: Json) -> None:
    notes = [line for note in data["notes"] for line in textwrap.wrap(note, _NOTE_WIDTH)]
    parts = [_headline(data)], [*_timeline(data)], [*_parts(data)], [*_savings(data)], notes
    click.echo("\n\n".join("\n".join(map(plain, lines)) for lines in parts if lines))


def _duration(seconds: float) -> str:
    return f"{max(seconds, 0):.1f}s" if seconds < 59.95 else duration(round(seconds))


def _headline(data: Json) -> str:
    goodput = data["goodputPercent"]
    verdict = "goodput is not known" if goodput is None else f"goodput {goodput:.1f}%"
    if goodput and not data["hasSteps"]:
        verdict = f"goodput at most {goodput:.1f}%"
    return f"{data['name']}: {data['phase']} after {_duration(data['wallSeconds'])}, {verdict}"


def _timeline(data: Json) -> Iterator[str]:
    events = [(each["start"], 2, _round(each, data["end"])) for each in data["rounds"]]
    for each in data["incidents"]:
        message = plain(each["message"])
        message = message[: _MESSAGE_WIDTH - 3] + "..." if message[_MESSAGE_WIDTH:] else message
        events.append((each["time"], 0, f"  {each['kind']}: {message}{_cost(each)}"))
        if why := each.get("fallback"):
            events.append((each["time"], 1, f"    not recovered in place: {why}"))
    for stamp, _, text in sorted(events):
        yield f"{'+' + _duration(seconds_of(stamp) - seconds_of(data['start'])):>9}  {text}"


def _cost(incident: Json) -> str:
    facts = []
    if incident.get("inRound"):
        facts.append("recovered in place" if incident.get("inPlace") else "the round went on")
    if "lostSeconds" in incident:
        facts.append(f"cost {_duration(incident['lostSeconds'])}")
    return f" ({', '.join(facts)})" if facts else ""


def _savings(data: Json) -> Iterator[str]:
    if data["savings"]:
        yield "In these incidents, the job would have saved about:"
    for each in data["savings"]:
        condition = each["condition"] and f", {each['condition']}"
        yield f"{_duration(each['seconds']):>9}  with {each['option']}{condition}"


def _round(round_: Json, now: str) -> str:
    sizes = ", ".join(f"{size} {role}{'s' * (size > 1)}" for role, size in round_["sizes"].items())
    lasted = _duration(seconds_of(round_.get("end", now)) - seconds_of(round_["start"]))
    text = f"round {round_['number']}: {sizes} for {lasted}{'' if 'end' in round_ else ' so far'}"
    if "firstStep" in round_:
        text += f", steps {round_['firstStep']} to {round_['lastStep']}"
    if "startedOverFrom" in round_:
        text += f" (started over; the job had reached step {round_['startedOverFrom']})"
    return text


def _parts(data: Json) -> Iterator[str]:
    for part, seconds in data["seconds"].items():
        share = seconds / data["wallSeconds"] if data["wallSeconds"] else 0
        line = f"{_LABELS.get(part, part):<14}{_duration(seconds):>8}{share:>8.1%}"
        line += "  " + "#" * round(share * _BAR_WIDTH)
        if part == "queueing" and data["suspendedSeconds"]:
            line = f"{line.rstrip()}  (suspended for {_duration(data['suspendedSeconds'])})"
        yield line.rstrip()
