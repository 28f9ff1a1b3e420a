"""The command `get`."""

import time
from collections.abc import Iterator

import click

from paceline.cli import completion, options
from paceline.cli.commands import queue
from paceline.cli.output.terminal import Row, Table, duration, plain, print_object, warn
from paceline.client import naming
from paceline.client.base import Client, Job, seconds_of
from paceline.client.queues import kind_named
from paceline.client.selectors import Selects, parse_selector
from paceline.client.targets import Target
from paceline.client.watcher import Change, changes_in, changes_of
from paceline.errors import InputError, NotFoundError

_MESSAGE_WIDTH = 80
# Room for what is yet to come, so that the lines of a watch stay in their columns.
_WIDTHS = {"PHASE": len("Restarting"), "AGE": 6, "STEP": 11, "RATE": 6, "LEFT": 6}
_REQUEST_SECONDS = 0.5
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
@click.option("-A", "--all-namespaces", is_flag=True, help="In every namespace.")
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
    if selector and name and "/" in name:
        raise InputError(options.NAME_OR_SELECTOR)
    client = target.connect(warn)
    if name and queue.show(client, name, output, selects, all_namespaces, watch):
        return
    brief = output in (None, "wide", "name")
    noun, single, batches = _changes(client, name, selects, all_namespaces, brief)
    if single and selector:
        raise InputError(options.NAME_OR_SELECTOR)
    table, shown = Table(**_WIDTHS) if watch else Table(PHASE=_WIDTHS["PHASE"]), dict[str, Row]()
    for batch in batches:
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
        elif batch and output != "status":
            if rows := _changed_rows(batch, shown, output == "wide", all_namespaces):
                table.print(rows)
        elif not watch:
            click.echo(f"No {noun}.", err=True)
        if not watch:
            return


def _name_in(words: tuple[str, ...]) -> str | None:
    """Returns the name in the arguments. As for kubectl, KIND NAME means KIND/NAME."""
    kinds = (naming.is_job_kind, naming.is_request_kind, kind_named)
    if len(words) > 2 or (len(words) == 2 and not any(is_kind(words[0]) for is_kind in kinds)):
        raise InputError("get takes one name; leave it out for all jobs, or use -l SELECTOR")
    return "/".join(words) if words else None


def _changes(
    client: Client, name: str | None, selects: Selects, everywhere: bool, brief: bool
) -> tuple[str, bool, Iterator[list[Change]]]:
    """Returns the plural noun, whether one object is meant, and the batches of changes."""

    def requests(only: str | None) -> Iterator[list[Job]]:
        while True:
            yield (
                [naming.find(client, only)]
                if only
                else client.list_scale_requests(None, all_namespaces=everywhere)
            )
            time.sleep(_REQUEST_SECONDS)

    def changes_by_name(job: Job) -> Iterator[list[Change]]:
        """Follows the job until it is deleted, and then any job that has taken its name."""
        while True:
            for change in changes_of(client, job):
                yield [change]
            try:
                job = client.get(job["metadata"]["name"])
            except NotFoundError:
                return

    if name is None:
        listings = client.listings(None, all_namespaces=everywhere, brief=brief)
        return "jobs", False, changes_in(listings, selects)
    try:
        found = naming.find(client, name)
    except NotFoundError:
        if naming.is_job_kind(name):
            return _changes(client, None, selects, everywhere, brief)
        if naming.is_request_kind(name):
            return "scale requests", False, changes_in(requests(None), selects)
        raise
    if naming.is_request(found):
        return "scale requests", True, changes_in(requests(naming.label(found)), selects)
    return "jobs", True, changes_by_name(found)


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
    if "aimaster" not in job["metadata"].get("annotations", {}) or naming.is_request(job):
        return job
    from paceline.formats.kubeflow.aimaster_status import with_aimaster_status  # slow to import

    return with_aimaster_status(job)


def row_of(obj: Job, wide: bool, with_namespace: bool) -> dict[str, str]:
    metadata, status = obj["metadata"], obj["status"]
    age = time.time() - seconds_of(metadata["creationTimestamp"])
    message = plain(status["message"])
    if not wide and len(message) > _MESSAGE_WIDTH:
        message = message[: _MESSAGE_WIDTH - 3] + "..."
    row = {"NAMESPACE": metadata["namespace"]} if with_namespace else {}
    row |= {"NAME": metadata["name"], "PHASE": status["phase"]}
    row |= {"JOB": plain(obj["spec"]["job"])} if naming.is_request(obj) else _of_job(obj, wide)
    row["AGE"] = duration(age)
    return row | ({} if naming.is_request(obj) else _progress(status)) | {"MESSAGE": message}


def _of_job(job: Job, wide: bool) -> dict[str, str]:
    status = job["status"]
    roles, counts = status["roles"].values(), status["counts"]
    row = {
        "REPLICAS": f"{sum(r['active'] for r in roles)}/{sum(r['desired'] for r in roles)}",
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


def _progress(status: Job) -> dict[str, str]:
    row = dict.fromkeys(("STEP", "RATE", "LEFT"), "-")
    if not (progress := status.get("progress")):
        return row
    step, total, rate = progress["step"], progress.get("total"), progress.get("rate")
    row["STEP"] = f"{step}/{total}" if total else str(step)
    if rate and status["phase"] == "Running" and progress["round"] == status["round"]:
        since = time.time() - seconds_of(progress["time"])
        if since < _STALE_SECONDS + 3 * progress.get("stride", 1) / rate:
            row["RATE"] = format_rate(rate)
            row["LEFT"] = duration((total - step) / rate) if total else "-"
    return row
