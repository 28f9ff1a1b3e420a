"""Leads a restored run back to the place in its loop at which the state was saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from ..objects import rng
from ..objects.registry import Registry
from ..sampler import Sampler
from ..saving.last_commit import LastCommit
from ..saving.saver import Content
from . import loop_source
from .planner import Planner
from .replay import EpochStart, LastStep, Replay, with_changes
from .restore import Restored
from .variables import take_back_counters


class Resumption:
    """Holds what the script repeats before its first new commit. Without a restore it does nothing.

    `capture` returns the present state, which each kind of repetition restores when it ends.
    """

    def __init__(self, registry: Registry, last: LastCommit, planner: Planner) -> None:
        self._registry, self._last, self._planner = registry, last, planner
        self.replay: Replay | None = None
        self._last_step: LastStep | None = None
        self._epoch_start: EpochStart | None = None
        self._random: dict[str, Any] | None = None
        self._modules: dict[str, Any] = {}

    @property
    def is_repeating(self) -> bool:
        return bool(self.replay or self._last_step)

    def begin(self, restored: Restored) -> None:
        self._random, self._modules = restored.random, restored.modules
        self._last.gradients = restored.gradients

    def begin_replay(self, restored: Restored, capture: Callable[[], Content]) -> int | None:
        """Takes the small objects back if the state has a plan for that, and returns the step."""
        plan, others = restored.replay, dict(restored.others)
        restored.others.clear()
        if restored.scores is not None:
            scores = {} if plan else restored.scores
            self._planner.variables.expect({**restored.metrics, **scores})
        if plan:
            others = with_changes(others, plan["before"])
            self.replay = Replay(self._registry, capture(), plan, others)
            self._random = plan["draws"]
        self._last.note_restored(others)
        return plan["step"] if plan else None

    def resume_epoch(
        self, sampler: Sampler, frame: FrameType | None, step: int, capture: Callable[[], Content]
    ) -> int:
        """Returns the step at which the script goes on, which may be the step before."""
        if self.is_repeating or self._epoch_start:
            return step
        self._set_random()
        if sampler._awaits_epoch_end() and loop_source.uses_last_batch(frame):
            self._last_step = LastStep(self._registry, capture())
            take_back_counters(step)
            sampler._done, step = sampler._done_before, step - 1
        if sampler._is_partial:
            self._epoch_start = EpochStart(self._registry, self._last, self._modules)
        return step

    def resume_batches(self) -> None:
        if self._epoch_start:
            self._epoch_start.undo()
        self._planner.variables.restore_sums()
        self._epoch_start = None
        self._set_random()

    def note_commit(self, step: int, metrics: Mapping[str, Any], *, copy_all: bool) -> None:
        """Records the commit that follows `step`. At the saved commit, it restores the state."""
        if self._last_step:
            self._last_step.undo(metrics)
            self._last_step = None
        self._planner.note_commit(step)
        if self.replay and step + 1 == self.replay.step:
            self.replay.finish(self._last, self._planner.site, metrics)
            self.replay = None
            return
        if self.replay:
            self.replay.note_step(step + 1)
        self._last.note(copy_all=copy_all and self._planner.may_replay)

    def abandon_replay(self, step: int) -> int:
        """Call it when the loop has ended. Returns the saved step if a replay is not over."""
        if self.replay:
            self.replay.abandon()
            step, self.replay = self.replay.step, None
        return step

    def release_snapshot(self) -> None:
        """Call it before a save, which reuses the memory that holds the restored modules."""
        self._modules.clear()

    def end(self) -> None:
        self._random = self._epoch_start = None
        self.release_snapshot()

    def _set_random(self) -> None:
        """Restores the generators. A loader draws a number as it starts, so it calls this again."""
        if self._random:
            rng.restore(self._random)
