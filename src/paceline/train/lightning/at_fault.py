"""Saves the last finished step of a Lightning fit after a fault, in the format of a `State`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..objects import rng
from ..objects.attributes import encode
from ..saving.at_fault import STATISTICS
from ..saving.early_exit import save_for_all
from ..saving.saver import Content, Saver


def capture(trainer: Any, loop: dict[str, Any]) -> dict[str, Any]:
    """Returns what differs by rank. `loop` is the state of the `Fit`."""
    callbacks = {
        each.state_key: state for each in trainer.callbacks if (state := each.state_dict())
    }
    entries = {"callbacks": callbacks}  # of Lightning's checkpoint
    if trainer.datamodule is not None and (state := trainer.datamodule.state_dict()):
        entries[type(trainer.datamodule).__qualname__] = state
    statistics = loop["position"].pop("seconds"), loop["metrics"].pop("latest")
    return {"loop": loop, "random": rng.capture(), "entries": entries, STATISTICS: statistics}


def write(saver: Saver, step: int, checkpoint: dict[str, Any], parts: list[Any]) -> Path | None:
    """Writes Lightning's `checkpoint` with the `parts` that the ranks have captured."""
    records = []
    for part in parts:
        loop, entries = part["loop"], part["entries"]
        loop["position"]["seconds"], loop["metrics"]["latest"] = part[STATISTICS]
        loop["attributes"] = encode(loop["attributes"])
        entries["callbacks"] = {**checkpoint["callbacks"], **entries["callbacks"]}
        own = [(("loop",), loop), *((("trainer", key), each) for key, each in entries.items())]
        records.append({"random": part["random"], "states": {}, "metrics": {}, "own": own})
    states = {"trainer": {**checkpoint, **parts[0]["entries"]}, "loop": parts[0]["loop"]}
    return save_for_all(saver, Content(step, states, records[0]), records, kept=False)


def counters(loop: Any) -> Iterator[dict[str, Any]]:
    """Yields the attributes of every counter of a loop and of its inner loops."""
    for value in vars(loop).values():
        is_counter = dataclasses.is_dataclass(value)
        if is_counter:
            yield vars(value)
        if is_counter or hasattr(value, "on_iteration_done"):
            yield from counters(value)


def has_long_end(trainer: Any) -> bool:
    """Returns whether a validation, a checkpoint or the epoch's end will follow the next step."""
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    then, step = done + trainer.accumulate_grad_batches, trainer.global_step + 1
    every = trainer.val_check_batch if trainer.enable_validation else None
    periods = (getattr(each, "_every_n_train_steps", 0) for each in trainer.checkpoint_callbacks)
    if trainer.check_val_every_n_epoch is None:  # the batches are counted across epochs
        counted = trainer.fit_loop.epoch_loop.batch_progress.total.ready
    else:
        counted = done
    return bool(
        then >= trainer.num_training_batches
        or (every and every < math.inf and counted % every + then - done >= every)
        or any(period > 0 and not step % period for period in (*periods, trainer.max_steps))
    )
