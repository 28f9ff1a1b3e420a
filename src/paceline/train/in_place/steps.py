"""Marks the top of each step, and takes the script back to that mark after a void step."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..objects import rng
from ..sampler import Position, Sampler, Split
from ..saving.last_commit import LastCommit
from ..saving.saver import Content
from .ddp import Modules
from .own_parts import OwnParts
from .rollback import Rollback
from .script_loop.loop import Loop
from .setup_record import CallSite

if TYPE_CHECKING:
    from ..state import State


class Mark(NamedTuple):
    """Where the script is, as it fetches the first batch of a step. It is equal on all ranks."""

    step: int
    total: int | None
    position: Position
    loop: Any
    forward_flags: dict[int, bool]
    has_gradient: list[bool]  # for each parameter


@dataclass
class Usage:
    """What the script has been seen to do."""

    batches: int = 1  # the most in one step
    commits: int = 1
    reads_weight: bool = False
    # The calls of its own collectives. A barrier does not depend on the number of ranks.
    in_last_step: set[CallSite] = field(default_factory=set)
    at_epoch_end: set[CallSite] = field(default_factory=set)
    sized: CallSite | None = None


class Steps:
    """A step is what lies between two uses of the gradients. It may have several commits."""

    def __init__(self, state: State) -> None:
        self.state: State = weakref.proxy(state)
        self.registry = registry = state._registry
        ((self._sampler_name, self.sampler),) = registry.of_kind(Sampler).items()
        self._parameters = registry.distinct_parameters()
        self.modules = Modules(registry)
        self.own, self.usage = OwnParts(registry), Usage()
        this = weakref.proxy(self)  # a cycle would keep the model after the script has freed it
        self.loop = Loop(registry, lambda: this.state.step)
        self.mark: Mark | None = None
        self.commit_at_mark: Content | None = None  # see `fallback`
        self.calls: set[CallSite] = set()  # of the script's collectives since the mark
        self.has_reduced = False  # DDP has sent gradients since the mark
        self._obstacle = self.size_obstacle = ""
        self.rollback: Rollback | None = None  # while the step is void
        self.has_void_commit = self.has_commit = False
        self._small = LastCommit(registry)
        self._counter: object = None

    @property
    def obstacle(self) -> str:
        of_loop = self.mark.loop.obstacle if self.mark else ""
        return self._obstacle or of_loop or self.own.obstacle or self.modules.obstacle

    @property
    def is_at_top(self) -> bool:
        state, counter = self.state, self.sampler._counter
        is_busy = state._resumption.is_repeating or state._last.is_accumulating
        return bool(counter and counter.is_committed and not is_busy and not state._last.gradients)

    @property
    def begins_loader(self) -> bool:
        counter = self.sampler._counter
        is_first = self.mark and not self.mark.position.committed
        return bool(is_first and counter and not counter.has_persistent_workers)

    @property
    def ends_epoch(self) -> bool:
        return len(self.sampler._starts(self.sampler._done)) <= self.usage.batches

    @property
    def ends_training(self) -> bool:
        assert self.mark
        total, usage = self.mark.total, self.usage
        if total is not None and total - self.mark.step <= usage.commits:
            return True
        sizes = {"batches": usage.batches, "commits": usage.commits}
        return self.loop.ends_training(self.mark.loop, ends_epoch=self.ends_epoch, **sizes)

    def take_mark(self) -> None:
        earlier, usage, position = self.mark, self.usage, self.sampler._position()
        if earlier and not self.has_reduced and self._small.have_weights_changed():
            self._obstacle = (
                "a step has changed the weights, but DDP has not averaged its gradients"
            )
        if earlier and self._counter is self.sampler._counter:
            usage.batches = max(usage.batches, position.committed - earlier.position.committed)
            usage.commits = max(usage.commits, self.state.step - earlier.step)
            usage.in_last_step = self.calls
        elif earlier:
            usage.at_epoch_end = self.calls - usage.in_last_step
        usage.reads_weight |= self.sampler._is_weight_read
        self.commit_at_mark = None
        self.mark = Mark(
            self.state.step,
            self.state._total,
            position,
            self.loop.capture(),
            self.modules.forward_flags(),
            [each.grad is not None for each in self._parameters],
        )
        self._begin()

    def early_end(self) -> str:
        """Returns a reason if the loop would end after a void step, and not make it again."""
        assert self.mark
        return self.loop.early_end(self.mark.loop, batches=self.usage.batches)

    def send_own_parts(self, rank: int, version: int) -> None:
        assert self.mark
        self.own.note_differing(self.state._saver.differing)
        self.own.send_top(rank, self.mark.step, version, self._small, self.mark.loop.sums())

    def at_top(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """Returns the states and the generators at the mark, or None if they no longer exist."""
        if self.mark is None:
            return None
        if self.rollback:
            states = self.registry.states() if self.rollback.apply() else None
            random = self.rollback.random
        elif self._small.copies.keys() >= self.registry.others().keys():
            states, random = self._small.states(), rng.made_portable(self._small.random)
        else:
            return None
        if states is None:
            return None
        return {**states, self._sampler_name: self.sampler._state_at(self.mark.position)}, random

    def can_reach(self, position: Position) -> bool:
        """Returns whether the script's loop over the batches can be put at that position."""
        is_same_pass = self._counter is self.sampler._counter
        return self.mark is None or (is_same_pass and position[:2] == self.mark.position[:2])

    def load(self, states: dict[str, Any], mark: Mark) -> None:
        """Takes the state of a peer."""
        if self.mark is None:
            self.sampler._prepare_for(mark.position)
        self.registry.load({k: v for k, v in states.items() if k != self._sampler_name}, [])
        self.mark, self.commit_at_mark = mark, None

    def make_void(self, states: dict[str, Any], random: dict[str, Any]) -> None:
        """From now on, nothing that the script does counts, until it fetches a step's batch."""
        assert self.mark
        if self.rollback:
            self.rollback.close()
        self.rollback, self.has_void_commit = Rollback(self.registry, states, random), False
        self._return_to(self.mark)
        self.has_commit = False

    def undo(self) -> str:
        """Restores the objects. Returns why it cannot, if it cannot."""
        assert self.rollback
        if not self.rollback.apply():
            return "the script changes its weights outside the optimizer's step"
        return ""

    def roll_back(self, split: Split) -> str:
        """Call it inside a fetch. Returns why the step cannot be made again, if it cannot."""
        assert self.mark
        assert self.rollback
        if problem := self.undo() or self.loop.restore(self.mark.loop):
            return problem
        self.sampler._rewind(self.mark.position, split)
        self.modules.set_forward_flags(self.mark.forward_flags)
        for parameter, has_gradient in zip(self._parameters, self.mark.has_gradient):
            is_kept = has_gradient and parameter.grad is not None
            parameter.grad = parameter.grad.zero_() if is_kept else None
        self.rollback.close()
        self.rollback = None
        self._return_to(self.mark)
        self._begin()
        return ""

    def close(self) -> None:
        self._small.close()
        if self.rollback:
            self.rollback.close()

    def _return_to(self, mark: Mark) -> None:
        state = self.state
        state._step, state._total, state._metrics = mark.step, mark.total, {}
        state._planner.forget_steps()
        state._last.reset()

    def _begin(self) -> None:
        self._small.reset()
        self.calls, self.has_reduced, self._counter = set(), False, self.sampler._counter
