"""Numbers the ranks of a round, lists its members for each other, and stores their placement."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from paceline.api.plan import Plan
from paceline.api.status import Group, Slot, Status, to_ranges, to_runs
from paceline.frameworks.contract import Peer
from paceline.lifecycle.inputs import DecisionInput
from paceline.lifecycle.rounds.membership import active, port_in
from paceline.protocol.messages import Place

Address = Callable[[Slot], str]

ALONE: Place = {"first_rank": 0, "world_size": 1, "group_rank": 0, "group_size": 1}


def places(inputs: DecisionInput, order: Sequence[Slot]) -> dict[Slot, Place]:
    """Numbers the ranks of the slots in `order`, from 0."""
    roles = inputs.plan.roles
    size, first = sum(roles[role].processes for role, _ in order), 0
    found: dict[Slot, Place] = {}
    for at, slot in enumerate(order):
        found[slot] = Place(first_rank=first, world_size=size, group_rank=at, group_size=len(order))
        first += roles[slot[0]].processes
    return found


def known_index(plan: Plan, slot: Slot) -> int:
    """Returns the index that a replica's ranks see. A promoted spare sees the index that it took.

    A launcher's hosts keep their own indexes, because the launcher's errors name them.
    """
    role = plan.roles[slot[0]]
    return role.position(slot[1]) if role.policy.duty == "ranks" else slot[1]


def expected_places(inputs: DecisionInput, slots: set[Slot]) -> dict[Slot, Place]:
    """Returns the places that `slots` would have in a new round."""
    found = places(inputs, inputs.rank_order(Group(to_ranges(slots), 0, 0, 0)))
    return {slot: place for slot, place in found.items() if slot in slots}


def record_placement(inputs: DecisionInput, stored: Status, status: Status) -> Status:
    """Stores the open round's rank order and the node of each member.

    Nodes are updated only in a status that must be written anyway, so the scheduling of a pod
    causes no write. A member's start always changes the status, so no node is missed.
    """
    if not (group := status.group) or (group.rank_order and status == stored):
        return status
    order, known = inputs.rank_order(group), group.nodes()
    nodes = known | {slot: each.node for slot, each in inputs.members(group).items() if each.node}
    if to_runs(order) == group.rank_order and nodes == known:
        return status
    return replace(status, group=group.with_placement(order, nodes))


def peers_of_round(inputs: DecisionInput, status: Status, address: Address) -> dict[Slot, Peer]:
    """Lists the members in rank order. A dropped member stays, so that no position changes."""
    if not (group := status.group):
        return {}
    running, listed, peers = active(inputs, status), group.slots | group.dropped, {}
    for slot in filter(listed.__contains__, inputs.rank_order(group)):
        attempt, port = group.attempt(slot), port_in(inputs, group, slot)
        training = slot in running and not attempt.ending
        who = slot[0], known_index(inputs.plan, slot)
        peers[slot] = Peer(*who, address(slot), port, attempt.version, attempt.rejoined, training)
    return peers


def expected_peers(inputs: DecisionInput, address: Address) -> dict[Slot, Peer]:
    """Guesses the members of the next round. The guess is good enough for a warm start."""
    plan, peers = inputs.plan, {}
    helpers = {(name, 0) for name in plan.helpers}
    slots = (plan.desired | inputs.replicas.keys()) - helpers
    for slot in inputs.sorted_slots(slots - plan.spares_among(slots)):
        port = replica.report.own_port if (replica := inputs.replicas.get(slot)) else 0
        who = slot[0], known_index(plan, slot)
        peers[slot] = Peer(*who, address(slot), port or plan.roles[slot[0]].port, training=False)
    return peers
