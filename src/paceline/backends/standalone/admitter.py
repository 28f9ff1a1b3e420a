"""Shares this machine: keeps its queues and settings, and asks the scheduler for grants."""

import asyncio
import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.api import rules
from paceline.api.manifest import Job
from paceline.api.queues import QueueAlias, Sharing, load_sharing
from paceline.api.status import Grant, Phase, format_time, slot_name
from paceline.backends.local.machine import Machine
from paceline.backends.local.runtime import ProcessRuntime
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.database import Database
from paceline.backends.standalone.start_throttle import Pacer, beyond_limits
from paceline.controller.backend import StoredJob
from paceline.controller.claims import board_of, claim_of, with_progress
from paceline.controller.timer import Timer
from paceline.controller.workqueue import JobQueue
from paceline.formats import kueue
from paceline.json_types import Json
from paceline.scheduling.catalog import Catalog
from paceline.scheduling.forecast import estimate_starts
from paceline.scheduling.lines import Lines
from paceline.scheduling.model import Claim, Outcome, Settings, Site, Standing
from paceline.scheduling.scheduler import schedule

_RECHECK_SECONDS = 1.0  # while jobs are held back


class Sharer:
    def __init__(
        self,
        store: Database,
        machine: Machine,
        replicas: ProcessRuntime,
        entries: Mapping[str, CachedJob],
        queue: JobQueue,
    ) -> None:
        self._store, self._machine, self._replicas, self._queue = store, machine, replicas, queue
        self._entries = entries
        self._views = {load_sharing(view).key: view for view in store.objects()}
        self.catalog = self._read_catalog()
        self.settings = Settings(**json.loads(store.setting("scheduling") or "{}"))
        self._lines, self._pacer = Lines(), Pacer(self._is_starting)
        self._stale: set[str] = set()  # the jobs whose claims may have changed
        self._held: dict[str, Grant] = {}  # in place of the scheduler's
        self._asked: tuple[Sequence[Claim], Site, Settings] | None = None
        self._outcome = Outcome({})
        self._alarm = Timer()
        self._is_due = True  # a review is on its way, or must wait for `start`

    def start(self) -> None:
        """Call it once the replicas of all stored jobs are known."""
        self._review_now()

    def grant(self, job: StoredJob) -> Grant:
        self.note(job.uid)
        self._review_now(job.uid)
        return self._grant(self._entries[job.uid])

    def committed(self, job: StoredJob) -> None:
        self.forget(job.uid)

    def forget(self, uid: str) -> None:
        self.note(uid)
        self._wake()

    def _wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_soon(self._review_if_due)

    def _review_if_due(self) -> None:
        if self._is_due:
            self._review_now()

    def _review_now(self, current: str = "") -> None:
        self._is_due = False
        for each in self.review():
            # A job whose reconcile fails has its back-off, and would be tried without pause.
            if not each.error and each.uid != current:
                self._queue.add(each.uid)

    def configure(self, changes: Json) -> None:
        chosen = json.loads(self._store.setting("scheduling") or "{}") | changes
        self.settings = Settings(**chosen)
        self._store.set_setting("scheduling", json.dumps(chosen))
        self._wake()

    @property
    def standings(self) -> dict[str, Standing]:
        return self._whole()[1].queues

    def objects(self) -> list[Json]:
        return [self._views[key] for key in sorted(self._views)]

    def share(self, manifests: list[Json], *, dry_run: bool) -> list[Json]:
        """Creates or updates queues and their like: all of them, or none."""
        items = {}
        for position, manifest in enumerate(manifests):
            with rules.blaming(position):
                new = load_sharing(manifest)
            items[new.key] = self._step(new)
        if not dry_run:
            with self._store.transaction():
                for key, item in items.items():
                    self._store.save_object(key, item["object"])
            self._views |= {key: item["object"] for key, item in items.items()}
            self._changed()
        return list(items.values())

    def unshare(self, uid: str) -> None:
        for key in [key for key, view in self._views.items() if view["metadata"]["uid"] == uid]:
            self._store.delete_object(key)
            del self._views[key]
        self._changed()

    def claim(self, entry: CachedJob) -> Claim:
        """Without its queue."""
        grant, records = entry.status.grant, self._replicas.of(entry.uid)
        # What a stored grant gives is given to nobody else until its withdrawal is stored too.
        promised = {slot: grant.devices.get(slot_name(slot), ()) for slot in grant.slots()}
        alive = {slot: record.devices for slot, record in records.items() if not record.gone}
        return replace(
            claim_of(entry.uid, entry.created, entry.job, entry.plan, entry.status),
            visible=self._machine.visible_gpus(entry.submission.env),
            alive=promised | alive,
        )

    def note(self, uid: str) -> None:
        """Anything about this job may have changed, or it may have gone."""
        self._stale.add(uid)

    def review(self) -> list[CachedJob]:
        """Brings `grant` up to date, and returns the jobs for which that is news."""
        self._refresh()
        uids = self._lines.serve(self._site(), self._schedule)
        entries = sorted((self._entries[uid] for uid in uids), key=self._rank)
        grants = self._outcome.grants
        fresh = (e.uid for e in entries if not (e.status.grant.sizes or e.status.replicas))
        admitted = [uid for uid in fresh if uid in grants and grants[uid].sizes]
        held = beyond_limits({uid: grants[uid] for uid in admitted}, self._replicas)
        admitted = [uid for uid in admitted if uid not in held]
        self._held = held | self._pacer.hold_back(admitted, self._lines.holders)
        delays = [_RECHECK_SECONDS] if self._held else []
        if self._outcome.wake is not None:
            delays.append(self._outcome.wake - time.time())
        self._alarm.set(min(delays, default=None), self._wake)
        return [entry for entry in entries if self._grant(entry) != entry.status.grant]

    def _grant(self, entry: CachedJob) -> Grant:
        rates = entry.status.grant.rates
        if held := self._held.get(entry.uid):
            return replace(held, rates=rates)
        return self._lines.grant(entry.uid) or Grant(rates=rates)

    async def board(self) -> Json:
        claims, outcome = self._whole()
        site = self._site()
        starts = await asyncio.to_thread(estimate_starts, claims, site, self.settings, time.time())
        return board_of(claims, site, outcome, starts, {})

    def _refresh(self) -> None:
        for uid in self._stale:
            entry = self._entries.get(uid)
            claim = entry and self.claim(entry)
            if entry and claim and (claim.wants or claim.alive or claim.grant.sizes):
                self._lines.put(self.catalog.seat(claim, _labelled(entry), {}))
            else:
                self._lines.remove(uid)
        self._stale.clear()

    def _site(self) -> Site:
        return replace(self.catalog.site, machine=self._machine.capacity)

    def _schedule(self, claims: Sequence[Claim]) -> Outcome:
        site, now = self._site(), time.time()
        is_due = self._outcome.wake is not None and self._outcome.wake <= now
        if is_due or self._asked != (claims, site, self.settings):
            self._outcome = schedule(self._timed(claims), site, self.settings, now)
            self._asked = claims, site, self.settings
        return self._outcome

    def _whole(self) -> tuple[list[Claim], Outcome]:
        """A pass over every claim, only to be shown. Those held back are the first in line."""
        self._refresh()
        claims = self._timed(list(self._lines))
        outcome = schedule(claims, self._site(), self.settings, time.time())
        has = {claim.key for claim in claims if claim.grant.sizes}
        queues = {
            name: Standing(
                each.use,
                [uid for uid in each.admitted if uid in has],
                [*(uid for uid in each.admitted if uid not in has), *each.waiting],
            )
            for name, each in outcome.queues.items()
        }
        return claims, replace(outcome, queues=queues)

    def _timed(self, claims: Sequence[Claim]) -> list[Claim]:
        entries = self._entries
        return [with_progress(c, entries[c.key].plan, entries[c.key].status) for c in claims]

    def _rank(self, entry: CachedJob) -> tuple[int, float]:
        return -self.catalog.priority_of(_labelled(entry)), entry.created

    def _is_starting(self, uid: str) -> bool:
        entry = self._entries.get(uid)
        return entry is not None and entry.status.phase is Phase.STARTING

    def _step(self, new: Sharing) -> Json:
        if isinstance(new, QueueAlias):
            new = new.with_metadata(namespace=new.namespace)
        view = new.dump()
        if (old := self._views.get(new.key)) is None:
            born = {"uid": str(uuid.uuid4()), "creationTimestamp": format_time(time.time())}
            view["metadata"] |= born
            return {"result": "created", "object": view}
        view["metadata"] |= {key: old["metadata"][key] for key in ("uid", "creationTimestamp")}
        return {"result": "unchanged" if view == old else "configured", "object": view}

    def _read_catalog(self) -> Catalog:
        return Catalog(map(load_sharing, self._views.values()))

    def _changed(self) -> None:
        self._store.sync()
        self.catalog = self._read_catalog()
        self._stale.update(self._entries)
        self._wake()


def _labelled(entry: CachedJob) -> Job:
    return kueue.with_labels(entry.job, entry.job.metadata.labels)
