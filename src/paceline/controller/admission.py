"""The admission driver of every back end. It builds claims, runs the scheduler, and keeps grants.

A reconcile takes the latest grant of its job, stores it, and then acts on it. The scheduler is told
that a replica is alive until the withdrawal of its grant is stored and the replica is gone. So
whichever grants a crash leaves stored, no two of them give away the same capacity.

A reconcile waits for a pass only if the job asks for something new. So a restart never waits.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.api.status import Grant, Phase
from paceline.controller.backend import ResourceProvider, StoredJob
from paceline.controller.claims import AdmissionState, is_active, with_progress
from paceline.controller.queue_report import QueueReport
from paceline.controller.workqueue import MAX_SLEEP_SECONDS, JobQueue
from paceline.formats import kueue
from paceline.scheduling.admission import start_throttle
from paceline.scheduling.admission.reasons import explain
from paceline.scheduling.equivalence import ClaimSet, PassResult, without_message
from paceline.scheduling.model import Claim, QueueStatus, ScheduleResult
from paceline.scheduling.scheduler import schedule

log = logging.getLogger(__name__)
_REST_FACTOR, _MAX_REST_SECONDS = 3, 5.0  # so scheduling takes at most a quarter of the time
_DELAY_FACTOR, _MAX_DELAY_SECONDS = 20, 10.0  # for a pass that only learns the nodes of replicas
_CLAIMS_AT_A_TIME = 32
_POLL_SECONDS = 0.02
_HELD_BACK_SECONDS = 1.0  # no event tells when memory or descriptors become free
_RETRY_SECONDS = 5.0
_NOT_READY = "waits for the controller to read the nodes and queues"


class AdmissionDriver:
    """Implements `Admitter` for a `ResourceProvider`."""

    def __init__(self, provider: ResourceProvider, queue: JobQueue) -> None:
        self._provider, self._queue = provider, queue
        self.states: dict[str, AdmissionState] = {}
        self.report: QueueReport | None = None  # of the latest pass
        self.reported = asyncio.Event()  # set after each pass; the reader of `report` clears it
        self._claims = ClaimSet()
        self._stale: set[str] = set()  # the jobs whose claims the next pass must build again
        self._departed: dict[str, Claim] = {}  # of jobs that are gone but may still have replicas
        self._starting: dict[str, float] = {}  # when each job passed the start throttle
        self._due, self._passed = asyncio.Event(), asyncio.Event()
        self._is_urgent = False  # a job that asks for capacity waits for the next pass
        self._is_serving = False  # a job that waits for a pass will soon have its answer
        self._timer: asyncio.TimerHandle | None = None
        self._pass_at = math.inf
        self._pass_seconds = 0.0

    @property
    def queues(self) -> Mapping[str, QueueStatus]:
        return self.report.queues if self.report else {}

    async def run(self) -> None:
        """Makes a pass whenever one is due. Until then each job keeps its stored grant."""
        while not self._provider.is_ready():
            await asyncio.sleep(_POLL_SECONDS)
        self._is_serving = True
        while True:
            began, passed = time.monotonic(), self._passed
            self._due.clear()
            self._passed, self._is_urgent, self._pass_at = asyncio.Event(), False, math.inf
            self._pass_in(await self._try_pass())
            passed.set()
            self._pass_seconds = time.monotonic() - began
            rest = min(_REST_FACTOR * self._pass_seconds, _MAX_REST_SECONDS)
            await self._rest(rest if self._is_serving else _RETRY_SECONDS)

    def request_pass(self) -> None:
        """Takes the news that a node has changed, or what runs on a node."""
        self._due.set()

    def invalidate(self, *uids: str) -> None:
        """Takes the news that the demand, queue or admitter of some jobs, or of all, may differ."""
        self._stale.update(uids or self.states)
        self._due.set()

    async def next_pass(self) -> None:
        """Returns after a pass that began after this call."""
        self._is_urgent = True
        self._due.set()
        await self._passed.wait()

    def track(self, job: StoredJob) -> None:
        if (state := self.states.get(job.uid)) is None:
            state = self.states[job.uid] = AdmissionState(job)
            self._departed.pop(job.uid, None)
        state.job = job
        if state.answered != state.inputs:
            self.invalidate(job.uid)

    def grant(self, job: StoredJob) -> Grant | None:
        state, stored = self.states[job.uid], job.status.grant
        if self._is_idle(state):
            return Grant(rates=stored.rates) if state.latest_grant or stored.shortfall else stored
        if self._is_serving and state.answered != state.inputs:
            self._is_urgent |= is_active(job)
            return None
        grant = state.grant if isinstance(state.admitter, str) else state.admitter.grant(job)
        if state.answered is None and not grant.sizes and is_active(job):
            grant = replace(grant, shortfall=_NOT_READY)
        if grant.sizes and grant != stored and grant not in state.unstored:
            state.unstored.append(grant)
        return grant

    def committed(self, job: StoredJob) -> None:
        state = self.states[job.uid]
        state.job, state.unstored = job, []
        if not isinstance(state.admitter, str):
            state.admitter.committed(job)
        old, new = state.scheduled, self._claim(state)
        if state.answered != state.inputs or _without_nodes(old) != _without_nodes(new):
            self.invalidate(job.uid)
        elif old != new:
            self._stale.add(job.uid)
            self._pass_in(min(_DELAY_FACTOR * self._pass_seconds, _MAX_DELAY_SECONDS))
        if job.uid in self._starting and not self._is_starting(job.uid):
            del self._starting[job.uid]
            if self.report and self.report.held_back:
                self._due.set()

    def forget(self, uid: str) -> None:
        if state := self.states.pop(uid, None):
            self._provider.forget(state.job)
            if state.scheduled:
                self._departed[uid] = replace(state.scheduled, active=False, unplaced={})
            self.invalidate(uid)

    def holds_capacity(self, uid: str) -> bool:
        """Returns whether the job has replicas, or has a grant with which it may create some."""
        state = self.states[uid]
        granted = state.unstored or state.job.status.grant.sizes
        return bool(granted or self._provider.occupancy(uid).devices)

    def _is_idle(self, state: AdmissionState) -> bool:
        """Returns whether the job neither asks for anything nor holds anything."""
        return not (is_active(state.job) or state.grant.sizes or self.holds_capacity(state.job.uid))

    def _claim(self, state: AdmissionState) -> Claim | None:
        if state.admitter != "builtin" or self._is_idle(state):
            return None
        job, provider = state.job, self._provider
        demand = provider.demand(job)
        claim = state.claim(demand, provider.occupancy(job.uid), time.time())
        manifest = kueue.with_labels(job.job, job.job.metadata.labels)
        return without_message(
            provider.catalog.with_queue(claim, manifest, demand.namespace_labels)
        )

    def _pass_in(self, seconds: float) -> None:
        """Sets the timer for a pass, unless it is already set to an earlier time."""
        loop = asyncio.get_running_loop()
        if (when := loop.time() + seconds) < self._pass_at:
            if self._timer:
                self._timer.cancel()
            self._pass_at, self._timer = when, loop.call_at(when, self._due.set)

    async def _rest(self, seconds: float) -> None:
        """Returns when the next pass should begin."""
        now = asyncio.get_running_loop().time
        until = now() + seconds
        await self._due.wait()
        if self._provider.schedules_in_background or not self._is_serving:
            await asyncio.sleep(until - now())
        # The queued reconciles go first, so that one pass sees all that they change.
        while len(self._queue) and not self._is_urgent and now() < until:
            await asyncio.sleep(0)

    async def _try_pass(self) -> float:
        """Makes a pass, and returns the seconds after which the next pass is due."""
        try:
            seconds = await self._pass()
        except Exception:
            log.exception("cannot schedule; jobs keep their grants")
            for uid in self.states if self._is_serving else ():
                self._queue.add(uid)
            self._is_serving = False
            self._stale.update(self.states)
            return _RETRY_SECONDS
        self._is_serving = True
        return seconds

    async def _pass(self) -> float:
        provider, inputs = self._provider, await self._update_claims()
        counted = {uid for uid, state in self.states.items() if state.admitter == "builtin"}
        cluster, settings = provider.resources(counted | self._departed.keys()), provider.settings
        now, get_state = time.time(), self.states.get

        def run(claims: Sequence[Claim]) -> ScheduleResult:
            claims = [
                with_progress(c, state.job, now)
                if c.autoscale and (state := get_state(c.key))
                else c
                for c in claims
            ]
            return schedule(claims, cluster, settings, now)

        if provider.schedules_in_background:
            result = await asyncio.to_thread(self._claims.run_pass, cluster, run)
        else:
            result = self._claims.run_pass(cluster, run)
        held_back = self._hold_back(result)
        for uid, grant in result.grants.items():
            if (state := self.states.get(uid)) and state.scheduled:
                grant = replace(held_back[uid], rates=grant.rates) if uid in held_back else grant
                grant = explain(grant, state.grant, state.job.status.grant, state.obstacle)
                provider.assign(uid, grant, result.scheduled.nodes.get(uid, {}))
                self._answer(state, inputs.get(uid, state.answered), grant)
        self.report = QueueReport(result, cluster, settings, held_back, self.states)
        self.reported.set()
        seconds = _HELD_BACK_SECONDS if held_back else MAX_SLEEP_SECONDS
        return min(seconds, (result.scheduled.wake or math.inf) - time.time())

    async def _update_claims(self) -> dict[str, object]:
        """Builds the stale claims again, and returns the inputs from which each was built."""
        stale, self._stale, inputs = self._stale, set(), {}
        for number, uid in enumerate(stale, 1):
            if self._provider.schedules_in_background and not number % _CLAIMS_AT_A_TIME:
                await asyncio.sleep(0)  # no job gains capacity meanwhile, so its claim stays safe
            if state := self.states.get(uid):
                before = state.admitter
                state.admitter = self._provider.choose_admitter(state.job, state.grant)
                state.scheduled, inputs[uid] = self._claim(state), state.inputs
                if state.admitter != before:
                    state.answered = None
                if state.admitter != "unknown" and not state.scheduled:
                    idle = state.latest_grant if state.admitter == "builtin" else None
                    self._answer(state, inputs[uid], idle)
            if state and state.scheduled:
                self._claims.put(state.scheduled)
                # A replica may get its node some time before the job's next reconcile.
                if len(state.scheduled.nodes) < len(state.scheduled.alive):
                    self._stale.add(uid)
            else:
                self._claims.remove(uid)
        for uid, claim in list(self._departed.items()):
            if (left := self._provider.occupancy(uid)).devices:
                self._claims.put(replace(claim, alive=left.devices, nodes=left.nodes))
            else:
                self._claims.remove(uid)
                del self._departed[uid]
        return inputs

    def _answer(self, state: AdmissionState, inputs: object, grant: Grant | None) -> None:
        uid, before, is_new = state.job.uid, state.grant, state.answered != inputs
        state.latest_grant, state.answered = grant, inputs
        if is_new or state.grant != before:
            self._queue.add(uid)
        if state.grant != before:
            self._stale.add(uid)
            if state.grant.slots() != before.slots():
                self._due.set()

    def _hold_back(self, result: PassResult) -> dict[str, Grant]:
        """Returns a grant with no sizes for each newly admitted job that may not start yet."""
        states, now = self.states, asyncio.get_running_loop().time()
        seen = [states[uid] for uid in result.scheduled.grants if uid in states]
        admitted = {
            state.job.uid: size
            for state in seen
            if not (state.grant.sizes or state.job.status.grant.sizes or state.job.status.replicas)
            and (size := sum(result.grants[state.job.uid].sizes.values()))
        }
        if not admitted or (limits := self._provider.start_limits()) is None:
            return {}
        self._starting = {
            uid: since
            for uid, since in self._starting.items()
            if now < since + start_throttle.START_SECONDS and self._is_starting(uid)
        }
        # The back end does not count the replicas of a grant that is not stored yet.
        coming = (state.grant for state in seen if not state.job.status.grant.sizes)
        free = limits.free_replicas - sum(sum(grant.sizes.values()) for grant in coming)
        held_back = start_throttle.hold_back(
            admitted,
            replace(limits, free_replicas=free),
            starting=len(self._starting),
            running=sum(bool(state.scheduled and state.scheduled.alive) for state in seen),
        )
        self._starting |= dict.fromkeys(admitted.keys() - held_back.keys(), now)
        return held_back

    def _is_starting(self, uid: str) -> bool:
        if (state := self.states.get(uid)) is None or not state.grant.sizes:
            return False
        return state.job.status.phase is Phase.STARTING or not state.job.status.grant.sizes


def _without_nodes(claim: Claim | None) -> Claim | None:
    return claim and replace(claim, nodes={}, unplaced={})
