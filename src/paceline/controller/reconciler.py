"""The control loop of every back end: observe, decide, store the decision, and then act on it."""

import asyncio
import functools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from paceline.api.status import Grant, Phase
from paceline.controller.backend import Backend, Conflict, StoredJob
from paceline.controller.observability.observer import Observer
from paceline.controller.recorders.base import StatusChange
from paceline.controller.recorders.job_recorders import JobRecorders
from paceline.controller.stall_detector import StallDetector
from paceline.controller.supervisors.server import SupervisorServer
from paceline.controller.workqueue import JobQueue
from paceline.lifecycle import Decision, decide, obstacles, scale_requests
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.replica_actions import Create, DeleteJob, Forget

_MAX_URGENT = 32  # so many jobs for which `catch_up` waits may go before the other jobs
_RETRY_SECONDS = 1.0
_TRAINING = (Phase.RUNNING, Phase.RESTARTING, Phase.SCALING)


class Reconciler:
    def __init__(
        self,
        queue: JobQueue,
        backend: Backend,
        observer: Observer,
        term: int,
        is_leader: Callable[[], bool] = lambda: True,
    ) -> None:
        """`term` must be higher than that of every earlier controller of these jobs."""
        self._queue, self._observer, self._store = queue, observer, backend.store
        self._runtime, self._admitter = backend.runtime, backend.admitter
        self._recorders: dict[str, JobRecorders] = {}
        self._supervisors = SupervisorServer(
            backend.runtime, backend.listener, queue, self._recorders, term, is_leader
        )
        self._stalls = StallDetector()
        self._waiters: dict[str, list[asyncio.Event]] = {}
        queue.attach(self._handle, self._can_wait, self._forget)

    async def run(self) -> None:
        """Serves the queue and the supervisors until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run())
            tasks.create_task(self._supervisors.run())

    async def catch_up(self, uids: Iterable[str]) -> None:
        """Returns when each job has been reconciled again, has failed to be, or is gone."""
        waiters = []
        for uid in uids:
            waiters.append(asyncio.Event())
            self._waiters.setdefault(uid, []).append(waiters[-1])
            self._queue.add(uid)
        for waiter in waiters:
            await waiter.wait()

    def _can_wait(self, uid: str) -> bool:
        """A burst of new jobs must delay neither a recovery nor a user's command."""
        is_awaited = uid in self._waiters and len(self._waiters) <= _MAX_URGENT
        return not is_awaited and self._store.phase(uid) not in _TRAINING

    def _forget(self, uid: str, is_deleted: bool) -> None:
        self._admitter.forget(uid)
        self._runtime.forget(uid)
        self._supervisors.forget(uid)
        # The recorders of a job that has only finished go on until their records are written.
        if (recorders := self._recorders.pop(uid, None)) and is_deleted:
            recorders.close()
        if uid in self._waiters:
            self._queue.add(uid)  # which ends their wait

    async def _handle(self, uid: str) -> None:
        waiters, is_postponed = self._waiters.pop(uid, []), False
        try:
            with self._observer.metrics.reconciling():
                is_postponed = not await self._reconcile(uid)
        except Conflict:
            # The store normally enqueues the newer version at once, but its cache may lag.
            self._queue.add_after(uid, _RETRY_SECONDS)
        except Exception as error:
            # The queue tries again. Other jobs, and this job's ranks, go on meanwhile.
            why = f"the controller cannot act on this job, and keeps trying: {error}"
            self._store.show_error(uid, why)
            raise
        finally:
            for waiter in waiters:
                if is_postponed:
                    self._waiters.setdefault(uid, []).append(waiter)
                else:
                    waiter.set()

    async def _reconcile(self, uid: str) -> bool:
        """Returns False if the job still waits for its supervisors or for its grant."""
        if (job := await self._store.read(uid)) is None:
            return True
        self._runtime.track(job)
        self._admitter.track(job)
        self._supervisors.track(job)
        if uid not in self._recorders:
            enqueue = functools.partial(self._queue.add, uid)
            self._recorders[uid] = self._observer.recorders(uid, self._store.records(uid), enqueue)
        if seconds := self._supervisors.seconds_until_adopted(uid):
            self._queue.add_after(uid, seconds)
            return False
        if rejection := self._runtime.rejection(uid):
            job = replace(job, plan=replace(job.plan, invalid=rejection))
        if (grant := self._admitter.grant(job)) is None:
            return False
        decision, change, shortage = self._decide(job, grant)
        await self._runtime.prepare(job, change.status)
        await self._store.write_status(job, change.status)
        if uid in self._recorders:  # the job may have been deleted during the write
            self._store.show_error(uid, shortage)
            await self._act(replace(job, status=change.status), decision, change)
        return True

    def _decide(self, job: StoredJob, grant: Grant) -> tuple[Decision, StatusChange, str]:
        """Returns the decision, the status to store, and why no replica can be created now."""
        began, recorders = time.thread_time(), self._recorders[job.uid]
        now = time.time()
        since = self._stalls.since(now)
        replicas, recheck = self._supervisors.observe(job.uid, now, self._stalls.stalls)
        if recheck < math.inf:
            self._queue.add_after(job.uid, recheck)
        status = recorders.before_decision(job.status)
        decision = decide(job.plan, status, grant, replicas, now, since)
        creations = sum(isinstance(action, Create) for action in decision.actions)
        if shortage := self._runtime.shortage(creations) if creations else "":
            decision = obstacles.without_creations(decision, job.status)
            shortage = f"its replicas cannot be started: {shortage}"
            self._queue.add_after(job.uid, _RETRY_SECONDS)
        status = obstacles.with_spec_error(decision.status, job.spec_error)
        change = StatusChange(job.job, job.plan, job.status, status, replicas, now, job.created)
        change = replace(change, status=recorders.before_store(change))
        self._queue.decision_seconds[job.uid] = time.thread_time() - began
        return decision, change, shortage

    async def _act(self, job: StoredJob, decision: Decision, change: StatusChange) -> None:
        """Carries out a decision whose status is stored. The orders are the most urgent part."""
        uid, replicas = job.uid, change.replicas
        self._supervisors.send_orders(job, replicas)
        self._recorders[uid].after_store(change)
        actions = [action for action in decision.actions if not isinstance(action, DeleteJob)]
        is_expired = len(actions) < len(decision.actions)
        if is_expired and job.plan.requests.delete:
            actions = [Forget(replica.slot) for replica in replicas]
        self._runtime.apply(job, actions, replicas)
        self._supervisors.send_dismissals(uid)
        self._admitter.committed(job)
        self._wake_at(uid, decision.wake)
        if is_expired:
            await self._store.delete(job)
        else:
            await self._advance_scale_requests(job, replicas)
            self._store.reconciled(job, replicas)

    async def _advance_scale_requests(self, job: StoredJob, replicas: list[Replica]) -> None:
        before, pending = job.plan.requests, job.scale_requests
        if pending is None or before.delete or not (pending or before.scaling):
            return
        requests, wake = scale_requests.advance(
            job.job,
            job.plan,
            job.status,
            replicas,
            pending,
            time.time(),
            check_sizes=self._store.check_size,
        )
        self._wake_at(job.uid, wake)
        if requests != before:
            await self._store.write_requests(job, requests)

    def _wake_at(self, uid: str, when: float | None) -> None:
        if when is not None:
            self._queue.add_after(uid, when - time.time())
