"""Remembers the state at the last commit, for a script that leaves its loop some time later.

Weights are too large to copy at every step, so this module only detects whether they have changed.
It copies what is small: generators, buffers, the optimizer's settings and the other objects.
"""

from __future__ import annotations

import contextlib
import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import distributed

from ..objects import dtensor, rng
from ..objects.registry import GRADIENTS, Registry, is_scheduler, state_of
from ..storage.packing import Packed, unpack

_MAX_COPIED_BYTES = 1 << 20  # of one buffer, or of one object's tensors
_PROBED_TENSORS, _PROBED_VALUES = 4, 16
_CHEAP_SECONDS, _COPYING_SHARE = 0.002, 1 / 50


class _Counter:
    """A hook that counts its calls. It must not refer to the State, which the script may free."""

    def __init__(self, also: Iterable[Callable[[], None]] = ()) -> None:
        self.count, self._also = 0, also

    def __call__(self, *_: object) -> None:
        self.count += 1
        for each in self._also:
            each()


def _collectives() -> int:
    with contextlib.suppress(AttributeError, RuntimeError):
        return int(distributed.group.WORLD._get_sequence_number_for_group())
    return 0


def versions_of(tensors: list[Any]) -> list[int]:
    try:
        return [each._version for each in tensors]
    except (RuntimeError, ValueError):  # lazy and inference tensors have no version
        is_lazy = torch.nn.parameter.is_lazy
        return [-1 if is_lazy(each) or each.is_inference() else each._version for each in tensors]


def _held_by(optimizers: Iterable[Any]) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(each) for group in groups for each in group["params"]}


def some_values(tensor: Any) -> Any:
    count = tensor.numel() if tensor.is_contiguous() else 1
    return tensor.as_strided((count,), (1,))[:: count // _PROBED_VALUES or 1]


class _Copy:
    """A copy of one object's state. Large tensors are not copied, only checked for changes."""

    def __init__(self, state: Any, *, is_plain: bool) -> None:
        """`is_plain` says that no tensor is expected, for which a plain pickle is quicker."""
        self._packed = None if is_plain else Packed(state)
        self._watched: list[Any] = []
        self.data: bytes | bytearray | None = None
        if self._packed is None:
            self.data = pickle.dumps(state)
        elif self._packed.tensor_bytes <= _MAX_COPIED_BYTES:
            self.data = self._packed.copy()
        else:
            self._watched = self._packed.tensors
        self._versions = versions_of(self._watched)
        has_tensors = self._packed.tensors if self._packed else b"torch" in (self.data or b"")
        self.is_plain = not has_tensors

    def is_intact(self) -> bool:
        return versions_of(self._watched) == self._versions

    def value(self) -> Any:
        if self._packed is None:
            return pickle.loads(self.data or b"")
        return unpack(memoryview(self.data or self._packed.copy()))


class LastCommit:
    """The small parts of the state at the last commit, and what has changed since."""

    def __init__(self, registry: Registry) -> None:
        self._registry, samplers = registry, registry.samplers
        self._parameters = registry.distinct_parameters()
        self._optimizers = registry.optimizers
        self._modules = registry.of_kind(torch.nn.Module)
        self._buffers = [
            (layer._buffers, name)
            for model in self._modules.values()
            for layer in model.modules()
            for name in layer._buffers.keys() - layer._non_persistent_buffers_set
        ]
        # An average of the weights may change at every batch, also while gradients accumulate.
        held = _held_by(self._optimizers.values())
        self._optimized = {at for at, p in enumerate(self._parameters) if id(p) in held or not held}
        weights = [each for each in self._parameters if each.requires_grad] or self._parameters
        trained = [each for each in weights if id(each) in held] or weights
        spread = trained[:: len(trained) // (_PROBED_TENSORS - 1) or 1]
        self._probed = spread[: _PROBED_TENSORS - 1] + trained[-1:]
        self._probed_trained = len(self._probed)
        self._probed += [each for each in weights[-1:] if each is not trained[-1]]
        self._steps = {name: _Counter() for name in self._optimizers}
        self._backward = _Counter([each._note_backward for each in samplers])
        self._hooks = []
        for name, optimizer in self._optimizers.items():
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__
                self._hooks.append(optimizer.register_step_pre_hook(self._steps[name]))
        for each in trained[:1] + trained[-1:]:
            with contextlib.suppress(RuntimeError, ValueError):  # a lazy or frozen parameter
                self._hooks.append(each.register_post_accumulate_grad_hook(self._backward))
        self.copies: dict[str, _Copy] = {}
        self._others = registry.others()
        self._plain: set[str] = set()
        self._views: dict[int, tuple[int, Any]] = {}
        self._not_before: dict[str, float] = {}
        self.never_copied: set[str] = set()
        self.random = rng.capture(portable=False)
        self.needs_peers = False  # some object's `state_dict` is a collective
        self.gradients: dict[str, Any] = {}  # that no optimizer's step has used yet
        self.is_accumulating = False
        self.note_weights()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def note_weights(self) -> None:
        self._versions, self._probe = versions_of(self._parameters), self._read_probe()
        self._counts = {name: counter.count for name, counter in self._steps.items()}
        self._backwards = self._backward.count

    def note(self, *, copy_all: bool = False) -> None:
        versions, probe, counts = self._versions, self._probe, self._counts
        backwards = self._backwards
        self.note_weights()
        idle = [at for at, version in enumerate(versions) if version == self._versions[at]]
        stepped = [self._optimizers[name] for name in counts if counts[name] != self._counts[name]]
        is_still = not stepped and self._optimized.issubset(idle)
        self.gradients = self._unused_gradients(idle, stepped)
        # FSDP hides the gradients that it accumulates.
        is_hidden = bool(is_still and self._optimizers and self._registry.is_sharded)
        if (
            is_still
            and (self.gradients or is_hidden)
            and not self._matches(probe[: self._probed_trained])
        ):
            self.gradients, is_still = {}, False  # the script has written to `.data`
        has_added = bool(self.gradients) and backwards != self._backwards
        self.is_accumulating = is_still and (has_added or is_hidden)
        self._copy_small_parts(copy_all=copy_all)

    def reset(self) -> None:
        """Notes the present state as that of a commit which has left no gradients."""
        self.note_weights()
        self.gradients, self.is_accumulating = {}, False
        self._copy_small_parts(copy_all=False)

    def _copy_small_parts(self, *, copy_all: bool) -> None:
        self.note_gradients()
        self.random = rng.capture(portable=False)
        self.groups = self._registry.groups()
        self._copy_buffers()
        self.copies = self.copy_objects(copy_all=copy_all)

    def note_restored(self, states: dict[str, Any]) -> None:
        """Takes the restored states as copies. Asking a loader for its state may start workers."""
        self.copies = {name: _Copy(state, is_plain=False) for name, state in states.items()}
        self.random = rng.capture(portable=False)

    def note_first_start(self) -> None:
        """Copies every object but the loaders, for which that may start workers."""
        for name, value in self._others.items():
            if isinstance(value, dict) or not isinstance(value, Iterable):
                with contextlib.suppress(Exception):  # the script may fill a dict only later
                    states, shards = dtensor.split({name: state_of(value)})
                    self.copies.update(
                        {} if shards else {name: _Copy(states[name], is_plain=False)}
                    )

    def note_gradients(self) -> None:
        self._gradient_versions = versions_of(list(self.gradients.values()))

    def copy_objects(self, *, copy_all: bool = False) -> dict[str, _Copy]:
        """Copies the small objects. A slow object is skipped often enough to keep the cost low."""
        copies, now = {}, time.monotonic()
        for name, value in self._others.items():
            if name in self.never_copied or (now < self._not_before.get(name, 0) and not copy_all):
                continue
            began = time.thread_time()
            if name in self._plain:
                copies[name] = _Copy(state_of(value), is_plain=True)
            else:
                collectives = _collectives()
                states, shards = dtensor.split({name: state_of(value)})
                self.needs_peers |= (is_collective := collectives != _collectives())
                if is_collective or shards:
                    self.never_copied.add(name)
                    continue
                copies[name] = _Copy(states[name], is_plain=False)
            (self._plain.add if copies[name].is_plain else self._plain.discard)(name)
            if (cost := time.thread_time() - began) > _CHEAP_SECONDS:
                is_first = name not in self._not_before  # which pays for imports and caches
                self._not_before[name] = 0 if is_first else now + cost / _COPYING_SHARE
        return copies

    def have_weights_changed(self) -> bool:
        counts = {name: counter.count for name, counter in self._steps.items()}
        is_same = (counts, versions_of(self._parameters)) == (self._counts, self._versions)
        return not (is_same and self._matches(self._probe))

    def has_trained(self) -> bool:
        """Returns whether the weights that an optimizer holds, or their gradients, have changed."""
        counts = {name: counter.count for name, counter in self._steps.items()}
        now = versions_of(self._parameters)
        return (
            (counts, self._backward.count) != (self._counts, self._backwards)
            or any(now[at] != self._versions[at] for at in self._optimized)
            or not self._matches(self._probe[: self._probed_trained])
        )

    def has_schedule_changed(self) -> bool:
        """Returns whether a learning rate or a scheduler has changed since the commit."""
        return repr(self._registry.groups()) != repr(self.groups) or any(
            getattr(value, "last_epoch", None) != self.copies[name].value().get("last_epoch")
            for name, value in self._others.items()
            if is_scheduler(value) and name in self.copies
        )

    def note_all_gradients(self) -> None:
        """Keeps every gradient, for a trainer whose optimizers cannot be watched."""
        self.gradients = self._unused_gradients(list(range(len(self._parameters))), [])

    def restore_gradients(self) -> None:
        for at, gradient in self.gradients.items():
            self._parameters[int(at)].grad = gradient.to(self._parameters[int(at)].device)

    def buffer_versions(self) -> list[int]:
        found = (table.get(name) for table, name in self._buffers)
        return versions_of([each for each in found if each is not None])

    def current_gradients(self, *, with_uncommitted: bool) -> dict[str, Any]:
        if with_uncommitted and self._backward.count != self._backwards:
            is_used = self.have_weights_changed()
            return {} if is_used else self._unused_gradients(list(range(len(self._versions))), [])
        return self.gradients

    def states(self) -> dict[str, Any] | None:
        """Returns each object's state at the commit, or None if too much has changed since."""
        is_intact = (
            all(each.is_intact() for each in self.copies.values())
            and versions_of(list(self.gradients.values())) == self._gradient_versions
            and versions_of(self._large_buffers) == self._large_versions
        )
        if self.needs_peers or not is_intact or self.have_weights_changed():
            return None
        states = {
            name: self.copies[name].value() if name in self.copies else state_of(value)
            for name, value in self._registry.objects.items()
        }
        earlier = {}
        for flat, places, like in self._small_buffers:
            for (table, name), value in zip(
                places, torch._utils._unflatten_dense_tensors(flat, like)
            ):
                earlier[id(table[name])] = value
        for name, model in self._modules.items():
            for key, buffer in model.named_buffers(remove_duplicate=False):
                if key in states[name] and id(buffer) in earlier:
                    states[name][key] = earlier[id(buffer)]
        for name, groups in self.groups.items():
            for group, settings in zip(states[name].get("param_groups", ()), groups):
                group.update(settings)
        return {**states, GRADIENTS: self.gradients} if self.gradients else states

    def _unused_gradients(self, idle: list[int], stepped: list[Any]) -> dict[str, Any]:
        found = {at: p for at in idle if (p := self._parameters[at]).grad is not None}
        if not found:
            return {}
        used = _held_by(stepped)
        return {str(at): each.grad for at, each in found.items() if id(each) not in used}

    def _read_probe(self) -> list[Any]:
        """Copies a few weights, because a write to `.data` does not change a tensor's version."""
        found = []
        for at, each in enumerate(self._probed):
            if type(each) is torch.nn.Parameter and each.layout == torch.strided:
                if self._views.get(at, (-1,))[0] != each.data_ptr():
                    self._views[at] = each.data_ptr(), some_values(each.detach())
                found.append(self._views[at][1].clone())
            elif dtensor.is_sharded(each):
                found.append(some_values(each.detach().to_local()).clone())
        return found

    def _matches(self, probe: list[Any]) -> bool:
        return repr([each.tolist() for each in probe]) == repr(
            [each.tolist() for each in self._read_probe()[: len(probe)]]
        )

    def _copy_buffers(self) -> None:
        """Copies the buffers, which a forward pass may change, into one tensor for each type."""
        kinds: dict[object, list[tuple[Any, str]]] = {}
        self._large_buffers = []
        for table, name in self._buffers:
            if (buffer := table.get(name)) is None or torch.nn.parameter.is_lazy(buffer):
                continue
            is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided
            if is_plain and not buffer.is_quantized and buffer.nbytes <= _MAX_COPIED_BYTES:
                kinds.setdefault((buffer.dtype, buffer.device), []).append((table, name))
            else:
                self._large_buffers.append(buffer)
        self._large_versions = versions_of(self._large_buffers)
        self._small_buffers = []
        for places in kinds.values():
            like = [table[name] for table, name in places]
            with torch.no_grad():
                flat = torch._utils._flatten_dense_tensors(like)
                self._small_buffers.append((flat if like[1:] else flat.clone(), places, like))
