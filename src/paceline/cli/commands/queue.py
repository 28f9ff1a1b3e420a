"""The command `queue`, and the listing of queue objects for `get`."""

import time
from collections.abc import Callable

import click

from paceline.cli import options
from paceline.cli.output.terminal import Row, Table, duration, print_object, warn
from paceline.client import naming, queues
from paceline.client.base import Client, seconds_of
from paceline.client.targets import Target
from paceline.errors import InputError, NotFoundError
from paceline.json_types import Json

_NO_QUEUE = "(none)"


@click.command()
@options.output
@click.option("-A", "--all-namespaces", is_flag=True, help="Show the jobs of every namespace.")
@options.target
def queue(output: str | None, all_namespaces: bool, target: Target) -> None:
    """Show the use and quota of each queue, and why jobs wait.

    \b
    paceline queue
    """
    found = queues.overview(target.connect(warn), all_namespaces=all_namespaces)
    if output:
        print_object(found, output)
        return
    if rows := [row for each in found["queues"] for row in _usage_rows(each)]:
        _print_table(rows)
        click.echo()
    waiting = [*found["waiting"], *(job for job in found["running"] if job["message"])]
    if waiting:
        _print_table([_waiting_row(job, all_namespaces) for job in waiting])
    else:
        click.echo("No job waits.")


def _usage_rows(queue_status: Json) -> list[Row]:
    stopped = queue_status["problem"] or queue_status["stopPolicy"].replace("None", "")
    head = {
        "QUEUE": queue_status["name"] or _NO_QUEUE,
        "COHORT": queue_status["cohort"],
        "RUNNING": str(queue_status["running"]),
        "WAITING": str(queue_status["waiting"]),
    }
    rows = []
    for use in queue_status["use"] or [{}]:
        rows.append(
            head
            | {"FLAVOR": use.get("flavor", ""), "RESOURCE": use.get("resource", "")}
            | {name.upper(): _rounded(use.get(name, "")) for name in ("used", "quota")}
            | {"BORROWED": "" if use.get("borrowed", "0") == "0" else _rounded(use["borrowed"])}
            | {"STOPPED": stopped}
        )
        head, stopped = dict.fromkeys(head, ""), ""
    return rows


def _rounded(amount: str) -> str:
    """Rounds a large number of bytes to GiB, because nodes report exact numbers."""
    gibibytes = int(amount) / 2**30 if amount.isdecimal() else 0
    return f"{gibibytes:.1f}Gi" if gibibytes >= 1 else amount


def _waiting_row(job: Json, with_namespace: bool) -> Row:
    start, place = job.get("estimatedStart"), job.get("place")
    return {
        "QUEUE": job["queue"] or _NO_QUEUE,
        "PLACE": str(place or ("runs" if job["replicas"] else "-")),
        "NAMESPACE": job["namespace"] if with_namespace else "",
        "NAME": job["name"],
        "PRIORITY": str(job["priority"]),
        "REPLICAS": f"{job['replicas']}/{job['desired']}",
        "AGE": duration(-_seconds_until(job["creationTimestamp"])),
        "STARTS": f"in {duration(_seconds_until(start))}" if start else "-",
        "MESSAGE": job["message"],
    }


def _seconds_until(when: str) -> float:
    return seconds_of(when) - time.time()


def show(
    client: Client,
    name: str,
    output: str | None,
    selects: Callable[[Json], bool],
    everywhere: bool,
    watch: bool,
) -> bool:
    """Prints queue objects for `get`. Returns False if `name` is not such a KIND or KIND/NAME."""
    word, slash, _ = name.partition("/")
    if (kind := queues.kind_named(word)) is None:
        return False
    if not slash and _is_job(client, name):
        return False
    if watch:
        raise InputError(f"-w is for jobs and scale requests, not for {word}")
    if output == "status":
        raise InputError("-o status is for jobs; `paceline queue` shows the status of queues")
    one = queues.find(client, name)
    if one:
        found = [one]
    else:
        found = list(filter(selects, client.list_queue_objects(kind, all_namespaces=everywhere)))
    if output in ("json", "yaml"):
        print_object(one or {"items": found}, output)
    elif found and output == "name":
        click.echo("\n".join(map(naming.label, found)))
    elif found:
        _print_table([_object_row(each, everywhere) for each in found])
    else:
        click.echo(f"No {word}.", err=True)
    return True


def _is_job(client: Client, name: str) -> bool:
    try:
        client.get(name)
    except NotFoundError:
        return False
    return True


def _object_row(obj: Json, with_namespace: bool) -> Row:
    metadata, spec = obj["metadata"], obj.get("spec", {})
    shares = [spec, *spec.get("flavors", ())]
    quotas = (
        (f"{each['name']}:" if "name" in each else "") + _pairs(each["quota"])
        for each in shares
        if each.get("quota")
    )
    return {
        "NAMESPACE": metadata.get("namespace", "") if with_namespace else "",
        "NAME": metadata["name"],
        "QUEUE": spec.get("queue", ""),
        "COHORT": spec.get("cohort", ""),
        "QUOTA": " ".join(quotas),
        "NODES": _pairs(spec.get("nodeLabels", {})),
        "VALUE": str(spec.get("value", "")),
        "AGE": duration(-_seconds_until(metadata["creationTimestamp"])),
    }


def _pairs(values: Json) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())


def _print_table(rows: list[Row]) -> None:
    """Prints the rows, without the columns that are always empty."""
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    Table().print([{title: row[title] for title in titles} for row in rows])
