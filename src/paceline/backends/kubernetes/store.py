"""The job store of a cluster. Each job is a PacelineJob object, and its status is a subresource."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pydantic import ValidationError

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.status import Phase, Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.events import events_between
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.scale_requests import ScaleRequests
from paceline.controller.backend import Conflict, Records, StoredJob
from paceline.errors import FieldError
from paceline.formats import kueue
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import CONFIG_MAPS, JOBS
from paceline.lifecycle import obstacles
from paceline.lifecycle.failures.size_fallback import with_fallback
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.scale_requests import plan_with_request

_LINGER_SECONDS = 5.0  # with a short time to live, `run` would otherwise lose the end of the output
_PHASES = {phase.value: phase for phase in Phase}
_UNREADABLE = "its status is from a newer Paceline, or was edited; the job is left as it is"


@dataclass
class _JobState:
    """What the store remembers of a job between two reconciles."""

    owner: Owner
    obj: Json  # the version that the current reconcile has read, or has written
    created: float = 0.0
    generation: int = 0  # of the spec that was last parsed
    job: Job | None = None  # the last valid spec
    spec_error: str = ""
    parsed: tuple[Json, Status, Plan | None] | None = None  # an object, with its status and plan
    expired: float | None = None
    warned: dict[str, set[str]] = field(default_factory=dict)  # by the reason of the Event


class CrdStore:
    """Implements `JobStore`. The API server's `resourceVersion` detects each conflict."""

    def __init__(self, context: Context, scale_requests: ScaleRequests) -> None:
        self._api, self._jobs, self._events = context.api, context.jobs, context.events
        self._queue, self._leads = context.queue, context.leads
        self._installation, self._scale_requests = context.installation, scale_requests
        self._states: dict[str, _JobState] = {}

    def has_read_all(self) -> bool:
        return all(obj["metadata"]["uid"] in self._states for obj in self._jobs.values())

    def forget(self, uid: str) -> None:
        """Takes the news that a job's object is gone."""
        self._states.pop(uid, None)
        self._queue.remove(uid, is_deleted=True)

    def phase(self, uid: str) -> Phase | None:
        return _PHASES.get((self._jobs.get(uid) or {}).get("status", {}).get("phase"))

    async def read(self, uid: str) -> StoredJob | None:
        if (obj := self._jobs.get(uid)) is None or not self._leads():
            return None
        state = self._states[uid] = self._states.get(uid) or _JobState(Owner.of(obj), obj)
        state.obj = obj
        try:
            status, plan = self._parse(state)
        except ValidationError:
            self._warn(state, "Unreadable", {_UNREADABLE})
            if job_object.is_deleting(obj):
                self._queue.remove(uid, is_deleted=True)
            return None
        if state.job is None or plan is None:
            if not status.final:
                refused = obstacles.without_valid_spec(status, state.spec_error, time.time())
                await self._write_status(state, status, refused)
            return None
        requests = self._scale_requests.queue_of(obj)
        plan = with_fallback(plan_with_request(plan, requests), status)
        if not state.created:
            # The timestamp is in whole seconds. Of two jobs that share it, the first seen is older.
            second = job_object.creation_time(obj)
            state.created = second + 1 - 1 / (1 + max(time.time() - second, 0))
        return StoredJob(uid, state.created, state.job, plan, status, requests, state.spec_error)

    async def write_status(self, job: StoredJob, status: Status) -> None:
        state = self._state(job.uid)
        await self._sync_scale(state)
        await self._write_status(state, job.status, status)

    async def write_requests(self, job: StoredJob, requests: Requests) -> None:
        state, progress = self._state(job.uid), requests.scaling
        begun = None if job.plan.requests.scaling else progress
        with _conflicts():
            if begun and not await self._scale_requests.is_next(state.obj, begun.request):
                return
            try:
                await self._patch(state, job_object.scaling_patch(state.obj, requests))
            except ApiError as error:
                if error.code not in (400, 403, 413, 422) or not progress:
                    raise
                why = f"the cluster refuses the change to {state.owner.name}: {error}"
                await self._scale_requests.fail(state.obj, progress.request, "Refused", why)

    def check_size(self, job: Job, sizes: dict[str, int]) -> None:
        """Accepts every size. The API server checks the limits of a cluster."""

    async def delete(self, job: StoredJob) -> None:
        if job.plan.requests.delete:
            return  # the garbage collector removes the object when its pods are gone
        state = self._state(job.uid)
        state.expired = state.expired or time.monotonic()
        if (left := state.expired + _LINGER_SECONDS - time.monotonic()) > 0:
            self._queue.add_after(job.uid, left)
            return
        with _conflicts():
            await self._api.delete(JOBS, state.owner.namespace, state.owner.name, uid=job.uid)

    def records(self, uid: str) -> Records:
        return ClusterRecords(self._api, self._states[uid].owner)

    def show_error(self, uid: str, error: str) -> None:
        if state := self._states.get(uid):
            self._warn(state, "ControllerError", {error})

    def reconciled(self, job: StoredJob, replicas: Sequence[Replica]) -> None:
        if state := self._states.get(job.uid):
            self._warn(state, "Blocked", {replica.blocked_reason for replica in replicas})

    def _state(self, uid: str) -> _JobState:
        if uid not in self._states:
            raise Conflict
        return self._states[uid]

    def _parse(self, state: _JobState) -> tuple[Status, Plan | None]:
        """Parses each version of an object once. An invalid spec leaves the last valid spec."""
        obj, metadata = state.obj, state.obj["metadata"]
        if state.parsed and state.parsed[0] is obj:
            return state.parsed[1:]
        status = Status.load(obj.get("status", {}))
        if state.generation != metadata["generation"]:
            state.generation, state.spec_error = metadata["generation"], ""
            try:
                pod_spec.check(job := job_object.read_job(obj), state.owner, self._installation)
                state.job = kueue.with_labels(job, metadata.get("labels", {}))
            except FieldError as error:
                state.spec_error = str(error)
        requests = job_object.read_requests(obj)
        plan = job_object.cluster_plan(state.job, requests) if state.job else None
        state.parsed = obj, status, plan
        return status, plan

    async def _sync_scale(self, state: _JobState) -> None:
        """Fills in `spec.scale` for `kubectl scale`, or clears it after a change of `replicas`."""
        obj, metadata = state.obj, state.obj["metadata"]
        patch = conventions.scale_patch(obj, conventions.sizes(obj))
        if job_object.is_deleting(obj) or (
            obj["spec"].get("scale") == patch["spec"]["scale"]
            and patch["metadata"]["annotations"].items() <= metadata.get("annotations", {}).items()
        ):
            return
        patch["metadata"]["resourceVersion"] = metadata["resourceVersion"]
        with _conflicts():
            try:
                await self._patch(state, patch)
            except ApiError as error:
                # If a policy forbids the patch, only `kubectl scale` shows an older size.
                if error.code not in (400, 403, 422):
                    raise
        state.generation = state.obj["metadata"]["generation"]  # the rest has been parsed

    async def _patch(self, state: _JobState, patch: Json) -> None:
        state.obj = await self._api.patch(JOBS, state.owner.namespace, state.owner.name, patch)
        self._jobs.put(state.obj)

    async def _write_status(self, state: _JobState, before: Status, status: Status) -> None:
        if (body := job_object.status_of(state.obj, status)) == state.obj.get("status"):
            return
        with _conflicts():
            state.obj = await self._api.replace(JOBS, state.obj | {"status": body}, "status")
        self._jobs.put(state.obj)
        for event in events_between(before, status):
            # A job with a valid spec has recorders, which log these events.
            self._events.add(state.owner, *event, is_logged=state.job is not None)

    def _warn(self, state: _JobState, reason: str, messages: set[str]) -> None:
        """Adds an Event for each new message. Many replicas report one cause in similar words."""
        kinds = {message[:24]: message for message in messages if message}
        for kind in kinds.keys() - state.warned.get(reason, set()):
            self._events.add(state.owner, True, reason, kinds[kind])
        state.warned[reason] = set(kinds)


class ClusterRecords:
    """Implements `Records`. Each record is a ConfigMap that the job owns."""

    seconds_between_writes = 10.0

    def __init__(self, api: Api, owner: Owner) -> None:
        self._api, self._owner = api, owner
        self._unsaved: dict[str, Json] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Empty for a record that does not exist. A version makes a former leader's write fail.
        self._versions: dict[str, str] = {}

    async def load(self, name: str) -> Json | None:
        found = await self._api.find(CONFIG_MAPS, self._owner.namespace, self._name(name))
        self._versions[name] = found["metadata"]["resourceVersion"] if found else ""
        return found and conventions.record_in(found)

    async def save(self, name: str, body: Json) -> None:
        """Stores the body. Of the bodies that arrive during one write, only the last is stored."""
        self._unsaved[name] = body
        async with self._locks[name]:
            if (latest := self._unsaved.get(name)) is not None:
                await self._write(name, latest)
                if self._unsaved[name] is latest:
                    del self._unsaved[name]

    async def _write(self, name: str, body: Json) -> None:
        if name not in self._versions:
            await self.load(name)
        metadata = self._owner.metadata(self._name(name))
        if version := self._versions.pop(name):
            metadata["resourceVersion"] = version
        data = {conventions.RECORD_KEY: json.dumps(body, separators=(",", ":"))}
        stored = await self._api.write(CONFIG_MAPS, {"metadata": metadata, "data": data})
        self._versions[name] = stored["metadata"]["resourceVersion"]

    def _name(self, name: str) -> str:
        return conventions.record_name(self._owner.name, self._owner.uid, name)


@contextlib.contextmanager
def _conflicts() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code in (404, 409):
            raise Conflict from None
        raise
