"""Members that fail, leave and join by themselves, while their round goes on."""

from dataclasses import replace
from typing import Any, Literal

from paceline.api.status import (
    Ending,
    Incident,
    Slot,
    Status,
    Turn,
    from_ranges,
    slot_name,
    to_ranges,
)
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.evidence import Evidence, culprit, echoed
from paceline.lifecycle.limits import tally_failed, too_many_failed
from paceline.lifecycle.nodes import must_move
from paceline.lifecycle.observations import Replica, World
from paceline.lifecycle.roster import awaited, is_finishing, saves_the_model, with_ports
from paceline.lifecycle.stopping import after_fault, moment
from paceline.lifecycle.verdict import YOUNG_SECONDS, count, delay, give_up, give_up_on_echo
from paceline.lifecycle.wishes import arrivals, grace, resizing, wanted


def follow_turns(world: World, status: Status) -> Status:
    """Only while nothing is ending the round itself."""
    assert status.group
    # Turns may be left over from a restartScope that has since been changed.
    if not (status.group.turns or any(role.conduct.alone for role in world.plan.roles.values())):
        return status
    return _Turns(world, status).follow()


class _Turns:
    def __init__(self, world: World, status: Status) -> None:
        assert status.group
        self._world, self._status, self._group = world, status, status.group
        self._counts = status.counts

    def follow(self) -> Status:
        self._resize()
        for member, evidence in self._culprits_first():
            if not self._group.ending:
                self._follow(member, evidence)
        if not self._group.ending:
            self._bring_back()
        return self._now()

    def _resize(self) -> None:
        world, before = self._world, self._size()
        self._release_retired()
        members, target = from_ranges(self._group.members), wanted(world, self._now())
        for slot in members - target:
            self._send_away(slot)
        for slot in self._group.standing("held") - world.plan.held:
            self._amend(slot, standing="held" if self._group.is_leaving(slot) else "playing")
        if self._group.running and not is_finishing(world, self._group):
            newcomers = {slot for slot in target - members if world.conduct(slot).transient}
            self._join(set(filter(self._is_due, arrivals(world, newcomers - world.plan.held))))
            # A scale request's script may want to reach them before they are listed.
            hosts = {s for s in newcomers & world.plan.held if world.conduct(s).duty == "host"}
            self._join(set(filter(self._is_due, hosts)), "held")
        if (after := self._size()) != before:
            message = resizing(self._status, len(before), len(after))
            self._status = count(world, self._status, Incident("resize", "Resized", message))

    def _release_retired(self) -> None:
        """An index is free again once it is removed, or a resize leaves too few without it."""
        granted, retired = self._status.grant.slots(), self._group.standing("retired")
        for slot in sorted(retired):
            others = sum(each[0] == slot[0] for each in wanted(self._world, self._now()))
            needed = not self._are_enough(slot, others)
            if self._world.conduct(slot).transient and (slot not in granted or needed):
                self._amend(slot, standing="away")

    def _now(self) -> Status:
        return replace(self._status, group=self._group)

    def _size(self) -> set[Slot]:
        group = self._group
        members = from_ranges(group.members) - group.standing("held")
        return {slot for slot in members if not group.is_leaving(slot)}

    def _send_away(self, slot: Slot) -> None:
        world, group = self._world, self._group
        is_away = group.turn(slot).standing == "away"
        if not world.conduct(slot).transient:
            # The round is too near its end to be resized, but nothing will bring this one back.
            if is_away:
                self._retire(slot)
        elif is_away:
            self._strike(slot)
        elif not group.turn(slot).ending:
            why = "Resized", "removed by a resize"
            self._amend(slot, ending=Ending(world.now, *why, grace(world), True, "resize"))

    def _culprits_first(self) -> list[tuple[Replica, Evidence | None]]:
        found = [
            (member, culprit([member], self._status.round, self._world.plan.monitor.rules))
            for slot, member in self._world.members(self._group).items()
            if self._world.conduct(slot).alone
        ]
        return sorted(found, key=lambda e: (e[1].blame, e[1].time) if e[1] else (-1, 0))

    def _follow(self, member: Replica, evidence: Evidence | None) -> None:
        world, slot = self._world, member.slot
        turn, settled = self._group.turn(slot), member.is_settled(self._status.round)
        role = world.plan.roles[member.role]
        if self._group.is_leaving(slot):
            if settled:
                self._close(member)
                self._strike(slot)
            return
        if slot in from_ranges(self._group.finished):
            if role.restart_policy == "Always" and role.conduct.awaited == "none":
                self._close(member)
            return
        ending = turn.ending
        if evidence and not (ending and ending.grace is not None):
            ending = after_fault(world, evidence, ending, patient=not self._cause(evidence))
            self._amend(slot, ending=ending)
        if not settled or (ending and ending.grace is None):
            return
        if turn.standing == "held":  # it has not trained yet, so it has cost the job nothing
            self._close(member)
            self._strike(slot)
        elif evidence:
            self._judge(member, evidence)
        else:
            self._close(member)

    def _cause(self, evidence: Evidence) -> Incident | None:
        incident = evidence.incident
        assert incident.role is not None and incident.index is not None
        ending = self._group.turn((incident.role, incident.index)).ending
        return echoed(self._group, evidence, ending.since if ending else self._world.now)

    def _judge(self, member: Replica, evidence: Evidence) -> None:
        world, status, group = self._world, self._status, self._group
        if cause := self._cause(evidence):
            failed = give_up_on_echo(world, status, cause, evidence)
        elif status.counts != self._counts:
            world.again()
            return
        else:
            status = count(world, status, evidence.incident)
            failed = give_up(world, status, evidence.incident)
            group = replace(group, shock=status.incident, shock_version=group.version)
        is_own = (
            evidence.blame is Blame.OWN_ERROR and (cause or evidence.incident).kind == "failure"
        )
        if is_own:
            status = tally_failed(world, status, member.slot)
        if failed and (too_many_failed(world, status) or not self._can_do_without(member.slot)):
            # It is left as it is, to be judged with the round.
            why = evidence.incident.reason, evidence.incident.message
            ending = Ending(world.now, *why, moment(world), kind="failure")
            self._group = replace(self._group, ending=ending)
            world.again()
            return
        self._status, self._group = status, group
        self._close(member)
        if failed:
            self._retire(member.slot)

    def _can_do_without(self, slot: Slot) -> bool:
        conduct = self._world.conduct(slot)
        leads = conduct.awaited == "first" and slot in awaited(self._world, self._group)
        leads = leads or saves_the_model(self._world, self._now(), slot)
        others = sum(each[0] == slot[0] for each in self._size() - {slot})
        return conduct.expendable and not leads and self._are_enough(slot, others)

    def _are_enough(self, slot: Slot, others: int) -> bool:
        role = self._world.plan.roles[slot[0]]
        # Where a share may fail, a role that has no range of sizes gets by with what is left.
        tolerant = self._world.plan.monitor.max_failure_rate is not None
        least = 1 if tolerant and not role.conduct.transient else role.least
        return others >= least or not (role.conduct.essential or role.conduct.awaited != "none")

    def _retire(self, slot: Slot) -> None:
        self._strike(slot)
        self._amend(slot, standing="retired")

    def _close(self, member: Replica) -> None:
        now, turn = self._world.now, self._group.turn(member.slot)
        lived = (turn.ending.since if turn.ending else now) - turn.since
        young = turn.young + 1 if lived < YOUNG_SECONDS else 0
        pause = now + delay(young) if delay(young) else None
        self._amend(member.slot, standing="away", ending=None, young=young, not_before=pause)
        finished = to_ranges(from_ranges(self._group.finished) - {member.slot})
        self._group = replace(self._group, finished=finished)
        if member.gone:
            ledger = self._status.ledger
            ledger = replace(ledger, accounted=(*ledger.accounted, member.identity))
            self._status = replace(self._status, ledger=ledger)

    def _bring_back(self) -> None:
        away = self._group.standing("away") & from_ranges(self._group.members)
        self._join(set(filter(self._is_due, away & wanted(self._world, self._status))))

    def _is_due(self, slot: Slot) -> bool:
        replica, turn = self._world.replicas.get(slot), self._group.turn(slot)
        is_fit = replica and replica.usable and not must_move(self._status, replica)
        return bool(is_fit) and self._world.has_paused(turn.not_before)

    def _join(self, slots: set[Slot], standing: Literal["playing", "held"] = "playing") -> None:
        if not slots:
            return
        world, group, ledger = self._world, self._group, self._status.ledger
        turn = Turn(group.version + 1, ledger.incarnation, world.now, standing)
        turns = {
            name: replace(turn, again=name in group.turns, young=group.turn(slot).young)
            for slot in slots
            for name in [slot_name(slot)]
        }
        members = to_ranges(from_ranges(group.members) | slots)
        group = replace(group, members=members, version=turn.version, turns=group.turns | turns)
        # The others are known to their peers by a port, which a replacement must take over.
        self._group = with_ports(world, group, {s for s in slots if world.conduct(s).transient})
        ledger = replace(ledger, replace_after=None, setbacks=0, setback="")
        self._status = replace(self._status, ledger=ledger)

    def _strike(self, slot: Slot) -> None:
        """Its turn stays, to tell a later one at the same index that it is not the first."""
        members = to_ranges(from_ranges(self._group.members) - {slot})
        self._group = replace(self._group, members=members)
        self._world.again()  # it may be wanted back already, and then nothing else would happen

    def _amend(self, slot: Slot, **changes: Any) -> None:
        turn = replace(self._group.turn(slot), **changes)
        self._group = replace(self._group, turns=self._group.turns | {slot_name(slot): turn})
