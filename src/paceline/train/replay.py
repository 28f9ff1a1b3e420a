"""Resumes at a commit from which the top of the loop is the wrong place to go on.

That is a commit after which the script may leave its loop or change a registered object, or one
inside an accumulation. The script then runs the steps that led to this commit again, and the commit
puts the saved state back. So the script's own code finds its place.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import by_rank, loop_source, randomness, repeating, sharding
from .holdings import GRADIENTS, Holdings
from .last_commit import LastCommit
from .packing import Packed, unpack
from .sampler import Sampler
from .saving import Content


class Planner:
    """Follows the commits, and gives a save the plan for a replay if that save needs a replay."""

    def __init__(self, holdings: Holdings, last: LastCommit) -> None:
        self._holdings, self._last = holdings, last
        self._samplers: dict[str, Sampler] = holdings.of_kind(Sampler)
        self._step = 0  # at which the replay would start
        self._copies: dict[str, Any] = {}
        self._positions: dict[str, tuple[int, int]] = {}
        self._site: loop_source.CommitSite | None = None
        self._sites: dict[tuple[str, int], loop_source.CommitSite] = {}
        self._is_in_step = False

    @property
    def has_code_after_commit(self) -> bool:
        return bool(self._site and self._site.effects)

    def note_commit(self, step: int) -> None:
        """Call it after the samplers have moved, while `LastCommit` has the commit of `step`."""
        self._site = loop_source.find_commit_site(self._sites, self._holdings.objects.values())
        self._is_in_step = True
        positions = {name: (s._epoch, s._done_before) for name, s in self._samplers.items()}
        is_new_epoch = any(
            epoch != self._positions.get(name, (-1, 0))[0] for name, (epoch, _) in positions.items()
        )
        if is_new_epoch or not self._is_counting_batches():
            self._step, self._copies, self._positions = step, self._last.copies, positions

    def note_epoch_end(self) -> None:
        self._is_in_step = False

    def plan(self, *, is_exiting: bool) -> dict[str, Any] | None:
        """Returns None if no replay is needed, or if the objects cannot be taken back."""
        last, names = self._last, self._holdings.others().keys() - self._samplers.keys()
        if not self._is_needed(is_exiting) or not names <= self._copies.keys() & last.copies.keys():
            return None
        is_copied = all(self._copies[name].data and last.copies[name].data for name in names)
        spans_epochs = any(each._spans_epochs for each in self._samplers.values())
        if spans_epochs or not is_copied or last.have_weights_changed():
            return None
        before = {name: self._copies[name].value() for name in names}
        if _has_weights(before):  # a script that only evaluates must get the saved weights
            return None
        return {
            "step": self._step,
            "positions": self._positions,
            "before": before,
            # A `save()` may come after the script has changed these.
            "after": {name: last.copies[name].value() for name in names},
            "groups": last.groups,
            "random": randomness.made_portable(last.random),
            "accumulating": last.is_accumulating,
        }

    def _is_counting_batches(self) -> bool:
        return self._last.is_accumulating and any(s._reading for s in self._samplers.values())

    def _is_needed(self, is_exiting: bool) -> bool:
        if not self._is_in_step or any(each._is_closed for each in self._samplers.values()):
            return False
        if self._is_counting_batches():
            return True
        site = self._site if self.has_code_after_commit else None
        return site is not None and site.has_pending_effect(is_exiting=is_exiting)


def _has_weights(state: Any) -> bool:
    return any(each.is_floating_point() and each.dim() for each in Packed(state).tensors)


class Replay:
    def __init__(self, holdings: Holdings, content: Content, plan: dict[str, Any]) -> None:
        """Takes the objects back to where the replay starts. `content` is the restored state."""
        self._holdings, self.step = holdings, content.step
        self._saved = Packed((*sharding.split(content.states), content.record, plan)).copy()
        holdings.load(plan["before"], [])
        for name, sampler in holdings.of_kind(Sampler).items():
            if name in plan["positions"]:
                epoch, done = plan["positions"][name]
                sampler.load_state_dict({**sampler.state_dict(), "epoch": epoch, "done": done})

    def content(self) -> Content:
        """What to save until the replay is over."""
        states, shards, record, plan = unpack(memoryview(self._saved))
        return Content(self.step, states, {**record, "replay": plan}, shards)

    def abandon(self) -> None:
        """For a script whose loop has ended before the replay has."""
        states, shards, _, _ = unpack(memoryview(self._saved))
        self._holdings.load(states, [shards])

    def finish(self, last: LastCommit, metrics: Mapping[str, Any]) -> None:
        states, shards, record, plan = unpack(memoryview(self._saved))
        states.update(plan["after"])
        # Loading would disturb a loader that is running, and that has come to its place by itself.
        for name, copy in last.copy_objects().items():
            is_sampler = isinstance(self._holdings.objects[name], Sampler)
            if is_sampler or (copy.data and _is_same(copy.value(), states[name])):
                del states[name]
        self._holdings.load(states, [shards])
        self._holdings.set_groups(unpack(memoryview(Packed(plan["groups"]).copy())))
        if plan["random"]:
            randomness.restore(plan["random"])
        repeating.put_back_metrics(metrics, record["metrics"])
        last.note_weights()
        last.note()
        last.is_accumulating = plan["accumulating"]
        last.gradients = {k: v for k, v in last.gradients.items() if k in states.get(GRADIENTS, ())}
        last.note_gradients()


def _is_same(state: Any, other: Any) -> bool:
    return by_rank.prints_of({"": state}) == by_rank.prints_of({"": other})
