"""Keeps the shells of a round in step, so that all of them decide on the same facts.

A shell around a launcher may look at the job's files to decide how to call it. So no shell starts
while an earlier one still runs, no rank starts before every shell has made its call, and no call
returns before the ranks of every replica have succeeded.
"""

from paceline.api.status import Status
from paceline.lifecycle import retries
from paceline.lifecycle.observations import World
from paceline.lifecycle.roster import awaited
from paceline.protocol.messages import ShellOrder, ShellStage


def shell_order(world: World, status: Status) -> ShellOrder | None:
    """None if no member of an open round runs a shell."""
    group, round_, incident = status.group, status.round, status.incident
    if not group or not any(replica.report.shell for replica in world.replicas.values()):
        return None
    members, needed = world.members(group), awaited(world, group)
    shells = {slot: each.report.shell for slot, each in members.items() if each.report.shell}
    pending: set[ShellStage] = set()
    for slot, shell in shells.items():
        if world.conduct(slot).alone or members[slot].state_in(round_) in ("finished", "between"):
            continue
        if 0 < shell.alive_in < round_:
            pending.add("ended")
        if shell.called_in < round_:
            pending.add("called")
        if shell.trained_in < round_ and slot in needed:
            pending.add("trained")
    kept = all(
        (shell.kept_for, shell.kept_launch) == (round_, status.ledger.launch)
        for shell in shells.values()
    )
    disrupted = incident and incident.round == round_ - 1 and incident.kind != "failure"
    # Several shells could each decide otherwise, and no group could form from that.
    sees_failure = len(members) == 1 and not _has_retry(world, status, next(iter(members))[0])
    return ShellOrder(
        goes_on=kept and not disrupted, pending=sorted(pending), sees_failure=sees_failure
    )


def _has_retry(world: World, status: Status, role: str) -> bool:
    limit = retries.backoff_limit(world, status, role)
    is_spent = limit is None or 0 <= limit <= status.counts.failures
    return not is_spent and world.plan.roles[role].restart_policy != "Never"
