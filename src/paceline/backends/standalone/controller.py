"""Assembles the controller of one machine, and applies users' commands to its jobs."""

import asyncio
from collections.abc import Sequence

from paceline.api.commands import Command, Delete, Restart, Resume, Scale, apply_command
from paceline.api.rules import no_such_job
from paceline.backends.local import limits
from paceline.backends.local.check import check_size
from paceline.backends.local.machine import Machine, boot_id
from paceline.backends.local.runtime import ProcessRuntime
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.database import Database
from paceline.backends.standalone.observability import LocalObserver
from paceline.backends.standalone.resources import JOBS_AT_ONCE, LocalResources
from paceline.backends.standalone.store import JobChange, SqliteStore
from paceline.backends.standalone.unix_listener import UnixListener
from paceline.controller.backend import Backend
from paceline.controller.reconciler import Reconciler
from paceline.controller.supervisors.sessions import BUFFER_BYTES
from paceline.controller.workqueue import JobQueue
from paceline.home import Home
from paceline.lifecycle.obstacles import after_reboot
from paceline.supervisor.tasks import unless

_MAX_BACK_OFF_SECONDS = 1.0  # a retry costs no other server anything
_MAX_AWAITED = JOBS_AT_ONCE + 50  # a request with more jobs does not wait for their statuses


class Controller:
    def __init__(self, home: Home, database: Database) -> None:
        self.database = database
        # One worker is enough, because no reconcile waits for a network.
        self._queue = queue = JobQueue(1, _MAX_BACK_OFF_SECONDS)
        self.observer = LocalObserver(home, database, self._metrics)
        # Before the runtime, which from then on collects every child process.
        self.machine = Machine(database)
        self.runtime = ProcessRuntime(
            home, database, self.machine, lambda uid: self._job(uid).submission, queue.add
        )
        self.resources = LocalResources(database, self.machine, self.runtime, self._job, queue)
        self._admitter = admitter = self.resources.driver
        self.store = SqliteStore(home, database, queue, admitter.track, self.runtime.delete_files)
        leader = int(database.setting("leader") or 0) + 1
        database.set_setting("leader", str(leader))
        # Commands may use half of the reserved descriptors without keeping a supervisor out.
        leave_free = limits.RESERVED_DESCRIPTORS // 2
        listener = UnixListener(home.supervisor_socket, limit=BUFFER_BYTES, leave_free=leave_free)
        backend = Backend(self.store, self.runtime, self._admitter, listener)
        self._reconciler = Reconciler(queue, backend, self.observer, leader)

    async def start(self) -> None:
        """Adopts the stored jobs, and returns when each of them has been reconciled."""
        self.store.load()
        jobs, boot = self.store.jobs, boot_id()
        rebooted = self.database.setting("boot") != boot
        if rebooted:
            self.store.save(
                [(c, *after_reboot(c.job, c.requests, c.status)) for c in jobs.values()]
            )
        stored = [job for uid in jobs if (job := await self.store.read(uid))]
        await self.runtime.adopt(stored, rebooted=rebooted)
        self.database.set_setting("boot", boot)
        self.store.refresh_scale_requests()
        self._task = asyncio.create_task(self._run())
        if not await unless(self._task, self._reconciler.catch_up(list(jobs))):
            self._task.result()
        await self.store.archive.open()

    def stop(self) -> None:
        self._task.cancel()
        self.store.archive.close()

    @property
    def failure(self) -> BaseException | None:
        """The error that has ended the reconciler and the admitter. Ask only before `stop`."""
        return self._task.exception() if self._task.done() else None

    @property
    def busy(self) -> bool:
        """Whether any job still needs a controller."""
        is_active = any(cached.is_active for cached in self.store.jobs.values())
        return bool(is_active or len(self._queue) or self.observer.webhook.deliveries)

    async def save(self, changes: Sequence[JobChange]) -> None:
        """Stores the changes at once. Unless they are many, it waits until statuses show them."""
        self.store.save(changes)
        if len(changes) <= _MAX_AWAITED:
            await self._reconciler.catch_up(cached.uid for cached, _, _ in changes)

    async def command(self, cached: CachedJob, command: Command) -> None:
        """Stores the effect of a command, and returns when the job's status shows it."""
        change = _change(cached, command)
        if not isinstance(command, Restart):
            return await self.save([change])
        async with self.store.code.taking([(cached.job, cached.submission)]) as (taken,):
            change = _change(cached, command)  # the job may have changed or ended meanwhile
            self.store.code.attach(cached.uid, command.token, taken)
            return await self.save([change])

    async def delete(self, jobs: Sequence[CachedJob], *, force: bool = False) -> None:
        """Deletes the jobs, and returns when nothing of them is left."""
        await self.save([_change(cached, Delete(force)) for cached in jobs])
        for cached in jobs:
            while not cached.deleted:
                await cached.changed.wait()

    async def refresh_scale_requests(self) -> None:
        await self._reconciler.catch_up(self.store.refresh_scale_requests())

    async def declare_capacity(self, declared: str) -> None:
        self.machine.declare(declared)
        self.database.set_setting("capacity", declared)
        self._admitter.invalidate()
        await self._admitter.next_pass()
        await self._reconciler.catch_up(list(self.store.jobs))

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            # The admitter starts first, so that the first reconcile of each job has its grant.
            tasks.create_task(self._admitter.run())
            tasks.create_task(self._reconciler.run())

    def _job(self, uid: str) -> CachedJob:
        return self.store.jobs[uid]

    async def _metrics(self) -> str:
        phases = self.store.phases().elements()
        return await self.observer.metrics.text(phases, self._admitter.queues)


def _change(cached: CachedJob, command: Command) -> JobChange:
    """Applies the command, and checks that this machine can do what it asks."""
    if cached.deleted:
        raise no_such_job(*cached.key)
    job, requests = apply_command(cached.job, cached.requests, cached.status, command)
    if isinstance(command, Resume | Restart):
        limits.require_installation(f"{type(command).__name__.lower()} {job.name}")
    if isinstance(command, Scale):
        check_size(job, requests.sizes)
        total = sum(requests.sizes.get(name, r.replicas) for name, r in job.spec.roles.items())
        if total > sum(cached.status.grant.sizes.values()):
            limits.require_room(f"scale {job.name} up", total)
    return cached, job, requests
