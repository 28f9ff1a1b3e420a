"""Resumes Lightning's Trainer. `fit` does the work of the callback."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from .. import sigterm
from .experiment import Experiment
from .fit import Fit

# The two packages have the same code, but a Trainer takes only its own package's callbacks.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl


class LightningCallback(pl.Callback):  # type: ignore[misc]
    """Resumes `Trainer.fit`, saves on a planned stop and in between, and reports progress.

    `keep_batch` keeps the global batch at another number of ranks, or refuses that number. The
    other arguments are those of `State`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        /,
        *,
        keep: int = 2,
        every: float | None = None,
        keep_batch: bool = True,
        accept_changes: bool = False,
    ) -> None:
        if "://" in os.fspath(folder):
            raise ValueError(f"{folder} is not a directory; mount the storage and give its path")
        self._directory, self._keep_batch = folder, keep_batch
        self._options = {"keep": keep, "every": every, "accept_changes": accept_changes}
        self._fit: Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the fit out, because pickling a module also pickles its Trainer."""
        return {**vars(self), "_fit": None}

    def state_dict(self) -> dict[str, Any]:
        """Returns what identifies this fit in the checkpoints that Lightning itself writes."""
        return self._fit.experiment.mark() if self._fit else {}

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # The Tuner and `fast_dev_run` call `fit` too, but their steps are no part of the run.
        is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
        if stage != "fit" or is_tuning or trainer.fast_dev_run:
            return
        kinds = {each.__name__ for each in type(trainer.strategy).__mro__}  # of either package
        is_plain = kinds & {"DDPStrategy", "SingleDeviceStrategy"}
        name = type(trainer.strategy).__name__
        if not is_plain or trainer.strategy.restore_checkpoint_after_setup or "DeepSpeed" in name:
            raise TypeError(
                f"LightningCallback and keepState work with one device or DDP, not with {name}"
            )
        self._close()
        self._fit = Fit(trainer, self, self._experiment(trainer), self._keep_batch)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._fit:
            self._fit.experiment.note_optimizers()

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        if self._fit:
            sigterm.install_handler()

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if self._fit and not trainer.fit_loop._should_accumulate():
            self._fit.faults.before_backward()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._fit:
            self._fit.faults.before_update()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if self._fit:
            self._close()
            sigterm.restore_handler()

    def _experiment(self, trainer: Any) -> Experiment:
        return Experiment(trainer, Path(self._directory).resolve(), self.state_key, self._options)

    def _close(self) -> None:
        if self._fit:
            self._fit.patches.close()
        self._fit = None
