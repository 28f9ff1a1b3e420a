"""What a standalone controller shares among jobs: this machine as one node, and its queues."""

import json
import os
import time
import uuid
from collections.abc import Callable, Set
from dataclasses import replace

import psutil

from paceline.api import rules
from paceline.api.queues import QueueAlias, QueueObject, load_queue_object
from paceline.api.status import format_time
from paceline.backends.local import limits
from paceline.backends.local.machine import Machine
from paceline.backends.local.runtime import ProcessRuntime
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.database import Database
from paceline.controller.admission import AdmissionDriver
from paceline.controller.backend import Demand, Occupancy, ResourceProvider, StoredJob
from paceline.controller.workqueue import JobQueue
from paceline.json_types import Json
from paceline.scheduling.admission.start_throttle import StartLimits
from paceline.scheduling.catalog import Catalog
from paceline.scheduling.model import LOCALHOST, Claim, ClusterResources, Flavor, Node, Settings
from paceline.scheduling.scheduler import never_fits

JOBS_AT_ONCE = max(os.cpu_count() or 1, 4)
_OBJECT = "FROM objects WHERE kind = ? AND namespace = ? AND name = ?"


class LocalResources(ResourceProvider):
    def __init__(
        self,
        database: Database,
        machine: Machine,
        runtime: ProcessRuntime,
        job_of: Callable[[str], CachedJob],
        queue: JobQueue,
    ) -> None:
        self._database, self._machine = database, machine
        self._runtime, self._job = runtime, job_of
        self._catalog = Catalog(map(load_queue_object, self.list_queues()))
        self._settings = Settings(**json.loads(database.setting("scheduling") or "{}"))
        self.driver = AdmissionDriver(self, queue)

    @property
    def catalog(self) -> Catalog:
        return self._catalog

    @property
    def settings(self) -> Settings:
        return self._settings

    def resources(self, counted: Set[str]) -> ClusterResources:
        # A flavor only names a part of a quota here. Its labels and taints select nothing.
        flavors = dict.fromkeys(self.catalog.cluster.flavors, Flavor())
        return self._with_node(replace(self.catalog.cluster, flavors=flavors))

    def demand(self, job: StoredJob) -> Demand:
        return Demand(visible_devices=self._visible_devices(self._job(job.uid)), node=LOCALHOST)

    def occupancy(self, uid: str) -> Occupancy:
        replicas = self._runtime.of(uid).items()
        devices = {slot: replica.devices for slot, replica in replicas if not replica.gone}
        return Occupancy(devices, dict.fromkeys(devices, LOCALHOST))

    def start_limits(self) -> StartLimits:
        memory = psutil.virtual_memory()
        return StartLimits(
            jobs_at_once=JOBS_AT_ONCE,
            max_replicas=limits.max_replicas(),
            free_replicas=self._runtime.room(),
            why_no_more=limits.too_few_files(),
            free_memory=memory.available / memory.total,
            error=limits.missing_installation(),
        )

    def why_never_fits(self, job: CachedJob) -> str:
        """Returns why the job could not start even on the idle machine, or an empty text."""
        claim = Claim(job.uid, "", job.plan.roles, visible_devices=self._visible_devices(job))
        return never_fits(claim, self._with_node(ClusterResources()))

    def configure(self, changes: Json) -> None:
        """Stores and applies new values of the scheduler's settings."""
        chosen = json.loads(self._database.setting("scheduling") or "{}") | changes
        self._settings = Settings(**chosen)
        self._database.set_setting("scheduling", json.dumps(chosen))
        self.driver.request_pass()

    async def queue_report(self) -> Json:
        await self.driver.next_pass()
        report = self.driver.report
        assert report
        return report.dump(await report.estimate_starts(), {})

    def list_queues(self) -> list[Json]:
        """Returns the queues, queue aliases, flavors and priority classes."""
        rows = self._database.query("SELECT body FROM objects ORDER BY kind, namespace, name")
        return [json.loads(body) for (body,) in rows]

    def apply_queues(self, manifests: list[Json], *, dry_run: bool) -> list[Json]:
        """Creates or updates all of the objects, or none of them."""
        items = {}
        for position, manifest in enumerate(manifests):
            with rules.at_position(position):
                new = load_queue_object(manifest)
            items[new.key] = self._compare(new)
        if not dry_run:
            with self._database.transaction():
                for key, item in items.items():
                    body = json.dumps(item["object"])
                    self._database.query("REPLACE INTO objects VALUES (?, ?, ?, ?)", *key, body)
            self._reload()
        return list(items.values())

    def delete_queue(self, uid: str) -> None:
        for each in self.list_queues():
            if each["metadata"]["uid"] == uid:
                self._database.query(f"DELETE {_OBJECT}", *load_queue_object(each).key)
        self._reload()

    def _with_node(self, cluster: ClusterResources) -> ClusterResources:
        capacity = self._machine.capacity
        node = Node(LOCALHOST, capacity.amounts, devices=capacity.gpus)
        return replace(cluster, nodes=[node], ignores_unlisted=True)

    def _visible_devices(self, job: CachedJob) -> dict[str, tuple[str, ...]]:
        return {LOCALHOST: self._machine.visible_gpus(job.submission.env)}

    def _compare(self, new: QueueObject) -> Json:
        """Returns the object to store, and whether it is created, configured or unchanged."""
        if isinstance(new, QueueAlias):
            new = new.with_metadata(namespace=new.namespace)
        view = new.dump()
        if (stored := self._database.value(f"SELECT body {_OBJECT}", *new.key)) is None:
            created = {"uid": str(uuid.uuid4()), "creationTimestamp": format_time(time.time())}
            view["metadata"] |= created
            return {"result": "created", "object": view}
        old = json.loads(stored)
        view["metadata"] |= {key: old["metadata"][key] for key in ("uid", "creationTimestamp")}
        return {"result": "unchanged" if view == old else "configured", "object": view}

    def _reload(self) -> None:
        self._database.sync()
        self._catalog = Catalog(map(load_queue_object, self.list_queues()))
        self.driver.invalidate()
