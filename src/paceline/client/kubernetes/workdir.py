"""Stores a job's code in a Secret, which is created first and then owned by the job."""

import base64
import contextlib
from collections.abc import AsyncIterator

from paceline.api.manifest import API_VERSION, KIND, Job
from paceline.backends.kubernetes import conventions
from paceline.client.kubernetes import other_objects
from paceline.client.kubernetes.archive import Archive
from paceline.client.kubernetes.connection import Connection
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.resources import SECRETS

_NO_OWNER = "00000000-0000-0000-0000-000000000000"


def secret_of(job: Job, archive: Archive) -> Json:
    return {
        "metadata": {
            "namespace": job.namespace,
            "name": conventions.derived_name(f"{job.name}-code", archive.digest),
            "labels": {conventions.JOB: job.name},
        },
        "immutable": True,
        "data": {conventions.ARCHIVE_KEY: base64.b64encode(archive.data).decode()},
    }


@contextlib.asynccontextmanager
async def with_secret(connection: Connection, job: Job, secret: Json) -> AsyncIterator[None]:
    """Creates the Secret, and gives it an owner when the block that creates the job ends."""
    try:
        await _store(connection, secret, owners=[])
        yield
    except BaseException:
        with contextlib.suppress(ApiError):  # the user must see the first error
            await _set_owner(connection, job, secret)
        raise
    await _set_owner(connection, job, secret)


async def _set_owner(connection: Connection, job: Job, secret: Json) -> None:
    # Looked up, because a creation that timed out or lost a race may still have left such a job.
    metadata = (await connection.find(job.namespace, job.name) or {}).get("metadata", {})
    uses_it = metadata.get("annotations", {}).get(conventions.WORKDIR) == secret["metadata"]["name"]
    # The garbage collector takes what has lost its owner, so a failure leaves no Secret.
    uid = metadata["uid"] if uses_it else _NO_OWNER
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": uid}
    secret["metadata"]["labels"][conventions.UID] = uid
    await _store(connection, secret, owners=[owner])


async def _store(connection: Connection, secret: Json, owners: list[Json]) -> None:
    """Writes the Secret. A Secret with that name has the same code, perhaps of a replaced job."""
    api, metadata = connection.api, secret["metadata"] | {"ownerReferences": owners}
    try:
        await other_objects.put_secret(api, secret | {"metadata": metadata})
    except ApiError as error:
        if error.code != 422:
            raise
        # It is immutable, and another version of zlib has packed the same code differently.
        await api.delete(SECRETS, metadata["namespace"], metadata["name"])
        await api.create(SECRETS, secret | {"metadata": metadata})
