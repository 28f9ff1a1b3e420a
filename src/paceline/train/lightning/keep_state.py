"""Adds the callback to one call of an unchanged script's `Trainer.fit`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from .. import keep_state
from ..resume import experiment
from ..storage.rounds import current_job
from . import LightningCallback
from .experiment import Experiment


def run(call: partial[Any], training: keep_state.Training) -> Any:
    trainer, callback = call.args[0], _AddedCallback(training)
    trainer.callbacks = [callback, *trainer.callbacks]
    try:
        return call()
    finally:
        trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


class _AddedCallback(LightningCallback):
    def __init__(self, training: keep_state.Training) -> None:
        super().__init__("")
        self._training = training

    def state_dict(self) -> dict[str, Any]:
        """Adds nothing to the script's own checkpoints."""
        return {}

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if sum(isinstance(each, LightningCallback) for each in trainer.callbacks) > 1:
            keep_state.decline("the script has its own LightningCallback")
        elif keep_state.has_all_ranks(trainer.world_size):
            super().setup(trainer, module, stage)
            for each in trainer.callbacks if current_job()[1] > 1 else ():
                if "SaveConfigCallback" in [kind.__name__ for kind in type(each).__mro__]:
                    each.overwrite = True  # or LightningCLI refuses the file of an earlier round

    def _experiment(self, trainer: Any) -> Experiment:
        return _AddedExperiment(trainer, self._training, self._options)


class _AddedExperiment(Experiment):
    def __init__(self, trainer: Any, training: keep_state.Training, options: Any) -> None:
        super().__init__(trainer, Path(), "", options)
        self._training = training
        outputs = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
        self._outputs = [trainer.default_root_dir, *outputs]  # before a logger numbers them

    def _choose_subdirectory(self) -> str:
        trainer = self._trainer
        data = getattr(trainer.fit_loop._data_source.instance, "dataset", None)
        more = {"outputs": self._outputs, "data": experiment.data_settings(data)}
        path = self._training.open({**self._settings, **more}, trainer.ckpt_path)
        self._root = path.parent
        return path.name
