"""Saves and resumes one call of Lightning's `Trainer.fit`.

It saves only where nothing is pending: after a batch with all of its hooks and its validation, or
between two epochs. Callbacks have no hook at either place, so this module patches the loops.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from .. import sigterm
from ..objects import rng
from ..objects.attributes import Attributes, encode
from ..patching import Method, Patches
from ..saving.at_fault import FaultSaver
from ..state import State
from ..storage.rounds import current_job
from . import at_fault
from .checkpoint import Checkpoint, Metrics
from .data import DataPosition
from .experiment import Experiment


class Fit:
    def __init__(
        self, trainer: Any, callback: object, experiment: Experiment, keep_batch: bool
    ) -> None:
        self._trainer, self._callback, self.experiment = trainer, callback, experiment
        self._checkpoint = Checkpoint(trainer)
        self._position = DataPosition(trainer, keep_batch, experiment.accepts_changes)
        self._metrics = Metrics(trainer)
        self._state: State
        self._attributes = Attributes(trainer.lightning_module, ())  # until the loop starts
        self._saved: dict[str, Any] = {}  # of this rank, until it is restored
        self._random: dict[str, Any] = {}
        self._is_within_epoch = False  # where it resumes
        self._seen = 0
        loop = trainer.fit_loop
        self.faults = FaultSaver(self._scan, self._capture_own_part, self._write_after_fault)
        self._counters = list(at_fault.counters(loop))
        self.patches = Patches()
        self.patches.callback(self.faults.close)
        self.patches.callback(self._position.close)
        for owner, name, handler in [
            (trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._open),
            (trainer._data_connector, "_prepare_dataloader", self._prepare_loader),
            (loop, "setup_data", self._position.set_up),
            (loop, "run", self._run),
            (loop, "on_advance_start", self._before_epoch),
            (loop.epoch_loop, "on_run_start", self._start_epoch),
            (loop.epoch_loop, "on_advance_end", self._after_batch),
            (loop, "on_run_end", self._finish),
        ]:
            self.patches.add(owner, name, partial(self._if_attached, handler))

    def state_dict(self) -> dict[str, Any]:
        """Returns what differs by rank, or is missing from Lightning's checkpoint."""
        if self._trainer.fit_loop._data_fetcher is None:
            return {}
        self._scan()
        state = self._capture()
        return {**state, "attributes": encode(state["attributes"])}

    def _capture(self) -> dict[str, Any]:
        return {
            "position": self._position.capture(),
            "metrics": self._metrics.capture(),
            "attributes": self._attributes.capture(),
            "stopped": _why_stopped(self._trainer),
            "experiment": self.experiment.later_settings,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def _if_attached(self, handler: Method, original: Method, *arguments: Any, **named: Any) -> Any:
        # The finders of a learning rate and a batch size run the loop without the callbacks.
        if self._callback in self._trainer.callbacks:
            return handler(original, *arguments, **named)
        return original(*arguments, **named)

    def _open(self, restore: Method, *arguments: Any, **named: Any) -> None:
        restore(*arguments, **named)  # from `ckpt_path`
        self._state = self.experiment.open(trainer=self._checkpoint, loop=self)
        if loaded := self._checkpoint.loaded:
            self._random = rng.capture()
            self._position.expect(self._saved.get("position", {}), loaded["world_size"])

    def _prepare_loader(self, prepare: Method, *arguments: Any, **named: Any) -> Any:
        loader = prepare(*arguments, **named)
        if (named.get("mode") or arguments[-1]) == "train":
            self._position.add_training(loader)
        else:
            self._position.add_validation(loader)
        return loader

    def _run(self, run: Method) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        # In place of Lightning's handler, which starts a collective in the middle of a step.
        sigterm.install_handler()
        if self._checkpoint.loaded:
            self._checkpoint.restore_counters()
            stopped = self._saved.get("stopped")
            trainer.should_stop = bool(stopped) and stopped in ("early", current_job()[0])
            epochs = loop.epoch_progress.current
            self._is_within_epoch = epochs.started > epochs.processed
        loop.setup_data()
        self.experiment.check_later_settings(self._position, self._saved.get("experiment"))
        self._seen = trainer.global_step
        self._attributes = Attributes(trainer.lightning_module, trainer.callbacks)
        if self._checkpoint.loaded and loop.skip:
            self._checkpoint.keep_end()
            self._restore_rest()
            self._save_last()
        else:
            self._checkpoint.undo_end()
            state = self._state
            self.faults.start(state._directory, state._peers, trainer.model, trainer.optimizers)
            try:
                run()
            except BaseException as error:  # before the script's hooks can change anything
                self.faults.on_exception(error)
                raise

    def _before_epoch(self, start: Method) -> None:
        trainer, position = self._trainer, self._position
        if self._is_within_epoch:
            for counts in vars(trainer.fit_loop.epoch_progress).values():
                counts.ready = counts.started = counts.processed
            position.rewind_epoch()
        elif self._checkpoint.loaded:
            position.rewind_epoch()
            position.resume_between_epochs()
            self._restore_rest()
        else:
            self._metrics.end_epoch()
        position.note_epoch()
        self._note_step()
        self.faults.forget_step()
        start()
        for sampler in position.samplers():
            sampler.set_epoch(trainer.current_epoch)

    def _start_epoch(self, start: Method, fetcher: Any) -> None:
        if self._is_within_epoch:
            self._checkpoint.restore_counters()
            self._position.resume_within_epoch()
            self._restore_rest()
        else:
            self._position.start_epoch(lambda: start(fetcher))
            self._note_for_fault()
        self._state._total = _total(self._trainer)

    def _restore_rest(self) -> None:
        is_resized = self._checkpoint.loaded["world_size"] != self._trainer.world_size
        self._checkpoint.undo_hooks()
        self._state._last.restore_gradients()  # Lightning has cleared them
        self.experiment.apply_accepted_changes()
        if "metrics" in self._saved:
            self._metrics.restore(self._saved["metrics"])
        device = self._trainer.strategy.root_device
        # After a resize these are rank 0's, and a hook may have stored this rank's number or share.
        attributes = self._saved.get("attributes", b"")
        self._attributes.restore(attributes, device, keep_changed=is_resized)
        rng.restore(self._random)
        self._saved, self._is_within_epoch = {}, False

    def _after_batch(self, validate: Method, fetcher: Any) -> None:
        self._metrics.merge()
        validate(fetcher)
        for sampler in self._position.samplers():
            sampler._advance()
        # After an epoch's last batch, its hooks may need what the module has kept of each batch.
        if not self._trainer.fit_loop.epoch_loop.done:
            self._note_step(is_within_epoch=True)

    def _note_step(self, *, is_within_epoch: bool = False) -> None:
        step, state = self._trainer.global_step, self._state
        if step != self._seen:  # or gradients are being accumulated
            self._seen = step
            if state._total is not None and step >= state._total:
                state._total = None  # it was an estimate, and only `_finish` ends the run
            self._note_gradients()
            self._note_for_fault()
            if is_within_epoch and at_fault.has_long_end(self._trainer):
                state._schedule.request_save()
            with self.faults.regular_save():
                state._advance_to(step, self._trainer._logger_connector._callback_metrics)

    def _note_for_fault(self) -> None:
        trainer = self._trainer
        schedulers = [vars(each.scheduler) for each in trainer.lr_scheduler_configs]
        changing = [*self._counters, *schedulers, vars(trainer.fit_loop.epoch_loop)]
        self.faults.note_step(trainer.global_step, changing)
        if not trainer.lightning_module.automatic_optimization and self._state._last.gradients:
            self.faults.forget_step()  # the next step changes the gradients

    def _scan(self) -> object:
        return self._position.scan(), self._attributes.scan(), self._metrics.scan()

    def _capture_own_part(self) -> dict[str, Any]:
        return at_fault.capture(self._trainer, self._capture())

    def _write_after_fault(self, step: int, parts: list[Any]) -> Any:
        return at_fault.write(self._state._saver, step, self._checkpoint.state_dict(), parts)

    def _note_gradients(self) -> None:
        """Keeps all gradients under manual optimization, where one optimizer may accumulate."""
        if not self._trainer.lightning_module.automatic_optimization:
            self._state._last.note_all_gradients()

    def _finish(self, end: Method) -> None:
        """Saves after the last hooks, because Lightning calls no hook for a finished fit."""
        self.faults.close()
        self._metrics.end_epoch()
        self._checkpoint.around_end(end)
        self._save_last()

    def _save_last(self) -> None:
        self._position.note_epoch()
        self._note_gradients()
        self._state._step = self._trainer.global_step
        self._state._expect(0)


def _why_stopped(trainer: Any) -> str:
    """Returns "early" for a permanent stop, or the job's id for a stop in this job only."""
    if not trainer.should_stop:
        return ""
    stoppers = trainer.early_stopping_callbacks
    has_ended = any(each.stopped_epoch or each.wait_count >= each.patience for each in stoppers)
    return "early" if has_ended else current_job()[0]


def _total(trainer: Any) -> int | None:
    """Estimates the last step from the current one. Earlier epochs may have had other lengths."""
    limits = [trainer.max_steps] if trainer.max_steps > 0 else []
    batches, together = trainer.num_training_batches, trainer.accumulate_grad_batches
    if (
        trainer.max_epochs > 0
        and batches < math.inf
        and trainer.lightning_module.automatic_optimization
    ):
        done = trainer.fit_loop.epoch_loop.batch_progress.current.processed // together
        steps = math.ceil(batches / together) * (trainer.max_epochs - trainer.current_epoch)
        limits.append(trainer.global_step + steps - done)
    return min(limits, default=None)
