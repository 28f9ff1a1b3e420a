"""Adds the callback to one call of an unchanged script's `Trainer.train`."""

from __future__ import annotations

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from .. import keep_state
from ..patching import overridden
from . import HuggingFaceCallback, settings


def run(call: partial[Any], training: keep_state.Training) -> Any:
    trainer, given = call.args[0], inspect.signature(call.func).bind(*call.args, **call.keywords)
    args, callbacks = trainer.args, trainer.callback_handler.callbacks
    if any(isinstance(each, HuggingFaceCallback) for each in callbacks):
        keep_state.decline("the script has its own HuggingFaceCallback")
        return call()
    if given.arguments.get("trial") is not None:
        keep_state.decline("it runs a hyperparameter search")
        return call()
    if not keep_state.has_all_ranks(args.world_size):
        return call()

    if (start := given.arguments.get("resume_from_checkpoint")) is True:
        start = Path(args.output_dir).is_dir() and get_last_checkpoint(args.output_dir)
    described = {"args": settings.of_arguments(args), "output": args.output_dir}
    described |= {"class": type(trainer).__name__, **settings.of_trainer(trainer)}
    directory = training.open(described, start or None)
    # The callback changes these after a resize or a restart.
    with overridden(args, **settings.of_arguments(args, (*settings.BATCH, "eval_on_start"))):
        before, callback = args.train_batch_size, _AddedCallback(args, directory)
        if args.train_batch_size != before:
            trainer._train_batch_size = args.train_batch_size
        if callback.checkpoint:
            given.arguments["resume_from_checkpoint"] = callback.checkpoint
        callbacks.append(callback)
        try:
            return call.func(*given.args, **given.kwargs)
        finally:
            trainer.remove_callback(callback)
            callback.release()
            if args.train_batch_size != before:
                trainer._train_batch_size = before


class _AddedCallback(HuggingFaceCallback):
    def __init__(self, args: Any, directory: Path) -> None:
        self._separate_directory = directory
        super().__init__(args)

    def release(self) -> None:
        self._faults.close()
        self._patches.close()
        if self._lock:
            self._lock.release()
