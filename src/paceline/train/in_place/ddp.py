"""Finds the script's DDP modules, and warms up those of a joiner before it holds anybody up."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

from ..objects.registry import Registry
from ..storage.packing import Packed, unpack
from .process_group import ReplaceableGroup

_PASSES = 2  # DDP orders its buckets anew in the second
_state_of = DistributedDataParallel.__getstate__


class Example(NamedTuple):
    """A call of a module in training, and the order of buckets that such calls have led to."""

    arguments: bytes
    autocast: dict[str, Any]  # the dtype, by type of device
    training: list[bool]  # of each layer
    bucket_order: list[Any]


class Modules:
    """The DDP modules of the registered parameters. Each has the same key in every process."""

    def __init__(self, registry: Registry) -> None:
        found = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
        places = {id(each): at for at, each in enumerate(registry.distinct_parameters())}
        self.by_key: dict[int, Any] = {}
        self._compiled = {id(vars(m).get("_modules", {}).get("_orig_mod")): m for m in found}
        self._compiled = {k: m for k, m in self._compiled.items() if k != id(None)}
        self._examples: dict[int, Example] = {}
        self.obstacle = ""
        reduced: set[int] = set()
        for each in found:
            if issubclass(type(each), DistributedDataParallel) and hasattr(each, "reducer"):
                trained = {id(p) for p in each._module_parameters if p.requires_grad}
                reduced |= trained
                if known := [places[key] for key in trained & places.keys()]:
                    self.by_key[min(known)] = each
                # A joiner gets only registered values, so it would lack rank 0's frozen weights.
                if not known or set(map(id, each._module_parameters)) - places.keys():
                    self.obstacle = "a DDP module has parameters that are not registered in State"
                elif each._comm_hooks:
                    self.obstacle = "a DDP module has a communication hook"
                elif each.static_graph and (
                    each._has_rebuilt_buckets or not each._static_graph_delay_allreduce_enqueued
                ):
                    self.obstacle = "a DDP module with static_graph needs one commit for each batch"
        groups = (g for each in registry.optimizers.values() for g in each.param_groups)
        held = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        if not self.by_key or held - reduced:
            self.obstacle = "not every trained parameter belongs to a DistributedDataParallel"

    def use(self, group: ReplaceableGroup) -> None:
        for module in self.by_key.values():
            _give_group(module, group)

    def watch_calls(self) -> None:
        """Copies the arguments of each module's next call in training."""
        DistributedDataParallel.__getstate__ = _state_without_watcher
        for key, module in self.by_key.items():
            module._pre_forward = torch.compiler.disable(self._watcher(key, module))

    def examples(self, group: ReplaceableGroup) -> dict[int, Example] | None:
        """Returns what a joiner needs, or None while a module may still reorder its buckets."""
        is_settled = all(
            each._has_rebuilt_buckets or (each.find_unused_parameters and not each.static_graph)
            for each in self.by_key.values()
        )
        if not is_settled or self._examples.keys() != self.by_key.keys():
            return None
        return {
            key: each._replace(bucket_order=group.bucket_orders.get(id(self.by_key[key]), []))
            for key, each in self._examples.items()
        }

    def warm_up(self, key: int, example: Example, group: ReplaceableGroup) -> None:
        """Compiles the module, and gives it the members' buckets. It runs no other code."""
        module = self.by_key[key]
        _give_group(module, group)
        group.bucket_orders[id(module)] = list(example.bucket_order)
        for _ in range(_PASSES + module.static_graph):
            arguments, named = _on_devices(example.arguments)
            with _modes(module, example), torch.enable_grad():
                outputs = self._compiled.get(id(module), module)(*arguments, **named)
            tensors = filter(torch.is_tensor, _pytree.tree_leaves(outputs))
            torch.autograd.backward([each.mean() for each in tensors if each.requires_grad])
            module.zero_grad()

    def forward_flags(self) -> dict[int, bool]:
        """Returns whether each module will broadcast its buffers in its next call."""
        return {key: each.require_forward_param_sync for key, each in self.by_key.items()}

    def set_forward_flags(self, flags: dict[int, bool]) -> None:
        for key, each in self.by_key.items():
            each.require_forward_param_sync = flags[key]

    def _watcher(self, key: int, module: Any) -> Any:
        def pre_forward(*arguments: Any, **named: Any) -> Any:
            if torch.is_grad_enabled():
                del module._pre_forward
                try:
                    self._examples[key] = _example(module, (arguments, named))
                except Exception as error:
                    self.obstacle = f"the arguments of the model cannot be copied ({error})"
            return type(module)._pre_forward(module, *arguments, **named)

        return pre_forward


def _state_without_watcher(module: Any) -> dict[str, Any]:
    """Lets the script pickle or copy a module that is being watched."""
    return {name: each for name, each in _state_of(module).items() if name != "_pre_forward"}


def _give_group(module: Any, group: ReplaceableGroup) -> None:
    if module._has_rebuilt_buckets:  # it must send its order again, for the group to record it
        module._update_process_group(group)
    module.process_group = group
    module.reducer._update_process_group(group)


def _example(module: Any, arguments: Any) -> Example:
    tensors = filter(torch.is_tensor, _pytree.tree_leaves(arguments))
    kinds = [(each.device.type, each.requires_grad) for each in tensors]
    devices = filter(torch.is_autocast_enabled, {"cpu", module.device_type})
    autocast = {device: torch.get_autocast_dtype(device) for device in devices}
    packed = bytes(Packed((arguments, kinds)).copy())
    return Example(packed, autocast, [each.training for each in module.modules()], [])


def _on_devices(packed: bytes) -> Any:
    arguments, kinds = unpack(memoryview(bytearray(packed)))

    def placed(tensor: Any) -> Any:
        device, requires_grad = kinds.pop(0)
        return tensor.to(device, copy=True).requires_grad_(requires_grad)

    return _pytree.tree_map_only(torch.Tensor, placed, arguments)


@contextlib.contextmanager
def _modes(module: Any, example: Example) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, dtype in example.autocast.items():
            stack.enter_context(torch.autocast(device, dtype))
        for layer, training in zip(module.modules(), example.training):
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = training
        yield
