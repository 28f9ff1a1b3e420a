"""Holds the objects that a script has registered, and gets and loads their states."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch

from ..resume import experiment
from ..sampler import Sampler
from . import dtensor
from .dtensor import KeyPath

GRADIENTS, DESCRIPTION = "_gradients", "_experiment"
_RESERVED = ("step", "ranks", GRADIENTS, DESCRIPTION)
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module"}
_WRAPPERS["OptimizedModule"] = "_orig_mod"
_REFUSED = {
    "FullyShardedDataParallel": "use torch.distributed.fsdp.fully_shard",
    "ZeroRedundancyOptimizer": "use a plain optimizer, with fully_shard if it must be sharded",
    "DeepSpeedEngine": "use its own save_checkpoint",
}


class WholeTrainer:
    """The base of a trainer's whole state. Only its tensors can be specific to a rank."""

    def parameters(self) -> Iterable[Any]:
        return ()


def _unwrap(value: Any) -> Any:
    """Removes DDP and `torch.compile`, whose prefixes would be in every key of the checkpoint."""
    for kind in type(value).__mro__:
        if kind.__name__ in _WRAPPERS:
            return _unwrap(getattr(value, _WRAPPERS[kind.__name__]))
    return value


def _check(name: str, value: Any) -> None:
    if name in _RESERVED:
        raise ValueError(
            f"the name {name} is taken; State uses it. The number of steps is in state.step"
        )
    for part in value.modules() if isinstance(value, torch.nn.Module) else [value]:
        if advice := _REFUSED.get(type(part).__name__):
            raise TypeError(f"{name}: a {type(part).__name__} cannot be saved; {advice}")
    methods = all(hasattr(value, method) for method in ("state_dict", "load_state_dict"))
    if not (methods or isinstance(value, dict)):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which has no state_dict and load_state_dict; "
            + ("use nn.ParameterList" if _is_stateful(value) else "put plain values in a dict")
            + ", and register that"
        )
    if not methods:
        dtensor.mapped(
            value, lambda v, _: _refuse_stateful(name, v), lambda v: _refuse_stateful(name, v)
        )


def _is_stateful(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "load_state_dict")


def _refuse_stateful(name: str, value: Any) -> None:
    """Raises for a live object in a dict: a restore would replace it, and not update it."""
    if _is_stateful(value):
        raise TypeError(
            f"{name} holds a {type(value).__name__}, which cannot be restored inside a dict; "
            "register it under a name of its own, or in an nn.ModuleDict or nn.ParameterDict"
        )


def state_of(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else dict(value)


def is_scheduler(value: Any) -> bool:
    return isinstance(getattr(value, "optimizer", None), torch.optim.Optimizer) and not isinstance(
        value, (torch.nn.Module, torch.optim.Optimizer)
    )


class Registry:
    """The registered objects, by name."""

    def __init__(self, objects: dict[str, Any]) -> None:
        for name, value in objects.items():
            _check(name, value)
        self.objects = {name: _unwrap(value) for name, value in objects.items()}
        self.samplers = [each for each in objects.values() if isinstance(each, Sampler)]
        self.optimizers = self.of_kind(torch.optim.Optimizer)
        self.is_sharded = any(map(dtensor.is_sharded, self.parameters()))

    def parameters(self) -> list[Any]:
        return [p for each in self.objects.values() for p in _parameters(each)]

    def layout(self) -> str:
        return dtensor.layout(self.parameters())

    def distinct_parameters(self) -> list[Any]:
        """Returns each parameter once. A saved gradient is identified by its index here."""
        return list({id(each): each for each in self.parameters()}.values())

    def weights(self) -> list[tuple[str, Any]]:
        """Returns each parameter and buffer once, with a name for messages."""
        found: dict[int, tuple[str, Any]] = {}
        for name, model in self.of_kind(torch.nn.Module).items():
            for key, each in (*model.named_parameters(), *model.named_buffers()):
                found.setdefault(id(each), (f"{name}.{key}", each))
        for name, value in self.objects.items():
            for at, each in enumerate(_parameters(value)):
                found.setdefault(id(each), (f"parameter {at} of {name}", each))
        return list(found.values())

    def of_kind(self, kind: Any) -> dict[str, Any]:
        return {name: value for name, value in self.objects.items() if isinstance(value, kind)}

    def others(self) -> dict[str, Any]:
        """Returns the objects that are neither modules nor optimizers."""
        large = self.of_kind((torch.nn.Module, torch.optim.Optimizer, WholeTrainer))
        return {name: value for name, value in self.objects.items() if name not in large}

    def settings(self) -> dict[str, dict[str, Any]]:
        return {
            name: value._settings
            if isinstance(value, Sampler)
            else experiment.object_settings(value)
            for name, value in self.objects.items()
        }

    def groups(self) -> dict[str, list[dict[str, Any]]]:
        """Returns a copy of each optimizer's current settings, such as its learning rate."""
        return {
            name: [
                {
                    key: value.clone() if isinstance(value, torch.Tensor) else value
                    for key, value in group.items()
                    if key != "params"
                }
                for group in optimizer.param_groups
            ]
            for name, optimizer in self.optimizers.items()
        }

    def set_groups(self, groups: dict[str, list[dict[str, Any]]]) -> None:
        for name, each in groups.items():
            for group, settings in zip(self.objects[name].param_groups, each):
                group.update(settings)

    def states(self) -> dict[str, Any]:
        return {name: state_of(value) for name, value in self.objects.items()}

    def load(self, saved: dict[str, Any], pieces: Iterable[Any]) -> set[str]:
        """Loads copies of the saved states. Returns the names that have no saved state."""
        assembly = dtensor.Assembly()
        names = [name for name in self.objects if name in saved]
        for name in self.optimizers.keys() & names:
            _check_groups(name, self.optimizers[name], saved[name])
        states = {name: _placed(self.objects[name], saved[name], assembly) for name in names}
        parameters = self.distinct_parameters()
        gradients = [
            (parameters[int(at)], _placed_gradient(parameters[int(at)], each, assembly))
            for at, each in saved.get(GRADIENTS, {}).items()
        ]
        for piece in pieces:
            assembly.fill(piece)
        assembly.check()
        for name, state in states.items():
            if hasattr(value := self.objects[name], "load_state_dict"):
                value.load_state_dict(state)
            else:
                value.update(state)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        return self.objects.keys() - names


def _check_groups(name: str, optimizer: Any, saved: Any) -> None:
    """Raises if groups are missing. The script must add them, as it may also unfreeze them."""
    now = len(optimizer.param_groups)
    if (before := len(saved.get("param_groups", ()))) > now and _uses_torch_loading(optimizer):
        raise RuntimeError(
            f"{name} was saved with {before} parameter groups and now has {now}. Call "
            "add_param_group before you create the State, and run again. The optimizer skips "
            "parameters that are still frozen"
        )


def _uses_torch_loading(optimizer: Any) -> bool:
    is_inherited = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
    return is_inherited and not getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None)


def _placed_gradient(parameter: Any, saved: Any, assembly: dtensor.Assembly) -> Any:
    if dtensor.is_marker(saved) or dtensor.is_sharded(parameter):
        return assembly.make(saved, parameter)
    return saved.to(parameter.device, copy=True)


def _parameters(value: Any) -> list[Any]:
    if isinstance(value, torch.optim.Optimizer):
        return [each for group in value.param_groups for each in group["params"]]
    return list(value.parameters()) if isinstance(value, (torch.nn.Module, WholeTrainer)) else []


def _tensors(state: Any) -> dict[KeyPath, Any]:
    found: dict[KeyPath, Any] = {}
    dtensor.mapped(state, lambda tensor, key_path: found.setdefault(key_path, tensor))
    return found


def _placed(value: Any, saved: Any, assembly: dtensor.Assembly) -> Any:
    """Returns `saved` with each tensor on the device and mesh of the tensor that it replaces."""
    is_module = isinstance(value, torch.nn.Module)
    is_optimizer = isinstance(value, torch.optim.Optimizer)
    parameters = _parameters(value) if is_optimizer else []
    # Only when there is a tensor to place: asking some loaders for their state starts workers.
    is_placed = not isinstance(value, (torch.optim.Optimizer, WholeTrainer)) and _tensors(saved)
    present = _tensors(state_of(value)) if is_placed else {}

    def fit(tensor: Any, key_path: KeyPath) -> Any:
        like = present.get(key_path)
        # A new optimizer has no state yet. Its moments are placed like their parameters.
        if is_optimizer and key_path[0] == "state" and key_path[1] in range(len(parameters)):
            shape = tensor["shape"] if dtensor.is_marker(tensor) else tensor.shape
            like = parameters[key_path[1]] if parameters[key_path[1]].shape == shape else None
            if like is None and dtensor.is_marker(tensor):
                raise TypeError(f"{tensor['sharded']} is sharded differently from its parameter")
        if dtensor.is_marker(tensor) or dtensor.is_sharded(like):
            return assembly.make(tensor, like)
        if is_module and like is not None and not str(key_path[0]).endswith("_extra_state"):
            return tensor  # the module makes the copy
        if like is None or not tensor.dim():
            return tensor.clone()
        return tensor.to(like.device, copy=True)

    # A tensor inside any other object, such as a deque, would still lie in the snapshot.
    return dtensor.mapped(saved, fit, copy.deepcopy)
