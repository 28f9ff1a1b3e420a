"""Connects the Hugging Face Trainer's steps to a `FaultSaver`."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import distributed
from transformers.trainer_utils import has_length

from ..patching import Method, Patches, overridden
from ..saving.at_fault import FaultSaver
from .checkpoints import write_extra


def watch(trainer: Any, faults: FaultSaver, patches: Patches) -> None:
    """Tells `faults` of backward passes and exceptions, for which a callback has no hook."""

    def backward(original: Method, *arguments: Any, **named: Any) -> Any:
        if trainer.accelerator.sync_gradients:
            faults.before_backward()
        return original(*arguments, **named)

    def guarded(original: Method, *arguments: Any, **named: Any) -> Any:
        try:
            return original(*arguments, **named)
        except BaseException as error:
            faults.on_exception(error)
            raise

    patches.add(trainer.accelerator, "backward", backward)
    parts = ["get_batch_samples", "training_step", "_maybe_log_save_evaluate"]  # of older versions
    for name in ["_run_epoch"] if hasattr(trainer, "_run_epoch") else parts:
        patches.add(trainer, name, guarded)


def changing_parts(trainer: Any) -> Iterable[Any]:
    """Returns the dicts that a step may change before its update."""
    exported = (each for each in trainer.callback_handler.callbacks if hasattr(each, "from_state"))
    return map(vars, (trainer.state, trainer.control, trainer.lr_scheduler, *exported))


def write_alone(trainer: Any, drafts: Path) -> Path:
    """Has this rank write what rank 0 would, with no collective. Returns the checkpoint's path."""
    view = copy.copy(trainer)
    view.args, view.state = copy.copy(trainer.args), copy.deepcopy(trainer.state)
    view.args.distributed_state = None
    with overridden(distributed, get_rank=lambda *_, **__: 0):  # which `save_pretrained` asks
        return write_extra(view, drafts)


def has_long_end(trainer: Any, step: int) -> bool:
    """Returns whether an evaluation or one of the script's checkpoints will follow this step."""
    args, state, loader = trainer.args, trainer.state, trainer.callback_handler.train_dataloader
    batches = len(loader) if has_length(loader) else 0
    per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
    periods = [
        per_epoch if strategy == "epoch" else steps if strategy == "steps" else 0
        for strategy, steps in [
            (args.eval_strategy, state.eval_steps),
            (args.save_strategy, state.save_steps),
        ]
    ]
    return any(period and not step % period for period in (*periods, state.max_steps))
