"""Finds the job or the scale request that a name on the command line stands for."""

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
    """Without the `job/` that those who know kubectl put before it."""
    kind, slash, rest = name.partition("/")
    return rest if slash and is_job_kind(kind) else name


def label(found: Job) -> str:
    """The name by which a command finds it again."""
    return ("scalerequest/" if is_request(found) else "") + str(found["metadata"]["name"])


def request_warnings(found: Job) -> list[str]:
    """Why a request that has just been filed will come to nothing, if that is known."""
    status = found["status"]
    doomed = status["phase"] == "Failed" or status["reason"] in ("NoSuchJob", NO_STATUS_YET)
    return [status["message"]] if is_request(found) and doomed else []


def find(client: Client, name: str) -> Job:
    """A bare name is a job's before it is a request's. `scalerequest/NAME` leaves no doubt."""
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
    """The request as it is now; None once it is deleted."""
    metadata = request["metadata"]
    found = client.list_scale_requests(metadata["name"])
    return next((each for each in found if each["metadata"]["uid"] == metadata["uid"]), None)


def _requests(client: Client, name: str) -> list[Job]:
    return client.list_scale_requests(name) if re.fullmatch(r"[-.a-z0-9]+", name) else []
