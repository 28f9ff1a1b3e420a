"""Makes sure that a void step leaves no trace in the registered objects.

The weights and the optimizers' states are too large to copy. PyTorch's optimizers do nothing for a
parameter without a gradient, so the gradients are hidden from them. Everything else is copied.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ..objects import rng
from ..objects.registry import Registry, state_of
from ..sampler import Sampler
from ..saving.last_commit import some_values, versions_of
from ..storage.packing import Packed, unpack


def _is_plain(optimizer: Any) -> bool:
    kind = type(optimizer)
    return kind.__module__.startswith("torch.optim.") and kind is not torch.optim.LBFGS


class Rollback:
    """Returns the objects to `states`, in which the weights must still be the present weights."""

    def __init__(self, registry: Registry, states: dict[str, Any], random: dict[str, Any]) -> None:
        self._registry, self.random = registry, random
        plain = {name: each for name, each in registry.optimizers.items() if _is_plain(each)}
        self._held = [
            p for o in plain.values() for group in o.param_groups for p in group["params"]
        ]
        self._watched = self._held + [
            value
            for optimizer in plain.values()
            for state in optimizer.state.values()
            for value in filter(torch.is_tensor, state.values())
        ]
        addresses = {each.data_ptr() for each in self._held}
        self._modules = registry.of_kind(torch.nn.Module)
        copied = {
            name: {k: v for k, v in state.items() if not _is_at(v, addresses)}
            if name in self._modules
            else state
            for name, state in states.items()
            if name not in plain and not isinstance(registry.objects[name], Sampler)
        }
        groups = {
            name: [
                {k: v for k, v in g.items() if k != "params"} for g in states[name]["param_groups"]
            ]
            for name in plain
        }
        self._saved = Packed((copied, groups)).copy()
        self._before = self._fingerprint()
        self._hidden: list[tuple[Any, Any]] = []
        self._hooks = contextlib.ExitStack()
        for optimizer in plain.values():
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._hide))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._show))

    def apply(self) -> bool:
        """Restores the objects. Returns False if the script has changed what was not copied."""
        if self._fingerprint() != self._before:
            return False
        states, groups = unpack(memoryview(self._saved))
        for name in self._modules:
            if partial := states.pop(name):
                states[name] = state_of(self._modules[name])
                states[name].update(partial)
        self._registry.load(states, [])
        self._registry.set_groups(unpack(memoryview(Packed(groups).copy())))
        rng.restore(self.random)
        self._before = self._fingerprint()
        return True

    def close(self) -> None:
        self._hooks.close()

    def _fingerprint(self) -> object:
        """Reads a few values too, because a write to `.data` does not change a tensor's version."""
        strided = (each.detach() for each in self._held if each.layout == torch.strided)
        return versions_of(self._watched), repr([some_values(each).tolist() for each in strided])

    def _hide(self, *_: object) -> None:
        self._hidden += [(each, each.grad) for each in self._held if each.grad is not None]
        for each in self._held:
            each.grad = None

    def _show(self, *_: object) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient


def _is_at(value: Any, addresses: set[int]) -> bool:
    return (
        torch.is_tensor(value) and value.layout == torch.strided and value.data_ptr() in addresses
    )
