"""The command `get`."""

import contextlib
import time
from collections.abc import Iterator

import click

from paceline.cli import completion, options
from paceline.cli.commands import queue
from paceline.cli.output.terminal import Row, Table, duration, plain, print_object, warn
from paceline.client import naming
from paceline.client.base import (
    JOB,
    SCALE_REQUEST,
    Client,
    Job,
    current_progress,
    replica_counts,
    seconds_of,
)
from paceline.client.selectors import Selects, parse_selector
from paceline.client.targets import Target
from paceline.client.watcher import Change, changes_by_name, changes_in
from paceline.errors import InputError, NotFoundError
from paceline.json_types import Json

_NOUNS = {JOB: "jobs", SCALE_REQUEST: "scale requests"}
_MESSAGE_WIDTH = 80
# Room for later values, so that the lines of a watch stay in their columns.
_WIDTHS = {"PHASE": len("Restarting"), "AGE": 6, "STEP": 11, "RATE": 6, "LEFT": 6}
_POLL_SECONDS = 0.5
_STALE_SECONDS = 60  # a job whose steps have stopped has no rate to show


@click.command()
@click.argument("words", nargs=-1, metavar="[KIND] [NAME]", shell_complete=completion.job_names)
@click.option(
    "-o",
    "--output",
    type=click.Choice(["json", "yaml", "wide", "name", "status"]),
    help="status prints only the status, in the format in which the job was written.",
)
@options.selector("Only jobs with these labels")
@options.all_namespaces
@click.option("-w", "--watch", is_flag=True, help="Keep running, and print each job that changes.")
@options.target
def get(
    words: tuple[str, ...],
    output: str | None,
    selector: str | None,
    all_namespaces: bool,
    watch: bool,
    target: Target,
) -> None:
    """Show jobs, scale requests or queues.

    \b
    paceline get
    paceline get -w -l sweep=lr
    paceline get digits -o json
    paceline get scalerequests
    paceline get queues
    """
    name, selects = _name_in(words), parse_selector(selector or "")
    client = target.connect(warn)
    kind, single = _resolve(client, name)
    if single and selector:
        raise InputError(options.NAME_OR_SELECTOR)
    if kind not in _NOUNS and watch:
        raise InputError("-w is for jobs and scale requests, not for queue objects")
    if kind not in _NOUNS and output == "status":
        raise InputError("-o status is for jobs; `paceline queue` shows the status of queues")
    brief = output in (None, "wide", "name")
    table, shown = Table(**_WIDTHS) if watch else Table(PHASE=_WIDTHS["PHASE"]), dict[str, Row]()
    for batch in _changes(client, kind, single, selects, all_namespaces, brief):
        changed = [job for job, deleted in batch if not deleted]
        if output in ("json", "yaml"):
            changed = [_with_aimaster(job) for job in changed]
            for value in changed if watch or single else [{"items": changed}]:
                click.echo("---\n" if watch and output == "yaml" else "", nl=False)
                print_object(value, output)
        elif changed and output == "status":
            from paceline.formats.integrations import foreign_status  # slow to import

            for job in changed:
                click.echo("" if single and not watch else f"--- # {naming.label(job)}\n", nl=False)
                print_object(foreign_status.status_as_written(job), "yaml")
        elif batch and output == "name":
            click.echo("".join(f"{naming.label(job)}\n" for job in changed), nl=False)
        elif batch and kind not in _NOUNS:
            queue.print_objects(changed, all_namespaces)
        elif batch and output != "status":
            if rows := _changed_rows(batch, shown, output == "wide", all_namespaces):
                table.print(rows)
        elif not watch:
            click.echo(f"No {_NOUNS.get(kind, name)}.", err=True)
        if not watch:
            return


def _name_in(words: tuple[str, ...]) -> str | None:
    """Returns the name in the arguments. As for kubectl, KIND NAME means KIND/NAME."""
    if len(words) > 2 or (len(words) == 2 and not naming.kind_named(words[0])):
        raise InputError("get takes one name; give no name for all jobs, or use -l SELECTOR")
    return "/".join(words) if words else None


def _resolve(client: Client, name: str | None) -> tuple[str, Json | None]:
    """Returns the kind to show, and the object if the name refers to one object."""
    try:
        found = None if name is None else naming.find(client, name)
    except NotFoundError:
        if name and (kind := naming.kind_named(name)):
            return kind, None
        raise
    return found["kind"] if found else JOB, found


def _changes(
    client: Client, kind: str, single: Json | None, selects: Selects, everywhere: bool, brief: bool
) -> Iterator[list[Change]]:
    """Yields the objects as they are now, and then each batch of changes."""

    def polls() -> Iterator[list[Json]]:
        while True:
            if single:
                yield [naming.find(client, naming.label(single))]
            else:
                yield client.list_objects(kind, all_namespaces=everywhere)
            time.sleep(_POLL_SECONDS)

    if kind != JOB:
        yield from changes_in(polls(), selects)
    elif single:
        with contextlib.suppress(NotFoundError):
            yield from ([change] for change in changes_by_name(client, single))
    else:
        yield from changes_in(client.listings(all_namespaces=everywhere, brief=brief), selects)


def _changed_rows(
    batch: list[Change], shown: dict[str, Row], wide: bool, everywhere: bool
) -> list[Row]:
    """Returns the rows that have changed. Many changes of a status do not show in its row."""
    rows = []
    for job, deleted in batch:
        row, uid = row_of(job, wide, everywhere), job["metadata"]["uid"]
        if deleted:
            shown.pop(uid, None)
            rows.append(row | {"PHASE": "Deleted", "MESSAGE": ""})
        elif shown.get(uid) != (ageless := row | {"AGE": ""}):
            shown[uid] = ageless
            rows.append(row)
    return rows


def _with_aimaster(job: Job) -> Job:
    if job["kind"] != JOB or "aimaster" not in job["metadata"].get("annotations", {}):
        return job
    from paceline.formats.kubeflow.aimaster_status import with_aimaster_status  # slow to import

    return with_aimaster_status(job)


def row_of(obj: Job, wide: bool, with_namespace: bool) -> Row:
    metadata, status = obj["metadata"], obj["status"]
    age = time.time() - seconds_of(metadata["creationTimestamp"])
    message = plain(status["message"])
    if not wide and len(message) > _MESSAGE_WIDTH:
        message = message[: _MESSAGE_WIDTH - 3] + "..."
    row = {"NAMESPACE": metadata["namespace"]} if with_namespace else {}
    row |= {"NAME": metadata["name"], "PHASE": status["phase"]}
    if obj["kind"] == SCALE_REQUEST:
        return row | {"JOB": obj["spec"]["job"], "AGE": duration(age), "MESSAGE": message}
    return row | _of_job(obj, wide) | {"AGE": duration(age), **_progress(obj), "MESSAGE": message}


def _of_job(job: Job, wide: bool) -> Row:
    status, counts = job["status"], job["status"]["counts"]
    spares = [role["spares"]["ready"] for role in status["roles"].values() if "spares" in role]
    row = {
        "REPLICAS": "{}/{}".format(*replica_counts(job)) + (f"+{sum(spares)}" if spares else ""),
        "ROUND": str(status["round"]),
        "FAILURES": str(counts["failures"]),
    }
    if wide:
        gpus = [device for each in status["grant"]["devices"].values() for device in each]
        row |= {
            "DISRUPTIONS": str(counts["disruptions"]),
            "RESIZES": str(counts["resizes"]),
            "GPUS": ",".join(gpus) or "-",
            "FRAMEWORK": job["spec"]["framework"],
        }
    return row


def format_rate(rate: float) -> str:
    if rate < 0.1:
        return f"{1 / rate:.0f}s/step"
    return f"{rate:.0f}/s" if rate >= 100 else f"{rate:.3g}/s"


def _progress(job: Job) -> Row:
    row = dict.fromkeys(("STEP", "RATE", "LEFT"), "-")
    if not (progress := job["status"].get("progress")):
        return row
    step, total, rate = progress["step"], progress.get("total"), progress.get("rate")
    row["STEP"] = f"{step}/{total}" if total else str(step)
    if rate and current_progress(job):
        since = time.time() - seconds_of(progress["time"])
        if since < _STALE_SECONDS + 3 * progress.get("stride", 1) / rate:
            row["RATE"] = format_rate(rate)
            row["LEFT"] = duration((total - step) / rate) if total else "-"
    return row
