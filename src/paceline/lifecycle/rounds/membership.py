"""Answers questions about the members of an open round."""

from dataclasses import replace

from paceline.api.status import Group, Slot, Status, from_ranges, slot_name
from paceline.lifecycle.inputs import DecisionInput


def staying(group: Group) -> set[Slot]:
    """Returns the members that are neither held nor being removed by a resize."""
    members = group.slots - group.held
    return {slot for slot in members if not group.is_leaving(slot)} if group.attempts else members


def required_members(inputs: DecisionInput, group: Group) -> set[Slot]:
    """Returns the members that must succeed for the job to succeed."""
    members = staying(group)
    found: set[Slot] = set()
    for name, role in inputs.plan.roles.items():
        if role.policy.must_succeed != "none" and (own := [s for s in members if s[0] == name]):
            found.update(own if role.policy.must_succeed == "all" else inputs.sorted_slots(own)[:1])
    return found


def saves_the_model(inputs: DecisionInput, status: Status, slot: Slot) -> bool:
    """Whether the job would end without its model if this member were removed."""
    if not (status.group and inputs.role_policy(slot).first_saves_model) or status.shards:
        return False
    members = status.group.slots
    return slot == min((each for each in members if each[0] == slot[0]), default=None)


def is_finishing(inputs: DecisionInput, group: Group) -> bool:
    """Whether the work is nearly done, so that a new round or a new member would repeat it."""
    policies = map(inputs.role_policy, from_ranges(group.finished))
    return any(not each.restarts_alone or each.must_succeed != "none" for each in policies)


def active(inputs: DecisionInput, status: Status) -> set[Slot]:
    """Returns the members whose ranks are running."""
    if not (group := status.group):
        return set()
    members = inputs.members(group).items()
    return {slot for slot, member in members if member.runs_in(status.round)} - group.held


def is_stalled(inputs: DecisionInput, status: Status) -> bool:
    """Whether a role has lost so many members that nothing trains until a member is back."""
    assert status.group
    needs = {
        # A launcher waits for its minimum. A parameter server works with one trainer.
        name: role.least if role.policy.duty == "host" else 1
        for name, role in inputs.plan.roles.items()
        if role.policy.restarts_alone and role.policy.essential
    }
    if not needs:
        return False
    there = [role for role, _ in active(inputs, status) | from_ranges(status.group.finished)]
    return any(there.count(name) < least for name, least in needs.items())


def idle_launcher_reason(inputs: DecisionInput, status: Status) -> str:
    """Says why a running launcher has no ranks. Returns an empty string if it has ranks."""
    if all(role.policy.duty != "launcher" for role in inputs.plan.roles.values()):
        return ""
    launchers = (s for s in active(inputs, status) if inputs.role_policy(s).duty == "launcher")
    return next((inputs.replicas[slot].report.waiting_for for slot in launchers), "")


def with_ports(inputs: DecisionInput, group: Group, joining: set[Slot]) -> Group:
    """Records the port of each joining replica that does not hold its role's default port."""
    ports = dict(group.ports)
    for slot in joining:
        if group.ports:
            ports.pop(slot_name(slot), None)
        port = inputs.replicas[slot].report.own_port
        if port not in (0, inputs.plan.roles[slot[0]].port):
            ports[slot_name(slot)] = port
    return replace(group, ports=ports)


def port_in(inputs: DecisionInput, group: Group, slot: Slot) -> int:
    """Returns the member's port, as its peers know it."""
    return group.ports.get(slot_name(slot), inputs.plan.roles[slot[0]].port)
