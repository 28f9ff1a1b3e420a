"""Finds the job or the scale request that a name on the command line refers to."""

import contextlib
import re

from paceline.client.base import NO_STATUS_YET, Client, Job
from paceline.errors import NotFoundError, PacelineError

REQUEST_KIND = "ScaleRequest"
_KIND = re.compile(r"(?i)(scale(request|out|in)s?|sr)")
_JOBS = re.compile(r"(?i)(paceline)?jobs?")


def is_request(found: Job) -> bool:
    return bool(found["kind"] == REQUEST_KIND)


def is_request_kind(name: str) -> bool:
    return bool(_KIND.fullmatch(name))


def is_job_kind(name: str) -> bool:
    return bool(_JOBS.fullmatch(name))


def job_named(name: str) -> str:
    """Removes a prefix such as `job/`, which users of kubectl write."""
    kind, slash, rest = name.partition("/")
    return rest if slash and is_job_kind(kind) else name


def label(found: Job) -> str:
    """Returns the name by which a command finds this job, scale request or queue object."""
    kind, name = found["kind"], str(found["metadata"]["name"])
    return name if kind == "PacelineJob" else f"{kind.lower()}/{name}"


def request_warnings(found: Job) -> list[str]:
    """Returns why a new scale request will have no effect, if that is known."""
    status = found["status"]
    has_no_effect = status["phase"] == "Failed" or status["reason"] in ("NoSuchJob", NO_STATUS_YET)
    return [status["message"]] if is_request(found) and has_no_effect else []


def find(client: Client, name: str) -> Job:
    """Returns the job with this name, or else the request. `scalerequest/NAME` means a request."""
    kind, slash, rest = name.partition("/")
    if slash and is_request_kind(kind):
        if found := _requests(client, rest):
            return found[0]
        raise NotFoundError(
            f"there is no scale request {rest!r}; `paceline get scalerequests` lists them"
        )
    try:
        return client.get(job_named(name))
    except NotFoundError:
        # The user may have no right to list scale requests.
        with contextlib.suppress(PacelineError):
            if found := _requests(client, name):
                return found[0]
        raise


def refresh(client: Client, request: Job) -> Job | None:
    """Reads the request again. Returns None if it has been deleted."""
    metadata = request["metadata"]
    found = client.list_scale_requests(metadata["name"])
    return next((each for each in found if each["metadata"]["uid"] == metadata["uid"]), None)


def _requests(client: Client, name: str) -> list[Job]:
    return client.list_scale_requests(name) if re.fullmatch(r"[-.a-z0-9]+", name) else []
