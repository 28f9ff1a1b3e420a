"""Connects a `State` that does not recover in place to a `FaultSaver`.

A rank's journal has all that a snapshot at the same commit would have, except the modules and the
optimizers. The survivor adds its own, which must be equal on all ranks.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import supervisor_client
from ..objects import rng
from ..objects.registry import WholeTrainer, state_of
from .at_fault import BUFFERS, SWITCH_VARIABLE, FaultSaver
from .early_exit import save_for_all
from .journal import dumps
from .saver import Content

if TYPE_CHECKING:
    from ..state import State


class Survivor:
    """It has no strong reference to the State, which the script may free."""

    def __init__(self, state: State) -> None:
        self._state: State = weakref.proxy(state)
        this = weakref.proxy(self)  # a cycle would keep the model after the script has freed it
        # Snapshots of short steps are frequent, so their journal would cost more than it saves.
        self.faults = FaultSaver(
            tuple, lambda: this._capture(), lambda *each: this._write(*each), cheap_seconds=0
        )
        self._modules = state._registry.of_kind(torch.nn.Module)
        self._hooks: list[Any] = []
        is_wanted = supervisor_client.is_available() or SWITCH_VARIABLE in os.environ
        is_plain = not state._registry.of_kind(WholeTrainer) and not state._registry.is_sharded
        self._is_possible, self._can_start = is_wanted and is_plain, state._peers.size > 1

    def start(self) -> None:
        """All ranks call it after each snapshot, which has compared their states."""
        if not self._can_start:
            return
        self._can_start, state = False, self._state
        optimizers = list(state._registry.optimizers.values())
        is_possible = self._is_possible and optimizers and self._is_replicated()
        if state._peers.all_max([not is_possible])[0]:  # the ranks may have different objects
            return
        modules = torch.nn.ModuleList(self._modules.values())
        self.faults.start(state._directory, state._peers, modules, optimizers, is_compared=True)
        for each in optimizers:
            with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__
                self._hooks.append(each.register_step_pre_hook(self._before_step))

    def close(self) -> None:
        self._can_start = False
        self.faults.close()
        while self._hooks:
            self._hooks.pop().remove()

    def note_commit(self, *, must_wait: bool) -> None:
        if not self._hooks:
            return
        state, last = self._state, self._state._last
        if must_wait or last.gradients or last.never_copied or state._planner.must_wait():
            self.faults.skip_step()
        else:
            self.faults.note_step(state.step, ())

    def _before_step(self, *_: object) -> None:
        self.faults.before_update()

    def _is_replicated(self) -> bool:
        others = self._state._registry.others()
        return all(name.partition(".")[0] in others for name in self._state._saver.rank_specific)

    def _capture(self) -> dict[str, Any]:
        state = self._state
        return {
            "step": state.step,
            "weights": dumps(state._last._probe),
            "record": state._record(rng.capture()),
            "objects": {name: state_of(each) for name, each in state._registry.others().items()},
        }

    def _write(self, step: int, parts: list[Any]) -> Path | None:
        state, first = self._state, parts[0]
        is_equal = all(
            (each["step"], each["weights"]) == (step, first["weights"]) for each in parts
        )
        if not (is_equal and self._is_replicated()) or state._is_replaced:
            return None
        objects = state._registry.objects.items()
        states = {name: state_of(each) for name, each in objects if name not in first["objects"]}
        records = [{**each["record"], "own": self._own(each)} for each in parts]
        content = Content(step, {**states, **first["objects"]}, records[0])
        return save_for_all(state._saver, content, records, kept=False)

    def _own(self, part: dict[str, Any]) -> list[Any]:
        """Returns the path and the value of a rank's small objects and changing buffers."""
        own: list[Any] = [((name,), each) for name, each in part["objects"].items()]
        for name, module in self._modules.items():
            for prefix, layer in module.named_modules(remove_duplicate=False):
                buffers = part[BUFFERS].get(id(layer._buffers), {}).items()
                own += [((name, f"{prefix}.{key}".lstrip(".")), each) for key, each in buffers]
        return own
