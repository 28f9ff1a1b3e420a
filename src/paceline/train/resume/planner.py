"""Follows the commits, and decides which steps a run must repeat if it resumes from a save."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..objects import by_rank, fingerprints, rng
from ..objects.registry import Registry, state_of
from ..sampler import Sampler
from ..saving.last_commit import LastCommit
from . import after_commit
from .loop_variables import BEST
from .variables import Values, Variables


class _Step(NamedTuple):
    """A committed step, with what was known at the commit before it."""

    number: int
    copies: dict[str, Any]
    random: dict[str, Any]
    positions: dict[str, tuple[int, int]]


class Planner:
    """Gives a save the plan for a `Replay`, if that save needs a replay."""

    def __init__(self, registry: Registry, last: LastCommit) -> None:
        self._registry, self._last = registry, last
        self._samplers: dict[str, Sampler] = registry.of_kind(Sampler)
        self._names = registry.others().keys() - self._samplers.keys()
        self._steps: list[_Step] = []  # the first two that a replay would repeat
        self._first_number: int | None = None
        self._first: list[by_rank.Hashes] = []  # at the round's start and its first two commits
        self.site: after_commit.CommitSite | None = None
        self._sites = after_commit.CommitSites(registry)
        self._is_in_step = self._is_whole_epoch = False
        self.variables = Variables()
        self.is_step_over = False  # the code after the commit has run as well

    @property
    def may_replay(self) -> bool:
        return bool(self.site and self.site.effects) or self._draws_ahead()

    def must_wait(self) -> bool:
        """Returns whether a save may need a replay that is exact only after a later commit."""
        if not (self._is_in_step and self.may_replay):
            return False
        # An evaluation before the optimizer's step would see other weights when it is repeated,
        # and could replace the best model with a worse model.
        earlier, now = map(_best_scores, (self._steps[0].copies, self._last.copies))
        return earlier != now or self.variables.must_wait() or not self._can_rewind()

    def note_commit(self, number: int) -> None:
        """Records a commit. Call it after the samplers have moved, and before `LastCommit.note`."""
        self.site = self._sites.current()
        self._is_in_step, self.is_step_over, last = True, False, self._last
        self._is_whole_epoch = any(each._is_closed for each in self._samplers.values())
        positions = {name: (s._epoch, s._done_before) for name, s in self._samplers.items()}
        step = _Step(number, last.copies, last.random, positions)
        if not self._first:
            self._first_number = number
        if len(self._first) < 3:
            self._first.append(by_rank.hashes_of(self._values(last.copies)))
        if self._steps and self._is_counting_batches() and _is_same_epoch(self._steps[0], step):
            self._steps = [*self._steps, step][:2]
        else:
            self._steps = [*self._steps[-1:], step] if self._draws_ahead() else [step]

    def results(self, metrics: Mapping[str, Any], *, ends_epoch: bool) -> Values:
        """Returns the metrics and the script's variables that a resumed run may need."""
        may_repeat = ends_epoch or self.may_replay
        return self.variables.at_commit(self.site, metrics, may_repeat=may_repeat)

    def states_at_exit(self) -> dict[str, Any] | None:
        """Returns the states of the last commit, or else those after the code that followed it."""
        last = self._last
        if (states := last.states()) is not None or not (self.site and self.site.effects):
            return states
        if last.needs_peers or last.gradients or last.has_trained() or not self._can_rewind():
            return None
        self.is_step_over = True  # as when the script has updated an average of the weights
        return self._registry.states()

    def forget_steps(self) -> None:
        self._steps, self._is_in_step = [], False

    def note_epoch_end(self) -> None:
        self._is_in_step = False

    def plan(self, *, is_exiting: bool) -> dict[str, Any] | None:
        """Returns the plan, or None if no rank can need it or the objects cannot be rewound."""
        last, site = self._last, self.site
        is_always_needed = self._is_counting_batches() or self._draws_ahead()
        is_closed = any(each._is_closed for each in self._samplers.values())
        is_open = self._is_in_step and (self._is_whole_epoch or not is_closed)
        if not (is_open and (is_always_needed or self.may_replay) and self._can_rewind()):
            return None
        is_lost = last.have_weights_changed() or not all(
            c.is_intact() for c in last.copies.values()
        )
        if is_lost and not self.is_step_over:
            return None
        is_pending = site and site.has_pending_effect(
            is_exiting=is_exiting, is_step_over=self.is_step_over
        )
        saved = committed = self._values(last.copies)
        if not is_exiting:  # a `save()` may come after the script has changed the objects
            saved = {name: state_of(self._registry.objects[name]) for name in committed}
        return {
            # All ranks repeat the step if any rank needs that, as for an evaluation on rank 0.
            "needed": is_always_needed or is_pending,
            # The state of the commit is lost, so the state after the whole step is restored.
            "whole": is_lost,
            "step": self._steps[0].number,
            "positions": self._steps[0].positions,
            "before": _changes(saved, self._states_at_start(committed)),
            "after": _changes(saved, committed),
            "groups": last.groups,
            "random": rng.made_portable(last.random),
            "draws": rng.made_portable(self._steps[-1].random),
            "accumulating": last.is_accumulating,
            "site": site and (site.code.co_name, site.line),
        }

    def _values(self, copies: dict[str, Any]) -> dict[str, Any]:
        return {name: copies[name].value() for name in self._names & copies.keys()}

    def _states_at_start(self, committed: dict[str, Any]) -> dict[str, Any]:
        """Returns the objects' states at the top of the first repeated step.

        The copy of the previous commit lacks what the script changed after that commit, such as a
        counter at which its loop starts. Those values are in the copy of the next commit. The
        round's first steps reveal such a counter: only the second commit finds it changed.
        """
        start, parts = self._values(self._steps[0].copies), []
        at_top, first, second = [*self._first, *[by_rank.hashes_of(committed)] * 2][:3]
        if self.site and self._steps[0].number != self._first_number:
            later = self._values(self._steps[1].copies) if self._steps[1:] else committed
            for path, value in _leaves(later):
                is_named = self.site.may_change(self._registry.objects[path[0]], path[1:2])
                if at_top.get(path) == first.get(path):
                    is_set_after = is_named or first.get(path) != second.get(path)
                else:
                    is_set_after = is_named and path not in at_top
                parts += [(path, value)] if is_set_after else []
        # A script that only evaluates must get the saved weights.
        parts += [(path, value) for path, value in _leaves(committed) if _is_weight(value)]
        for part in parts:
            with contextlib.suppress(LookupError):  # its container did not exist yet
                start = by_rank.overlaid(start, [part])
        return start

    def _draws_ahead(self) -> bool:
        return bool(self.site and self.site.draws_ahead and not self._samplers)

    def _is_counting_batches(self) -> bool:
        return self._last.is_accumulating and any(s._counter for s in self._samplers.values())

    def _can_rewind(self) -> bool:
        copied = self._steps[0].copies.keys() & self._last.copies.keys()
        spans_epochs = any(each._spans_epochs for each in self._samplers.values())
        return self._names - self._last.never_copied <= copied and not spans_epochs


def _is_same_epoch(step: _Step, other: _Step) -> bool:
    return all(step.positions[name][0] == epoch for name, (epoch, _) in other.positions.items())


def _leaves(states: dict[str, Any]) -> by_rank.Own:
    found = (part for name in states for part in fingerprints.parts(states[name], (name,)))
    return [(path, value) for path, value in found if not fingerprints.is_container(value)]


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 0


def _best_scores(copies: dict[str, Any]) -> list[int]:
    found = _leaves({name: each.value() for name, each in copies.items() if each.data})
    return [fingerprints.of_part(v) for path, v in found if any(map(BEST.search, map(str, path)))]


def _changes(old: dict[str, Any], new: dict[str, Any]) -> by_rank.Own:
    hashes = by_rank.hashes_of(new)
    return by_rank.own_parts(new, hashes, by_rank.differing([by_rank.hashes_of(old), hashes]))
