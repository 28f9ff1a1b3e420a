"""Sends commands to a job on a cluster, and deletes jobs."""

import asyncio
import contextlib
from collections.abc import Callable

from paceline.api.commands import Cancel, Command, Delete, Restart, apply_command
from paceline.api.status import Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.job_object import read_requests
from paceline.client.base import Job
from paceline.client.kubernetes import owners
from paceline.client.kubernetes.connection import Connection, is_missing, polls
from paceline.client.kubernetes.view import NO_OPERATOR, is_observed, manifest_of, status_of
from paceline.errors import NotFoundError
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.resources import JOBS

# The operator's status writes compete with ours.
TRIES = 20
OPERATOR_SECONDS = 3
_SLOW_DELETION_SECONDS = 10


async def send(connection: Connection, job: Job, command: Command) -> Json:
    """Patches the job, and waits until its status shows the command."""
    stored = await _patch(connection, job, lambda now: patch_for(now, command))
    if isinstance(command, Cancel | Delete):
        return stored
    if not isinstance(command, Restart):
        await owners.until_copied(connection, stored)
        return await until_observed(connection, stored)
    if conventions.WORKDIR in stored["metadata"]["annotations"]:
        name = stored["metadata"]["name"]
        connection.warn(f"{name} keeps the code from --workdir; new code needs `apply --replace`")

    def is_restarting(now: Json) -> bool:  # an annotation makes no new generation
        status: Json = now.get("status", {})
        token = status.get("ledger", {}).get("restart")
        return bool(status != stored.get("status", {}) or token == command.token)

    return await until_observed(connection, stored, is_restarting)


def patch_for(stored: Json, command: Command) -> Json:
    """Returns the merge patch that stores the effect of a command in a PacelineJob object."""
    job, before = manifest_of(stored), read_requests(stored)
    new_job, after = apply_command(job, before, Status.load(status_of(stored)), command)
    patch: Json = {"metadata": {"annotations": {}}, "spec": {}}
    if after.sizes != before.sizes:
        patch = conventions.scale_patch(stored, after.sizes)
    if new_job and new_job != job:
        patch["spec"]["runPolicy"] = {"suspend": new_job.spec.run_policy.suspend}
    old, new = _annotations(before), _annotations(after)
    patch["metadata"]["annotations"] |= {key: text for key, text in new.items() if text != old[key]}
    return patch


def _annotations(requests: Requests) -> dict[str, str]:
    return {
        conventions.RESTART: requests.restart,
        conventions.STACKS: requests.stacks,
        conventions.FAULT: requests.fault,
        conventions.STOP: "now" if requests.force else "grace" if requests.cancel else "",
    }


async def _patch(connection: Connection, job: Job, make_patch: Callable[[Json], Json]) -> Json:
    """Patches the very version that the request was checked against."""
    tries = 0
    while True:
        stored = await connection.read_again(job)
        metadata, patch = stored["metadata"], make_patch(stored)
        patch["metadata"]["resourceVersion"] = metadata["resourceVersion"]
        try:
            return await connection.api.patch(JOBS, metadata["namespace"], metadata["name"], patch)
        except ApiError as error:
            tries += 1
            if not (error.code == 409 or is_missing(error)) or tries == TRIES:
                raise


async def until_observed(
    connection: Connection, stored: Json, shows: Callable[[Json], bool] = is_observed
) -> Json:
    """Returns the job once the operator has seen a change, or warns that it has not."""
    latest = stored
    with contextlib.suppress(NotFoundError):
        async for _ in polls(OPERATOR_SECONDS):
            if shows(latest) or shows(latest := await connection.read_again(stored)):
                return latest
        name = stored["metadata"]["name"]
        connection.warn(f"no operator has seen the change to {name}; {NO_OPERATOR}")
    return latest


async def delete(connection: Connection, job: Job, *, force: bool = False) -> None:
    """Returns when the job is gone, which is after its pods."""
    namespace, name, uid = (job["metadata"][key] for key in ("namespace", "name", "uid"))
    try:
        if force:
            await send(connection, job, Delete(force=True))
        left = await connection.api.delete(JOBS, namespace, name, uid=uid, propagation="Foreground")
        await owners.delete(connection, left)
    except NotFoundError:
        return
    except ApiError as error:
        if error.code == 409 or is_missing(error):
            return
        raise
    clock = asyncio.get_running_loop().time
    warn_at: float | None = clock() + _SLOW_DELETION_SECONDS
    async with contextlib.aclosing(connection.changes(namespace, name)) as changes:
        async for cache, _ in changes:
            if cache.get(uid) is None:
                return
            if warn_at and clock() > warn_at:
                warn_at = None
                connection.warn(
                    f"still waiting for the pods of {name} to terminate; "
                    f"if that takes longer than their grace period, {NO_OPERATOR}"
                )
