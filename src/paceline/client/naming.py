"""Finds the job, the scale request or the queue object that a name on a command line refers to."""

import contextlib
import re

from paceline.client.base import JOB, NO_STATUS_YET, SCALE_REQUEST, Client
from paceline.errors import NotFoundError, PacelineError
from paceline.json_types import Json

# Each kind's names, in the plural too, with those of kubectl, et-operator and Kueue.
_KINDS = {
    JOB: "jobs?",
    SCALE_REQUEST: "scale(request|out|in)s?|sr",
    "Queue": "(cluster)?queues?",
    "QueueAlias": "queuealias(es)?|localqueues?",
    "Flavor": "(resource)?flavors?",
    "PriorityClass": "(workload)?priorityclass(es)?",
}


def kind_named(word: str) -> str | None:
    word = word.lower().removeprefix("paceline")
    return next((kind for kind, form in _KINDS.items() if re.fullmatch(form, word)), None)


def job_named(name: str) -> str:
    """Removes a prefix such as `job/`, which users of kubectl write."""
    word, slash, rest = name.partition("/")
    return rest if slash and kind_named(word) == JOB else name


def label(obj: Json) -> str:
    """Returns the name by which `find` finds the object."""
    kind, name = obj["kind"], str(obj["metadata"]["name"])
    return name if kind == JOB else f"{kind.lower()}/{name}"


def request_warnings(obj: Json) -> list[str]:
    """Returns why a new scale request will have no effect, if that is known."""
    if obj["kind"] != SCALE_REQUEST:
        return []
    status = obj["status"]
    has_no_effect = status["phase"] == "Failed" or status["reason"] in ("NoSuchJob", NO_STATUS_YET)
    return [status["message"]] if has_no_effect else []


def find(client: Client, name: str) -> Json:
    """Returns the object KIND/NAME. A name without a kind means a job, or else a scale request."""
    word, slash, rest = name.partition("/")
    if slash and (kind := kind_named(word)) and kind != JOB:
        for found in _named(client, kind, rest):
            return found
        noun = "scale request" if kind == SCALE_REQUEST else kind
        raise NotFoundError(f"there is no {noun} {rest!r}; `paceline get {word}` lists them")
    try:
        return client.get(job_named(name))
    except NotFoundError:
        # The user may have no right to list scale requests.
        with contextlib.suppress(PacelineError):
            for found in _named(client, SCALE_REQUEST, name):
                return found
        raise


def _named(client: Client, kind: str, name: str) -> list[Json]:
    return client.list_objects(kind, name) if re.fullmatch(r"[-.a-z0-9]+", name) else []
