"""Lets a resumed script repeat some of its code, and then undoes the effects on the state.

A run resumes at the top of its loop, and only the script's own code can set its variables. `Replay`
repeats steps after which the script leaves its loop, changes a registered object or continues an
accumulation. `EpochStart` and `LastStep` handle the start and the end of an epoch.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ..objects import by_rank, dtensor, rng
from ..objects.registry import GRADIENTS, Registry, is_scheduler
from ..sampler import Sampler
from ..saving.last_commit import LastCommit
from ..saving.saver import Content
from ..storage.packing import Packed, unpack
from . import loop_source


class Planner:
    """Follows the commits, and gives a save the plan for a replay if that save needs a replay."""

    def __init__(self, registry: Registry, last: LastCommit) -> None:
        self._registry, self._last = registry, last
        self._samplers: dict[str, Sampler] = registry.of_kind(Sampler)
        self._step = 0  # at which the replay would start
        self._copies: dict[str, Any] = {}
        self._next_copies: dict[str, Any] | None = None  # of the first commit of a longer replay
        self._positions: dict[str, tuple[int, int]] = {}
        self._site: loop_source.CommitSite | None = None
        self._sites: dict[tuple[str, int], loop_source.CommitSite] = {}
        self._is_in_step = False

    @property
    def has_code_after_commit(self) -> bool:
        return bool(self._site and self._site.effects)

    def note_commit(self, step: int) -> None:
        """Records a commit. Call it after the samplers have moved, and before `LastCommit.note`."""
        self._site = loop_source.find_commit_site(self._sites, self._registry.objects.values())
        self._is_in_step = True
        positions = {name: (s._epoch, s._done_before) for name, s in self._samplers.items()}
        is_new_epoch = any(
            epoch != self._positions.get(name, (-1, 0))[0] for name, (epoch, _) in positions.items()
        )
        if is_new_epoch or not self._is_counting_batches():
            self._step, self._copies, self._positions = step, self._last.copies, positions
            self._next_copies = None
        elif self._next_copies is None:
            self._next_copies = self._last.copies

    def note_epoch_end(self) -> None:
        self._is_in_step = False

    def plan(self, *, is_exiting: bool) -> dict[str, Any] | None:
        """Returns the plan, or None if no replay is needed or the objects cannot be rewound."""
        last, names = self._last, self._registry.others().keys() - self._samplers.keys()
        if not self._is_needed(is_exiting) or not names <= self._copies.keys() & last.copies.keys():
            return None
        is_copied = all(self._copies[name].data and last.copies[name].data for name in names)
        spans_epochs = any(each._spans_epochs for each in self._samplers.values())
        if spans_epochs or not is_copied or last.have_weights_changed():
            return None
        before = {name: self._state_at_start(name) for name in names}
        if _has_weights(before):  # a script that only evaluates must get the saved weights
            return None
        return {
            "step": self._step,
            "positions": self._positions,
            "before": before,
            # A `save()` may come after the script has changed these.
            "after": {name: last.copies[name].value() for name in names},
            "groups": last.groups,
            "random": rng.made_portable(last.random),
            "accumulating": last.is_accumulating,
            "site": self._site and (self._site.code.co_name, self._site.line),
        }

    def _state_at_start(self, name: str) -> Any:
        """Returns an object's state at the top of the first repeated step.

        The copy of the previous commit lacks what the script changed after that commit, such as a
        counter at which its loop starts. Those values are in the copy of the next commit.
        """
        state, value = self._copies[name].value(), self._registry.objects[name]
        keys = self._site.keys_changed(value) if self._site else None
        copy = (self._next_copies or self._last.copies).get(name)
        if keys is None or not (copy and copy.data):
            return state
        later = copy.value()
        are_dicts = isinstance(state, dict) and isinstance(later, dict)
        named = keys & later.keys() if are_dicts else set()
        # A method such as `step` may change any part of its object.
        if is_scheduler(value) or not (named or isinstance(value, dict)):
            return later
        state.update({key: later[key] for key in named})
        return state

    def _is_counting_batches(self) -> bool:
        return self._last.is_accumulating and any(s._counter for s in self._samplers.values())

    def _is_needed(self, is_exiting: bool) -> bool:
        if not self._is_in_step or any(each._is_closed for each in self._samplers.values()):
            return False
        if self._is_counting_batches():
            return True
        site = self._site if self.has_code_after_commit else None
        return site is not None and site.has_pending_effect(is_exiting=is_exiting)


def _has_weights(state: Any) -> bool:
    return any(each.is_floating_point() and each.dim() for each in Packed(state).tensors)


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
        tensors = [each for each in tensors if not torch.nn.parameter.is_lazy(each)]
        self._copies = [(each, _local_data(each).to("cpu", copy=True)) for each in tensors]
        self._hooks = []
        for optimizer in registry.optimizers.values():
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__
                self._hooks.append(optimizer.register_step_post_hook(self._put_back))

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _put_back(self, *_: object) -> None:
        if not (self._site and loop_source.is_in_loop(*self._site)):
            return
        for tensor, copy in self._copies:
            with contextlib.suppress(RuntimeError):  # such as an expanded or a resized buffer
                _local_data(tensor).copy_(copy)


def _local_data(tensor: Any) -> Any:
    """Returns an alias whose changes do not invalidate a graph that the script still needs."""
    return (tensor.detach().to_local() if dtensor.is_sharded(tensor) else tensor).data


class Replay:
    """Holds the saved state while the script repeats the steps that led to it."""

    def __init__(self, registry: Registry, content: Content, plan: dict[str, Any]) -> None:
        """Takes the objects back to where the replay starts. `content` is the restored state."""
        self._registry, self.step = registry, content.step
        self._saved = Packed((*dtensor.split(content.states), content.record, plan)).copy()
        held = _HeldWeights(registry, plan.get("site"))
        self.release_weights = weakref.finalize(self, held.release)
        registry.load(plan["before"], [])
        for name, sampler in registry.of_kind(Sampler).items():
            if name in plan["positions"]:
                epoch, done = plan["positions"][name]
                sampler.load_state_dict({**sampler.state_dict(), "epoch": epoch, "done": done})

    def content(self) -> Content:
        """Returns what to save until the replay is over."""
        states, shards, record, plan = unpack(memoryview(self._saved))
        return Content(self.step, states, {**record, "replay": plan}, shards)

    def abandon(self) -> None:
        """Restores the saved state, for a script whose loop has ended before the replay has."""
        self.release_weights()
        states, shards, _, _ = unpack(memoryview(self._saved))
        self._registry.load(states, [shards])

    def finish(self, last: LastCommit, metrics: Mapping[str, Any]) -> None:
        """Restores the saved state, at the commit that was saved."""
        self.release_weights()
        states, shards, record, plan = unpack(memoryview(self._saved))
        states.update(plan["after"])
        # Loading would disturb a running loader that has reached its position by itself.
        for name, copy in last.copy_objects().items():
            is_sampler = isinstance(self._registry.objects[name], Sampler)
            if is_sampler or (copy.data and _is_same(copy.value(), states[name])):
                del states[name]
        self._registry.load(states, [shards])
        self._registry.set_groups(unpack(memoryview(Packed(plan["groups"]).copy())))
        if plan["random"]:
            rng.restore(plan["random"])
        _restore_metrics(metrics, record["metrics"])
        last.note_weights()
        last.note()
        last.is_accumulating = plan["accumulating"]
        last.gradients = {k: v for k, v in last.gradients.items() if k in states.get(GRADIENTS, ())}
        last.note_gradients()


def _is_same(state: Any, other: Any) -> bool:
    return by_rank.hashes_of({"": state}) == by_rank.hashes_of({"": other})


def _is_number(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1


def copy_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() for name, value in metrics.items() if _is_number(value)}


def _restore_metrics(metrics: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in metrics.keys() & saved.keys():
        if _is_number(metrics[name]):
            metrics[name].data.copy_(saved[name])


class EpochStart:
    """Undoes what the script's code at the start of a resumed epoch does a second time."""

    def __init__(self, registry: Registry, last: LastCommit, modules: dict[str, Any]) -> None:
        """Call it before that code runs. `modules` has the saved states of the modules."""
        self._registry, self._last, self._modules = registry, last, modules
        self._buffers = last.buffer_versions()
        self._objects, self._groups = last.copy_objects(), registry.groups()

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
        self._registry.load(changed, [])
        self._last.note_weights()
        self._registry.set_groups(self._groups)


class LastStep:
    """Undoes an epoch's last step, which the script repeats to set its loop variables."""

    def __init__(self, registry: Registry, content: Content) -> None:
        self._registry = registry
        self._saved = Packed((*dtensor.split(content.states), content.record)).copy()

    def undo(self, metrics: Mapping[str, Any]) -> None:
        """Restores the saved state, and gives the tensors in `metrics` their saved values."""
        states, shards, record = unpack(memoryview(self._saved))
        self._registry.load(states, [shards])
        for sampler in self._registry.samplers:
            sampler._is_resumed, sampler._is_over = False, sampler._awaits_epoch_end()
        rng.restore(record["random"])
        _restore_metrics(metrics, record["metrics"])
