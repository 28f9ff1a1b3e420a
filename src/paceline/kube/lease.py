"""Leader election by a Lease.

Clocks are never compared between machines. A candidate takes a Lease that it has seen unchanged
for the whole duration. A leader stops leading sooner than that after it began its last successful
renewal. The times in the object are only for people to read.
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
    """One candidate. Give it its own `Api`, so that other requests cannot delay a renewal.

    A missing Lease may have been deleted while a leader held it, so a candidate first waits for
    `renew_deadline` seconds. A Lease that exists and has no holder is taken at once.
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
        renew_deadline: float = 7,
    ) -> None:
        self._api, self._namespace, self._name, self._identity = api, namespace, name, identity
        self._duration, self._renew, self._renew_deadline = duration, renew, renew_deadline
        self._object: Json = {}
        self._renewed_at = -math.inf  # when the last successful write began

    @property
    def held(self) -> bool:
        """Whether this process leads. It is right even just after the process was frozen."""
        return time.monotonic() < self._renewed_at + self._renew_deadline

    async def acquire(self, *, never_held: bool = False) -> int:
        """Waits to lead, and returns the term: the resource version of the winning write.

        With `never_held`, nobody has led before, so a missing Lease is taken at once.
        """
        seen, since, logged = None, 0.0, ""
        while True:
            try:
                lease = await self._read()
                version = lease["metadata"].get("resourceVersion", "")
                if version != seen:
                    seen, since = version, time.monotonic()
                never_held &= not version
                if never_held or time.monotonic() >= since + self._seconds_to_wait(lease):
                    await self._take(lease)
                    return int(self._object["metadata"]["resourceVersion"])
            except ApiError as error:
                if error.code != 409 and error.message != logged:
                    _log.warning("cannot acquire the lease: %s", logged := error.message)
            await asyncio.sleep(min(_POLL_SECONDS, self._renew))

    async def hold(self) -> None:
        """Keeps renewing the Lease. Returns when another process leads, or soon could."""
        pause = self._renew
        while self.held:
            try:
                async with asyncio.timeout(
                    self._renewed_at + self._renew_deadline - time.monotonic()
                ):
                    await asyncio.sleep(pause)
                    if not (self.held and await self._update({"renewTime": _now()})):
                        break
                pause = max(self._renewed_at + self._renew - time.monotonic(), 0)
            except TimeoutError:
                break
            except ApiError as error:
                _log.warning("cannot renew the lease: %s", error)
                pause = self._renew / 8
        self._renewed_at = -math.inf

    async def release(self) -> None:
        """Frees the Lease. Call it after `hold` is cancelled and all work as leader has ended."""
        if self._object:
            with contextlib.suppress(ApiError):  # the Lease then expires instead
                await self._update({"holderIdentity": ""})
        self._object, self._renewed_at = {}, -math.inf

    def _seconds_to_wait(self, lease: Json) -> float:
        spec = lease.get("spec", {})
        if "resourceVersion" not in lease["metadata"]:
            return self._renew_deadline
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
        """Updates the Lease. Returns False if another process holds it."""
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
        # On a busy server one slow write succeeds more often than several short attempts, and a
        # new leader would add to the load by listing every pod.
        began = time.monotonic()
        self._object = await self._api.write(LEASES, lease, timeout=2 * self._renew)
        self._renewed_at = began


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
