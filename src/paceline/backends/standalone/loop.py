"""Observes, has the pure core decide, stores the decision, and then carries it out."""

import asyncio
import functools
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from paceline.api.manifest import Job
from paceline.api.status import Grant, Status
from paceline.api.submission import Requests
from paceline.backends.local.check import check_size
from paceline.backends.local.code import LocalCode
from paceline.backends.local.machine import Machine, boot_id
from paceline.backends.local.records import LocalRecords
from paceline.backends.local.runtime import LocalReplicas, ShortageError
from paceline.backends.standalone.admitter import Sharer
from paceline.backends.standalone.archive import Archive
from paceline.backends.standalone.database import Store
from paceline.backends.standalone.endpoint import Endpoint
from paceline.backends.standalone.entry import Entry
from paceline.backends.standalone.listing import Listing
from paceline.backends.standalone.observability import LocalObserver
from paceline.backends.standalone.scale_requests import ScaleRequests
from paceline.controller.recorders.base import Decided
from paceline.controller.recorders.job_recorders import Office
from paceline.controller.stall_detector import Attention
from paceline.home import Home
from paceline.lifecycle import Decision, decide, scaling
from paceline.lifecycle.observations import last_known
from paceline.lifecycle.population import OVERDUE_SECONDS, Action, Create, DeleteJob

log = logging.getLogger(__name__)
_RETRY_SECONDS = 1.0
_BACKLOG_AT_ONCE = 8


class Controller:
    def __init__(self, home: Home, store: Store) -> None:
        self.store = store
        self.observer = LocalObserver(home, store, self._metrics)
        self.entries: dict[str, Entry] = {}  # all but the archived
        self.offices: dict[str, Office] = {}
        self._by_name: dict[tuple[str, str], Entry] = {}
        self.listing = Listing(store, self.entries)
        self.archive = Archive(home, store, self._remove)
        self.code = LocalCode(home)
        self.scale_requests = ScaleRequests(store)
        # Before `replicas`, which from then on collects every child process.
        self.machine = Machine(store)
        self.replicas = LocalReplicas(home, store, self.touch)
        self.sharer = Sharer(store, self.machine, self.replicas, self.entries, self._wake)
        leader = int(store.setting("leader") or 0) + 1
        store.set_setting("leader", str(leader))
        self.endpoint = Endpoint(
            home, leader, self.entries, self.offices, self.replicas, self.machine, self.touch
        )
        self._dirty: set[str] = set()
        # Those with no replica, which a burst of them must not make the others wait for.
        self._backlog: dict[str, None] = {}
        self._caught_up = asyncio.Event()
        self._unsettled: set[str] = set()  # those that hold or want capacity
        self._attention = Attention()
        self._shortage = "", 0.0  # why a replica could not be created, and when to try again
        self._deciding = False
        self._due = False

    async def start(self) -> None:
        for entry in self.archive.load_the_rest():
            self._register(entry)
        self.code.load(self.entries)
        boot = boot_id()
        rebooted = self.store.setting("boot") != boot
        if rebooted:
            # The user has had no say in starting their training again, perhaps days later.
            live = [
                e for e in self.entries.values() if not (e.status.final or e.plan.policy.suspend)
            ]
            self.save([
                (e, e.job.with_run_policy(suspend=True), replace(e.requests, rebooted=True))
                for e in live
            ])  # fmt: skip
        await self.replicas.adopt(self.entries, rebooted=rebooted)
        self.store.set_setting("boot", boot)
        for record in self.replicas.living():
            record.report = last_known(
                self.entries[record.uid].status, record.slot, record.incarnation
            )
            if record.dismissed:
                grace = self.entries[record.uid].plan.policy.grace_period_seconds
                self.replicas.see_off(record, grace + OVERDUE_SECONDS)
        await self.endpoint.open()
        self._deciding = True
        self.review_requests()
        await self.catch_up()
        await self.archive.open()

    def stop(self) -> None:
        self._deciding = False
        self.endpoint.close()
        self.archive.close()

    @property
    def busy(self) -> bool:
        pending = self._dirty or self._backlog or self.observer.webhook.deliveries
        return bool(self._unsettled or pending)

    def find(self, key: tuple[str, str]) -> Entry | None:
        return self._by_name.get(key) or self.archive.find(key)

    def phases(self) -> Counter[str]:
        return self.archive.phases() + Counter(e.status.phase.value for e in self.entries.values())

    async def catch_up(self) -> None:
        """Returns once every job has been decided about."""
        while self._backlog:
            self._caught_up.clear()
            await self._caught_up.wait()

    async def _metrics(self) -> str:
        return await self.observer.metrics.text(self.phases().elements(), self.sharer.standings)

    def save(self, changes: Sequence[tuple[Entry, Job, Requests]]) -> None:
        """Creates or amends jobs: all of them, or none."""
        with self.store.transaction():
            for entry, job, requests in changes:
                self._store_job(entry, job, requests)
        for entry, job, requests in changes:
            if is_new := entry.uid not in self.entries:
                self.replicas.load(entry.uid)
            entry.amend(job, requests, entry.queue)
            self._register(entry)
            self._announce(entry, is_new=is_new)
        self.reconcile()
        self.store.sync()

    def review_requests(self) -> None:
        """After scale requests have been filed or deleted."""
        for entry in self.entries.values():
            if entry.queue != self.scale_requests.queue_of(entry.key):
                self._register(entry)
        awaited = map(self.archive.find, self.scale_requests.awaited_jobs())
        if revived := [(entry, entry.job, entry.requests) for entry in awaited if entry]:
            self.save(revived)
        self.reconcile()

    def declare_capacity(self, declared: str) -> None:
        self.machine.declare(declared)
        self.store.set_setting("capacity", declared)
        for uid in self._unsettled:
            self.touch(uid)
        self.reconcile()

    def touch(self, uid: str) -> None:
        self._dirty.add(uid)
        self.sharer.note(uid)
        self._wake()

    def _wake(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self.reconcile)

    def reconcile(self) -> None:
        self._due = False
        if not self._deciding:
            return
        for each in self.sharer.review():
            if not each.trouble:  # which has its alarm, and would otherwise be tried without pause
                self._enqueue(each, is_urgent=bool(self.sharer.grant(each).sizes))
        uids = dict.fromkeys([*self._dirty, *islice(self._backlog, _BACKLOG_AT_ONCE)])
        self._dirty.clear()
        for uid in uids:
            self._backlog.pop(uid, None)
            if entry := self.entries.get(uid):
                try:
                    with self.observer.metrics.reconciling():
                        self._reconcile(entry, self.sharer.grant(entry))
                except Exception as error:
                    self._retry_later(entry, error)
                self.sharer.note(uid)
        if self._backlog:
            self._wake()
        else:
            self._caught_up.set()

    def _enqueue(self, entry: Entry, *, is_urgent: bool = False) -> None:
        if is_urgent or entry.status.replicas or entry.status.grant.sizes:
            self._dirty.add(entry.uid)
        else:
            self._backlog[entry.uid] = None

    def _announce(self, entry: Entry, *, is_new: bool = False) -> None:
        self.listing.note(entry.uid, is_new=is_new)
        entry.announce()

    def _store_job(self, entry: Entry, job: Job, requests: Requests) -> None:
        submission = vars(entry.submission)
        self.store.save_job(entry.uid, entry.created, job.dump(), submission, requests.dump())

    def _register(self, entry: Entry) -> None:
        entry.amend(entry.job, entry.requests, self.scale_requests.queue_of(entry.key))
        self.entries[entry.uid] = self._by_name[entry.key] = entry
        if entry.uid not in self.offices:
            records = LocalRecords(self.store, entry.uid)
            touch = functools.partial(self.touch, entry.uid)
            self.offices[entry.uid] = self.observer.office(entry.uid, records, touch)
        self.sharer.note(entry.uid)
        self._enqueue(entry)

    def _reconcile(self, entry: Entry, grant: Grant) -> None:
        uid, before = entry.uid, entry.status
        replicas, now = self.endpoint.observe(uid), time.time()
        informed = self.offices[uid].inform(before)
        decision = decide(entry.plan, informed, grant, replicas, now, self._attention.since(now))
        creations = sum(isinstance(action, Create) for action in decision.actions)
        if trouble := self._obstacle(creations) if creations else "":
            decision = _without_creations(decision, before)
            trouble = f"its replicas cannot be started: {trouble}"
        decided = Decided(entry.job, entry.plan, before, decision.status, replicas, now)
        status = self.offices[uid].amend(decided)
        if status != before or entry.trouble != trouble:
            self.store.save_status(uid, status.dump(), new_incident=status.counts != before.counts)
            entry.status, entry.trouble = status, trouble
            self._announce(entry)
        self._unsettled.add(uid)
        # The token changes only between two rounds, so the ranks of one round have the same code.
        self.code.follow(uid, status.ledger.restart, entry.requests.restart)
        self.endpoint.send_orders(entry)
        self.offices[uid].follow(replace(decided, status=status))
        wakes = [wake for wake in (decision.wake, self._serve_requests(entry)) if wake is not None]
        wakes += [now + _RETRY_SECONDS] if trouble else []
        self._set_alarm(entry, min(wakes) - time.time() if wakes else None)
        if status.final and not before.final:
            self.store.sync()
            self.touch(uid)  # to hand its capacity on
        if status.grant != before.grant or status.phase != before.phase:
            self._wake()  # only now may what it has lost, or its turn to start, go to another
        for action in decision.actions:
            if isinstance(action, DeleteJob):
                return self._delete(entry)
            try:
                self.replicas.carry_out(uid, entry.job.name, action)
            except ShortageError as error:
                self._shortage = str(error), time.monotonic() + _RETRY_SECONDS
                return self.touch(uid)
        if status.replicas or status.grant.sizes:
            return None
        self.replicas.free_memory(uid)
        if status.final or entry.plan.policy.suspend:
            self._unsettled.discard(uid)
        if entry.is_over and uid not in self._dirty and uid not in self._backlog:
            self.code.drop(uid)
            self.archive.add(entry)
            self._release(entry)  # its clerks finish what they are writing
        return None

    def _obstacle(self, count: int) -> str:
        why, until = self._shortage
        return self.replicas.obstacle(count) or (why if time.monotonic() < until else "")

    def _serve_requests(self, entry: Entry) -> float | None:
        """Returns when to look again."""
        if not (entry.queue or entry.requests.scaling):
            return None
        now, queue, replicas = time.time(), entry.queue, self.endpoint.observe(entry.uid)
        requests, wake = scaling.advance(
            entry.job, entry.plan, entry.status, replicas, queue, now, vet=check_size
        )
        if changed := requests != entry.requests:
            self._store_job(entry, entry.job, requests)
            entry.amend(entry.job, requests, queue)
        for filed in queue:
            status = scaling.status_of(filed, queue, entry.status, requests.scaling, now)
            if status != filed.status:
                self.scale_requests.note(filed, status)
                changed = True
        if changed:
            self.store.sync()
            self._register(entry)
            self.touch(entry.uid)
        return wake

    def _retry_later(self, entry: Entry, error: Exception) -> None:
        """One job's trouble, or a full disk, must stop neither other jobs nor this one's ranks."""
        trouble = f"the controller cannot act on this job, and keeps trying: {error}"
        if trouble != entry.trouble:
            log.exception("%s: cannot reconcile", entry.job.name)
            entry.trouble = trouble
            self._announce(entry)
        self._unsettled.add(entry.uid)
        self._set_alarm(entry, _RETRY_SECONDS)

    def _set_alarm(self, entry: Entry, delay: float | None) -> None:
        entry.alarm.set(delay, functools.partial(self.touch, entry.uid))

    def _delete(self, entry: Entry) -> None:
        if entry.watchers and not entry.requests.delete:
            # With a short time to live, `run` would otherwise lose the end of the output.
            return self._set_alarm(entry, _RETRY_SECONDS / 4)
        self._remove(entry.uid, entry.key)
        self._release(entry).close()
        entry.deleted = True
        entry.announce()
        return None

    def _remove(self, uid: str, key: tuple[str, str]) -> None:
        self.code.drop(uid)
        self.replicas.drop_job(uid)
        self.scale_requests.delete(self.scale_requests.queue_of(key))
        self.store.delete_job(uid)
        self.listing.note(uid, is_gone=True)

    def _release(self, entry: Entry) -> Office:
        """Takes a job out of memory."""
        self._set_alarm(entry, None)
        self.replicas.unload(entry.uid)
        self._unsettled.discard(entry.uid)
        del self.entries[entry.uid], self._by_name[entry.key]
        return self.offices.pop(entry.uid)


def _without_creations(decision: Decision, before: Status) -> Decision:
    """They are decided on again. Meanwhile the job has not failed, and its ranks go on."""
    ledger = replace(decision.status.ledger, incarnation=before.ledger.incarnation)
    actions: list[Action] = [
        action for action in decision.actions if not isinstance(action, Create)
    ]
    return replace(decision, status=replace(decision.status, ledger=ledger), actions=actions)
