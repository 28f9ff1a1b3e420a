"""Seeds a DataLoader's worker for each batch, so that random augmentation survives a restart.

A worker's generators cannot be saved, as the worker is some batches ahead of training. But a worker
unpickles the indices of a batch just before it loads that batch, and that can seed it.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch


class SeededBatch(list[int]):
    def __init__(self, indices: Iterable[int] = (), seed: object = 0) -> None:
        """`seed` is any value with a stable `repr`."""
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (list(self), self._seed)


def _arrive(indices: list[int], seed: object) -> list[int]:
    if torch.utils.data.get_worker_info() is not None:
        dice = random.Random(repr(seed))
        random.seed(dice.getrandbits(64))
        torch.default_generator.manual_seed(dice.getrandbits(63))
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed([dice.getrandbits(32), dice.getrandbits(32)])
    return indices
