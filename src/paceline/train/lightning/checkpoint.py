"""Presents Lightning's own checkpoint, and the metrics that it omits, as objects for a `State`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..objects.registry import WholeTrainer

_BEFORE_END = "weights_before_end"


class Checkpoint(WholeTrainer):
    """The contents of the checkpoint that Lightning would write."""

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
        """Restores the model. The Trainer later restores its loops and optimizers from `state`."""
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
        """Runs the last hooks, and keeps the weights that they replace, for a longer run."""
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
        """Restores the loop's counters without the restart flags, which make it skip hooks."""
        fit_loop = self._trainer.fit_loop
        fit_loop.load_state_dict(copy.deepcopy(self.loaded["loops"]["fit_loop"]))
        for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
            loop._restarting = loop._loaded_from_state_dict = False
            loop._resuming_from_checkpoint = False

    def undo_hooks(self) -> None:
        """Restores the saved state again after hooks that have run twice, and then frees it."""
        trainer, state = self._trainer, self.loaded
        trainer.lightning_module.load_state_dict(self._weights, strict=False)
        for callback in trainer.callbacks:
            if saved := state.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(saved))
        self._connector._loaded_checkpoint = state
        self._connector.restore_optimizers_and_schedulers()
        self._connector._loaded_checkpoint, self.loaded, self._weights = {}, {}, {}

    def _copy_weights(self) -> dict[str, Any]:
        return {
            name: value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
            for name, value in self._trainer.lightning_module.state_dict().items()
        }


class Metrics:
    """The logged metrics. Schedulers, early stopping and the choice of the best model use them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unmerged: dict[str, dict[str, Any]] = {}
        self._torchmetrics: dict[str, Any] = {}

    def scan(self) -> object:
        """Finds the torchmetrics that `capture` looks at."""
        modules = self._trainer.lightning_module.named_modules()
        self._torchmetrics = {
            name: each for name, each in modules if hasattr(each, "_update_count")
        }
        return list(self._torchmetrics)

    def capture(self) -> dict[str, Any]:
        sums = {
            key: {name: getattr(each, name) for name in each._defaults}
            for key, each in self._epoch_sums().items()
        }
        modules = {
            name: {field: getattr(each, field) for field in [*each._defaults, "_update_count"]}
            for name, each in self._torchmetrics.items()
        }
        latest = dict(self._trainer._logger_connector._callback_metrics)
        return {"sums": {**self._unmerged, **sums}, "modules": modules, "latest": latest}

    def restore(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        saved = trainer.strategy.batch_to_device(copy.deepcopy(saved))
        trainer._logger_connector._callback_metrics.update(saved["latest"])
        self.scan()
        for name, module in self._torchmetrics.items():
            for field, value in saved["modules"].get(name, {}).items():
                setattr(module, field, value)
        self._unmerged = saved["sums"]

    def merge(self) -> None:
        """Adds the saved sums after a batch. Lightning creates a sum when it is first logged."""
        sums = self._epoch_sums() if self._unmerged else {}
        for key in sums.keys() & self._unmerged.keys():
            metric = sums[key]
            is_extreme = metric.meta.is_max_reduction or metric.meta.is_min_reduction
            for name, earlier in self._unmerged.pop(key).items():
                now = getattr(metric, name)
                both = metric.meta.reduce_fx(earlier, now) if is_extreme else earlier + now
                setattr(metric, name, both)

    def end_epoch(self) -> None:
        self._unmerged = {}

    def _epoch_sums(self) -> dict[str, Any]:
        results = self._trainer.fit_loop.epoch_loop._results.items()
        return {k: v for k, v in results if v.is_tensor and v.meta.on_epoch and not v.has_reset}
