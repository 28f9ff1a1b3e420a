"""The commands `why` and `stacks`."""

import shlex
import time
from collections.abc import Iterator

import click

from paceline.cli import options, selection
from paceline.cli.output.terminal import duration, paint_phase, plain, warn
from paceline.client import results
from paceline.client.base import Job, seconds_of
from paceline.client.why import HEALTHY, live_stacks
from paceline.diagnosis import excerpts
from paceline.json_types import Json

_GROUPS = 3  # `why` is brief; its JSON has the rest


@click.command()
@selection.job_name
@options.output
@selection.flags
def why(output: str | None, selected: selection.Selection) -> None:
    """Say why a job waits, hangs or has failed: which rank, what happened, and what to try.

    \b
    paceline why digits
    paceline why -l sweep=lr -o json
    """
    selected.show_each(output, lambda job: selected.client.why(job).raw, _print_why)


def _print_why(job: results.Job, answer: Json) -> None:
    phase = answer["phase"]
    verb = "has" if phase in ("Failed", "Succeeded") else "is"
    headline = f"{job.name} {verb} {paint_phase(phase, phase.lower())}"
    said = answer["cause"]["kind"] != HEALTHY and answer["cause"]["message"] in answer["message"]
    click.echo(headline if said else f"{headline}: {plain(answer['message'])}")
    for line in why_lines(job.raw, answer):
        click.echo(line)


@click.command()
@selection.job_name
@options.output
@selection.flags
def stacks(output: str | None, selected: selection.Selection) -> None:
    """Show what every rank is doing now. Ranks at the same place are shown once.

    The ranks are neither signalled nor paused.

    \b
    paceline stacks digits
    """

    def take(job: results.Job) -> Json:
        answer = live_stacks(selected.backend, job.raw)
        of = "" if selected.name else f"{job.name}: "
        if missing := ", ".join(answer["unanswered"]):
            warn(f"{of}no stacks from {missing}: the supervisor is missing or cannot be reached")
        elif not answer["groups"]:
            warn(f"{of}no rank was found among the job's processes")
        return answer

    def show(job: results.Job, answer: Json) -> None:
        click.echo("" if selected.name else f"{job.name}:\n", nl=False)
        for at, group in enumerate(answer["groups"]):
            click.echo("\n" * bool(at) + "\n".join(_group_lines(group, brief=False)))

    selected.show_each(output, take, show, live=True)


def why_lines(job: Job, answer: Json) -> Iterator[str]:
    cause = answer["cause"]
    if cause["kind"] == HEALTHY:
        yield "Nothing has gone wrong."
        return
    when = f", in round {cause['round']}" if cause["round"] else ""
    if cause["time"]:
        age = duration(time.time() - seconds_of(cause["time"]))
        when += (
            f", silent for {age}"
            if cause["kind"] == answer["reason"] == "SuspectedHang"
            else f", {age} ago"
        )
    details = excerpts.shorten_trace(answer["trace"])
    if len(details) == 1 and details[0].strip() in cause["message"]:
        details = []
    for group in _most_relevant(answer["stacks"]):
        details += _group_lines(group, brief=True)
    slow = [each["message"] for each in answer["stragglers"] if each["message"] != cause["message"]]
    warnings = [each for each in answer["warnings"] if each["kind"] != cause["kind"]]
    sections = {
        "Cause": [cause["kind"] + when, cause["message"], *(f"  {line}" for line in details)],
        "Others": [_others(answer)],
        "Slow": slow,
        "Paceline": [answer["action"]],
        "Try": [answer["advice"]],
        "Warning": [line for each in warnings for line in (each["message"], each["advice"])],
    }
    for label, lines in sections.items():
        for at, line in enumerate(filter(None, lines)):
            yield f"{'' if at else label + ':':<10}{plain(line)}"
    if command := _logs_command(job, cause):
        yield f"for that rank's output: {command}"


def _others(answer: Json) -> str:
    counts = {"failed in the same way": answer["alike"], "only lost a peer": answer["victims"]}
    return "; ".join(f"{n} rank{'s' * (n > 1)} {what}" for what, n in counts.items() if n)


def _most_relevant(groups: list[Json]) -> list[Json]:
    """Returns a few groups of stacks: the culprit's group first, and the largest last."""
    return groups if len(groups) <= _GROUPS else [*groups[: _GROUPS - 1], groups[-1]]


def _group_lines(group: Json, *, brief: bool) -> list[str]:
    ranks = f"rank{'s' * (len(group['ranks']) > 1)} {_spans(group['ranks'])}"
    replicas = ", ".join(f"{role}-{_spans(each)}" for role, each in group["replicas"].items())
    lines = [f"{ranks} ({replicas}): {group['summary']}"]
    lines += [f"  no stack: {group['note']}"] if group["note"] else []
    frames = group["frames"]
    if brief:
        frames = [frames[at] for at in excerpts.frames_to_show([frame["file"] for frame in frames])]
    lines += _frame_lines(frames)
    for thread in [] if brief else group["threads"]:
        lines += [f"  another thread of rank {group['ranks'][0]}:"]
        lines += [f"  {line}" for line in _frame_lines(thread)]
    return [plain(line) for line in lines]


def _frame_lines(frames: list[Json]) -> list[str]:
    return [
        f"  {excerpts.short_path(frame['file'])}:{frame['line']} in {frame['function']}"
        + (f": {frame['code']}" if frame["code"] else "")
        for frame in frames
    ]


def _spans(numbers: list[int]) -> str:
    """Formats numbers as ranges, such as 0-4,6."""
    present = set(numbers)
    starts = sorted(n for n in present if n - 1 not in present)
    ends = sorted(n for n in present if n + 1 not in present)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def _logs_command(job: Job, cause: Json) -> str:
    if cause["rank"] is None or not cause["round"]:
        return ""
    metadata, given = job["metadata"], click.get_current_context().params
    words = f"paceline logs {metadata['name']} --rank {cause['rank']} --round {cause['round']}"
    words += f" --context {shlex.quote(given['context'])}" if given["context"] else ""
    if metadata["namespace"] != "default" or given["namespace"]:
        words += f" -n {metadata['namespace']}"
    return words
