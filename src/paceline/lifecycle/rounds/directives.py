"""Derives from the stored status what each supervisor should be doing."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from paceline.api.plan import Plan
from paceline.api.status import Group, Slot, Status
from paceline.lifecycle.desired_state import desired_slots
from paceline.lifecycle.failures.failure_policy import backoff_limit
from paceline.lifecycle.inputs import DecisionInput, Replica
from paceline.lifecycle.rounds import helper_roles
from paceline.lifecycle.rounds.in_place_members import leaves, sized_slots
from paceline.lifecycle.rounds.membership import required_members
from paceline.lifecycle.rounds.ranks import ALONE, Address, expected_places, known_index, places
from paceline.lifecycle.rounds.stop import drain_seconds, stop_orders
from paceline.protocol.messages import ADDRESS_VARIABLE, Place, ShellOrder, ShellStage

Verb = Literal["prepare", "run", "stop"]


class Directive(NamedTuple):
    """The part of a supervisor's order that the lifecycle decides."""

    verb: Verb
    round: int
    place: Place
    port: int
    grace: float
    attempt: int = 0  # see `Attempt.version`
    drain: float = 0
    joiners: tuple[tuple[int, int], ...] = ()  # see `Order`
    leaves: bool = False
    spare: bool = False
    known_index: int | None = None  # if it may differ from the replica's own index


def directives(plan: Plan, status: Status, replicas: list[Replica]) -> dict[Slot, Directive]:
    """Returns a directive for each replica that is not gone."""
    plan = plan.with_positions(status)
    inputs = DecisionInput(plan, {each.slot: each for each in replicas if not each.gone}, 0)
    found = _for_members(inputs, status.round, status.group) if status.group else {}
    helpers, allowed = helper_roles.desired_helpers(inputs, status), inputs.plan.grace
    for slot in inputs.replicas.keys() & {(name, 0) for name in plan.helpers}:
        verb: Verb = "run" if slot in helpers else "stop"
        found[slot] = Directive(verb, helper_roles.ROUND, ALONE, 0, allowed)
    if rest := [slot for slot in inputs.replicas if slot not in found]:
        expected = expected_places(inputs, desired_slots(inputs, status) or set(inputs.replicas))
        round_ = status.round + 1
        found |= {s: Directive("prepare", round_, expected.get(s, ALONE), 0, allowed) for s in rest}
        # A spare prepares with the numbers of its role's last replica, as the most harmless guess.
        for slot in plan.spares_among(set(rest)):
            role = plan.roles[slot[0]]
            last = slot[0], role.indexes(role.desired)[-1]
            place = expected.get(last, found[slot].place)
            found[slot] = found[slot]._replace(place=place, known_index=known_index(plan, last))
        if (group := status.group) and not group.ending:
            found |= _for_hot_spares(inputs, status.round, group)
    for name, role in plan.roles.items():
        for slot in ((name, index) for index in role.moved):
            if slot in found and found[slot].known_index is None:
                found[slot] = found[slot]._replace(known_index=known_index(plan, slot))
    return found


def _for_members(inputs: DecisionInput, round_: int, group: Group) -> dict[Slot, Directive]:
    present, found, terms = group.present & inputs.replicas.keys(), {}, None
    numbered = places(inputs, inputs.rank_order(group))
    if group.in_place and group.attempts:
        # Only the ranks of a new replica start with a world size that includes the new replicas.
        numbered |= places(inputs, sized_slots(inputs, group))
    for slot, place in numbered.items():
        attempt = group.attempt(slot)
        if slot in present and inputs.replicas[slot].incarnation <= attempt.incarnation:
            if terms is None or group.attempts:  # otherwise they are the same for all members
                stops = [seconds for _, seconds in stop_orders(group, slot)]
                verb: Verb = "stop" if stops else "run"
                terms = min(stops, default=inputs.plan.grace), drain_seconds(inputs, group, slot)
            grace, drain = terms
            found[slot] = Directive(verb, round_, place, group.port, grace, attempt.version, drain)
            if attempt.ranks or attempt.ending:
                joiners = tuple((rank, own.number) for rank, own in (attempt.ranks or {}).items())
                found[slot] = found[slot]._replace(joiners=joiners, leaves=leaves(group, slot))
    return found


def _for_hot_spares(inputs: DecisionInput, round_: int, group: Group) -> dict[Slot, Directive]:
    if not (spares := group.spares & inputs.replicas.keys()):
        return {}
    *_, (last, place) = places(inputs, sized_slots(inputs, group)).items()
    run = Directive("run", round_, place, group.port, inputs.plan.grace, spare=True)
    return {
        slot: run._replace(
            attempt=attempt.version,
            joiners=tuple((rank, 1) for rank in attempt.outside),
            known_index=known_index(inputs.plan, last),
        )
        for slot in spares
        if inputs.replicas[slot].incarnation <= (attempt := group.attempt(slot)).incarnation
    }


def rendezvous_addresses(
    plan: Plan, status: Status, directives: Mapping[Slot, Directive], address: Address
) -> dict[Slot, str]:
    """Returns the address for each replica's order. A replica that is left out gets no order yet.

    The host is the first member of the open round, or else the replica that will probably be the
    first member of the next round. `address` returns an empty text while a replica has no address.
    """
    helpers, is_open = plan.helpers, bool(status.group)
    ranks = {
        slot: directive.place["group_rank"]
        for slot, directive in directives.items()
        if (directive.verb != "prepare") == is_open and slot[0] not in helpers
    }
    host = address(min(ranks, key=ranks.__getitem__)) if ranks else ""
    found = {}
    for slot, directive in directives.items():
        if directive.verb != "run" or slot[0] in helpers:
            found[slot] = host or address(slot)
        elif directive.place["group_rank"] == 0 and not plan.roles[slot[0]].supervised:
            # Its pod is created from this order, so only the kubelet can fill in the address.
            found[slot] = f"$({ADDRESS_VARIABLE})"
        elif host:
            found[slot] = host
    return found


def shell_order(inputs: DecisionInput, status: Status) -> ShellOrder | None:
    """Synchronizes the shells of a round. Returns None if no member runs a shell.

    A shell around a launcher may read the job's files to decide how to call the launcher. All
    shells must see the same files. So no shell starts while an earlier shell runs, no rank starts
    before every shell has made its call, and no call returns before all ranks have succeeded.
    """
    group, round_, incident = status.group, status.round, status.incident
    if not group or not any(replica.report.shell for replica in inputs.replicas.values()):
        return None
    members, required = inputs.members(group), required_members(inputs, group)
    shells = {slot: each.report.shell for slot, each in members.items() if each.report.shell}
    pending: set[ShellStage] = set()
    for slot, shell in shells.items():
        is_done = members[slot].state_in(round_) in ("finished", "between")
        if is_done or inputs.role_policy(slot).restarts_alone:
            continue
        if 0 < shell.alive_in < round_:
            pending.add("ended")
        if shell.called_in < round_:
            pending.add("called")
        if shell.trained_in < round_ and slot in required:
            pending.add("trained")
    # A quick shell may be kept for the next round before a slow shell has read this order.
    kept = any(shell.went_on_in == round_ for shell in shells.values()) or all(
        (shell.kept_for, shell.kept_launch) == (round_, status.internal.launch)
        for shell in shells.values()
    )
    disrupted = incident and incident.round == round_ - 1 and incident.kind != "failure"
    # Several shells could react differently to a failure, and then no group could form.
    sees_failure = len(members) == 1 and not _has_retry(inputs, status, next(iter(members))[0])
    return ShellOrder(
        goes_on=kept and not disrupted, pending=sorted(pending), sees_failure=sees_failure
    )


def _has_retry(inputs: DecisionInput, status: Status, role: str) -> bool:
    limit = backoff_limit(inputs, status, role)
    is_used_up = limit is None or 0 <= limit <= status.counts.failures
    return not is_used_up and inputs.plan.roles[role].restart_policy != "Never"
