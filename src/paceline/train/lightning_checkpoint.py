"""What Lightning's own checkpoint would hold, as an object that a `State` can keep."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .holdings import Replicated

_BEFORE_END = "weights_before_end"


class Checkpoint(Replicated):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # Lightning's public way to save and load is only through a file.
        self._connector = trainer._checkpoint_connector
        self.loaded: dict[str, Any] = {}
        self._weights: dict[str, Any] = {}
        self._before_end: dict[str, Any] = {}
        # A logger gives these a new directory in each round, where they forget the best model.
        self._unplaced = [c for c in trainer.checkpoint_callbacks if not getattr(c, "dirpath", 1)]

    def parameters(self) -> Iterable[Any]:
        return list(self._trainer.lightning_module.parameters())

    def state_dict(self) -> dict[str, Any]:
        state = {**self._connector.dump_checkpoint(False), "world_size": self._trainer.world_size}
        state["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)  # kept for each rank
        return {**state, _BEFORE_END: self._before_end}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The Trainer goes on to restore its loops and optimizers from the same."""
        self.loaded = self._connector._loaded_checkpoint = state
        for callback in self._unplaced:
            saved = state.get("callbacks", {}).get(callback.state_key, {})
            if saved.get("dirpath"):
                callback.dirpath = saved["dirpath"]
        self._connector.restore_model()
        self._connector.restore_datamodule()
        self._connector.restore_callbacks()
        self._weights = self._copy_weights()

    def around_end(self, end: Callable[[], None]) -> None:
        """The last hooks may put averaged weights in place, from which no longer run goes on."""
        before = self._copy_weights()
        end()
        after = self._trainer.lightning_module.state_dict()
        self._before_end = {
            name: value
            for name, value in before.items()
            if torch.is_tensor(value) and name in after and not value.equal(after[name].cpu())
        }

    def keep_end(self) -> None:
        self._before_end = self.loaded.get(_BEFORE_END, {})

    def undo_end(self) -> None:
        self._weights.update(self.loaded.get(_BEFORE_END, {}))

    def restore_counters(self) -> None:
        """Without Lightning's marks of a restart, which make it skip hooks and validations."""
        fit_loop = self._trainer.fit_loop
        fit_loop.load_state_dict(copy.deepcopy(self.loaded["loops"]["fit_loop"]))
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop._restarting = loop._loaded_from_state_dict = False
            loop._resuming_from_checkpoint = False

    def undo_hooks(self) -> None:
        """Hooks that run a second time set up what is not saved, and must not change what is."""
        trainer, state = self._trainer, self.loaded
        trainer.lightning_module.load_state_dict(self._weights, strict=False)
        for callback in trainer.callbacks:
            if saved := state.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(saved))
        self._connector._loaded_checkpoint = state
        self._connector.restore_optimizers_and_schedulers()
        self._connector._loaded_checkpoint = {}

    def forget(self) -> None:
        self.loaded, self._weights = {}, {}

    def _copy_weights(self) -> dict[str, Any]:
        return {
            name: value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
            for name, value in self._trainer.lightning_module.state_dict().items()
        }
