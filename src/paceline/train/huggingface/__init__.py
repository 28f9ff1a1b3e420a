"""Resumes the Hugging Face Trainer, which still writes and reads its own kind of checkpoint."""

from __future__ import annotations

import inspect
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import has_length

from .. import sigterm, supervisor_client
from ..objects import finite
from ..patching import Method, Patches, overridden
from ..peers import Peers
from ..progress import Progress
from ..resume import experiment
from ..saving.at_fault import FaultSaver
from ..saving.schedule import SaveSchedule
from ..storage.rounds import current_job
from . import at_fault, checkpoints, settings
from .checkpoints import Checkpoint, CheckpointStore, private_directory, publish
from .data import DataPosition


class HuggingFaceCallback(TrainerCallback):  # type: ignore[misc]
    """Saves on a planned stop and in between, finds where to resume, and reports progress.

    Create it before the Trainer: after a change of size it adjusts `args` to keep the global batch.
    With `keep_batch`, it refuses a size at which it cannot. `every` is the seconds between
    checkpoints, which by default follows their cost. `accept_changes` is as for `State`.

    `checkpoint` is the newest intact checkpoint, for `trainer.train(resume_from_checkpoint=…)`.
    """

    _separate_directory: Path | None = None  # with which `output_dir` is left to the script

    def __init__(
        self,
        args: Any,
        /,
        *,
        every: float | None = None,
        keep_batch: bool = True,
        accept_changes: bool = False,
    ) -> None:
        if args.save_only_model and not self._separate_directory:
            raise ValueError("training cannot resume with save_only_model; turn that off")
        self._batch = settings.global_batch(args)
        self._peers = peers = Peers()  # after `world_size`, which makes the process group
        self._schedule = SaveSchedule(peers, every, snapshots=False)
        self._directory = self._separate_directory or Path(args.output_dir)
        self._accept = accept_changes
        self._descriptions = {"args": self._describe(settings.of_arguments(args))}
        self._patches = Patches()
        self._metrics: dict[str, Any] = {}
        self._faults = FaultSaver(
            lambda: self._position.scan(), lambda: self._position.capture(), self._write_after_fault
        )
        self._lock = peers.run_on_rank0(lambda: checkpoints.lock(self._directory))
        self._store = CheckpointStore(self._directory)
        found = peers.run_on_rank0(self._store.newest)
        self._found: Checkpoint | None = peers.all_gather(found)[0]
        self.checkpoint = str(self._found.path) if self._found else None
        self._is_finished = self._is_epoch_over = self._has_diverged = False
        self._saved_step = -1  # of the checkpoint that has all that has happened
        self._saved_stop = ""  # what that checkpoint says of a stop
        self._changed = self._check_arguments(args, keep_batch)
        supervisor_client.declare_resumable()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if state.is_hyper_param_search:
            raise RuntimeError("HuggingFaceCallback does not support a hyperparameter search")
        if self.checkpoint and not state.global_step and not self._separate_directory:
            raise RuntimeError(
                f"training would start from step 0, although {self.checkpoint} exists; "
                "call trainer.train(resume_from_checkpoint=callback.checkpoint)"
            )
        peers, found = self._peers, self._found
        self._trainer = trainer = _calling_trainer(self)
        self._descriptions["trainer"] = self._describe(settings.of_trainer(trainer))
        self._patches.close()
        self._position = DataPosition(trainer, peers, self._patches)
        self._finite_check = finite.FiniteCheck(trainer.model.named_parameters())
        self._is_finished, self._saved_step = state.global_step >= state.max_steps, -1
        if found and found.step != state.global_step:  # the script has named another
            found = None
        saved = found.manifest.get("experiment", {}).get("trainer") if found else None
        now = self._descriptions["trainer"]
        checked = experiment.check(saved, now, self._directory, "trainer", self._accept)
        if found:
            self._resume(found, args, state)
        if self._is_finished and checked.if_finished:
            raise checked.if_finished
        if peers.rank == 0:
            self._store.take_over(state.global_step)
        self._store.round = peers.all_gather(self._store.round)[0]
        # No hook of a callback comes after the evaluation and the save that follow a step.
        self._patches.add(trainer, "_maybe_log_save_evaluate", self._after_step)
        if not self._separate_directory:
            self._patches.add(trainer, "_save_checkpoint", self._save_as_asked)
        self._patches.add(trainer, "get_batch_samples", self._next_batches)
        if state.global_step < state.max_steps and (state.epoch or 0) > 1 and _is_stream(trainer):
            self._patches.add(trainer, "_run_epoch", self._resume_stream)
        self._progress = Progress(state.global_step, parts["model"].parameters())
        sigterm.install_handler()
        if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
            private, wrapper = private_directory(self._directory), trainer.model_wrapped
            self._faults.start(private, peers, wrapper, [trainer.optimizer])
            at_fault.watch(trainer, self._faults, self._patches)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._faults.before_update()

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._metrics.update(parts.get("logs") or {})

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_over = False
        self._position.begin_epoch()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_epoch_over = True
        self._faults.forget_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_finished:  # for the script's next training
            self._position.restore_generators()
        self._faults.close()
        self._patches.close()
        sigterm.restore_handler()
        if self._peers.all_max([sigterm.is_received()])[0]:
            sigterm.exit_stopped()

    def _describe(self, given: dict[str, Any]) -> Any:
        """Returns rank 0's description, because each rank may have its own seed."""
        return self._peers.all_gather(experiment.describe(given, self._peers.size))[0]

    def _check_arguments(self, args: Any, keep_batch: bool) -> list[str]:
        """Returns the arguments whose change the user has accepted."""
        now, manifest = self._descriptions["args"], self._found.manifest if self._found else {}
        saved = manifest.get("experiment", {}).get("args")
        if self._found and not saved:
            saved = settings.without_manifest(self._found.path, now)
        changed = experiment.check(saved, now, self._directory, "args", self._accept).changed
        batch = manifest.get("batch", self._batch)
        if batch != self._batch and not set(changed) & set(settings.BATCH):
            self._peers.log_on_rank0(settings.keep_batch(args, batch, exactly=keep_batch))
            self._batch = batch
        return changed

    def _resume(self, found: Checkpoint, args: Any, state: Any) -> None:
        trainer = self._trainer
        stopped = found.manifest.get("stopped")
        self._is_finished |= bool(stopped) and stopped in ("early", current_job()[0])
        for callback in trainer.callback_handler.callbacks:  # such as the patience that is left
            kept = state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(kept, dict):
                vars(callback).update(kept.get("attributes", {}))
        is_within_epoch = bool(state.epoch % 1) and not args.ignore_data_skip
        self._position.load(found.path, is_within_epoch=is_within_epoch, accept=self._accept)
        if "learning_rate" in self._changed:
            _rescale_rates(trainer, args.learning_rate)
        args.eval_on_start, self._saved_step = False, found.step
        self._peers.log_on_rank0(f"resumed at step {found.step} from {found.path}")

    def _resume_stream(self, run: Method, **named: Any) -> None:
        """Resumes a stream in its saved pass. The Trainer would assume the first pass."""
        epoch, share = divmod(self._trainer.state.epoch, 1)
        if named["epoch"] < epoch:
            return
        if named["epoch"] == epoch and not self._trainer.args.ignore_data_skip:
            done = round(share * named["steps_in_epoch"])
            named.update(epochs_trained=named["epoch"], steps_trained_in_current_epoch=done)
        run(**named)

    def _next_batches(self, take: Method, *arguments: Any, **named: Any) -> Any:
        if not self._is_finished:
            return take(*arguments, **named)
        self._trainer.control.should_training_stop = True  # it would look only after a step
        return [], None

    def _after_step(self, act: Method, *arguments: Any, **named: Any) -> None:
        """Stops or saves if that is due. The Trainer calls it after each step and each epoch."""
        trainer = self._trainer
        step, total = trainer.state.global_step, trainer.state.max_steps
        if self._is_finished:
            return
        is_outdated = self._saved_step == step and trainer.control.should_evaluate
        self._saved_step = -1 if is_outdated else self._saved_step
        control = trainer.control
        if control.should_log and not (control.should_evaluate or control.should_save):
            self._note_for_fault()  # logging is the first collective after the update
        act(*arguments, **named)
        is_last = self._is_last()
        self._progress.note(step, total, self._metrics, now=is_last)
        self._metrics = {}
        self._note_for_fault()
        with self._faults.regular_save():
            if self._is_epoch_over and is_last:
                self._save_extra(is_last=True)
            elif self._can_resume_here():
                self._save_or_stop_if_due(is_outdated)

    def _is_last(self) -> bool:
        state, control = self._trainer.state, self._trainer.control
        return bool(control.should_training_stop or state.global_step >= state.max_steps)

    def _can_resume_here(self) -> bool:
        trainer = self._trainer
        if self._is_epoch_over:
            return not (self._is_last() or _is_stream(trainer))
        # A run that resumed from an epoch's last step would skip the evaluation at its end.
        is_closing = self._is_last() or trainer.control.should_epoch_stop
        return not is_closing and bool(trainer.state.epoch % 1)

    def _note_for_fault(self) -> None:
        if self._can_resume_here():
            trainer = self._trainer
            self._faults.note_step(trainer.state.global_step, at_fault.changing_parts(trainer))

    def _save_or_stop_if_due(self, is_outdated: bool) -> None:
        step, total = self._trainer.state.global_step, self._trainer.state.max_steps
        if at_fault.has_long_end(self._trainer, step + 1):
            self._schedule.request_save()
        decision = self._schedule.sync() if self._schedule.is_due() else None
        if is_outdated or (decision and (decision.stop or decision.checkpoint)):
            self._save_extra()
        if decision and decision.stop:
            self._progress.note(step, total, {}, now=True)
            if self._saved_step == step:
                where = self.checkpoint
                self._peers.log_on_rank0(f"stopping as asked; step {step} is saved in {where}")
            sigterm.exit_stopped()

    def _write_after_fault(self, step: int, parts: list[Any]) -> Path | None:
        is_finite = not self._finite_check.check(self._trainer.model.named_parameters()).unhealthy
        if self._saved_step == step or not is_finite or self._store.is_superseded():
            return None
        drafts = private_directory(self._directory) / "drafts" / f"round-{self._store.round}"
        draft = at_fault.write_alone(self._trainer, drafts)
        self._store.check_complete(draft)
        for rank, part in enumerate(parts):
            self._position.write(draft, rank, part)
        self._write_manifest(draft, finite=True, extra=True)
        path = publish(draft, self._directory)
        self._store.prune(self._trainer.state.best_model_checkpoint)
        return path

    def _save_as_asked(self, save: Method, *arguments: Any, **named: Any) -> None:
        args, began, is_finite = self._trainer.args, time.monotonic(), self._is_finite()
        self._check_turn()
        with overridden(args, **({} if is_finite else {"save_total_limit": None})):
            save(*arguments, **named)
        path = self._directory / f"checkpoint-{self._trainer.state.global_step}"
        self._position.save(path)
        self._peers.barrier()

        def finish() -> None:
            if self._peers.rank == 0:
                self._write_manifest(path, finite=is_finite, extra=False)

        self._run_on_all(finish, f"cannot finish {path}")
        self._note_saved(path if is_finite else None, began)

    def _save_extra(self, *, is_last: bool = False) -> None:
        trainer, began = self._trainer, time.monotonic()
        step, drafts = trainer.state.global_step, private_directory(self._directory) / "drafts"
        if self._saved_step == step and self._saved_stop == self._why_stopped():
            return
        if not self._is_finite():
            self._schedule.saved(0, to_disk=True)
            return
        self._check_turn()
        draft, path = drafts / f"checkpoint-{step}", self._directory / f"_checkpoint-{step}"
        # A separate directory is shared, whatever the script says of its own directory.
        on_each = trainer.args.save_on_each_node and not self._separate_directory
        writes_here = trainer.args.should_save if on_each else self._peers.rank == 0

        def write() -> None:
            with overridden(trainer.args, save_on_each_node=on_each):
                self._position.save(checkpoints.write_extra(trainer, drafts))

        def finish() -> None:
            if self._peers.rank == 0:
                self._write_manifest(draft, finite=True, extra=True)
            if writes_here:
                publish(draft, self._directory)

        failure = f"cannot write {path}"
        is_written = all(self._run_on_all(work, failure, is_last) for work in (write, finish))
        if writes_here:
            shutil.rmtree(drafts, ignore_errors=True)
        self._note_saved(path if is_written else None, began)

    def _write_manifest(self, path: Path, **metadata: bool) -> None:
        more = {"batch": self._batch, "stopped": self._why_stopped()}
        self._store.write_manifest(path, {**metadata, **more, "experiment": self._descriptions})

    def _note_saved(self, path: Path | None, began: float) -> None:
        state = self._trainer.state
        if self._peers.rank == 0:
            self._store.prune(state.best_model_checkpoint)
        if path:
            self.checkpoint, self._saved_step = str(path), state.global_step
            self._saved_stop = self._why_stopped()
        self._peers.barrier()  # or an exit would cut rank 0 short
        self._schedule.saved(time.monotonic() - began, to_disk=True)

    def _why_stopped(self) -> str:
        """Returns "early" for a permanent stop, or the job's id for a stop in this job only."""
        trainer = self._trainer
        if not trainer.control.should_training_stop:
            return ""
        for each in trainer.callback_handler.callbacks:
            waited = getattr(each, "early_stopping_patience_counter", -1)
            if waited >= getattr(each, "early_stopping_patience", 0):
                return "early"
        return current_job()[0] if trainer.state.global_step < trainer.state.max_steps else ""

    def _is_finite(self) -> bool:
        step = self._trainer.state.global_step
        mine = self._finite_check.check(self._trainer.model.named_parameters()).unhealthy
        unhealthy = [name for each in self._peers.all_gather(mine[:1]) for name in each]
        if unhealthy and not self._has_diverged:
            self._has_diverged = True
            supervisor_client.tell("progress", not_finite={"step": step, "what": unhealthy[0]})
            self._peers.log_on_rank0(
                f"{unhealthy[0]} is not finite at step {step}; the last finite checkpoint is kept"
            )
        return not unhealthy

    def _check_turn(self) -> None:
        if self._peers.all_max([self._peers.rank == 0 and self._store.is_superseded()])[0]:
            raise RuntimeError(f"another run has taken over {self._directory}")

    def _run_on_all(self, work: Callable[[], None], failure: str, is_fatal: bool = False) -> bool:
        """Runs `work`, and returns whether it succeeded on every rank."""
        problem = ""
        try:
            work()
        except Exception as error:  # each file format has its own error for a full disk
            problem = str(error) or type(error).__name__
        if not (problem := max(self._peers.all_gather(problem))):
            return True
        if is_fatal:
            raise RuntimeError(f"{failure}, so the finished training is not saved: {problem}")
        self._peers.log_on_rank0(f"{failure}: {problem}; earlier checkpoints are kept")
        return False


def _is_stream(trainer: Any) -> bool:
    """Returns whether the data has no length. The end of its pass is then known only afterwards."""
    return not has_length(trainer.callback_handler.train_dataloader)


def _calling_trainer(callback: object) -> Any:
    """Finds the Trainer on the call stack, because a callback is not given the Trainer."""
    frame = inspect.currentframe()
    while frame:
        handler = getattr(frame.f_locals.get("self"), "callback_handler", None)
        if callback in getattr(handler, "callbacks", ()):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise RuntimeError("HuggingFaceCallback must be one of a Trainer's callbacks")


def _rescale_rates(trainer: Any, wanted: float) -> None:
    """Applies an accepted new learning rate, which the checkpoint has overwritten."""
    groups = trainer.optimizer.param_groups
    if earlier := groups[0].get("initial_lr"):
        for group in groups:
            group["lr"] *= wanted / earlier
            group["initial_lr"] *= wanted / earlier
        trainer.lr_scheduler.base_lrs = [group["initial_lr"] for group in groups]
