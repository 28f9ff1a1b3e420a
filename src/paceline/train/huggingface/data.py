"""Saves the part of the position in the data that the Hugging Face Trainer does not save.

That is the generators that gave the epoch its order, and the batch that Accelerate has prefetched.
A data set or a collator may have drawn random numbers for that batch.
"""

from __future__ import annotations

import contextlib
import pickle
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from ..objects import rng


class DataPosition:
    def __init__(self, loader: Any, rank: int, size: int) -> None:
        self._name = f"paceline_{rank}_of_{size}.pickle"
        self._generator = getattr(loader, "synchronized_generator", None)
        self._epoch: tuple[Any, Any] | None = None
        self._ahead: Any = None
        self._saved: dict[str, Any] = {}
        self.is_restored = False  # the generators, which the Trainer would set a batch too late
        base = getattr(loader, "base_dataloader", None)
        if base is not None and not base.num_workers:
            is_stream = isinstance(base.dataset, IterableDataset)
            if not (is_stream or hasattr(base, "load_state_dict")):
                self._collate, base.collate_fn = base.collate_fn, self._collate_and_keep

    def save(self, path: Path) -> None:
        ahead = None
        with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            ahead = None if self._ahead is None else pickle.dumps(self._ahead)
        path.mkdir(parents=True, exist_ok=True)
        saved = {"epoch": self._epoch, "now": self._generators(), "ahead": ahead}
        (path / self._name).write_bytes(pickle.dumps(saved))

    def load(self, path: Path, *, is_within_epoch: bool) -> None:
        try:
            saved = pickle.loads((path / self._name).read_bytes())
        except FileNotFoundError:  # as at another size
            return
        self._saved = saved if is_within_epoch else {"epoch": saved["now"]}
        has_batch = bool(saved["ahead"]) and hasattr(self, "_collate")
        self.is_restored = has_batch or not is_within_epoch

    def begin_epoch(self) -> None:
        if epoch := self._saved.pop("epoch", None):
            rng.restore(epoch[0])
            if self._generator is not None and epoch[1] is not None:
                self._generator.set_state(epoch[1])
        self._epoch = self._generators()

    def _generators(self) -> tuple[Any, Any]:
        own = None if self._generator is None else self._generator.get_state()
        return rng.capture(), own

    def _collate_and_keep(self, rows: Any) -> Any:
        if ahead := self._saved.pop("ahead", None):
            rng.restore(self._saved["now"][0])
            self._ahead = pickle.loads(ahead)
        else:
            self._ahead = self._collate(rows)
        return self._ahead
