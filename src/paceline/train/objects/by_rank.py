"""Finds the parts of the state that differ between ranks, and decides whether they allow a resize.

The common piece holds one rank's whole state. Each rank also saves a record, whose `own` lists the
path and the value of every part that differs. A restore applies those parts to the common piece.
"""

from __future__ import annotations

import copy
import functools
import gc
import operator
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from . import dtensor, fingerprints
from .dtensor import KeyPath
from .registry import GRADIENTS, Registry, WholeTrainer, is_scheduler

RECORD = "_record"  # its key in a rank's own piece, where it is too large for the common piece
Hashes = dict[KeyPath, int]
Own = list[tuple[KeyPath, Any]]
_NAMED = 24  # as many as fit into the header of a snapshot
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def hashes_of(states: Mapping[str, Any]) -> Hashes:
    found = (part for name in states for part in fingerprints.parts(states[name], (name,)))
    return {key_path: fingerprints.of_part(value) for key_path, value in found}


def digests(hashes: Hashes) -> dict[str, int]:
    """Returns one number for each object. If they are equal on all ranks, nothing more is sent."""
    found: dict[str, int] = {}
    for key_path, number in hashes.items():
        found[key_path[0]] = (
            found.get(key_path[0], 0) + fingerprints.of_part(f"{key_path}{number}")
        ) % 2**64
    return found


def differing(each: Sequence[Mapping[Any, int]]) -> set[Any]:
    """Returns the keys that some rank lacks, or for which the ranks have different numbers."""
    return {key for other in each[1:] for key, _ in other.items() ^ each[0].items()}


def conflicting(each: Iterable[Mapping[Any, int]]) -> set[Any]:
    """Returns the keys for which two ranks have different numbers."""
    first: dict[Any, int] = {}
    pairs = (pair for hashes in each for pair in hashes.items())
    return {key for key, number in pairs if first.setdefault(key, number) != number}


def part_at(states: Any, key_path: KeyPath) -> Any:
    return functools.reduce(operator.getitem, key_path, states)


def own_parts(states: Mapping[str, Any], hashes: Hashes, different: set[KeyPath]) -> Own:
    """Returns this rank's value of each differing part that no larger differing part holds."""
    return [
        (key_path, part_at(states, key_path))
        for key_path in hashes
        if key_path in different
        and not any(key_path[:at] in different for at in range(len(key_path)))
    ]


def overlaid(states: Mapping[str, Any], own: Own) -> dict[str, Any]:
    result = dict(states)
    for key_path, value in own:
        result = _replaced(result, key_path, value)
    return result


def _replaced(container: Any, key_path: KeyPath, value: Any) -> Any:
    result = list(container) if type(container) is tuple else copy.copy(container)
    key = key_path[0]
    result[key] = _replaced(container[key], key_path[1:], value) if key_path[1:] else value
    return tuple(result) if type(container) is tuple else result


def first_of_each(key_paths: Iterable[KeyPath]) -> list[KeyPath]:
    return list({key_path[0]: key_path for key_path in reversed(list(key_paths))}.values())


def named(key_paths: Iterable[KeyPath]) -> list[str]:
    """Names one part of each object, for a message."""
    return sorted(".".join(map(str, key_path))[:100] for key_path in first_of_each(key_paths))[
        :_NAMED
    ]


class ResizeRules:
    """Decides which differences between the ranks forbid a change of size."""

    def __init__(self, registry: Registry, exempt: Iterable[str]) -> None:
        """Every rank may get rank 0's state of the `exempt` objects."""
        self._objects = registry.objects
        self.exempt = {exempt} if isinstance(exempt, str) else set(exempt)
        if unknown := self.exempt - self._objects.keys():
            raise ValueError(f"rank0_on_resize names {min(unknown)}, which is not registered")
        self._wrappers: list[weakref.ref[Any]] | None = None

    def is_rank_specific(self, key_path: KeyPath, value: Any) -> bool:
        """Returns whether training would go wrong with another rank's value of this part."""
        if (
            key_path[0] == GRADIENTS
            or key_path[0] in self.exempt
            or fingerprints.is_container(value)
        ):
            return False
        holder = self._objects[key_path[0]]
        is_model = isinstance(holder, (torch.nn.Module, torch.optim.Optimizer))
        if isinstance(value, torch.Tensor):
            if str(key_path[-1]).endswith(_STATISTICS) or self._is_broadcast(
                holder, key_path, value
            ):
                return False
            if isinstance(holder, WholeTrainer):
                return bool(value.dim())
            return is_model or not (value.is_floating_point() and value.numel() == 1)
        if is_model or dtensor.is_marker(value):
            return True
        # A float is a measurement, such as a rank's own loss. A position in the data is no float.
        values = value if type(value) in (list, tuple) else [value]
        is_measured = all(each is None or isinstance(each, float) for each in values)
        return not (is_measured or isinstance(holder, WholeTrainer) or is_scheduler(holder))

    def _is_broadcast(self, holder: Any, key_path: KeyPath, tensor: Any) -> bool:
        """Returns whether DDP copies this buffer from rank 0 at each step anyway."""
        if isinstance(holder, torch.nn.Module):
            try:
                tensor = holder.get_buffer(str(key_path[-1]))
            except AttributeError:
                return False
        elif not isinstance(holder, WholeTrainer) or tensor.layout != torch.strided:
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

    def check(self, rank_specific: Iterable[str], directory: object, before: int, now: int) -> None:
        """Raises if rank-specific state of `before` ranks would have to move to `now` ranks."""
        if names := [name for name in rank_specific if name.partition(".")[0] not in self.exempt]:
            how = f"at a size of {now}" if now != before else "with tensors sharded in another way"
            raise RuntimeError(
                f"{directory} cannot be restored {how}: each of its {before} ranks has "
                f"its own {', '.join(names)}. Run it with {before} ranks as before. If the value "
                "of rank 0 is right for every rank, give State "
                f"rank0_on_resize={sorted({name.partition('.')[0] for name in names})}"
            )


def mean_gradients(each: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Averages the gradients that each rank has summed under `no_sync`, as DDP would."""
    found = {}
    for key in {key for gradients in each for key in gradients}:
        values = [gradients[key] for gradients in each if key in gradients]
        is_shared = dtensor.is_marker(values[0]) or all(v is each[0].get(key) for v in values)
        is_whole = is_shared and len(values) == len(each)
        found[key] = values[0] if is_whole else sum(values[1:], values[0]) / len(each)
    return found
