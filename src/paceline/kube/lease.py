"""Leader election by a Lease.

Clocks are never compared between machines. A candidate takes a Lease that it has itself seen
unchanged for the whole duration, and a leader gives up sooner than that after it began its last
good renewal. The times in the object are for people to read.
"""

import asyncio
import contextlib
import logging
import math
import time
from datetime import UTC, datetime

from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import LEASES

_POLL_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Lease:
    """Give it an `Api` of its own, so that other requests cannot hold up a renewal.

    A missing Lease may have been deleted under a leader who has not noticed, so it is waited out
    for `give_up` seconds. One that exists and has no holder is taken at once.
    """

    def __init__(
        self,
        api: Api,
        namespace: str,
        name: str,
        identity: str,
        *,
        duration: float = 10,
        renew: float = 2,
        give_up: float = 7,
    ) -> None:
        self._api, self._namespace, self._name, self._identity = api, namespace, name, identity
        self._duration, self._renew, self._give_up = duration, renew, give_up
        self._object: Json = {}
        self._proven = -math.inf  # when the last good write was begun

    @property
    def held(self) -> bool:
        """Right even in a process that has just been thawed, before `hold` has had its turn."""
        return time.monotonic() < self._proven + self._give_up

    async def acquire(self, *, never_held: bool = False) -> int:
        """Returns the term: the version of the winning write, so it outlives the object.

        A missing Lease may have been deleted under its holder, unless it was `never_held`.
        """
        seen, since, complaint = None, 0.0, ""
        while True:
            try:
                lease = await self._read()
                version = lease["metadata"].get("resourceVersion", "")
                if version != seen:
                    seen, since = version, time.monotonic()
                never_held &= not version
                if never_held or time.monotonic() >= since + self._patience(lease):
                    await self._take(lease)
                    return int(self._object["metadata"]["resourceVersion"])
            except ApiError as error:
                if error.code != 409 and error.message != complaint:
                    _log.warning("cannot stand for leader: %s", complaint := error.message)
            await asyncio.sleep(min(_POLL_SECONDS, self._renew))

    async def hold(self) -> None:
        """Renews. Returns when another leads, or could soon."""
        pause = self._renew
        while self.held:
            try:
                async with asyncio.timeout(self._proven + self._give_up - time.monotonic()):
                    await asyncio.sleep(pause)
                    if not (self.held and await self._update({"renewTime": _now()})):
                        break
                pause = max(self._proven + self._renew - time.monotonic(), 0)
            except TimeoutError:
                break
            except ApiError as error:
                _log.warning("cannot renew the lease: %s", error)
                pause = self._renew / 8
        self._proven = -math.inf

    async def release(self) -> None:
        """Call it once `hold` has been cancelled, and nothing more will be done as leader."""
        if self._object:
            with contextlib.suppress(ApiError):  # then it runs out instead
                await self._update({"holderIdentity": ""})
        self._object, self._proven = {}, -math.inf

    def _patience(self, lease: Json) -> float:
        spec = lease.get("spec", {})
        if "resourceVersion" not in lease["metadata"]:
            return self._give_up
        # Our own name means an earlier process in this pod, which has therefore ended.
        if spec.get("holderIdentity", "") in ("", self._identity):
            return 0
        return float(spec.get("leaseDurationSeconds", self._duration))

    async def _read(self) -> Json:
        found = await self._api.find(LEASES, self._namespace, self._name, timeout=self._renew)
        return found or {"metadata": {"namespace": self._namespace, "name": self._name}}

    async def _take(self, lease: Json) -> None:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(self._duration),
            "acquireTime": _now(),
            "renewTime": _now(),
            "leaseTransitions": lease.get("spec", {}).get("leaseTransitions", -1) + 1,
        }
        await self._write(lease | {"spec": spec})

    async def _update(self, changes: Json) -> bool:
        """False if it is no longer ours."""
        ours = self._object["spec"]
        try:
            await self._write(self._object | {"spec": ours | changes})
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            # A write of ours that timed out may have been made, or someone has added a label.
            lease = await self._read()
            spec = lease.get("spec", {})
            if any(spec.get(field) != ours[field] for field in ("holderIdentity", "acquireTime")):
                return False
            await self._write(lease | {"spec": ours | changes})
        return True

    async def _write(self, lease: Json) -> None:
        # On a busy server one slow write is likelier to succeed than several hasty ones, and a
        # leader that gave up would add its successor's list of every pod to the load.
        began, patience = time.monotonic(), 2 * self._renew
        if "resourceVersion" in lease["metadata"]:
            self._object = await self._api.replace(LEASES, lease, timeout=patience)
        else:
            self._object = await self._api.create(LEASES, lease, timeout=patience)
        self._proven = began


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
