"""The metrics of a Lightning Trainer, which its own checkpoints leave out.

Schedulers, early stopping and the choice of the best model all act on them.
"""

from __future__ import annotations

import copy
from typing import Any


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unmerged: dict[str, dict[str, Any]] = {}

    def capture(self) -> dict[str, Any]:
        sums = {
            key: {name: getattr(each, name) for name in each._defaults}
            for key, each in self._epoch_sums().items()
        }
        modules = {
            name: {field: getattr(each, field) for field in [*each._defaults, "_update_count"]}
            for name, each in self._torchmetrics().items()
        }
        latest = dict(self._trainer._logger_connector._callback_metrics)
        return {"sums": {**self._unmerged, **sums}, "modules": modules, "latest": latest}

    def restore(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        saved = trainer.strategy.batch_to_device(copy.deepcopy(saved))
        trainer._logger_connector._callback_metrics.update(saved["latest"])
        for name, module in self._torchmetrics().items():
            for field, value in saved["modules"].get(name, {}).items():
                setattr(module, field, value)
        self._unmerged = saved["sums"]

    def merge(self) -> None:
        """After a batch, because Lightning makes each sum only when its metric is first logged."""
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

    def _torchmetrics(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: each for name, each in modules if hasattr(each, "_update_count")}
