"""Who is who in an open round."""

from dataclasses import replace

from paceline.api.status import Group, Slot, Status, from_ranges, slot_name
from paceline.lifecycle.observations import World


def awaited(world: World, group: Group) -> set[Slot]:
    """The members whose success is the job's."""
    members = from_ranges(group.members) - group.standing("held")
    if group.turns:
        members = {slot for slot in members if not group.is_leaving(slot)}
    found: set[Slot] = set()
    for name, role in world.plan.roles.items():
        if role.conduct.awaited != "none" and (own := [s for s in members if s[0] == name]):
            found.update(own if role.conduct.awaited == "all" else [min(own)])
    return found


def saves_the_model(world: World, status: Status, slot: Slot) -> bool:
    """Whether the job would end without its model if this member left for good."""
    if not (status.group and world.conduct(slot).first_saves) or status.shards:
        return False
    members = from_ranges(status.group.members)
    return slot == min((each for each in members if each[0] == slot[0]), default=None)


def is_finishing(world: World, group: Group) -> bool:
    """The work is then as good as done, and a new round or a newcomer would only run it again."""
    conducts = map(world.conduct, from_ranges(group.finished))
    return any(not each.alone or each.awaited != "none" for each in conducts)


def active(world: World, status: Status) -> set[Slot]:
    """The members whose ranks are running."""
    if not (group := status.group):
        return set()
    members = world.members(group).items()
    running = {s for s, r in members if not r.gone and r.state_in(status.round) == "running"}
    return running - group.standing("held")


def is_stalled(world: World, status: Status) -> bool:
    """Whether so many have dropped out of a role that nothing can train until one is back."""
    assert status.group
    needs = {
        # A launcher waits for its minimum, where a parameter server makes do with one trainer.
        name: role.least if role.conduct.duty == "host" else 1
        for name, role in world.plan.roles.items()
        if role.conduct.alone and role.conduct.essential
    }
    if not needs:
        return False
    there = [role for role, _ in active(world, status) | from_ranges(status.group.finished)]
    return any(there.count(name) < least for name, least in needs.items())


def idling(world: World, status: Status) -> str:
    """Why a launcher that runs has no ranks, if it has none."""
    if all(role.conduct.duty != "launcher" for role in world.plan.roles.values()):
        return ""
    launchers = (s for s in active(world, status) if world.conduct(s).duty == "launcher")
    return next((world.replicas[slot].report.waiting_for for slot in launchers), "")


def with_ports(world: World, group: Group, joining: set[Slot]) -> Group:
    ports = dict(group.ports)
    for slot in joining:
        if group.ports:
            ports.pop(slot_name(slot), None)
        if (port := world.replicas[slot].report.own_port) not in (0, usual_port(world, slot)):
            ports[slot_name(slot)] = port
    return replace(group, ports=ports)


def port_in(world: World, group: Group, slot: Slot) -> int:
    """The one by which its peers know it."""
    return group.ports.get(slot_name(slot), usual_port(world, slot))


def usual_port(world: World, slot: Slot) -> int:
    return world.plan.roles[slot[0]].port
