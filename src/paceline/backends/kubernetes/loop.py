"""For each job of a cluster: observes, has the pure core decide, stores that, and acts on it."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from paceline.api.status import Phase, Status
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.admission.admitter import Admission
from paceline.backends.kubernetes.certificate_authority import Authority
from paceline.backends.kubernetes.endpoint import Endpoint
from paceline.backends.kubernetes.events import Events, news
from paceline.backends.kubernetes.integrations.watcher import Serving
from paceline.backends.kubernetes.records import ClusterRecords
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.replicas.job_pods import Crew
from paceline.backends.kubernetes.replicas.log_tails import Tails
from paceline.backends.kubernetes.replicas.runtime import Fleet
from paceline.backends.kubernetes.scale_requests import ScaleRequests
from paceline.backends.kubernetes.sizing import Sizing
from paceline.controller.observability.observer import Observer
from paceline.controller.recorders.base import Decided
from paceline.controller.recorders.job_recorders import Office
from paceline.controller.stall_detector import Attention
from paceline.controller.supervisors.adoption import Adoption
from paceline.controller.workqueue import WorkQueue
from paceline.errors import FieldError
from paceline.formats import kueue
from paceline.kube.api import Api, ApiError, Json
from paceline.kube.cache import Cache
from paceline.kube.resources import JOBS
from paceline.lifecycle import Decision, decide, scaling
from paceline.lifecycle.observations import Replica
from paceline.lifecycle.population import Create, DeleteJob, Dismiss, Forget
from paceline.lifecycle.size_fallback import with_fallback
from paceline.scheduling.model import Settings

_WORKERS = 16
_REQUESTS_SECONDS = 10.0
_AUTHORITY_SECONDS = 10.0
_LINGER_SECONDS = 5.0  # with a short time to live, `run` would otherwise lose the end of the output
# Timers run on the monotonic clock and deadlines on the wall clock, which may be stepped.
_MAX_SLEEP_SECONDS = 60.0


@dataclass
class _Notes:
    """What the loop remembers of a job from one turn to the next."""

    adoption: Adoption = field(default_factory=Adoption)
    generation: int = 0
    problem: str = ""
    expired: float | None = None
    troubles: set[str] = field(default_factory=set)


class Operator:
    def __init__(
        self,
        api: Api,
        direct: Api,
        namespaces: Sequence[str],
        site: pod_spec.Site,
        authority: Authority,
        leader: int,
        leads: Callable[[], bool],
        scheduling: Settings,
        observer: Observer,
        served: Sequence[str] = (),
    ) -> None:
        self._api, self._site, self._authority, self._leads = api, site, authority, leads
        self._observer, self._attention = observer, Attention()
        self._queue = WorkQueue(self._reconcile, _WORKERS, self._can_wait)
        self._jobs = Cache(api, JOBS, namespaces, self._see, slim=job_object.slim)
        self._fleet = Fleet(
            api,
            direct,
            namespaces,
            site,
            authority=lambda: authority.certificate,
            turns=self._queue,
            job_of=self._jobs.get,
        )
        self._admission = Admission(
            api, namespaces, site, scheduling, self._fleet, job_of=self._jobs.get, leads=leads
        )
        self._offices: dict[str, Office] = {}
        self._endpoint = Endpoint(self._fleet, self._offices, leader, leads)
        self._events = Events(api)
        self._requests = ScaleRequests(api, namespaces, self._queue.add, leads)
        self._sizing = Sizing(api, self._jobs, self._requests, self._wake_after)
        scaler = self._requests.scaler_of
        self._serving = Serving(api, namespaces, served, self._jobs, self._events, scaler, leads)
        self._notes: dict[str, _Notes] = {}

    @property
    def problem(self) -> str:
        """Why it cannot see the cluster, if it cannot."""
        return str(self._jobs.error or self._fleet.cache.error or "")

    async def metrics(self) -> str:
        phases = [obj.get("status", {}).get("phase", "Queued") for obj in self._jobs.values()]
        return await self._observer.metrics.text(phases, self._admission.standings)

    async def run(self) -> None:
        """Never returns. A part that fails takes all down, as one that limps would hang jobs."""
        async with asyncio.TaskGroup() as tasks:
            for cache in (self._jobs, self._fleet.cache):
                tasks.create_task(cache.run())
                await cache.synced.wait()
            tasks.create_task(self._admission.run(self._knows_all_jobs))
            tasks.create_task(self._requests.run())
            tasks.create_task(self._serving.run())
            # An order that lacked a request's script would stop it. But jobs must not wait long.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._requests.synced.wait(), _REQUESTS_SECONDS)
            tasks.create_task(self._fleet.run())
            tasks.create_task(self._queue.run())
            tasks.create_task(self._events.run())
            tasks.create_task(self._endpoint.run(self._authority.context))
            while True:
                await asyncio.sleep(_AUTHORITY_SECONDS)
                with contextlib.suppress(ApiError):
                    if await self._authority.refresh():
                        self._fleet.review_all()

    def _can_wait(self, uid: str) -> bool:
        """A burst of new jobs must not hold up one that trains."""
        status = (self._jobs.get(uid) or {}).get("status", {})
        return status.get("phase") not in (Phase.RUNNING, Phase.RESTARTING, Phase.SCALING)

    def _knows_all_jobs(self) -> bool:
        return all(obj["metadata"]["uid"] in self._notes for obj in self._jobs.values())

    def _see(self, old: Json | None, new: Json | None) -> None:
        obj = new or old
        assert obj
        crew = self._fleet.crews.get(uid := obj["metadata"]["uid"])
        if crew and old and new and _is_alike_but_for_status(old, new):
            # After the turn that wrote it, by when the crew has that status.
            asyncio.get_running_loop().call_soon(self._fleet.mention, crew)
        else:
            self._queue.add(uid)
        self._requests.see_job(old, new)
        self._serving.see_job(old, new)
        if new is None:
            self._notes.pop(uid, None)
            self._admission.forget(uid)
            if office := self._offices.pop(uid, None):
                office.close()
            self._fleet.crews.pop(uid, None)
        if new is None or (
            job_object.is_deleting(new) and not (old and job_object.is_deleting(old))
        ):
            self._fleet.review(uid)

    async def _reconcile(self, uid: str) -> None:
        if (obj := self._jobs.get(uid)) is None or not self._leads():
            return
        try:
            with self._observer.metrics.reconciling():
                await self._take_turn(obj)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            # Someone else has written to it, and the watch will bring that; or it is lagging.
            self._queue.add_after(uid, 1)

    async def _take_turn(self, obj: Json) -> None:
        uid = obj["metadata"]["uid"]
        notes = self._notes.setdefault(uid, _Notes())
        if (known := self._fleet.crews.get(uid)) and self._is_adopting(known, notes):
            return
        try:
            before = Status.load(obj.get("status", {}))
        except ValidationError:
            problem = "its status is from a newer Paceline, or was edited; it is left as it is"
            self._warn(job_object.Owner.of(obj), notes, {problem}, "Unreadable")
            if job_object.is_deleting(obj):
                self._admission.forget(uid)
                self._fleet.crews.pop(uid, None)
                self._fleet.review(uid)
            return
        crew = self._crew(obj, before, notes)
        if crew is None:
            await self._refuse(obj, before, notes.problem)
            return
        office = self._offices[uid]
        if settled := await self._sizing.settle(obj):
            notes.generation = settled["metadata"]["generation"]  # all else in it has been read
            return
        if self._is_adopting(crew, notes):
            return
        if (grant := self._admission.grant_for(crew)) is None:
            return
        began, seen = time.thread_time(), time.monotonic()
        replicas, now = self._fleet.observe(crew), time.time()
        since = self._attention.since(now)
        decision = decide(crew.plan, office.inform(before), grant, replicas, now, since)
        decided = Decided(crew.job, crew.plan, before, decision.status, replicas, now)
        status, crew.turn_seconds = office.amend(decided), time.thread_time() - began
        if notes.problem and not status.final:
            status = replace(status, reason="Invalid", message=notes.problem)
        if before.replicas and not status.replicas:
            # Whoever waits for the job to rest reads its output next.
            members = list(crew.members.values())
            await asyncio.gather(*(self._fleet.chores.keep_tail(crew, m) for m in members))
        if _holds_room(before) and not _holds_room(status):
            await self._fleet.chores.ungroup(crew)  # first, since nothing would remind us of it
        obj = await self._store(obj, before, status)
        crew.follow(status, replicas)
        if status.avoided_nodes != before.avoided_nodes:
            self._fleet.review(uid)  # a pod that waits may be shunning a node for nothing
        self._warn(crew.owner, notes, {each.trouble for each in replicas}, "Blocked")
        await self._act(crew, notes, decision, replicas)
        self._set_alarm(crew, decision, seen)
        self._admission.follow(crew)
        office.follow(replace(decided, status=status))
        await self._sizing.serve_requests(obj, crew, replicas)

    def _crew(self, obj: Json, status: Status, notes: _Notes) -> Crew | None:
        """A spec that has become invalid leaves the last valid one in force."""
        owner, metadata = job_object.Owner.of(obj), obj["metadata"]
        crew = self._fleet.crews.get(owner.uid)
        job = crew.job if crew else None
        if notes.generation != metadata["generation"]:
            notes.generation, notes.problem = metadata["generation"], ""
            try:
                pod_spec.check(read := job_object.read_job(obj), owner, self._site)
                job = kueue.with_labels(read, metadata.get("labels", {}))
            except FieldError as error:
                notes.problem = str(error)
        if job is None:
            return None
        plan = job_object.cluster_plan(job, job_object.read_requests(obj))
        plan = scaling.steer(plan, self._requests.queue_of(obj))
        plan = with_fallback(plan, status)
        if crew is None:
            workdir = metadata.get("annotations", {}).get(conventions.WORKDIR, "")
            crew = Crew(owner, Tails(self._api, owner), job, plan, status, workdir)
            self._fleet.crews[owner.uid] = crew
            self._fleet.review(owner.uid)
            touch = functools.partial(self._queue.add, owner.uid)
            records = ClusterRecords(self._api, owner)
            self._offices[owner.uid] = self._observer.office(owner.uid, records, touch)
        crew.job, crew.plan, crew.status = job, replace(plan, invalid=crew.invalid), status
        return crew

    async def _refuse(self, obj: Json, before: Status, problem: str) -> None:
        if not before.final:
            noted = replace(before, reason="Invalid", message=problem)
            began = before.ledger.incarnation
            await self._store(
                obj, before, noted if began else job_object.refused(problem, time.time())
            )

    def _is_adopting(self, crew: Crew, notes: _Notes) -> bool:
        last_return, lost = self._endpoint.last_return, self._fleet.nodes.lost
        if left := notes.adoption.seconds_left(crew, last_return, lost):
            self._wake_after(crew.owner.uid, left)
        return bool(left)

    def _wake_after(self, uid: str, seconds: float) -> None:
        self._queue.add_after(uid, min(seconds, _MAX_SLEEP_SECONDS))

    async def _store(self, obj: Json, before: Status, status: Status) -> Json:
        if (body := job_object.status_of(obj, status)) != obj.get("status"):
            obj = await self._api.replace(JOBS, obj | {"status": body}, "status")
            self._jobs.put(obj)
            for each in news(before, status):
                is_logged = obj["metadata"]["uid"] in self._offices  # by its journal
                self._events.add(job_object.Owner.of(obj), *each, is_logged=is_logged)
        return obj

    def _warn(
        self, owner: job_object.Owner, notes: _Notes, troubles: set[str], reason: str
    ) -> None:
        # The same trouble comes in several wordings, and from many replicas.
        kinds = {trouble[:24]: trouble for trouble in troubles if trouble}
        for kind in kinds.keys() - notes.troubles:
            self._events.add(owner, True, reason, kinds[kind])
        notes.troubles = set(kinds)

    async def _act(
        self, crew: Crew, notes: _Notes, decision: Decision, replicas: list[Replica]
    ) -> None:
        uid, fleet = crew.owner.uid, self._fleet
        self._endpoint.send_orders(crew, replicas)
        for action in decision.actions:
            if isinstance(action, DeleteJob):
                await self._delete(crew, notes)
                return
            if action.slot in crew.members or isinstance(action, Create):
                fleet.tend(crew, crew.carry_out(action))
                if isinstance(action, Dismiss):
                    self._queue.add(uid)
        if any(isinstance(action, Create) for action in decision.actions):
            # Where no supervisor will call, only the next turn opens the round.
            all_call = all(role.supervised for role in crew.plan.roles.values())
            (fleet.mention if all_call else fleet.tell)(crew)
        self._endpoint.send_dismissals(crew)
        for admitted in crew.open_gates():
            fleet.tend(crew, admitted)
        for replica in replicas if crew.status.final else ():
            if member := crew.members.get(replica.slot):
                member.release |= bool(replica.gone)
                fleet.tend(crew, member)

    def _set_alarm(self, crew: Crew, decision: Decision, seen: float) -> None:
        """`seen` is when the members were observed. What has come due since then rings at once."""
        now = time.monotonic()
        waits = [member.alarm(seen) - now for member in crew.members.values()]
        waits += [] if decision.wake is None else [decision.wake - time.time()]
        if min(waits, default=math.inf) < math.inf:
            self._wake_after(crew.owner.uid, min(waits))

    async def _delete(self, crew: Crew, notes: _Notes) -> None:
        owner = crew.owner
        if crew.plan.requests.delete:
            for slot in list(crew.members):
                self._fleet.tend(crew, crew.carry_out(Forget(slot)))
            return
        notes.expired = notes.expired or time.monotonic()
        if (left := notes.expired + _LINGER_SECONDS - time.monotonic()) > 0:
            self._queue.add_after(owner.uid, left)
        else:
            await self._api.delete(JOBS, owner.namespace, owner.name, uid=owner.uid)


def _is_alike_but_for_status(old: Json, new: Json) -> bool:
    unversioned = {"resourceVersion": ""}
    return bool(old["metadata"] | unversioned == new["metadata"] | unversioned)


def _holds_room(status: Status) -> bool:
    return bool(status.replicas or status.grant.sizes)
