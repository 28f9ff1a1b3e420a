"""A script that resumes inside an epoch runs some of its code a second time. This undoes that.

The code before its loop over batches has run once already. And if the epoch has no batch left, the
code after that loop may need its variables, so the script runs its last step again to set them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from . import randomness, sharding
from .holdings import Holdings
from .last_commit import LastCommit
from .packing import Packed, unpack
from .saving import Content


def _is_number(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1


def copy_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() for name, value in metrics.items() if _is_number(value)}


def put_back_metrics(metrics: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in metrics.keys() & saved.keys():
        if _is_number(metrics[name]):
            metrics[name].data.copy_(saved[name])


class EpochStart:
    """Make it before the script's code at the start of the epoch."""

    def __init__(self, holdings: Holdings, last: LastCommit, modules: dict[str, Any]) -> None:
        """`modules` has their saved states, which are too large to copy."""
        self._holdings, self._last, self._modules = holdings, last, modules
        self._buffers = last.buffer_versions()
        self._objects, self._groups = last.copy_objects(), holdings.groups()

    def undo(self) -> None:
        now = self._last.copy_objects()
        changed = {
            name: copy.value()
            for name, copy in self._objects.items()
            if name in now
            and copy.data
            and Packed(copy.value()).copy() != Packed(now[name].value()).copy()
        }
        if self._last.have_weights_changed() or self._last.buffer_versions() != self._buffers:
            changed.update(self._modules)
        self._holdings.load(changed, [])
        self._last.note_weights()
        self._holdings.set_groups(self._groups)


class LastStep:
    """Make it before the script runs that step again."""

    def __init__(self, holdings: Holdings, content: Content) -> None:
        self._holdings = holdings
        self._saved = Packed((*sharding.split(content.states), content.record)).copy()

    def undo(self, metrics: Mapping[str, Any]) -> None:
        """The tensors in `metrics` get the values that they had when the step first ran."""
        states, shards, record = unpack(memoryview(self._saved))
        self._holdings.load(states, [shards])
        for sampler in self._holdings.samplers:
            sampler._is_resumed, sampler._is_over = False, sampler._awaits_epoch_end()
        randomness.restore(record["random"])
        put_back_metrics(metrics, record["metrics"])
