"""One object of another system's kind, and the PacelineJob that it owns.

A turn ends with the first write that changes what is to be done, and the watch brings the next.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime

from pydantic import ValidationError

from paceline.api.manifest import Job
from paceline.api.status import Phase, Status
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.conventions import OUR_STATUS
from paceline.backends.kubernetes.events import Events
from paceline.backends.kubernetes.integrations import owned_job
from paceline.errors import FieldError
from paceline.formats.served import edits, reading
from paceline.formats.served.kinds import Kind, owner_of
from paceline.formats.served.shapes import Scene, shaped
from paceline.kube.api import Api, ApiError, Json, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import JOBS

_RETRY_SECONDS = 3.0  # for what no watch announces: a runtime, a quota, a policy
_MAX_WARNINGS = 20
_REFUSALS = (400, 403, 413, 422)
_CLAIMS = Resource("v1", "persistentvolumeclaims", "PersistentVolumeClaim")
_FROZEN = "cannot change once the job exists; undo that, or delete the job and create it again"


@dataclass(frozen=True)
class Means:
    api: Api
    jobs: Cache[Json]
    events: Events
    scaler: Callable[[Json], str]  # of a job, for `Scene.scaler`


@dataclass(frozen=True)
class _Identity(job_object.Owner):
    kind: Kind

    @property
    def reference(self) -> Json:
        return super().reference | {"apiVersion": self.kind.api_version, "kind": self.kind.name}


class Served:
    def __init__(self, means: Means, kind: Kind, cache: Cache[Json], obj: Json) -> None:
        self.obj, metadata = obj, obj["metadata"]
        self._means, self._api, self._kind, self._cache = means, means.api, kind, cache
        self._resource, self._uid = Resource(*kind.resource), metadata["uid"]
        self._place: tuple[str, str] = metadata["namespace"], metadata["name"]
        self._created = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
        self._source: tuple[Json, Json | None] = {}, None  # of `_reading`
        self._reading = reading.Reading()
        self._echo = ""  # the resourceVersion after our own latest edit

    async def take_turn(self, job: Json | None) -> float | None:
        """`job` is the one that has its name. Returns how soon to look again unprompted."""
        if job_object.is_deleting(self.obj) or reading.is_anothers(self.obj):
            return None
        if job and self._owns(job) and not job_object.is_deleting(job):
            await self._follow(job)
        elif self._bond or (job and self._owns(job)):
            await self._follow_deletion()
        elif status := await self._begin(job):
            await self._report(Scene(self._kind, None, status, self._created), None)
            hangs_on_runtime = self._reading.lacks_runtime or self._source[1]
            return _RETRY_SECONDS if hangs_on_runtime or status.reason == "Refused" else None
        return None

    @property
    def _bond(self) -> str | None:
        """The uid of the job that it has had. A status restored from a backup names none."""
        ours = self.obj.get("status", {}).get(OUR_STATUS, {})
        return ours.get("jobUid") if ours.get("ownUid") == self._uid else None

    def _owns(self, job: Json) -> bool:
        return owner_of(job) == (self._kind, self._uid) or job["metadata"]["uid"] == self._bond

    def _read(self, runtime: Json | None) -> reading.Reading:
        if (source := (reading.as_written(self.obj), runtime)) != self._source:
            self._source, self._reading = source, reading.read(*source)
        return self._reading

    async def _follow_deletion(self) -> None:
        """Its job was deleted, by hand or by its time to live. The server must confirm that."""
        job = await self._api.find(JOBS, self._place[0], self._place[1])
        if not (job and self._owns(job)) or job_object.is_deleting(job):
            await self._api.delete(self._resource, *self._place, uid=self._uid)

    async def _begin(self, namesake: Json | None) -> Status | None:
        """Makes its job, or else says why not."""
        runtime = None
        if wanted := reading.runtime_named(reading.as_written(self.obj)):
            runtime = await self._api.find(Resource(*wanted[0].resource), self._place[0], wanted[1])
        found = self._read(runtime := runtime and reading.as_written(runtime))
        if found.lacks_runtime:
            return Status(reason="NoSuchRuntime", message=found.problem)
        if found.job is None:
            return job_object.refused(found.problem, self._created)
        if namesake:
            why = f"waiting for the name {found.job.name}, which {_holder(namesake)} has"
            return Status(reason="NameTaken", message=f"{why}; delete that, or choose another")
        try:
            job_object.read_job(new := owned_job.first(self.obj, found.job, runtime))
            for claim in found.companions:
                await self._claim(claim)
            self._means.jobs.put(await self._api.create(JOBS, new))
        except FieldError as error:
            return job_object.refused(found.blame(error), self._created)
        except ApiError as error:
            if error.code not in _REFUSALS:
                raise
            why = f"the cluster refuses what it needs: {error}"
            may_pass = Status(reason="Refused", message=why)
            return may_pass if error.code == 403 else job_object.refused(why, self._created)
        return None

    async def _claim(self, claim: Json) -> None:
        try:
            await self._api.create(_CLAIMS, claim)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise

    async def _follow(self, obj: Json) -> None:
        try:
            job, status = job_object.read_job(obj), Status.load(obj.get("status", {}))
        except (FieldError, ValidationError):
            return  # it is from a newer Paceline, or was edited, and says so itself
        job = job.with_metadata(annotations=obj["metadata"].get("annotations", {}))
        found = self._read(owned_job.Note.on(obj).runtime)
        objection = found.problem
        if found.job:
            if path := job.frozen_change(found.job):
                objection = found.blame(FieldError(path, _FROZEN))
            try:
                if await self._flow(obj, found.job, job, status):
                    return
            except ApiError as error:
                if error.code not in _REFUSALS:
                    raise
                objection = f"the cluster refuses the change: {error}"
        scene = Scene(self._kind, job, status, self._created, scaler=self._means.scaler(obj))
        await self._report(replace(scene, objection=objection), obj)

    async def _flow(self, obj: Json, wanted: Job, job: Job, status: Status) -> bool:
        """Edits flow down first, and only then up. True if there was one."""
        version = self.obj["metadata"]["resourceVersion"]
        if patch := owned_job.following(obj, wanted, echo=self._echo == version):
            return await self._patch_job(obj, patch)
        if patch := edits.answering_restart(self.obj):
            # The same token again, after a crash between the two writes, restarts nothing.
            token = {conventions.RESTART: f"{self._uid}-{version}"}
            await self._patch_job(obj, {"metadata": {"annotations": token}})
        else:
            sizes, suspend = conventions.sizes(obj), job.spec.run_policy.suspend
            patch = edits.asking(self._kind, *self._source, wanted, sizes, suspend=suspend)
            patch = patch or edits.recording(self._kind, self.obj, job, status)
        if not patch:
            return False
        patch.setdefault("metadata", {})["resourceVersion"] = version
        self._cache.put(patched := await self._api.patch(self._resource, *self._place, patch))
        self._echo = patched["metadata"]["resourceVersion"]
        return bool(self._echo != version)

    async def _patch_job(self, obj: Json, patch: Json) -> bool:
        self._means.jobs.put(patched := await self._api.patch(JOBS, *self._place, patch))
        return bool(patched["metadata"]["resourceVersion"] != obj["metadata"]["resourceVersion"])

    async def _report(self, scene: Scene, job: Json | None) -> None:
        obj, before = self.obj, self.obj.get("status", {})
        if reading.as_written(obj) != self._source[0]:
            return  # it was edited during this turn, and has the next
        ours = {
            "version": 1,
            "phase": scene.status.phase.value,
            "message": scene.message,
            "warnings": self._reading.warnings[:_MAX_WARNINGS],
        }
        if job:
            ours |= {"ownUid": self._uid, "jobUid": job["metadata"]["uid"]}
            ours |= {"jobGeneration": job["metadata"]["generation"]}
            ours |= {k: v for k, v in job.get("status", {}).items() if k in ("workers", "selector")}
        body = shaped(replace(scene, earlier=before))
        body |= {"observedGeneration": obj["metadata"]["generation"], OUR_STATUS: ours}
        if body != before:
            new = obj | {"status": body}
            self._cache.put(await self._api.replace(self._resource, new, "status"))
            self._announce(before.get(OUR_STATUS, {}), ours, scene)

    def _announce(self, old: Json, new: Json, scene: Scene) -> None:
        status = scene.status
        said = [(True, "Ignored", w) for w in new["warnings"] if w not in old.get("warnings", ())]
        if scene.objection and not old.get("message", "").startswith(scene.objection):
            said.append((True, "Invalid", scene.objection))
        if scene.job is None and status.message != old.get("message"):
            said.append((True, status.reason, status.message))
        elif new["phase"] != old.get("phase") and status.message:
            said.append((status.phase is Phase.FAILED, new["phase"], status.message))
        for each in said:
            self._means.events.add(_Identity(*self._place, self._uid, self._kind), *each)


def _holder(job: Json) -> str:
    if job_object.is_deleting(job):
        return "a job that is being deleted"
    owner = owner_of(job)
    return f"a {owner[0].name} of {owner[0].group}" if owner else "a PacelineJob"
