"""The end of each replica's output, kept in a ConfigMap of the job so that it outlives the pod."""

import asyncio
import contextlib
import logging
from datetime import UTC, datetime

from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.replicas.pod_info import Sighting
from paceline.backends.kubernetes.replicas.pod_replica import Member
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import CONFIG_MAPS
from paceline.supervisor.console import last_lines, prefix
from paceline.supervisor.masking import Mask

log = logging.getLogger(__name__)
MAX_BYTES = 512 << 10
_LEAST_BYTES = 1 << 10  # of one tail; if they do not fit even so, the oldest are dropped
_FETCH_SECONDS = 3.0
_FETCH_LINES = 200
_NOT_KEPT = "the output of the container {} was not kept, because it may hold the value of a Secret"


async def fetch_tail(api: Api, member: Member, pod: Sighting, *, follow: bool = False) -> None:
    """From the kubelet, for output that no supervisor has sent us, as far as it can be had."""
    head = "" if pod.rank < 0 else prefix(pod.round, str(pod.rank))
    if pod.exit and pod.exit.what.startswith("init"):
        head = prefix(pod.round, f"@{pod.container}")
    if pod.private:
        # Only a supervisor can mask it, and what a supervisor has sent stays.
        note = prefix(pod.round, "@paceline") + _NOT_KEPT.format(pod.container)
        member.tail = member.tail or f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ} {note}\n"
        return
    tail, mask = "", Mask(pod.written_credentials)
    lines = api.logs(pod.namespace, pod.name, pod.container, follow=follow, tail_lines=_FETCH_LINES)
    with contextlib.suppress(ApiError, TimeoutError):
        async with asyncio.timeout(None if follow else _FETCH_SECONDS), contextlib.aclosing(lines):
            async for line in lines:
                stamp, _, text = line.decode(errors="replace").removesuffix("\n").partition(" ")
                if stamp[:1].isdigit():  # or else it is the kubelet's excuse
                    member.tail = tail = last_lines(f"{tail}{stamp} {head}{mask.text(text)}\n")


def capped(tails: dict[str, str]) -> dict[str, str]:
    """Every tail gives way alike, so that the culprit's is not pushed out by its victims'."""
    newest = sorted(tails, key=lambda key: tails[key][:-1].rpartition("\n")[2], reverse=True)
    kept = {key: tails[key].encode() for key in newest[: MAX_BYTES // _LEAST_BYTES]}
    left = MAX_BYTES
    for at, key in enumerate(sorted(kept, key=lambda key: len(kept[key]))):
        share = left // (len(kept) - at)
        if len(kept[key]) > share:
            kept[key] = kept[key][-share:].partition(b"\n")[2]
        left -= len(kept[key])
    return {key: text.decode() for key, text in kept.items()}


class Tails:
    def __init__(self, api: Api, owner: Owner) -> None:
        self._api, self._owner = api, owner
        self._unsaved: dict[str, str] = {}
        self._lock = asyncio.Lock()

    async def keep(self, pod: Sighting, tail: str) -> None:
        """Returns once it is stored. Those that come during one write share the next."""
        life = conventions.pod_name(self._owner.name, pod.job, *pod.slot, pod.incarnation)
        key = f"tail.{pod.slot[0]}.{pod.slot[1]}.{life}"
        self._unsaved[key] = tail.encode(errors="replace").decode()
        async with self._lock:
            if key in self._unsaved:
                batch = dict(self._unsaved)
                try:
                    await self._write(batch)
                except ApiError as error:
                    if error.code not in (403, 422):
                        raise
                    # A quota on ConfigMaps, say. It must not keep the job from going on.
                    log.warning("%s: cannot keep its output: %s", self._owner.name, error)
                self._unsaved = {k: v for k, v in self._unsaved.items() if batch.get(k) != v}

    async def _write(self, batch: dict[str, str]) -> None:
        api, owner = self._api, self._owner
        found = await api.find(CONFIG_MAPS, owner.namespace, owner.own_name)
        record: Json = found or {"metadata": owner.metadata(owner.own_name)}
        data = {"version": conventions.RECORD_VERSION} | record.get("data", {})
        tails = {key: data.pop(key) for key in list(data) if key.startswith("tail.")}
        record["data"] = data | capped(tails | batch)
        write = api.replace if "resourceVersion" in record["metadata"] else api.create
        await write(CONFIG_MAPS, record)
