"""Finds NaN and infinity that training has produced, as opposed to those of the initial model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from . import dtensor


def not_finite(tensors: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Returns "nan" or "inf" for each tensor that holds such a value."""
    by_device: dict[Any, list[tuple[str, Any]]] = {}
    for name, whole in tensors:
        if torch.nn.parameter.is_lazy(whole):
            continue
        tensor = (whole.to_local() if dtensor.is_sharded(whole) else whole).detach()
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        has_sum = tensor.element_size() > 1 and not tensor.is_meta
        if is_plain and has_sum and (tensor.is_floating_point() or tensor.is_complex()):
            by_device.setdefault(tensor.device, []).append((name, tensor))
    found = {}
    for named in by_device.values():
        # A sum is the quickest pass over a tensor, and the device is waited for only once.
        sums = torch.stack([tensor.sum().isfinite() for _, tensor in named]).tolist()
        for (name, tensor), is_finite in zip(named, sums):
            if not (is_finite or tensor.isfinite().all()):  # the sum alone may have overflowed
                found[name] = "nan" if tensor.isnan().any() else "inf"
    return found


class Health(NamedTuple):
    """The names of tensors that were finite when the script created them, and no longer are."""

    diverged: list[str]  # trained weights with NaN, from which no training recovers
    unhealthy: list[str]  # trained weights that are not finite, and buffers with NaN
    changed: list[str]  # all that are not finite, such as a mask that was filled late


class FiniteCheck:
    """Compares tensors with their initial values."""

    def __init__(self, tensors: Iterable[tuple[str, Any]]) -> None:
        """`tensors` are as the script made them, before anything is restored."""
        self._given = not_finite(tensors)

    def check(self, tensors: Iterable[tuple[str, Any]]) -> Health:
        named = dict(tensors)
        found = not_finite(named.items())
        self._given = {name: kind for name, kind in self._given.items() if name in found}
        new = [name for name in found if self._given.get(name) not in (found[name], "nan")]
        return Health(
            [name for name in new if named[name].requires_grad and found[name] == "nan"],
            [name for name in new if named[name].requires_grad or found[name] == "nan"],
            new,
        )
