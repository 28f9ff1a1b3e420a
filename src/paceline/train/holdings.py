"""The objects that a script has registered: what to save of each, and how to load it again."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch

from . import experiment, sharding
from .sampler import Sampler
from .sharding import Trail

GRADIENTS, DESCRIPTION = "_gradients", "_experiment"
_RESERVED = ("step", "ranks", GRADIENTS, DESCRIPTION)
_WRAPPERS = {"DistributedDataParallel": "module", "DataParallel": "module"}
_WRAPPERS["OptimizedModule"] = "_orig_mod"
_REFUSED = {
    "FullyShardedDataParallel": "use torch.distributed.fsdp.fully_shard",
    "ZeroRedundancyOptimizer": "use a plain optimizer, with fully_shard if it must be sharded",
    "DeepSpeedEngine": "use its own save_checkpoint",
}


class Replicated:
    """A trainer's whole state. Only its tensors can tie it to a rank."""

    def parameters(self) -> Iterable[Any]:
        return ()


def _bare(value: Any) -> Any:
    """Without DDP or `torch.compile`, whose prefixes would be in every key of the checkpoint."""
    for kind in type(value).__mro__:
        if kind.__name__ in _WRAPPERS:
            return _bare(getattr(value, _WRAPPERS[kind.__name__]))
    return value


def _check(name: str, value: Any) -> None:
    if name in _RESERVED:
        raise ValueError(f"the name {name} is taken; State counts steps by itself, as state.step")
    for part in value.modules() if isinstance(value, torch.nn.Module) else [value]:
        if advice := _REFUSED.get(type(part).__name__):
            raise TypeError(f"{name}: a {type(part).__name__} cannot be saved; {advice}")
    methods = all(hasattr(value, method) for method in ("state_dict", "load_state_dict"))
    if not (methods or isinstance(value, dict)):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which has no state_dict and load_state_dict; "
            + ("use nn.ParameterList" if _is_live(value) else "put plain values in a dict")
            + ", and register that"
        )
    if not methods:
        sharding.mapped(value, lambda v, _: _refuse_live(name, v), lambda v: _refuse_live(name, v))


def _is_live(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "load_state_dict")


def _refuse_live(name: str, value: Any) -> None:
    """A dict gets new values when it is restored, and the script would train on with the old."""
    if _is_live(value):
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


class Holdings:
    def __init__(self, objects: dict[str, Any]) -> None:
        for name, value in objects.items():
            _check(name, value)
        self.objects = {name: _bare(value) for name, value in objects.items()}
        self.samplers = [each for each in objects.values() if isinstance(each, Sampler)]
        self.optimizers = self.of_kind(torch.optim.Optimizer)
        self.is_sharded = any(map(sharding.is_sharded, self.parameters()))

    def parameters(self) -> list[Any]:
        return [p for each in self.objects.values() for p in _parameters(each)]

    def layout(self) -> str:
        return sharding.layout(self.parameters())

    def distinct_parameters(self) -> list[Any]:
        """A saved gradient is known by its parameter's place in this list."""
        return list({id(each): each for each in self.parameters()}.values())

    def weights(self) -> list[tuple[str, Any]]:
        """Parameters and buffers, each once, with a name for messages."""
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
        """All but modules and optimizers."""
        large = self.of_kind((torch.nn.Module, torch.optim.Optimizer, Replicated))
        return {name: value for name, value in self.objects.items() if name not in large}

    def settings(self) -> dict[str, dict[str, Any]]:
        return {
            name: value._settings
            if isinstance(value, Sampler)
            else experiment.object_settings(value)
            for name, value in self.objects.items()
        }

    def groups(self) -> dict[str, list[dict[str, Any]]]:
        """A copy of each optimizer's present settings, such as its learning rate."""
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
        """Returns the names of which nothing was saved. Nothing keeps a view of `saved`."""
        assembly = sharding.Assembly()
        names = [name for name in self.objects if name in saved]
        for name in self.optimizers.keys() & names:
            _check_groups(name, self.optimizers[name], saved[name])
        states = {name: _fitted(self.objects[name], saved[name], assembly) for name in names}
        parameters = self.distinct_parameters()
        gradients = [
            (parameters[int(at)], _fitted_gradient(parameters[int(at)], each, assembly))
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
    """Adding the groups here would be wrong, as the script's code that adds them does more."""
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


def _fitted_gradient(parameter: Any, saved: Any, assembly: sharding.Assembly) -> Any:
    if sharding.is_marker(saved) or sharding.is_sharded(parameter):
        return assembly.make(saved, parameter)
    return saved.to(parameter.device, copy=True)


def _parameters(value: Any) -> list[Any]:
    if isinstance(value, torch.optim.Optimizer):
        return [each for group in value.param_groups for each in group["params"]]
    return list(value.parameters()) if isinstance(value, (torch.nn.Module, Replicated)) else []


def _tensors(state: Any) -> dict[Trail, Any]:
    found: dict[Trail, Any] = {}
    sharding.mapped(state, lambda tensor, trail: found.setdefault(trail, tensor))
    return found


def _fitted(value: Any, saved: Any, assembly: sharding.Assembly) -> Any:
    """`saved`, with each tensor placed as the one that it replaces."""
    is_module = isinstance(value, torch.nn.Module)
    is_optimizer = isinstance(value, torch.optim.Optimizer)
    parameters = _parameters(value) if is_optimizer else []
    # Only when there is a tensor to place: asking some loaders for their state starts workers.
    is_placed = not isinstance(value, (torch.optim.Optimizer, Replicated)) and _tensors(saved)
    present = _tensors(state_of(value)) if is_placed else {}

    def fit(tensor: Any, trail: Trail) -> Any:
        like = present.get(trail)
        # A new optimizer has no state yet. Its moments go as their parameters do.
        if is_optimizer and trail[0] == "state" and trail[1] in range(len(parameters)):
            shape = tensor["shape"] if sharding.is_marker(tensor) else tensor.shape
            like = parameters[trail[1]] if parameters[trail[1]].shape == shape else None
            if like is None and sharding.is_marker(tensor):
                raise TypeError(f"{tensor['sharded']} is sharded, but not as its parameter is")
        if sharding.is_marker(tensor) or sharding.is_sharded(like):
            return assembly.make(tensor, like)
        if is_module and like is not None and not str(trail[0]).endswith("_extra_state"):
            return tensor  # the module makes the copy
        if like is None or not tensor.dim():
            return tensor.clone()
        return tensor.to(like.device, copy=True)

    # A tensor inside any other object, such as a deque, would still lie in the snapshot.
    return sharding.mapped(saved, fit, copy.deepcopy)
