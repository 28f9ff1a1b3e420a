"""Identifies the experiment of a call of `Trainer.fit`, and chooses its directory."""

from __future__ import annotations

import numbers
import re
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..objects import by_rank, fingerprints
from ..resume import experiment
from ..state import State
from ..storage.rounds import current_job
from .data import DataPosition

_OF_TRAINER = ("accumulate_grad_batches", "gradient_clip_val", "limit_train_batches", "precision")

_fits: Counter[Path] = Counter()  # that this process has begun with each directory
_fitted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Experiment:
    def __init__(self, trainer: Any, directory: Path, key: str, options: dict[str, Any]) -> None:
        """`key` is the callback's in Lightning's checkpoints, and `options` are for the `State`."""
        self._trainer, self._root, self._key, self._options = trainer, directory, key, options
        self._subdirectory, self.accepts_changes = ".", options["accept_changes"]
        _fits[directory] += 1
        job, self._round = current_job()
        self._call = [job, _fits[directory], zlib.crc32(ascii(sys.argv).encode())]
        # Before a checkpoint changes the module.
        self._settings = {
            "module": type(trainer.lightning_module).__name__,
            "model": _own_settings(trainer.lightning_module),
            "datamodule": _own_settings(trainer.datamodule),
            "trainer": {name: getattr(trainer, name) for name in _OF_TRAINER},
        }
        self._optimizers: dict[str, Any] = {}
        self._accepted: dict[str, Any] = {}
        self._earlier: dict[str, Any] = {}
        self.later_settings: dict[str, Any] = {}  # those that exist only after the restore

    def mark(self) -> dict[str, Any]:
        """Returns what identifies this fit in the checkpoints that Lightning itself writes."""
        return {"call": self._call, "round": self._round, "directory": self._subdirectory}

    def open(self, **objects: Any) -> State:
        """Creates the State. Call it after Lightning has loaded any `ckpt_path`."""
        self._subdirectory = self._choose_subdirectory()
        return State(
            self._root / self._subdirectory,
            experiment=self._settings,
            rank0_on_resize=["loop"],
            **self._options,
            **objects,
        )

    def note_optimizers(self) -> None:
        """Records the optimizers' settings, before the optimizers are restored."""
        objects = self._optimization().items()
        self._optimizers = {name: experiment.object_settings(each) for name, each in objects}

    def check_later_settings(self, position: DataPosition, saved: dict[str, Any] | None) -> None:
        settings = {**self._settings, **self._optimizers}
        for at, (loader, batch) in enumerate(zip(position.loaders(), position.given_batches)):
            data = experiment.data_settings(getattr(loader, "dataset", None))
            settings[f"loader{at or ''}"] = {**data, **({"batch_size": batch} if batch else {})}
        self.later_settings = experiment.describe(settings, self._trainer.world_size)
        changed, if_finished = experiment.check(
            saved, self.later_settings, self._root / self._subdirectory, "fit", self.accepts_changes
        )
        if if_finished and self._trainer.fit_loop.skip:
            raise if_finished
        self._earlier = saved or {}
        self._accepted = {
            name: {key: value for key, value in given.items() if f"{name}.{key}" in changed}
            for name, given in self._optimizers.items()
        }

    def apply_accepted_changes(self) -> None:
        if any(self._accepted.values()):
            experiment.apply_changes(self._optimization(), self._earlier, self._accepted)

    def _optimization(self) -> dict[str, Any]:
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        kinds = {"optimizer": self._trainer.optimizers, "scheduler": schedulers}
        return {f"{k}{at or ''}": each for k, all_ in kinds.items() for at, each in enumerate(all_)}

    def _choose_subdirectory(self) -> str:
        """Gives a fit that starts from other weights its own directory."""
        trainer = self._trainer
        if not (loaded := trainer._checkpoint_connector._loaded_checkpoint):
            return f"from-step-{trainer.global_step}" if trainer.global_step else "."
        mark = loaded.get("callbacks", {}).get(self._key, {})
        if self._call[0] and mark.get("call") == self._call and mark["round"] < self._round:
            return str(mark["directory"])  # the script resumes by itself, as with ckpt_path="last"
        weights = list(by_rank.hashes_of({"": loaded["state_dict"]}).values())
        name = f"from-step-{loaded.get('global_step', 0)}-{zlib.crc32(repr(weights).encode()):08x}"
        return str(trainer.strategy.broadcast(name))


def _own_settings(owner: Any) -> dict[str, Any]:
    """Returns the `hparams` and the numeric attributes of a module or a data module."""
    if owner is None:
        return {}
    kept = {name: value for name, value in vars(owner).items() if isinstance(value, numbers.Real)}
    if _fitted.get(id(owner)) is owner:  # training has changed some, such as its best loss
        kept = {name: value for name, value in kept.items() if experiment.is_hyperparameter(name)}
    _fitted[id(owner)] = owner
    return _learning_settings({**kept, **owner.hparams})


def _learning_settings(given: Mapping[Any, Any]) -> dict[str, Any]:
    found = {}
    for key, value in given.items():
        name = str(key).lower()
        if name.startswith("_") or experiment.is_operational(name):
            continue
        if type(value).__name__ in ("Namespace", "SimpleNamespace"):
            value = vars(value)
        if isinstance(value, Mapping):
            found[key] = _learning_settings(value)
        # A text with a path or a time in it differs between two starts of one experiment.
        elif fingerprints.is_plain(value) and not (
            isinstance(value, str) and re.search(r"/|\d{4}|\d:\d", value)
        ):
            found[key] = value
    return found
