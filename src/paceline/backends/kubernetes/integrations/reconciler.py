"""Watches the job kinds of other systems, and syncs each object with its PacelineJob.

A reconcile ends with the first write that changes the work. The watch then starts the next one.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from pydantic import ValidationError

from paceline.api.manifest import Job
from paceline.api.status import Phase, Status
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.conventions import OUR_STATUS
from paceline.backends.kubernetes.integrations import owned_job
from paceline.controller.workqueue import WorkQueue
from paceline.errors import FieldError
from paceline.formats.integrations import edits, reader
from paceline.formats.integrations.foreign_status import StatusInput, convert_status
from paceline.formats.integrations.kinds import JOB_KINDS, Kind, kind_of, owner_of
from paceline.json_types import Json
from paceline.kube.api import ApiError, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import DEFINITIONS, JOBS, condition
from paceline.lifecycle.obstacles import without_valid_spec

log = logging.getLogger(__name__)
_WORKERS = 4
_RETRY_SECONDS = 3.0  # for what no watch announces: a runtime, a quota, a policy
_MAX_WARNINGS = 20
_REFUSALS = (400, 403, 413, 422)
_CLAIMS = Resource("v1", "persistentvolumeclaims", "PersistentVolumeClaim")
_FROZEN = "cannot change once the job exists; undo that, or delete the job and create it again"
Scaler = Callable[[Json], str]  # takes a job, and returns its `StatusInput.scaler`


class Integrations:
    def __init__(self, context: Context, groups: Sequence[str], scaler: Scaler) -> None:
        self._context, self._api, self._scaler = context, context.api, scaler
        self._kinds = {kind.definition: kind for kind in JOB_KINDS if kind.group in groups}
        self._caches: dict[Kind, Cache[Json]] = {}
        # By namespace and name, which an object shares with its job and with other kinds.
        self._served: dict[str, dict[str, ForeignJob]] = {}
        self._queue = WorkQueue(self._reconcile, _WORKERS)

    async def run(self) -> None:
        """Watches the kinds, as their definitions come and go. Call it when jobs are known."""
        if not self._kinds:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run())
            await Cache(
                self._api,
                DEFINITIONS,
                [],
                lambda old, new: self._watch(old, new, tasks),
                selector=conventions.INSTALLED,
                slim=self._kind_defined,
            ).run()

    def on_job(self, key: str) -> None:
        if key in self._served:
            self._queue.add(key)

    def _kind_defined(self, definition: Json) -> Kind | None:
        ours = condition(definition, "Established") and conventions.is_our_definition(definition)
        return self._kinds.get(definition["metadata"]["name"]) if ours else None

    def _watch(self, old: Kind | None, new: Kind | None, tasks: asyncio.TaskGroup) -> None:
        if old and old != new:
            log.info(
                "no longer serving %s: its definition is gone, or belongs to another operator",
                old.definition,
            )
            self._caches.pop(old).stop()
        if new and new not in self._caches:
            resource, namespaces = Resource(*new.resource), self._context.namespaces
            self._caches[new] = Cache(
                self._api, resource, namespaces, self._on_object, slim=job_object.slim
            )
            self._caches[new].start(tasks)

    def _on_object(self, old: Json | None, new: Json | None) -> None:
        obj = new or old
        assert obj
        key, uid, kind = job_object.key_of(obj), obj["metadata"]["uid"], kind_of(obj)
        same_name = self._served.setdefault(key, {})
        if new and kind and (cache := self._caches.get(kind)):
            if uid not in same_name:
                same_name[uid] = ForeignJob(self._context, kind, cache, new, self._scaler)
            same_name[uid].obj = new
            self._queue.add(key)
        else:
            same_name.pop(uid, None)
        if not same_name:
            del self._served[key]

    async def _reconcile(self, key: str) -> None:
        for served in list(self._served.get(key, {}).values()):
            job = self._context.job_named(key)
            try:
                again = await served.reconcile(job) if self._context.leads() else None
            except ApiError as error:
                if error.code not in (404, 409):
                    raise
                again = 1  # someone else has written to it, or a watch is lagging
            if again:
                self._queue.add_after(key, again)


class ForeignJob:
    def __init__(self, context: Context, kind: Kind, cache: Cache[Json], obj: Json, scaler: Scaler):
        self.obj, metadata = obj, obj["metadata"]
        self._context, self._api, self._kind, self._cache = context, context.api, kind, cache
        self._resource, self._uid, self._scaler = cache.resource, metadata["uid"], scaler
        self._place: tuple[str, str] = metadata["namespace"], metadata["name"]
        self._created = job_object.creation_time(obj)
        self._source: tuple[Json, Json | None] = {}, None  # of `_reading`
        self._reading = reader.ReadResult()
        self._echo = ""  # the resourceVersion after our own latest edit

    async def reconcile(self, job: Json | None) -> float | None:
        """Returns the seconds until a retry, or None. `job` is the job of the same name."""
        if job_object.is_deleting(self.obj) or reader.is_managed_elsewhere(self.obj):
            return None
        if job and self._owns(job) and not job_object.is_deleting(job):
            await self._sync(job)
        elif self._job_uid or (job and self._owns(job)):
            await self._delete_if_job_is_gone()
        elif status := await self._create_job(job):
            await self._write_status(StatusInput(self._kind, None, status, self._created), None)
            needs_runtime = self._reading.lacks_runtime or self._source[1]
            return _RETRY_SECONDS if needs_runtime or status.reason == "Refused" else None
        return None

    @property
    def _job_uid(self) -> str | None:
        """The uid of the object's job. A status that was restored from a backup names none."""
        ours = self.obj.get("status", {}).get(OUR_STATUS, {})
        return ours.get("jobUid") if ours.get("ownUid") == self._uid else None

    def _owns(self, job: Json) -> bool:
        return owner_of(job) == (self._kind, self._uid) or job["metadata"]["uid"] == self._job_uid

    def _read(self, runtime: Json | None) -> reader.ReadResult:
        if (source := (reader.as_written(self.obj), runtime)) != self._source:
            self._source, self._reading = source, reader.read(*source)
        return self._reading

    async def _delete_if_job_is_gone(self) -> None:
        """Deletes the object if the server confirms that its job has been deleted."""
        job = await self._api.find(JOBS, *self._place)
        if not (job and self._owns(job)) or job_object.is_deleting(job):
            await self._api.delete(self._resource, *self._place, uid=self._uid)

    async def _create_job(self, same_name: Json | None) -> Status | None:
        """Creates the job, or returns a status that says why it cannot."""
        runtime = None
        if wanted := reader.runtime_named(reader.as_written(self.obj)):
            runtime = await self._api.find(Resource(*wanted[0].resource), self._place[0], wanted[1])
        found = self._read(runtime := runtime and reader.as_written(runtime))
        if found.lacks_runtime:
            return Status(reason="NoSuchRuntime", message=found.problem)
        if found.job is None:
            return without_valid_spec(Status(), found.problem, self._created)
        if same_name:
            why = f"waiting for the name {found.job.name}, which {_holder(same_name)} has"
            return Status(
                reason="NameTaken", message=f"{why}; delete that object, or choose another name"
            )
        try:
            job_object.read_job(new := owned_job.create(self.obj, found.job, runtime))
            for claim in found.companions:
                await self._api.add(_CLAIMS, claim, strict=False)
            self._context.jobs.put(await self._api.create(JOBS, new))
        except FieldError as error:
            return without_valid_spec(Status(), found.describe_error(error), self._created)
        except ApiError as error:
            if error.code not in _REFUSALS:
                raise
            why = f"the cluster refuses what it needs: {error}"
            if error.code == 403:  # a quota or a policy may change
                return Status(reason="Refused", message=why)
            return without_valid_spec(Status(), why, self._created)
        return None

    async def _sync(self, obj: Json) -> None:
        try:
            job, status = job_object.read_job(obj), Status.load(obj.get("status", {}))
        except (FieldError, ValidationError):
            return  # it is from a newer Paceline, or was edited, and says so itself
        job = job.with_metadata(annotations=obj["metadata"].get("annotations", {}))
        found = self._read(owned_job.LastApplied.on(obj).runtime)
        edit_error = found.problem
        if found.job:
            if path := job.frozen_change(found.job):
                edit_error = found.describe_error(FieldError(path, _FROZEN))
            try:
                if await self._copy_edits(obj, found.job, job, status):
                    return
            except ApiError as error:
                if error.code not in _REFUSALS:
                    raise
                edit_error = f"the cluster refuses the change: {error}"
        inputs = StatusInput(self._kind, job, status, self._created, scaler=self._scaler(obj))
        await self._write_status(replace(inputs, edit_error=edit_error), obj)

    async def _copy_edits(self, obj: Json, wanted: Job, job: Job, status: Status) -> bool:
        """Copies the owner's edits to the job, or else the job's back. True if there was one."""
        version = self.obj["metadata"]["resourceVersion"]
        if patch := owned_job.update_patch(obj, wanted, echo=self._echo == version):
            return await self._patch_job(obj, patch)
        if patch := edits.restart_patch(self.obj):
            # The same token again, after a crash between the two writes, restarts nothing.
            token = {conventions.RESTART: f"{self._uid}-{version}"}
            await self._patch_job(obj, {"metadata": {"annotations": token}})
        else:
            sizes, suspend = conventions.sizes(obj), job.spec.run_policy.suspend
            patch = edits.spec_patch(self._kind, *self._source, wanted, sizes, suspend=suspend)
            patch = patch or edits.edl_patch(self._kind, self.obj, job, status)
        if not patch:
            return False
        patch.setdefault("metadata", {})["resourceVersion"] = version
        self._cache.put(patched := await self._api.patch(self._resource, *self._place, patch))
        self._echo = patched["metadata"]["resourceVersion"]
        return bool(self._echo != version)

    async def _patch_job(self, obj: Json, patch: Json) -> bool:
        self._context.jobs.put(patched := await self._api.patch(JOBS, *self._place, patch))
        return bool(patched["metadata"]["resourceVersion"] != obj["metadata"]["resourceVersion"])

    async def _write_status(self, inputs: StatusInput, job: Json | None) -> None:
        obj, before = self.obj, self.obj.get("status", {})
        if reader.as_written(obj) != self._source[0]:
            return  # it was edited during this reconcile, which starts another
        ours = {
            "version": 1,
            "phase": inputs.status.phase.value,
            "message": inputs.message,
            "warnings": self._reading.warnings[:_MAX_WARNINGS],
        }
        if job:
            ours |= {"ownUid": self._uid, "jobUid": job["metadata"]["uid"]}
            ours |= {"jobGeneration": job["metadata"]["generation"]}
            ours |= {k: v for k, v in job.get("status", {}).items() if k in ("workers", "selector")}
        body = convert_status(replace(inputs, earlier=before))
        body |= {"observedGeneration": obj["metadata"]["generation"], OUR_STATUS: ours}
        if body != before:
            new = obj | {"status": body}
            self._cache.put(await self._api.replace(self._resource, new, "status"))
            self._add_events(before.get(OUR_STATUS, {}), ours, inputs)

    def _add_events(self, old: Json, new: Json, inputs: StatusInput) -> None:
        status = inputs.status
        said = [(True, "Ignored", w) for w in new["warnings"] if w not in old.get("warnings", ())]
        if inputs.edit_error and not old.get("message", "").startswith(inputs.edit_error):
            said.append((True, "Invalid", inputs.edit_error))
        if inputs.job is None and status.message != old.get("message"):
            said.append((True, status.reason, status.message))
        elif new["phase"] != old.get("phase") and status.message:
            said.append((status.phase is Phase.FAILED, new["phase"], status.message))
        owner = job_object.Owner(*self._place, self._uid, self._kind.api_version, self._kind.name)
        for each in said:
            self._context.events.add(owner, *each)


def _holder(job: Json) -> str:
    if job_object.is_deleting(job):
        return "a job that is being deleted"
    owner = owner_of(job)
    return f"a {owner[0].name} of {owner[0].group}" if owner else "a PacelineJob"
