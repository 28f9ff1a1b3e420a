"""Which differences between the ranks forbid a change of size, and which do not."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import fingerprints, sharding
from .holdings import GRADIENTS, Holdings, Replicated, is_scheduler
from .sharding import Trail

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class ResizeRules:
    def __init__(self, holdings: Holdings, exempt: Iterable[str]) -> None:
        """The user has said that rank 0's state of the `exempt` objects will do for every rank."""
        self._objects = holdings.objects
        self.exempt = {exempt} if isinstance(exempt, str) else set(exempt)
        if unknown := self.exempt - self._objects.keys():
            raise ValueError(f"rank0_on_resize names {min(unknown)}, which is not registered")
        self._wrappers: list[weakref.ref[Any]] | None = None

    def is_tied_to_rank(self, trail: Trail, value: Any) -> bool:
        """Whether training would go wrong with another rank's value of this part."""
        if trail[0] == GRADIENTS or trail[0] in self.exempt or fingerprints.is_container(value):
            return False
        holder = self._objects[trail[0]]
        is_model = isinstance(holder, (torch.nn.Module, torch.optim.Optimizer))
        if isinstance(value, torch.Tensor):
            if str(trail[-1]).endswith(_STATISTICS) or self._is_broadcast(holder, trail, value):
                return False
            if isinstance(holder, Replicated):
                return bool(value.dim())
            return is_model or not (value.is_floating_point() and value.numel() == 1)
        if is_model or sharding.is_marker(value):
            return True
        # A float is a measurement, such as a rank's own loss. A position in the data is never one.
        values = value if type(value) in (list, tuple) else [value]
        is_measured = all(each is None or isinstance(each, float) for each in values)
        return not (is_measured or isinstance(holder, Replicated) or is_scheduler(holder))

    def _is_broadcast(self, holder: Any, trail: Trail, tensor: Any) -> bool:
        """DDP gives every rank the buffers of rank 0 at each step anyway."""
        if isinstance(holder, torch.nn.Module):
            try:
                tensor = holder.get_buffer(str(trail[-1]))
            except AttributeError:
                return False
        elif not isinstance(holder, Replicated) or tensor.layout != torch.strided:
            return False
        if self._wrappers is None:
            # A script often registers the module inside the wrapper, which has no link back to it.
            kind = torch.nn.parallel.DistributedDataParallel
            self._wrappers = [weakref.ref(o) for o in gc.get_objects() if issubclass(type(o), kind)]
        return any(
            buffer.data_ptr() == tensor.data_ptr()
            for wrapper in (each() for each in self._wrappers)
            if wrapper is not None and wrapper.broadcast_buffers
            for name, buffer in wrapper.module.named_buffers()
            if name not in wrapper.parameters_to_ignore
        )

    def check(self, tied: Iterable[str], folder: object, before: int, now: int) -> None:
        """For a state of `before` ranks that cannot go to the same places among `now` ranks."""
        if names := [name for name in tied if name.partition(".")[0] not in self.exempt]:
            how = f"at a size of {now}" if now != before else "with tensors sharded in another way"
            raise RuntimeError(
                f"the state in {folder} cannot be restored {how}: each of its {before} ranks has "
                f"its own {', '.join(names)}. Run it with {before} ranks as before. If the value "
                "of rank 0 will do for every rank, give State "
                f"rank0_on_resize={sorted({name.partition('.')[0] for name in names})}"
            )


def mean_gradients(each: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Under `no_sync` every rank has a sum of its own, and DDP will average those sums."""
    found = {}
    for key in {key for gradients in each for key in gradients}:
        values = [gradients[key] for gradients in each if key in gradients]
        is_shared = sharding.is_marker(values[0]) or all(v is each[0].get(key) for v in values)
        is_whole = is_shared and len(values) == len(each)
        found[key] = values[0] if is_whole else sum(values[1:], values[0]) / len(each)
    return found
