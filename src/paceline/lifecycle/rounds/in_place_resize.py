"""Adds or removes the replicas with the highest ranks, while the other ranks keep running."""

from dataclasses import replace

from paceline.api.status import (
    Incident,
    MemberState,
    Slot,
    slot_name,
    to_ranges,
)
from paceline.diagnosis.causes import RESIZED
from paceline.lifecycle.desired_state import desired_slots, ready_to_join, resize_message
from paceline.lifecycle.failures import failure_policy
from paceline.lifecycle.rounds import in_place_members as members
from paceline.lifecycle.rounds.in_place_editor import RestartNeeded
from paceline.lifecycle.rounds.in_place_joiners import JoinerEditor
from paceline.lifecycle.rounds.membership import is_finishing


class ResizeEditor(JoinerEditor):
    def _resize(self) -> None:
        inputs, group = self._inputs, self._group
        target = desired_slots(inputs, self._status)
        if not group.attempts and target == group.slots:
            return
        if is_finishing(inputs, group):
            self._cancel_growth()
            return
        slots = members.sized_slots(inputs, group)
        new = target.difference(slots) - inputs.plan.held
        if removed := [slot for slot in slots if slot not in target]:
            self._cancel_growth()
            self._shrink(slots, removed)
        elif held := group.held:
            self._follow_growth(slots, held, new)
        elif ready := ready_to_join(inputs, new):
            self._grow(slots, ready)

    def _check_resize(self, staying: set[Slot], changing: set[Slot]) -> None:
        ranks = self._ranks()
        self._check_survivors([each for each in ranks if each[0].slot in staying], changing)
        if fixed := next((state.fixed for _, state in ranks if state.fixed), ""):
            raise RestartNeeded(fixed)

    def _shrink(self, slots: list[Slot], removed: list[Slot]) -> None:
        staying = slots[: -len(removed)]
        self._check_resize(set(slots).difference(removed), set(removed))
        if removed != slots[len(staying) :]:
            raise RestartNeeded(f"{slot_name(removed[0])} does not have the highest ranks")
        for slot in removed:
            attempt = self._group.attempt(slot)
            if attempt.state == MemberState.ABSENT:
                self._remove(slot)
            elif attempt.ending:
                self._amend(slot, ending=replace(attempt.ending, planned=True))
            else:
                grace = self._inputs.plan.grace
                self._end_attempt(slot, RESIZED, "removed by a resize", grace, planned=True)
        for slot in members.incomplete_slots(self._inputs, self._group):
            for rank in self._group.attempt(slot).outside:
                self._retry(slot, rank, 0)  # it was started for the earlier world size
        self._count_resize(len(slots), len(staying))
        self._advance()

    def _grow(self, slots: list[Slot], new: set[Slot]) -> None:
        inputs, group = self._inputs, self._group
        if self._is_done() or not group.running:
            return
        self._check_resize(set(slots), new)
        if len(slots) < len(group.slots) or members.incomplete_slots(inputs, group):
            return  # one change at a time, so that each joiner knows its world size
        if not all(map(self._can_join, new)):
            return
        grown = replace(group, members=to_ranges(group.slots | new))
        if list(inputs.rank_order(grown)[: len(slots)]) != slots:
            raise RestartNeeded("the new replicas would not have the highest ranks")
        self._check_replacements(new)
        self._group = grown
        self._begin_attempts(new, MemberState.HELD)

    def _follow_growth(self, slots: list[Slot], held: set[Slot], new: set[Slot]) -> None:
        inputs, group, round_ = self._inputs, self._group, self._status.round
        replicas = [inputs.members(group)[slot] for slot in held]
        is_outdated = not held <= new or ready_to_join(inputs, new - held) or self._is_done()
        if is_outdated or any(r.departing or r.has_ended(round_) for r in replicas):
            self._cancel_growth()
        if any(self._group.attempt(slot).ending for slot in held):
            return
        self._check_resize(set(slots), set())
        if all(map(self._is_ready, replicas)) and not members.incomplete_slots(inputs, group):
            for replica in replicas:
                self._amend(replica.slot, state=MemberState.ACTIVE)
            self._count_resize(len(slots), len(slots) + len(held))
            self._admit(replicas)

    def _cancel_growth(self) -> None:
        for slot in self._group.held:
            if not self._group.attempt(slot).ending:
                self._end_attempt(slot, RESIZED, "the resize has changed", planned=True)
        self._close_ended_attempts()

    def _count_resize(self, old: int, new: int) -> None:
        resize = Incident("resize", RESIZED, resize_message(self._status, old, new), in_place=True)
        self._status = failure_policy.count_incident(self._inputs, self._status, resize)
