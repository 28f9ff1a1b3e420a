"""The command `queue`, and the table of queue objects for `get`."""

import time

import click

from paceline.cli import options
from paceline.cli.output.terminal import Row, Table, duration, print_object, warn
from paceline.client.base import FINAL, Client, Job, replica_counts, seconds_of
from paceline.client.targets import Target
from paceline.json_types import Json

_NO_QUEUE = "(none)"


@click.command()
@options.output
@options.all_namespaces
@options.target
def queue(output: str | None, all_namespaces: bool, target: Target) -> None:
    """Show the use and quota of each queue, and why jobs wait.

    \b
    paceline queue
    """
    found = _overview(target.connect(warn), all_namespaces)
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


def _overview(client: Client, all_namespaces: bool) -> Json:
    """Returns all `queues`, and the namespace's `waiting` and `running` jobs in order."""
    jobs = client.list_jobs(all_namespaces=all_namespaces, unfinished=True)
    jobs = [job for job in jobs if job["status"]["phase"] not in FINAL]
    queue_status = client.queue_status(jobs)
    waiting, running = [], []
    for job in jobs:
        item = _item(job, queue_status["jobs"].get(job["metadata"]["uid"], {}))
        if job["status"]["grant"]["sizes"]:
            running.append({k: v for k, v in item.items() if k not in ("place", "estimatedStart")})
        elif not job["spec"]["runPolicy"]["suspend"]:
            waiting.append(item)
    waiting.sort(key=lambda item: (item["queue"], item["place"] is None, item["place"]))
    return {"queues": queue_status["queues"], "waiting": waiting, "running": running}


def _item(job: Job, scheduled: Json) -> Json:
    metadata, status = job["metadata"], job["status"]
    grant = status["grant"]
    return {
        "namespace": metadata["namespace"],
        "name": metadata["name"],
        "queue": scheduled.get("queue", grant.get("queue") or job["spec"].get("queue", "")),
        "priority": scheduled.get("priority", job["spec"].get("priority", 0)),
        "place": scheduled.get("place"),
        "replicas": sum(grant["sizes"].values()),
        "desired": replica_counts(job)[1],
        "reason": grant.get("reason") or ("" if grant["sizes"] else status["reason"]),
        "message": grant["shortfall"] or ("" if grant["sizes"] else status["message"]),
        "estimatedStart": scheduled.get("estimatedStart"),
        "creationTimestamp": metadata["creationTimestamp"],
    }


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


def print_objects(objects: list[Json], with_namespace: bool) -> None:
    _print_table([_object_row(each, with_namespace) for each in objects])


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
