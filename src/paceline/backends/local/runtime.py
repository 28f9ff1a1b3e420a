"""The replica runtime of one machine. A replica is a supervisor process with its descendants."""

import asyncio
import contextlib
import hmac
import json
import os
import secrets
import shutil
import signal
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from paceline.api.manifest import Job
from paceline.api.reports import REPORT
from paceline.api.status import Slot, slot_name
from paceline.api.submission import Submission
from paceline.backends.local import limits
from paceline.backends.local.machine import TRAITS, Machine
from paceline.backends.local.processes import Processes
from paceline.backends.local.setup import ReplicaPaths, local_setup, memory_directory
from paceline.backends.local.template import with_local_paths
from paceline.backends.standalone.database import Database
from paceline.controller.backend import Authenticated, ReplicaAction, ReplicaRuntime, StoredJob
from paceline.controller.supervisors.messages import Refusal
from paceline.home import Home
from paceline.lifecycle.health.liveness import ReplicaState, SupervisorState
from paceline.lifecycle.inputs import Gone, Replica, last_known
from paceline.lifecycle.replica_actions import OVERDUE_SECONDS, Create, Dismiss, Forget, Kill
from paceline.protocol.messages import (
    IDENTITY_VARIABLE,
    MARK_VARIABLE,
    VERSION,
    Exit,
    Hello,
    Identity,
    Order,
    Report,
    Setup,
    rank_socket,
)
from paceline.scheduling.model import LOCALHOST
from paceline.supervisor.files.state_snapshots import SnapshotCleaner
from paceline.supervisor.process.group import failed_to_start, signal_name

_WHAT = "the supervisor"
_ADDRESS = "127.0.0.1"
_SHORTAGE_SECONDS = 1.0
_PLENTY = 50_000  # with so many descriptors, memory runs out first


class _ShortageError(Exception):
    """A replica could not be created, and its job is not the cause."""


@dataclass
class LocalReplica:
    """One replica. Its fields are stored in the database, and its properties are not."""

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
    report: Report = field(default_factory=Report)  # as last stored, or as it was at the end

    def __post_init__(self) -> None:
        self.supervisor = SupervisorState(self.report)
        self.tracked_since = time.monotonic()
        self.environment: Mapping[str, str] = {}  # known once its supervisor has had its setup

    @cached_property
    def slot(self) -> Slot:
        return self.role, self.index

    @property
    def name(self) -> str:
        return slot_name(self.slot)


_STORED = TypeAdapter(LocalReplica)


class ProcessRuntime(ReplicaRuntime):
    def __init__(
        self,
        home: Home,
        database: Database,
        machine: Machine,
        submission_of: Callable[[str], Submission],
        on_change: Callable[[str], None],
    ) -> None:
        """The two callbacks get the uid of a job. This object collects every child process."""
        self._home, self._database, self._machine = home, database, machine
        self.traits = replace(TRAITS, job_directory=home.job_folder)
        self._submission_of, self._on_change = submission_of, on_change
        self._processes = Processes()
        self._snapshots = SnapshotCleaner(self._processes.run)
        self._jobs: dict[str, Job] = {}
        self._replicas: dict[str, dict[Slot, LocalReplica]] = {}
        self._kill_timers: dict[str, asyncio.TimerHandle] = {}  # by mark
        self._ending: list[tuple[LocalReplica, Exit, bool]] = []
        self._sweeper: asyncio.Task[None] | None = None
        self._shortage = "", 0.0  # why a replica could not be created, and when to try again

    async def adopt(self, jobs: Iterable[StoredJob], *, rebooted: bool) -> None:
        """Takes over the replicas that an earlier controller has left."""
        for job in jobs:
            self.track(job)
            for replica in self.of(job.uid).values():
                if not replica.gone:
                    self._adopt(job, replica, rebooted=rebooted)
        if self._sweeper:
            await asyncio.wait([self._sweeper], timeout=1)

    def of(self, uid: str) -> dict[Slot, LocalReplica]:
        return self._replicas.get(uid, {})

    def living(self) -> list[LocalReplica]:
        return [r for of_job in self._replicas.values() for r in of_job.values() if not r.gone]

    def room(self) -> int:
        """Returns for how many more replicas the controller has file descriptors."""
        most = limits.max_replicas()
        return most if most > _PLENTY else most - len(self.living())

    def delete_files(self, uid: str) -> None:
        """Removes the files and the shared memory of a deleted job."""
        self.forget(uid)
        memory = memory_directory(self._home, uid)
        self._snapshots.free(memory, lambda: False, even_if_unwritten=True)
        shutil.rmtree(self._home.job_folder(uid), ignore_errors=True)

    # What the reconciler calls.

    def track(self, job: StoredJob) -> None:
        self._jobs[job.uid] = job.job
        if job.uid not in self._replicas:
            stored = map(_STORED.validate_python, self._database.replicas(job.uid))
            self._replicas[job.uid] = {replica.slot: replica for replica in stored}

    def replicas(self, uid: str) -> Iterator[ReplicaState]:
        for each in self.of(uid).values():
            yield ReplicaState(
                each.slot,
                each.incarnation,
                each.supervisor,
                running_since=None if each.gone else each.tracked_since,
                node=LOCALHOST,
                is_pinned=True,
                report=each.report if each.gone else None,
                gone=each.gone,
                is_dismissed=each.dismissed,
            )

    def shortage(self, count: int) -> str:
        why, until = self._shortage
        return (
            limits.missing_installation()
            or (limits.too_few_files() if count > self.room() else "")
            or (why if time.monotonic() < until else "")
        )

    def apply(
        self, job: StoredJob, actions: Sequence[ReplicaAction], replicas: list[Replica]
    ) -> None:
        uid = job.uid
        try:
            for action in actions:
                self._apply(uid, action)
        except _ShortageError as error:
            self._shortage = str(error), time.monotonic() + _SHORTAGE_SECONDS
            self._on_change(uid)
        if not (job.status.replicas or job.status.grant.sizes):
            self._snapshots.free(
                memory_directory(self._home, uid),
                lambda: any(not each.gone for each in self.of(uid).values()),
            )

    def forget(self, uid: str) -> None:
        self._jobs.pop(uid, None)
        self._replicas.pop(uid, None)

    # What the supervisor server calls.

    def authenticate(self, hello: Hello) -> Authenticated:
        replica = self.of(hello["job"]).get((hello["role"], hello["index"]))
        if replica is None or replica.gone or replica.incarnation != hello["incarnation"]:
            raise Refusal("this replica has been replaced")
        if not hmac.compare_digest(hello["token"].encode(), replica.token.encode()):
            raise Refusal("wrong credential")
        return Authenticated(replica.supervisor, LOCALHOST, lambda message: not replica.gone)

    def setup(self, uid: str, slot: Slot) -> Setup:
        replica, submission = self._replicas[uid][slot], self._submission_of(uid)
        env = {MARK_VARIABLE: replica.mark}
        if self._machine.capacity.gpus and not submission.ignore_resources:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(replica.devices)
        setup = local_setup(self._jobs[uid], slot, submission, self._paths(replica), env)
        replica.environment = setup["main"]["env"]
        return setup

    def environment(self, uid: str, slot: Slot) -> Mapping[str, str]:
        return self._replicas[uid][slot].environment

    def address(self, uid: str, slot: Slot) -> str:
        return _ADDRESS

    def localize(self, uid: str, slot: Slot, order: Order) -> Order:
        if "errand" not in order and "mirror" not in order:
            return order
        scratch = self._paths(self._replicas[uid][slot]).scratch
        return with_local_paths(order, self._jobs[uid], slot, self._submission_of(uid), scratch)

    # The processes.

    def _paths(self, replica: LocalReplica) -> ReplicaPaths:
        home, uid, name = self._home, replica.uid, replica.name
        scratch = os.path.join(home.job_folder(uid), "replicas", name)
        return ReplicaPaths(
            scratch,
            os.path.join(scratch, f"result.{replica.incarnation}"),
            os.path.join(home.runtime, f"launcher-{replica.mark}"),
            os.path.join(home.log_folder(uid), f"{name}.{replica.incarnation}"),
            memory_directory(home, uid),
            home.code_folder(uid),
        )

    def _adopt(self, job: StoredJob, replica: LocalReplica, *, rebooted: bool) -> None:
        if rebooted:
            replica.lost = True
            self._record_end(replica, Exit(None, 1, time.time(), what=_WHAT))
        elif self._processes.adopt(replica.pid, replica.mark, self._on_exit(replica)):
            replica.supervisor.report = last_known(job.status, replica.slot, replica.incarnation)
            if replica.dismissed:
                self._terminate(replica, job.plan.policy.grace_period_seconds + OVERDUE_SECONDS)
        else:
            replica.lost |= not replica.pid  # the earlier controller died while it started it
            self._after_exit(replica, None, just_now=False)

    def _apply(self, uid: str, action: ReplicaAction) -> None:
        match action:
            case Create():
                self._create(LocalReplica(uid, *action.slot, action.incarnation, action.devices))
            case Forget():
                replica = self._replicas[uid][action.slot]
                shutil.rmtree(self._paths(replica).scratch, ignore_errors=True)
                self._delete(replica)
            case Kill():
                replica = self._replicas[uid][action.slot]
                replica.lost = True
                # Otherwise the next controller would blame the job. A full disk must not stop this.
                with contextlib.suppress(sqlite3.Error):
                    self._save(replica)
                self._processes.signal(replica.pid, signal.SIGKILL)
                return
            case Dismiss():
                replica = self._replicas[uid][action.slot]
                self._save(replica, dismissed=True)  # if this fails, the action is repeated
                replica.dismissed = True
                self._terminate(replica, action.within)
        self._on_change(uid)

    def _terminate(self, replica: LocalReplica, within: float) -> None:
        self._processes.signal(replica.pid, signal.SIGTERM)
        self._kill_timers[replica.mark] = asyncio.get_running_loop().call_later(
            within, self._processes.signal, replica.pid, signal.SIGKILL
        )

    def _save(self, replica: LocalReplica, *, dismissed: bool = False) -> None:
        report = replica.report if replica.gone else replica.supervisor.report
        stored = replace(replica, report=report.kept(), dismissed=replica.dismissed or dismissed)
        body = _STORED.dump_python(stored, mode="json")
        self._database.save_replica(replica.uid, replica.name, body)

    def _delete(self, replica: LocalReplica) -> None:
        self._database.delete_replica(replica.uid, replica.name)
        del self._replicas[replica.uid][replica.slot]

    def _create(self, replica: LocalReplica) -> None:
        self._save(replica)  # first, so that no process can exist without a row
        self._replicas[replica.uid][replica.slot] = replica
        hello = Hello(
            version=VERSION,
            job=replica.uid,
            role=replica.role,
            index=replica.index,
            incarnation=replica.incarnation,
            token=replica.token,
        )
        identity = json.dumps(Identity(address=self._home.supervisor_socket, hello=hello))
        env = {**os.environ, IDENTITY_VARIABLE: identity, MARK_VARIABLE: replica.mark}
        label = f"{self._jobs[replica.uid].name}/{replica.name}"  # only for people who read `ps`
        command = [sys.executable, "-I", "-S", limits.SUPERVISOR, label]
        try:
            os.makedirs(self._paths(replica).scratch, exist_ok=True)
            os.makedirs(self._home.log_folder(replica.uid), exist_ok=True)
            replica.pid = self._processes.start(command, env, self._on_exit(replica))
        except OSError as error:
            if why := limits.shortage(error):
                self._delete(replica)
                raise _ShortageError(why) from None
            self._record_end(replica, failed_to_start(error, None, _WHAT))
        self._save(replica)

    def _on_exit(self, replica: LocalReplica) -> Callable[[int | None], None]:
        return lambda status: self._after_exit(replica, status, just_now=True)

    def _after_exit(self, replica: LocalReplica, status: int | None, *, just_now: bool) -> None:
        if timer := self._kill_timers.pop(replica.mark, None):
            timer.cancel()
        # If the status is unknown and the supervisor was not killed, its result file says so.
        killer = signal.SIGKILL if status is None else max(-status, 0)
        code = 128 + killer if killer else status or 1
        exit_ = Exit(None, code, time.time(), signal_name(killer) if killer else "", what=_WHAT)
        if status == 0:  # the supervisor has left no process behind
            self._record_end(replica, exit_)
            return
        self._ending.append((replica, exit_, just_now))
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._kill_descendants())

    async def _kill_descendants(self) -> None:
        while batch := self._ending:
            self._ending = []
            marks = {replica.mark for replica, _, _ in batch}
            await self._processes.sweep(marks, {r.pid for r, _, just_now in batch if just_now})
            for replica, exit_, _ in batch:
                self._record_end(replica, exit_)

    def _record_end(self, replica: LocalReplica, exit_: Exit) -> None:
        paths, replica.report = self._paths(replica), replica.supervisor.report
        with contextlib.suppress(OSError, ValueError):
            result = REPORT.validate_python(json.loads(Path(paths.result_file).read_bytes()))
            replica.report = result if result.round >= replica.report.round else replica.report
        for path in (paths.launcher_socket, rank_socket(paths.launcher_socket)):
            with contextlib.suppress(OSError):
                os.unlink(path)
        replica.gone = Gone(exit_, replica.lost)
        # If this cannot be stored, the next controller finds it out again.
        with contextlib.suppress(sqlite3.Error):
            self._save(replica)
        self._on_change(replica.uid)
