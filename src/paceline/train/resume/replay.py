"""Lets a resumed script repeat some of its code, and then undoes the effects on the state.

A run resumes at the top of its loop, and only the script's own code can set its variables. `Replay`
repeats the steps that `planner` has chosen. `EpochStart` and `LastStep` handle the start and
the end of an epoch.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..objects import by_rank, dtensor, rng
from ..objects.registry import GRADIENTS, Registry
from ..sampler import Sampler
from ..saving.last_commit import LastCommit
from ..saving.saver import Content
from ..storage.packing import Packed, unpack
from . import loop_source, tracing, variables
from .after_commit import CommitSite


class _HeldWeights:
    """Puts the saved weights back after each step of an optimizer.

    The script may evaluate or write the model before it commits. It must see the weights that it
    saw in its first run, or it would keep a best model under the score of other weights.
    """

    def __init__(self, registry: Registry, site: tuple[str, int] | None) -> None:
        """`site` is the commit. A script may skip that loop, and use the optimizer elsewhere."""
        self._site = site
        groups = [group for each in registry.optimizers.values() for group in each.param_groups]
        tensors = [each for group in groups for each in group["params"]]
        tensors += [
            buffer
            for model in registry.of_kind(torch.nn.Module).values()
            for layer in model.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if name not in layer._non_persistent_buffers_set
        ]
        self._copies = _copies_of(tensors)
        self._hooks = []
        for optimizer in registry.optimizers.values():
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__
                self._hooks.append(optimizer.register_step_post_hook(self._put_back))

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _put_back(self, *_: object) -> None:
        if self._site and loop_source.is_in_loop(*self._site):
            _copy_back(self._copies)


def _copies_of(tensors: Iterable[Any]) -> list[tuple[Any, Any]]:
    found = [each for each in tensors if not torch.nn.parameter.is_lazy(each)]
    return [(each, _local_data(each).to("cpu", copy=True)) for each in found]


def _copy_back(copies: list[tuple[Any, Any]]) -> None:
    for tensor, copy in copies:
        with contextlib.suppress(RuntimeError):  # such as an expanded or a resized buffer
            _local_data(tensor).copy_(copy)


def _local_data(tensor: Any) -> Any:
    """Returns an alias whose changes do not invalidate a graph that the script still needs."""
    return (tensor.detach().to_local() if dtensor.is_sharded(tensor) else tensor).data


class Replay:
    """Holds the saved state while the script repeats the steps that led to it."""

    def __init__(
        self, registry: Registry, content: Content, plan: dict[str, Any], start: dict[str, Any]
    ) -> None:
        """Takes the objects back to their states in `start`. `content` is the restored state."""
        self._registry, self.step = registry, content.step
        self._saved = Packed((*dtensor.split(content.states), content.record, plan)).copy()
        held = _HeldWeights(registry, plan.get("site"))
        self.release_weights = weakref.finalize(self, held.release)
        self._draws = plan["draws"]
        registry.load(
            {path[0]: start[path[0]] for path, _ in plan["before"] if path[0] in start}, []
        )
        self.note_step(plan["step"])
        for name, sampler in registry.of_kind(Sampler).items():
            if name in plan["positions"]:
                epoch, done = plan["positions"][name]
                sampler.load_state_dict({**sampler.state_dict(), "epoch": epoch, "done": done})

    def note_step(self, step: int) -> None:
        """Sets the generators before the last repeated step, so that it draws the same batch."""
        if self._draws and step == self.step - 1:
            rng.restore(self._draws)

    def content(self) -> Content:
        """Returns what to save until the replay is over."""
        states, shards, record, plan = unpack(memoryview(self._saved))
        return Content(self.step, states, {**record, "replay": plan}, shards)

    def abandon(self) -> None:
        """Restores the saved state, for a script whose loop has ended before the replay has."""
        self.release_weights()
        states, shards, _, _ = unpack(memoryview(self._saved))
        self._registry.load(states, [shards])

    def finish(self, last: LastCommit, site: CommitSite | None, metrics: Mapping[str, Any]) -> None:
        """Restores the saved state, at the commit that was saved."""
        self.release_weights()
        states, shards, record, plan = unpack(memoryview(self._saved))
        states = with_changes(states, plan["after"])
        # Loading would disturb a running loader that has reached its position by itself.
        for name, copy in last.copy_objects().items():
            is_sampler = isinstance(self._registry.objects[name], Sampler)
            if is_sampler or (copy.data and _is_same(copy.value(), states[name])):
                del states[name]
        self._registry.load(states, [shards])
        self._registry.set_groups(unpack(memoryview(Packed(plan["groups"]).copy())))
        if plan["random"]:
            rng.restore(plan["random"])
        variables.restore(metrics, record["metrics"])
        if site and plan.get("whole"):
            tracing.after_step(site.code, site.line, self._undo_rest_of_step)
        last.note_weights()
        last.note()
        last.is_accumulating = plan["accumulating"]
        last.gradients = {k: v for k, v in last.gradients.items() if k in states.get(GRADIENTS, ())}
        last.note_gradients()

    def _undo_rest_of_step(self) -> None:
        states, shards, _, _ = unpack(memoryview(self._saved))
        samplers = self._registry.of_kind(Sampler)
        self._registry.load({k: v for k, v in states.items() if k not in samplers}, [shards])


def _is_same(state: Any, other: Any) -> bool:
    return by_rank.hashes_of({"": state}) == by_rank.hashes_of({"": other})


def with_changes(states: dict[str, Any], changes: by_rank.Own) -> dict[str, Any]:
    return by_rank.overlaid(states, [each for each in changes if each[0][0] in states])


class EpochStart:
    """Undoes what the script's code at the start of a resumed epoch does a second time."""

    def __init__(self, registry: Registry, last: LastCommit, modules: dict[str, Any]) -> None:
        """Call it before that code runs. `modules` has the saved states of the modules."""
        self._registry, self._last, self._modules = registry, last, modules
        self._buffers = last.buffer_versions()
        self._objects, self._groups = last.copy_objects(), registry.groups()
        # The saved state of sharded weights is gone, and their shards are quick to copy.
        self._shards = _copies_of(() if modules else (each for _, each in registry.weights()))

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
            _copy_back(self._shards)
        self._registry.load(changed, [])
        self._last.note_weights()
        self._registry.set_groups(self._groups)


class LastStep:
    """Undoes an epoch's last step, which the script repeats to set its loop variables."""

    def __init__(self, registry: Registry, content: Content) -> None:
        self._registry = registry
        self._saved = Packed((*dtensor.split(content.states), content.record)).copy()

    def undo(self, metrics: Mapping[str, Any]) -> None:
        """Restores the saved state, the tensors in `metrics` and the script's variables."""
        states, shards, record = unpack(memoryview(self._saved))
        self._registry.load(states, [shards])
        for sampler in self._registry.samplers:
            sampler._is_resumed, sampler._is_over = False, sampler._awaits_epoch_end()
        rng.restore(record["random"])
        variables.restore(metrics, record["metrics"])
