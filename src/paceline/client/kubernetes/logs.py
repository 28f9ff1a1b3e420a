"""Reads a job's output from its pods, and from the stored tails of pods that are gone."""

import asyncio
import contextlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from paceline.backends.kubernetes import conventions
from paceline.client.base import Job
from paceline.client.kubernetes.connection import Connection
from paceline.client.kubernetes.transcript import Transcript
from paceline.client.logs import Record
from paceline.errors import PacelineError
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.cache import Cache
from paceline.kube.resources import CONFIG_MAPS, PODS

_MAX_FETCHES = 32
# The API server waits much longer than this for a dead node.
_FETCH_SECONDS = 5
_QUIET_SECONDS = 2
_LONGEST_PAUSE = 4
_GONE = "the pod is gone"


@dataclass(frozen=True)
class _Pod:
    name: str
    life: str  # which no successor shares
    role: str
    index: str
    container: str
    prefix: bytes
    started: bool
    ended: bool


def _slim(pod: Json) -> _Pod:
    metadata = pod["metadata"]
    labels, notes = metadata["labels"], metadata.get("annotations", {})
    container = notes.get(conventions.MAIN_CONTAINER) or pod["spec"]["containers"][0]["name"]
    statuses = pod.get("status", {}).get("containerStatuses", ())
    status: Json = next((each for each in statuses if each["name"] == container), {})
    # Only a pod with no supervisor to prefix its lines has these.
    rank, round_ = notes.get(conventions.RANK), notes.get(conventions.ROUND, 0)
    prefix = f"[rank {rank}, round {round_}] " if rank else ""
    if failed := _failed_init_container(pod):
        container, status = failed["name"], failed
        prefix = f"[{container}, round {round_}] "
    state = status.get("state", {})
    return _Pod(
        metadata["name"],
        conventions.life_of(labels),
        labels[conventions.ROLE],
        labels[conventions.INDEX],
        container,
        prefix.encode(),
        started="containerID" in status and "waiting" not in state,
        ended="terminated" in state,
    )


def _failed_init_container(pod: Json) -> Json | None:
    """Returns the status of a failed init container, whose output is shown for the replica."""
    sidecars = {c["name"] for c in pod["spec"].get("initContainers", ()) if "restartPolicy" in c}
    for each in pod.get("status", {}).get("initContainerStatuses", ()):
        if each["name"] not in sidecars and each["state"].get("terminated", {}).get("exitCode"):
            return dict(each)
    return None


@dataclass
class _Source:
    transcript: Transcript
    pod: _Pod | None = None
    whole: bool = False  # the pod has no more output
    problem: str = ""  # why the latest reading failed
    follower: asyncio.Task[None] | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    timeout: asyncio.Timeout | None = None  # of the reading under way
    finishing: bool = False

    def finish_soon(self) -> None:
        """Lets a stream finish, but no longer lets it be silent: its node may be dead."""
        self.finishing = True
        self.changed.set()
        if self.timeout and not self.timeout.expired():
            self.timeout.reschedule(asyncio.get_running_loop().time() + _QUIET_SECONDS)


class PodLogReader:
    def __init__(self, connection: Connection, job: Job) -> None:
        self._connection, self._api, self._job = connection, connection.api, job
        self._namespace = job["metadata"]["namespace"]
        self._selector = f"{conventions.UID}={job['metadata']['uid']},{conventions.ROLE}"
        self._sources: dict[str, _Source] = {}  # by the life of the pod
        self._watching: asyncio.Task[None] | None = None
        self._fetches = asyncio.Semaphore(_MAX_FETCHES)
        self._warned: set[tuple[str, str]] = set()

    async def read(self, last: bool) -> Iterator[Record]:
        if last:
            await self._stop_following()
        if last or not self._watching:
            await self._read_all()
        if not last and not self._watching:
            pods = Cache(
                self._api, PODS, [self._namespace], self._see, selector=self._selector, slim=_slim
            )
            self._watching = asyncio.create_task(pods.run())
        parts = [source.transcript.take() for source in self._sources.values()]
        return heapq.merge(*parts, key=lambda record: record.time)

    def abandon(self) -> None:
        for task in (self._watching, *(each.follower for each in self._sources.values())):
            if task:
                task.cancel()

    def _source(self, name: str, role: str, index: str) -> _Source:
        if name not in self._sources:
            self._sources[name] = _Source(Transcript(role, index))
        return self._sources[name]

    async def _read_all(self) -> None:
        """Reads all there is now. The record comes last, as it is written before a pod goes."""
        listed = await self._api.list(PODS, self._namespace, self._selector)
        for source in self._sources.values():
            source.pod = None
        for pod in map(_slim, listed):
            self._source(pod.life, pod.role, pod.index).pod = pod

        async def fetch(source: _Source) -> None:
            async with self._fetches:
                await self._fetch(source, follow=False)

        await asyncio.gather(*(fetch(each) for each in self._sources.values() if not each.whole))
        await self._add_stored_tails()

    def _see(self, old: _Pod | None, new: _Pod | None) -> None:
        pod = new or old
        assert pod
        source = self._source(pod.life, pod.role, pod.index)
        source.pod = new
        source.changed.set()
        if new is None:
            source.finish_soon()
        if source.follower is None:
            source.follower = asyncio.create_task(self._follow(pod.life, source))

    async def _follow(self, name: str, source: _Source) -> None:
        pause = 0.1
        while not source.whole and not source.finishing:
            source.changed.clear()
            await self._fetch(source, follow=True)
            if source.problem and pause == _LONGEST_PAUSE:
                await self._use_stored_tail(name)
            if not source.whole:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(source.changed.wait(), pause)
                pause = min(2 * pause, _LONGEST_PAUSE) if source.problem else 0.5
        if not source.whole and source.pod is None:
            await self._use_stored_tail(name)

    async def _use_stored_tail(self, name: str) -> None:
        """Stops reading a pod if its tail is stored, as the replica has then ended or is lost."""
        with contextlib.suppress(PacelineError):  # the last read tries again, and reports it
            await self._add_stored_tails(only=name)

    async def _stop_following(self) -> None:
        if self._watching:
            self._watching.cancel()
        for source in self._sources.values():
            source.finish_soon()
        followers = {life: each.follower for life, each in self._sources.items() if each.follower}
        if followers and (await asyncio.wait(followers.values(), timeout=_QUIET_SECONDS))[1]:
            # The stream of a pod that keeps printing never ends. The last read gets the rest.
            for pod in map(_slim, await self._api.list(PODS, self._namespace, self._selector)):
                if not pod.ended and pod.life in followers:
                    followers[pod.life].cancel()
            await asyncio.wait(followers.values())
        for follower in followers.values():
            if not follower.cancelled():
                follower.result()

    async def _fetch(self, source: _Source, *, follow: bool) -> None:
        pod, transcript = source.pod, source.transcript
        if pod is None or not pod.started:
            return
        follow = follow and not pod.ended
        lines = self._api.logs(
            self._namespace,
            pod.name,
            pod.container,
            follow=follow,
            since_time=transcript.begin(),
            timeout=_FETCH_SECONDS,
        )
        source.problem = ""
        try:
            async with asyncio.timeout(None) as timeout, contextlib.aclosing(lines):
                source.timeout = timeout if follow else None
                async for line in lines:
                    if source.finishing:
                        source.finish_soon()
                    # The rest of an unended line may be yet to come.
                    if (line.endswith(b"\n") or pod.ended) and not transcript.add(line, pod.prefix):
                        source.problem = line.decode(errors="replace").strip()
        except TimeoutError:
            source.problem = "its node does not answer"
        except ApiError as error:
            reasons = {"Timeout": "its node does not answer", "NotFound": _GONE}
            source.problem = reasons.get(error.reason, error.message)
        finally:
            source.timeout = None
        # A stream ends for many reasons. Only a reading begun after the exit is sure to have all.
        source.whole = pod.ended and not source.problem

    async def _add_stored_tails(self, only: str | None = None) -> None:
        """Takes from the record what the pods did not give, and says what may be missing."""
        tails = {}
        for key, tail in (await self._record()).items():
            kind, *address = key.split(".", 3)
            if kind == "tail" and len(address) == 3:
                role, index, name = address
                self._source(name, role, index)
                tails[name] = tail
        cut, lost = [], []
        for name, source in self._sources.items():
            readable = source.pod and source.pod.started and not source.problem
            if source.whole or readable or only not in (None, name):
                continue
            if name in tails and source.transcript.end_with(tails[name]):
                cut.append((name, source))
            elif name not in tails and source.pod and source.problem not in ("", _GONE):
                lost.append((name, source))
            source.whole = name in tails
        self._warn("only the end of the output of {} is shown", cut)
        self._warn("cannot get the output of {}", lost)

    async def _record(self) -> dict[str, str]:
        name = conventions.own_name(self._job)
        data = (await self._api.find(CONFIG_MAPS, self._namespace, name) or {}).get("data", {})
        if data.get("version", conventions.RECORD_VERSION) != conventions.RECORD_VERSION:
            raise PacelineError(f"the ConfigMap {name} is in a newer format; upgrade Paceline")
        return dict(data)

    def _warn(self, what: str, sources: list[tuple[str, _Source]]) -> None:
        by_reason: dict[str, dict[str, None]] = {}
        for name, source in sources:
            if (what, name) not in self._warned:
                self._warned.add((what, name))
                reason = (
                    (source.problem or "its main container did not start") if source.pod else _GONE
                )
                by_reason.setdefault(reason, {})[source.transcript.replica] = None
        for reason, replicas in by_reason.items():
            self._connection.warn(f"{what.format(', '.join(replicas))}: {reason}")
