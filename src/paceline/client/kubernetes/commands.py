"""What users can ask of a job that exists on a cluster."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Any

from paceline.api import faults, rules
from paceline.api.status import Status
from paceline.backends.kubernetes import conventions
from paceline.client.base import Job
from paceline.client.kubernetes import owners
from paceline.client.kubernetes.connection import Connection, is_missing
from paceline.client.kubernetes.view import NO_OPERATOR, is_observed, manifest_of, status_of
from paceline.errors import InputError, NotFoundError
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.resources import JOBS

# The operator's status writes compete with ours.
TRIES = 20
OPERATOR_SECONDS = 3
_SLOW_DELETION_SECONDS = 10


async def steer(connection: Connection, job: Job, verb: str, details: dict[str, Any]) -> Json:
    """Returns once the status shows the request, so that a `wait` after it sees no stale phase."""
    token = os.urandom(16).hex()
    stored = await _patch(connection, job, lambda now: _request(now, verb, details, token))
    if verb == "cancel":
        return stored
    if verb != "restart":
        await owners.copied(connection, stored)
        return await taken_up(connection, stored)

    def restarting(now: Json) -> bool:  # an annotation makes no new generation
        status: Json = now.get("status", {})
        return bool(
            status != stored.get("status", {}) or status.get("ledger", {}).get("restart") == token
        )

    return await taken_up(connection, stored, restarting)


def _request(stored: Json, verb: str, details: dict[str, Any], token: str) -> Json:
    if verb == "cancel":
        hurried = stored["metadata"].get("annotations", {}).get(conventions.STOP) == "now"
        how = "now" if details.get("force") or hurried else "grace"
        return {"metadata": {"annotations": {conventions.STOP: how}}}
    if verb == "stacks":
        return {"metadata": {"annotations": {conventions.STACKS: token}}}
    name = stored["metadata"]["name"]
    rules.require_live(name, status_of(stored)["phase"], verb)
    if (job := manifest_of(stored)) is None:
        raise InputError(f"cannot {verb} {name}: it is invalid; `paceline get {name}` says why")
    if verb == "scale":
        role = rules.role_to_scale(job, details["role"], details["replicas"])
        wanted = conventions.sizes(stored) | {role: details["replicas"]}
        return conventions.scale_patch(stored, wanted)
    if verb == "restart":
        rules.check_restart(job)
        return {"metadata": {"annotations": {conventions.RESTART: token}}}
    if verb == "fault":
        fault = faults.request(Status.load(stored["status"]), token=token, **details)
        return {"metadata": {"annotations": {conventions.FAULT: fault}}}
    return {"spec": {"runPolicy": {"suspend": {"suspend": True, "resume": False}[verb]}}}


async def _patch(connection: Connection, job: Job, patch_for: Callable[[Json], Json]) -> Json:
    """Patches the very version that the request was checked against."""
    tries = 0
    while True:
        stored = await connection.read_again(job)
        metadata, patch = stored["metadata"], patch_for(stored)
        patch.setdefault("metadata", {})["resourceVersion"] = metadata["resourceVersion"]
        try:
            return await connection.api.patch(JOBS, metadata["namespace"], metadata["name"], patch)
        except ApiError as error:
            tries += 1
            if not (error.code == 409 or is_missing(error)) or tries == TRIES:
                raise


async def taken_up(
    connection: Connection, stored: Json, shows: Callable[[Json], bool] = is_observed
) -> Json:
    """The job once the operator has answered a change, or with a warning that it has not."""
    pause, clock = 0.02, asyncio.get_running_loop().time
    deadline = clock() + OPERATOR_SECONDS
    latest = stored
    with contextlib.suppress(NotFoundError):
        while not shows(latest):
            if clock() > deadline:
                name = stored["metadata"]["name"]
                connection.warn(f"no operator has taken up the change to {name}; {NO_OPERATOR}")
                break
            await asyncio.sleep(pause := min(pause * 1.5, 0.5))
            latest = await connection.read_again(stored)
    return latest


async def delete(connection: Connection, job: Job, *, force: bool = False) -> None:
    """Returns when the job is gone, which is after its pods."""
    namespace, name, uid = (job["metadata"][key] for key in ("namespace", "name", "uid"))
    try:
        if force:
            await steer(connection, job, "cancel", {"force": True})
        left = await connection.api.delete(JOBS, namespace, name, uid=uid, propagation="Foreground")
        await owners.delete(connection, left)
    except NotFoundError:
        return
    except ApiError as error:
        if error.code == 409 or is_missing(error):
            return
        raise
    clock = asyncio.get_running_loop().time
    speak_at: float | None = clock() + _SLOW_DELETION_SECONDS
    async with contextlib.aclosing(connection.changes(namespace, name)) as changes:
        async for cache, _ in changes:
            if cache.get(uid) is None:
                return
            if speak_at and clock() > speak_at:
                speak_at = None
                connection.warn(
                    f"still waiting for the pods of {name} to go; "
                    f"if that outlasts their grace period, {NO_OPERATOR}"
                )
