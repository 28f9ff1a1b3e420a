"""Keeps the objects that a script registers through crashes, planned stops and resizes."""

from __future__ import annotations

import atexit
import contextlib
import numbers
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import in_place, sigterm, supervisor_client
from .messages import log
from .objects import rng
from .objects.by_rank import ResizeRules
from .objects.registry import GRADIENTS, Registry, is_scheduler
from .peers import Peers
from .progress import Progress
from .resume import experiment as experiments
from .resume.ending import Ending
from .resume.planner import Planner
from .resume.restore import Restored, restore
from .resume.resumption import Resumption
from .resume.search import Search
from .sampler import Sampler
from .saving import early_exit
from .saving.last_commit import LastCommit
from .saving.saver import Content, Saver
from .saving.schedule import SaveSchedule
from .saving.survivor import Survivor
from .storage import disk
from .storage.ownership import DirectoryLock
from .storage.rounds import Rounds, current_job
from .storage.save_id import SaveId
from .storage.write_out import write_out_all

if TYPE_CHECKING:
    from .in_place.recovery import Recovery

_SOURCE_NAMES = {"memory": "memory", "peer": "the memory of a peer"}
_MAX_POSTPONED = 1024  # commits, in case accumulation was detected by mistake
_MAX_POSTPONED_FOR_REPLAY = 4

_open: weakref.WeakValueDictionary[Path, State] = weakref.WeakValueDictionary()


class State:
    """Restores `objects` if anything was saved, and from then on saves them as steps are committed.

    Every rank creates a State, after `init_process_group`, and makes the same calls on it.

    folder: where checkpoints go. On a cluster, a volume that all pods share.
    total: the last step, if known. `Sampler.epochs` works it out.
    keep: how many checkpoints to keep, besides those of `save`.
    every: seconds between checkpoints. By default 30, or more if they are slow to write.
    experiment: settings that tell this experiment from others, besides those that State can see.
    accept_changes: resume the saved state although settings differ.
    rank0_on_resize: the names of objects of which every rank may get rank 0's at another size.
    objects: each has `state_dict` and `load_state_dict`, or is a dict.
    """

    _is_unsaved = False  # there are commits of which `_save_on_exit` must make a checkpoint
    _lock: DirectoryLock | None = None
    _ending: Ending | None = None
    _recovery: Recovery | None = None
    _survivor: Survivor | None = None

    def __init__(
        self,
        folder: str | os.PathLike[str],
        /,
        *,
        total: int | None = None,
        keep: int = 2,
        every: float | None = None,
        experiment: Mapping[str, Any] | None = None,
        accept_changes: bool = False,
        rank0_on_resize: Iterable[str] = (),
        **objects: Any,
    ) -> None:
        _check_arguments(folder, total, keep, experiment)
        self._pid, self._registry = os.getpid(), Registry(objects)
        rules = ResizeRules(self._registry, rank0_on_resize)
        supervisor_client.declare_resumable()
        self._has_joined = is_joining = in_place.is_joining()
        self._peers = Peers(alone=is_joining)
        self._schedule = SaveSchedule(self._peers, every)
        self._directory = Path(folder).resolve()
        self._directory.mkdir(parents=True, exist_ok=True)
        self._step = 0
        self._total: int | None = None if total is None else int(total)
        self._has_total, self._accepts = total is not None, accept_changes
        self._restored: Restored | None = None
        self._metrics: Mapping[str, Any] = {}
        self._kept: tuple[int, Path] | None = None  # the last checkpoint that the script asked for
        self._postponed, self._is_replaced = 0, False
        self._saver = Saver(self._directory, keep, self._peers, self._registry, rules)
        seen = self._registry.settings()
        settings = {f"{name}.{key}": seen[name][key] for name in seen for key in seen[name]}
        settings.update(experiment or {})
        described = experiments.describe(settings, self._peers.size, self._total)
        (description, *_), obstacles = zip(
            *self._peers.all_gather((described, in_place.obstacle_of(self._registry)))
        )

        self._recovery = in_place.recovery_of(self, list(_open.values()), obstacles)
        if self._recovery and is_joining:
            self._follow_steps()
            self._recovery.join(self)
            self._first_step = self._step
            self._progress = Progress(self._step, self._registry.parameters())
            return
        for replay in filter(None, [each._resumption.replay for each in _open.values()]):
            replay.release_weights()  # this State may train with the same optimizer
        if earlier := _open.get(self._directory):
            earlier._save_on_exit()
            earlier._is_replaced = True
        self._lock = self._peers.run_on_rank0(self._lock_directory)
        try:
            self._start(description)
        except BaseException:
            self._release()
            raise

    def _start(self, description: dict[str, Any]) -> None:
        search = Search(self._peers, self._directory, self._saver.memory, self._registry.layout())
        if search.save_id:
            self._restore(search, description)
        else:
            experiments.check(None, description, self._directory, "state", self._accepts)
            self._peers.log_on_rank0(
                f"starting at step 0, because nothing is saved in {self._directory}"
            )
        self._first_step = self._step
        if self._total is not None:
            self._refuse_if_repeated(self._total - self._step)
        self._saver.begin(search, self._schedule, description)
        self._progress = Progress(self._step, self._registry.parameters())
        self._follow_steps()
        if not self._restored:
            self._last.note_first_start()
        elif self._total is None or self._step <= self._total:
            self._begin_replay(self._restored)
        self._finish_if_done()

    def _follow_steps(self) -> None:
        self._last = LastCommit(self._registry)
        self._planner = Planner(self._registry, self._last)
        self._resumption = Resumption(self._registry, self._last, self._planner)
        if self._restored:
            self._resumption.begin(self._restored)
        self._survivor = Survivor(self)
        weakref.finalize(self, self._last.close)
        for sampler in self._registry.samplers:
            sampler._listener, sampler._is_watched = weakref.ref(self), bool(self._recovery)
        _open[self._directory] = self
        sigterm.install_handler()

    @property
    def step(self) -> int:
        """The number of steps that have been committed, in this round and before."""
        if self._recovery and self._recovery.is_void:
            return self._step + self._recovery.counts_void_commit(sys._getframe(1))
        return self._step

    @property
    def source(self) -> str | None:
        """Where the state came from: "memory", "peer", "disk", or None at a first start."""
        return self._restored.source if self._restored else "peer" if self._has_joined else None

    def commit(self, **metrics: Any) -> None:
        """Ends a step. After a planned stop it saves, and raises SystemExit on every rank."""
        if self._recovery and self._recovery.is_commit_void(self):
            return
        if self._is_replaced:
            self._reclaim_directory()
        samplers = self._registry.samplers
        for sampler in samplers:
            sampler._commit()
        self._resumption.note_commit(self._step, metrics, copy_all=bool(self._postponed))
        if self._resumption.replay:
            self._step += 1
            return
        early_exit.note_outcome(self._directory, self._step, is_written=True)
        for sampler in samplers:
            sampler._accumulates |= self._last.is_accumulating
            if sampler._count is not None and not self._has_total:
                self._total = self._step + 1 + sampler._steps_left()
        # A run that resumed from here would lack the variables of the epoch's last batch, or
        # would count the batches of its accumulation from 0 again.
        ending = [each for each in samplers if each._awaits_epoch_end()]
        can_wait = any(each._count is not None or not self._postponed for each in ending)
        must_wait = can_wait or (self._last.is_accumulating and self._postponed < _MAX_POSTPONED)
        self._metrics = self._planner.results(metrics, ends_epoch=bool(ending))
        self._is_unsaved = True
        self._advance_to(self._step + 1, metrics, must_wait=must_wait)

    def save(self, *, keep: bool = True) -> Path | None:
        """Writes a checkpoint and waits for it. Returns its path, or None after a warning.

        The checkpoint is never pruned, unless `keep` is false.
        """
        if self._recovery and self._recovery.is_void and self._saver.written == self._step:
            # The code after the last commit runs again in a void step.
            return disk.path_of(self._directory, SaveId(self._saver.round, self._step, 0, 0, ""))
        with self._recovery.saving(kept=keep) if self._recovery else contextlib.nullcontext():
            return self._save(keep=keep)

    def _save(self, *, keep: bool) -> Path | None:
        if self._is_replaced:
            self._reclaim_directory()
        samplers = self._registry.samplers
        *are_past, is_at_end = self._peers.all_max(
            [*map(self._is_past_epoch_end, samplers), self._awaits_epoch_end()]
        )
        closing = [each for each, is_past in zip(samplers, are_past) if is_past]
        for sampler in closing:
            sampler._is_closed = True
        try:
            path = self._write(kept=True) if keep else self._write_unless_kept()
            is_refused = self._saver.has_diverged and not keep
            # If no commit follows, this was the last checkpoint.
            early_exit.note_outcome(
                self._directory, self._step, is_written=bool(path) or is_refused
            )
            return path
        finally:
            for sampler in closing:
                sampler._is_closed = False
            # The script may have more to do at this epoch's end, which the next save must have.
            if closing or is_at_end:
                self._schedule.make_due()
                self._postponed = max(self._postponed, 1)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # The names of this module may be gone as Python ends. `_at_exit` has saved by then.
        if not is_finalizing() and getattr(self, "_pid", 0) == os.getpid():
            self._save_on_exit()
            self._release()

    # Saving

    def _capture(self) -> Content:
        if replay := self._resumption.replay:
            return replay.content()
        states = self._registry.states()
        is_closed = any(each._is_closed for each in self._registry.samplers)
        if gradients := self._last.current_gradients(with_uncommitted=is_closed):
            states[GRADIENTS] = gradients
        return Content(self._step, states, self._record(rng.capture()))

    def _record(self, random: dict[str, Any], *, is_exiting: bool = False) -> dict[str, Any]:
        record = {"random": random, "states": {}, "metrics": dict(self._metrics)}
        if scores := self._planner.variables.scores(is_exiting=is_exiting):
            record["scores"] = scores
        plan = self._planner.plan(is_exiting=is_exiting)
        return {**record, "replay": plan} if plan else record

    def _snapshot(self, **options: bool) -> SaveId | None:
        self._resumption.release_snapshot()
        assert self._survivor
        with self._survivor.faults.regular_save():
            save_id = self._saver.snapshot(self._capture, **options)
        if save_id and (not self._recovery or self._recovery.is_ruled_out):
            self._survivor.start()
        return save_id

    def _write(self, *, kept: bool) -> Path | None:
        save_id = self._snapshot(to_disk=True, writing=False, kept=kept)
        self._saver.await_checkpoint()
        if save_id is None or self._saver.written != save_id.step:
            return None
        early_exit.note_outcome(self._directory, self._step, is_written=True)
        path = disk.path_of(self._directory, save_id)
        self._kept = (save_id.step, path) if kept else None
        return path

    def _write_unless_kept(self) -> Path | None:
        """Writes a checkpoint, unless it would replace the script's own checkpoint of this step."""
        if self._kept and self._kept[0] == self._step:
            self._snapshot(to_disk=False, writing=False)
            return self._kept[1]
        return self._write(kept=False)

    def _advance_to(
        self, step: int, metrics: Mapping[str, Any], *, must_wait: bool = False
    ) -> None:
        self._step = step
        self._resumption.end()
        self._progress.note(step, self._total, metrics)
        if self._survivor:
            self._survivor.note_commit(must_wait=must_wait)
        is_in_epochs = any(each._count is not None for each in self._registry.samplers)
        if step == self._total and (self._has_total or not is_in_epochs):
            self._finish_if_done()
        elif self._schedule.is_due() or self._postponed:
            self._sync_and_act(must_wait=must_wait)

    def _sync_and_act(self, *, must_wait: bool) -> None:
        with self._recovery.interruptible() if self._recovery else contextlib.nullcontext():
            self._act_on_sync(must_wait=must_wait)

    def _act_on_sync(self, *, must_wait: bool) -> None:
        sigterm.install_handler()
        must_wait |= self._postponed < _MAX_POSTPONED_FOR_REPLAY and self._planner.must_wait()
        writer = self._saver.writer
        decision = self._schedule.sync(
            writing=writer.is_busy,
            write_seconds=writer.seconds,
            must_wait=must_wait,
            version=self._recovery.version if self._recovery else 0,
        )
        decision = self._recovery.reviewed(decision) if self._recovery else decision
        wants_snapshot = decision.snapshot and self._saver.memory_lasts
        if decision.must_wait:
            if decision.stop and self._awaits_epoch_end() and self._saver.memory_lasts:
                # The code at the end of the epoch may take longer than the grace period.
                self._snapshot(to_disk=False, writing=decision.writing)
            is_wanted = decision.stop or decision.checkpoint or wants_snapshot
            self._postponed = self._postponed + 1 if is_wanted else 0
            return
        self._postponed = 0
        if decision.stop:
            self._progress.note(self._step, self._total, {}, now=True)
            self._stop(writing=decision.writing)
        to_disk = decision.checkpoint and not (self._kept and self._kept[0] == self._step)
        if to_disk or wants_snapshot:
            self._snapshot(to_disk=to_disk, writing=decision.writing)

    def _awaits_epoch_end(self) -> bool:
        return any(each._awaits_epoch_end() for each in self._registry.samplers)

    def _end_journal(self) -> None:
        if self._survivor:
            self._survivor.close()

    def _stop(self, *, writing: bool) -> None:
        self._end_journal()
        if writing:
            # The grace period may end before that checkpoint and this one are both written.
            self._snapshot(to_disk=False, writing=True)
        if path := self._write_unless_kept():
            self._peers.log_on_rank0(f"stopping as asked; step {self._step} is saved in {path}")
        self._is_unsaved = False
        if self._recovery:
            self._recovery.stop()
        sigterm.exit_stopped()

    def _expect(self, steps: int) -> None:
        self._refuse_if_repeated(steps)
        self._total = self._step + steps
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._total is None or self._step < self._total:
            return
        self._progress.note(self._step, self._total, {}, now=True)
        self._is_unsaved = False
        self._end_journal()
        is_saved = self._saver.written == self._step or self._write_unless_kept()
        if self._recovery:
            self._recovery.close(self)
        sigterm.restore_handler()
        if is_saved and not self._saver.has_diverged:
            self._saver.free()
        elif not self._saver.has_diverged:
            raise RuntimeError(early_exit.unsaved_message(self._directory, self._step))
        if self._peers.all_max([sigterm.is_received()])[0]:
            sigterm.exit_stopped()
        if self._has_total and not self._ending:
            self._ending = Ending(
                self._registry, self._peers, self._planner.site, self._finish_again
            )

    def _finish_again(self) -> None:
        if self._step == self._total and not self._is_replaced:
            self._saver.written, self._planner.is_step_over = -1, True
            self._finish_if_done()

    def _save_on_exit(self) -> None:
        """Saves the last commit of a script that may not commit again. It waits for no rank."""
        self._end_journal()
        if self._recovery:
            self._recovery.close(self, may_raise=False)
        if not self._is_unsaved:
            return
        self._is_unsaved, saver = False, self._saver
        saver.writer.wait()
        if saver.written == self._step:
            is_written: bool | None = True
        elif saver.pending and saver.pending.step == self._step:
            is_written = not saver.writer.has_warned
        else:
            is_written = self._save_last_commit()
        if is_written is not None:
            early_exit.note_outcome(self._directory, self._step, is_written=is_written)
        if all(each is self or not each._is_unsaved for each in _open.values()):
            sigterm.restore_handler()

    def _save_last_commit(self) -> bool | None:
        """Returns whether the checkpoint was written, or None if that state no longer exists."""
        try:
            if (states := self._planner.states_at_exit()) is not None:
                record = self._record(rng.made_portable(self._last.random), is_exiting=True)
                content = Content(self._step, states, record)
                return early_exit.save_without_peers(self._saver, content)
        except Exception as error:  # the script cannot catch an error here
            log(f"cannot save step {self._step}: {error!r}")
            return False
        self._peers.log_on_rank0(
            f"step {self._step} is not saved, because the state has changed since its commit; "
            "call state.save() to keep the state as it is now"
        )
        return None

    def _is_past_epoch_end(self, sampler: Sampler) -> bool:
        """Returns whether the script seems to have run its code at the end of the epoch."""
        has_ended = bool(sampler._counter and sampler._counter.has_ended)
        is_at_end = not sampler._is_closed and (has_ended or sampler._awaits_epoch_end())
        if not is_at_end or self._step <= self._first_step:
            return False
        has_scheduler = any(map(is_scheduler, self._registry.objects.values()))
        return self._last.has_schedule_changed() or (has_ended and not has_scheduler)

    # The directory

    def _lock_directory(self) -> DirectoryLock:
        lock = DirectoryLock(self._directory)
        # Another job may be between two rounds, with its newest state only in memory.
        if lock.earlier.get("memory") and lock.earlier.get("job") != current_job()[0]:
            with contextlib.suppress(OSError):
                write_out_all(Path(lock.earlier["memory"]))
        return lock

    def _release(self) -> None:
        if self._lock:
            self._lock.release()

    def _reclaim_directory(self) -> None:
        """Takes the directory back from a later State of this process that has only read it."""
        later, rounds = _open.get(self._directory), Rounds(self._directory)
        is_used = later is not None and later is not self and later._step > later._first_step
        is_used |= any(
            each.save_id.round > self._saver.round and each.save_id.step > self._step
            for each in disk.contents(self._directory)[0]
        )
        if self._peers.all_max([is_used])[0]:
            raise RuntimeError(
                f"a later State of this script has trained in {self._directory}; "
                "give each State its own directory"
            )
        if later:
            later._is_replaced = True
        self._lock = self._peers.run_on_rank0(lambda: DirectoryLock(self._directory))
        round_ = rounds.take_over([self._saver.round], self._step, record=self._peers.rank == 0)
        self._saver.round = self._peers.all_gather(round_)[0]
        _open[self._directory], self._is_replaced = self, False

    def _refuse_if_repeated(self, steps_left: int) -> None:
        is_idle = steps_left <= 0 and self._step <= self._first_step
        if is_idle and self._restored and self._restored.if_finished:
            raise self._restored.if_finished

    # Resuming

    def _restore(self, search: Search, description: dict[str, Any]) -> None:
        assert search.save_id
        saver, step = self._saver, search.save_id.step
        self._restored = restore(search, self._registry, saver, description, accept=self._accepts)
        self._step, self._metrics = step, self._restored.metrics
        if self._restored.random:
            rng.restore(self._restored.random)
        saver.written = step if search.source == "disk" else -1
        if search.source != "disk" and self._peers.rank == 0:  # others may not see its directory
            self._schedule.count_from(search.checkpoint_age())
        where = _SOURCE_NAMES.get(search.source) or disk.path_of(self._directory, search.save_id)
        self._peers.log_on_rank0(f"resumed at step {step} from {where}")
        # This is a barrier too: no rank may free or overwrite what another is still reading.
        plan = self._restored.replay or {"step": -1, "needed": False}
        *starts, is_needed = self._peers.all_max([plan["step"], -plan["step"], plan["needed"]])
        if sum(starts) or not is_needed:  # the ranks can repeat only the same steps
            self._restored = self._restored._replace(replay=None)

    def _begin_replay(self, restored: Restored) -> None:
        if (first := self._resumption.begin_replay(restored, self._capture)) is not None:
            self._peers.log_on_rank0(
                f"repeating the loop from step {first} to restore its position; "
                f"training then continues with the saved state of step {self._step}"
            )
            self._step = first

    # What the Sampler tells

    def _before_batch(self, is_exhausted: bool) -> None:
        if self._recovery:
            self._recovery.before_batch(is_exhausted=is_exhausted)

    def _epochs_begin(self, sampler: Sampler) -> None:
        if not self._has_total:
            self._refuse_if_repeated(sampler._steps_left())
            self._total = self._step + sampler._steps_left()

    def _epoch_resumes(self, sampler: Sampler, frame: FrameType | None) -> None:
        self._step = self._resumption.resume_epoch(sampler, frame, self._step, self._capture)

    def _batches_resume(self) -> None:
        self._resumption.resume_batches()

    def _epoch_ends(self) -> None:
        self._planner.note_epoch_end()
        if self._postponed:
            self._metrics = {}
            self._sync_and_act(must_wait=self._last.is_accumulating)

    def _epochs_end(self) -> None:
        self._planner.note_epoch_end()
        self._step = self._resumption.abandon_replay(self._step)
        if not self._has_total:
            self._metrics = {}
            # The batches that were left over may have had an optimizer's step and no commit.
            if self._peers.all_max([self._last.have_weights_changed()])[0]:
                self._saver.await_checkpoint()
                self._saver.written = -1
            self._expect(0)
        elif self._ending:
            self._ending.save_if_changed()


def _check_arguments(directory: Any, total: Any, keep: Any, experiment: Any) -> None:
    if not isinstance(keep, int) or keep < 1:
        raise ValueError(f"keep must be at least 1, not {keep!r}")
    if total is not None and not (isinstance(total, numbers.Integral) and int(total) >= 0):
        raise ValueError(f"total must be a whole number of steps, not {total!r}")
    if "://" in os.fspath(directory):
        raise ValueError(f"{directory} is not a directory; mount the storage and give its path")
    if experiment is not None and not isinstance(experiment, Mapping):
        raise TypeError(f"experiment must be a dict of settings, not {experiment!r}")


def _at_exit() -> None:
    for state in [each for each in _open.values() if each._pid == os.getpid()]:
        if not sigterm.has_crashed():
            state._save_on_exit()
        elif state._survivor:
            state._survivor.faults.on_exception(sys.last_value)
    if not sigterm.has_crashed():
        early_exit.fail_if_unwritten()


atexit.register(_at_exit)
