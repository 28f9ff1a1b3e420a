"""Finds queue objects by name, and sums up the use of queues and the jobs that wait."""

import re

from paceline.client.base import FINAL, Client, Job
from paceline.errors import NotFoundError
from paceline.json_types import Json

_KINDS = {
    "Queue": "(cluster)?queues?",
    "QueueAlias": "queuealias(es)?|localqueues?",
    "Flavor": "(resource)?flavors?",
    "PriorityClass": "(workload)?priorityclass(es)?",
}


def kind_named(word: str) -> str | None:
    """Returns the kind for a word, which may be a plural or kubectl's or Kueue's name."""
    word = word.lower().removeprefix("paceline")
    return next((kind for kind, form in _KINDS.items() if re.fullmatch(form, word)), None)


def find(client: Client, name: str) -> Json | None:
    """Returns the object that KIND/NAME refers to, or None if the name has another form."""
    word, slash, rest = name.partition("/")
    if not slash or (kind := kind_named(word)) is None:
        return None
    for each in client.list_queue_objects(kind):
        if each["metadata"]["name"] == rest:
            return each
    raise NotFoundError(f"there is no {kind} {rest!r}; `paceline get {word}` lists them")


def overview(client: Client, *, all_namespaces: bool = False) -> Json:
    """Returns all `queues`, and the namespace's `waiting` and `running` jobs in order."""
    jobs = client.list_jobs(all_namespaces=all_namespaces, unfinished=True)
    jobs = [job for job in jobs if job["status"]["phase"] not in FINAL]
    queue_status = client.queue_status(jobs)
    waiting, running = [], []
    for job in jobs:
        row = _row(job, queue_status["jobs"].get(job["metadata"]["uid"], {}))
        if job["status"]["grant"]["sizes"]:
            running.append({k: v for k, v in row.items() if k not in ("place", "estimatedStart")})
        elif not job["spec"]["runPolicy"]["suspend"]:
            waiting.append(row)
    waiting.sort(key=lambda row: (row["queue"], row["place"] is None, row["place"]))
    return {"queues": queue_status["queues"], "waiting": waiting, "running": running}


def _row(job: Job, scheduled: Json) -> Json:
    metadata, status = job["metadata"], job["status"]
    grant = status["grant"]
    return {
        "namespace": metadata["namespace"],
        "name": metadata["name"],
        "queue": scheduled.get("queue", grant.get("queue") or job["spec"].get("queue", "")),
        "priority": scheduled.get("priority", job["spec"].get("priority", 0)),
        "place": scheduled.get("place"),
        "replicas": sum(grant["sizes"].values()),
        "desired": sum(role["desired"] for role in status["roles"].values()),
        "reason": grant.get("reason") or ("" if grant["sizes"] else status["reason"]),
        "message": grant["shortfall"] or ("" if grant["sizes"] else status["message"]),
        "estimatedStart": scheduled.get("estimatedStart"),
        "creationTimestamp": metadata["creationTimestamp"],
    }
