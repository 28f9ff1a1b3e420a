"""Local replicas: each is a supervisor process and all that descends from it."""

import asyncio
import contextlib
import json
import os
import secrets
import shutil
import signal
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from paceline.api.reports import REPORT
from paceline.api.status import Slot, Status, slot_name
from paceline.backends.local import limits
from paceline.backends.local.processes import Processes
from paceline.backends.standalone.database import Database
from paceline.controller.backend import ReplicaAction, StoredJob
from paceline.home import Home
from paceline.lifecycle.observations import Gone, Replica
from paceline.lifecycle.population import Create, Dismiss, Forget, Kill
from paceline.supervisor.group import failed_to_start, signal_name
from paceline.supervisor.protocol import (
    IDENTITY_VARIABLE,
    MARK_VARIABLE,
    VERSION,
    Exit,
    Identity,
    Report,
    desk_socket,
)
from paceline.supervisor.snapshots import SnapshotKeeper

_WHAT = "the supervisor"
_SHARED_MEMORY = "/dev/shm"
_SHORTAGE_SECONDS = 1.0
_PLENTY = 50_000  # memory runs out first, so they need not be counted


class ShortageError(Exception):
    """A replica could not be created, through no fault of its job."""


@dataclass
class Record:
    uid: str
    role: str
    index: int
    incarnation: int
    devices: tuple[str, ...]
    mark: str = field(default_factory=lambda: secrets.token_hex(8))
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    pid: int = 0
    dismissed: bool = False
    lost: bool = False
    gone: Gone | None = None
    report: Report = field(default_factory=Report)  # stored only as it was at the end

    @property
    def slot(self) -> Slot:
        return self.role, self.index

    @property
    def name(self) -> str:
        return slot_name(self.slot)

    def observed(self, *, silent: bool) -> Replica:
        return Replica(*self.slot, self.incarnation, self.report, self.gone, silent, self.dismissed)


_RECORD = TypeAdapter(Record)


class LocalReplicas:
    def __init__(self, home: Home, store: Database, on_change: Callable[[str], None]) -> None:
        self._home, self._store, self._on_change = home, store, on_change
        self._processes = Processes()
        self._snapshots = SnapshotKeeper(self._processes.run)
        self._records: dict[str, dict[Slot, Record]] = {}
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._dying: list[tuple[Record, Exit, bool]] = []
        self._sweeper: asyncio.Task[None] | None = None
        self._shortage = "", 0.0  # why a replica could not be created, and when to try again

    def track(self, job: StoredJob) -> None:
        if job.uid not in self._records:
            self.load(job.uid)

    def rejection(self, uid: str) -> str:
        """A job that cannot run here is refused when it is submitted."""
        return ""

    async def prepare(self, job: StoredJob, status: Status) -> None:
        """Supervisors write their own logs, so nothing is left to do."""

    def committed(self, job: StoredJob, replicas: list[Replica]) -> None:
        """No local action depends on the status."""

    def apply(
        self, job: StoredJob, actions: Sequence[ReplicaAction], replicas: list[Replica]
    ) -> None:
        try:
            for action in actions:
                self.carry_out(job.uid, job.job.name, action)
        except ShortageError as error:
            self._shortage = str(error), time.monotonic() + _SHORTAGE_SECONDS
            self._on_change(job.uid)
        if not (job.status.replicas or job.status.grant.sizes):
            self.free_memory(job.uid)

    def load(self, uid: str) -> list[Record]:
        records = [_RECORD.validate_python(body) for body in self._store.replicas(uid)]
        self._records[uid] = {record.slot: record for record in records}
        return records

    def forget(self, uid: str) -> None:
        self._records.pop(uid, None)

    async def adopt(self, uids: Iterable[str], *, rebooted: bool) -> None:
        for record in [record for uid in uids for record in self.load(uid)]:
            if record.gone:
                continue
            if rebooted:
                record.lost = True
                self._bury(record, Exit(None, 1, time.time(), what=_WHAT))
            elif not self._processes.adopt(record.pid, record.mark, self._on_exit(record)):
                record.lost |= not record.pid  # we died while starting it
                self._after_exit(record, None, just_now=False)
        if self._sweeper:
            await asyncio.wait([self._sweeper], timeout=1)

    def of(self, uid: str) -> dict[Slot, Record]:
        return self._records.get(uid, {})

    def living(self) -> list[Record]:
        return [r for records in self._records.values() for r in records.values() if not r.gone]

    def room(self) -> int:
        """For how many more the controller has descriptors."""
        if (most := limits.max_replicas()) > _PLENTY:
            return most
        return most - len(self.living())

    def shortage(self, count: int) -> str:
        why, until = self._shortage
        return (
            limits.missing_installation()
            or (limits.too_few_files() if count > self.room() else "")
            or (why if time.monotonic() < until else "")
        )

    def scratch(self, uid: str, slot: Slot) -> str:
        return os.path.join(self._home.job_folder(uid), "replicas", slot_name(slot))

    def memory(self, uid: str) -> str:
        """For snapshots. It is the job's, to outlive any replica, and the ranks make it."""
        if os.access(_SHARED_MEMORY, os.W_OK):
            return os.path.join(_SHARED_MEMORY, f"paceline-{os.geteuid()}-{uid}")
        return os.path.join(self._home.job_folder(uid), "memory")

    def free_memory(self, uid: str) -> None:
        self._snapshots.free(
            self.memory(uid), lambda: any(not each.gone for each in self.of(uid).values())
        )

    def result_file(self, record: Record) -> str:
        return os.path.join(self.scratch(record.uid, record.slot), f"result.{record.incarnation}")

    def launcher_socket(self, record: Record) -> str:
        return os.path.join(self._home.runtime, f"launcher-{record.mark}")

    def carry_out(self, uid: str, label: str, action: Create | Dismiss | Kill | Forget) -> None:
        if isinstance(action, Create):
            self._create(uid, label, action)
            return
        record = self._records[uid][action.slot]
        if isinstance(action, Forget):
            shutil.rmtree(self.scratch(uid, record.slot), ignore_errors=True)
            self._store.delete_replica(uid, record.name)
            del self._records[uid][action.slot]
        elif isinstance(action, Kill):
            record.lost = True
            # Or our successor would blame the job for this death. No full disk may prevent it.
            with contextlib.suppress(sqlite3.Error):
                self._save(record)
            self._processes.signal(record.pid, signal.SIGKILL)
            return
        else:
            self._save(replace(record, dismissed=True))  # if that fails, it is asked for again
            record.dismissed = True
            self.see_off(record, action.within)
        self._on_change(uid)

    def see_off(self, record: Record, within: float) -> None:
        self._processes.signal(record.pid, signal.SIGTERM)
        self._deadlines[record.mark] = asyncio.get_running_loop().call_later(
            within, self._processes.signal, record.pid, signal.SIGKILL
        )

    def drop_job(self, uid: str) -> None:
        self.forget(uid)
        self._snapshots.free(self.memory(uid), lambda: False, even_if_unwritten=True)
        shutil.rmtree(self._home.job_folder(uid), ignore_errors=True)

    def _save(self, record: Record) -> None:
        body = _RECORD.dump_python(replace(record, report=record.report.kept()), mode="json")
        self._store.save_replica(record.uid, record.name, body)

    def _create(self, uid: str, label: str, action: Create) -> None:
        record = Record(uid, *action.slot, action.incarnation, action.devices)
        self._save(record)  # first, so that no process can exist without a record
        self._records.setdefault(uid, {})[record.slot] = record
        identity: Identity = {
            "address": self._home.supervisor_socket,
            "hello": {
                "version": VERSION,
                "job": uid,
                "role": record.role,
                "index": record.index,
                "incarnation": record.incarnation,
                "token": record.token,
            },
        }
        env = {**os.environ, IDENTITY_VARIABLE: json.dumps(identity), MARK_VARIABLE: record.mark}
        # The last argument is only for people who read `ps`.
        command = [sys.executable, "-I", "-S", limits.SUPERVISOR, f"{label}/{record.name}"]
        try:
            os.makedirs(self.scratch(uid, record.slot), exist_ok=True)
            os.makedirs(self._home.log_folder(uid), exist_ok=True)
            record.pid = self._processes.start(command, env, self._on_exit(record))
        except OSError as error:
            if why := limits.shortage(error):
                self._store.delete_replica(uid, record.name)
                del self._records[uid][record.slot]
                raise ShortageError(why) from None
            self._bury(record, failed_to_start(error, None, _WHAT))
        self._save(record)
        self._on_change(uid)

    def _on_exit(self, record: Record) -> Callable[[int | None], None]:
        return lambda status: self._after_exit(record, status, just_now=True)

    def _after_exit(self, record: Record, status: int | None, *, just_now: bool) -> None:
        if deadline := self._deadlines.pop(record.mark, None):
            deadline.cancel()
        # A supervisor that ends in any other way leaves a result that says so.
        killer = signal.SIGKILL if status is None else max(-status, 0)
        code = 128 + killer if killer else status or 1
        exit_ = Exit(None, code, time.time(), signal_name(killer) if killer else "", what=_WHAT)
        if status == 0:
            self._bury(record, exit_)
            return
        self._dying.append((record, exit_, just_now))
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._sweep())

    async def _sweep(self) -> None:
        while batch := self._dying:
            self._dying = []
            marks = {record.mark for record, _, _ in batch}
            await self._processes.sweep(marks, {r.pid for r, _, just_now in batch if just_now})
            for record, exit_, _ in batch:
                self._bury(record, exit_)

    def _bury(self, record: Record, exit_: Exit) -> None:
        with contextlib.suppress(OSError, ValueError):
            last = REPORT.validate_python(json.loads(Path(self.result_file(record)).read_bytes()))
            record.report = last if last.round >= record.report.round else record.report
        for path in (self.launcher_socket(record), desk_socket(self.launcher_socket(record))):
            with contextlib.suppress(OSError):
                os.unlink(path)
        record.gone = Gone(exit_, record.lost)
        # If this cannot be stored, the next controller finds it out again.
        with contextlib.suppress(sqlite3.Error):
            self._save(record)
        self._on_change(record.uid)
