"""Keeps the end of each replica's output in a ConfigMap of the job, so that it outlives the pod."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.job_object import Owner
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import CONFIG_MAPS
from paceline.lifecycle.pods.replica import PodInfo, PodReplica
from paceline.protocol.messages import Excerpt, last_lines
from paceline.supervisor.masking.mask import Mask
from paceline.supervisor.output.console import prefix

log = logging.getLogger(__name__)
MAX_BYTES = 512 << 10
_LEAST_BYTES = 1 << 10  # of one tail; if the tails do not fit at this size, the oldest are dropped
_FETCH_SECONDS = 3.0
_FETCH_LINES = 200
_NOT_KEPT = "the output of the container {} was not kept, because it may hold the value of a Secret"


def capped(tails: dict[str, str]) -> dict[str, str]:
    """Shortens all tails alike, so that the other replicas cannot push out the culprit's tail."""
    newest = sorted(tails, key=lambda key: tails[key][:-1].rpartition("\n")[2], reverse=True)
    kept = {key: tails[key].encode() for key in newest[: MAX_BYTES // _LEAST_BYTES]}
    left = MAX_BYTES
    for at, key in enumerate(sorted(kept, key=lambda key: len(kept[key]))):
        share = left // (len(kept) - at)
        if len(kept[key]) > share:
            kept[key] = kept[key][-share:].partition(b"\n")[2]
        left -= len(kept[key])
    return {key: text.decode() for key, text in kept.items()}


@dataclass(slots=True)
class _Tail:
    text: str = ""
    is_complete: bool = False
    is_stored: bool = False
    follower: asyncio.Task[None] | None = None


class LogTails:
    """The tails of one job's replicas."""

    def __init__(self, api: Api, owner: Owner) -> None:
        self._api, self._owner = api, owner
        self._tails: WeakKeyDictionary[PodReplica, _Tail] = WeakKeyDictionary()
        self._unsaved: dict[str, str] = {}
        self._lock = asyncio.Lock()

    def append(self, replica: PodReplica, output: Excerpt) -> None:
        """Takes output that the replica's supervisor has sent."""
        tail = self._of(replica)
        tail.text = last_lines(("" if output["whole"] else tail.text) + output["text"])
        tail.is_complete = output["last"]

    def is_complete(self, replica: PodReplica) -> bool:
        """Returns whether the supervisor has said that none of its processes is left."""
        return self._of(replica).is_complete

    async def fetch(self, replica: PodReplica, pod: PodInfo) -> None:
        """Asks the kubelet for the output so far."""
        await self._read_log(self._of(replica), pod, follow=False)

    def follow(self, replica: PodReplica, pod: PodInfo) -> None:
        """Reads the output from the kubelet in the background, until the container ends."""
        if (tail := self._of(replica)).follower is None:
            tail.follower = asyncio.create_task(self._read_log(tail, pod, follow=True))

    def drop(self, replica: PodReplica) -> None:
        if follower := self._of(replica).follower:
            follower.cancel()

    async def store(self, replica: PodReplica, pod: PodInfo, *, can_fetch: bool) -> None:
        """Stores the tail of a replica that has ended, once."""
        if (tail := self._of(replica)).is_stored:
            return
        if can_fetch and not tail.is_complete:
            if tail.follower:
                await asyncio.wait([tail.follower], timeout=1)
            await self._read_log(tail, pod, follow=False)
        if tail.text:
            name = conventions.pod_name(self._owner.name, pod.job_uid, *pod.slot, pod.incarnation)
            await self._save(f"tail.{pod.slot[0]}.{pod.slot[1]}.{name}", tail.text)
        tail.text, tail.is_stored = "", True

    def _of(self, replica: PodReplica) -> _Tail:
        return self._tails.setdefault(replica, _Tail())

    async def _read_log(self, tail: _Tail, pod: PodInfo, *, follow: bool) -> None:
        head = "" if pod.rank < 0 else prefix(pod.round, str(pod.rank))
        if pod.exit and pod.exit.what.startswith("init"):
            head = prefix(pod.round, f"@{pod.container}")
        if pod.private:
            # Only a supervisor can mask Secrets. Output that a supervisor has sent is kept.
            note = prefix(pod.round, "@paceline") + _NOT_KEPT.format(pod.container)
            tail.text = tail.text or f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ} {note}\n"
            return
        read, mask = "", Mask(pod.written_credentials)
        lines = self._api.logs(
            pod.namespace, pod.name, pod.container, follow=follow, tail_lines=_FETCH_LINES
        )
        timeout = None if follow else _FETCH_SECONDS
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(timeout), contextlib.aclosing(lines):
                async for line in lines:
                    stamp, _, text = line.decode(errors="replace").removesuffix("\n").partition(" ")
                    if stamp[:1].isdigit():  # a line without a time is an error of the kubelet
                        tail.text = read = last_lines(f"{read}{stamp} {head}{mask.text(text)}\n")

    async def _save(self, key: str, text: str) -> None:
        """Waits until the text is stored. Tails that arrive during a write are batched."""
        self._unsaved[key] = text.encode(errors="replace").decode()
        async with self._lock:
            if key in self._unsaved:
                batch = dict(self._unsaved)
                try:
                    await self._write(batch)
                except ApiError as error:
                    if error.code not in (403, 422):
                        raise
                    # A quota on ConfigMaps, for example, must not stop the job.
                    log.warning("%s: cannot keep its output: %s", self._owner.name, error)
                self._unsaved = {k: v for k, v in self._unsaved.items() if batch.get(k) != v}

    async def _write(self, batch: dict[str, str]) -> None:
        api, owner = self._api, self._owner
        found = await api.find(CONFIG_MAPS, owner.namespace, owner.own_name)
        record: Json = found or {"metadata": owner.metadata(owner.own_name)}
        data = {"version": conventions.RECORD_VERSION} | record.get("data", {})
        tails = {key: data.pop(key) for key in list(data) if key.startswith("tail.")}
        record["data"] = data | capped(tails | batch)
        await api.write(CONFIG_MAPS, record)
