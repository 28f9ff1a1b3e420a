"""Moves a job off a node on which it keeps failing, unless it fails on most nodes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from paceline.api.status import Incident, Phase, Status
from paceline.diagnosis.causes import PEER_LOST
from paceline.diagnosis.exits import Blame
from paceline.lifecycle.failures.root_cause import culprit
from paceline.lifecycle.inputs import DecisionInput, Replica, Timers

NodeFailure = tuple[str, str]  # a node and an `Incident.error_id`

_DEFAULT_LIMIT = 2
_MAX_FAILURES = 32
# How long to wait for capacity on other nodes. Terminating pods may still hold it.
_CAPACITY_WAIT_SECONDS = 15.0


def record_node_failure(inputs: DecisionInput, status: Status, incident: Incident) -> Status:
    """Counts a failure against the culprit's node, and updates `avoidedNodes`."""
    replica = inputs.replicas.get(incident.slot) if incident.slot else None
    if not (replica and replica.node) or replica.pinned:
        return status
    if not _limit(inputs) or incident.cause == PEER_LOST:
        return status
    failures = [*status.internal.failure_counts.node_failures, (replica.node, incident.error_id)]
    bad = _bad_nodes(inputs, failures)
    if replica.node in bad:
        # This reads the error output of every rank, so it is done only when it matters.
        failures += _on_other_nodes(inputs, status, replica.node)
        bad = _bad_nodes(inputs, failures)
    return _avoiding(status, bad, failures[-_MAX_FAILURES:])


def must_move(status: Status, replica: Replica) -> bool:
    """Whether the replica must be replaced, because it is on an avoided node.

    A replica that was created to avoid the node, and is there anyway, has no other node.
    """
    is_older = replica.incarnation <= status.internal.failure_counts.avoided_after
    return is_older and replica.node in (status.avoided_nodes or ())


def release_avoided_nodes(inputs: DecisionInput, timers: Timers, status: Status) -> Status:
    """Stops avoiding the nodes that the job needs. A suspect node is better than no node."""
    if not (avoided := set(status.avoided_nodes or ())):
        return status
    if status.phase is Phase.FAILED or not _limit(inputs) or _has_no_room(inputs, timers, status):
        released = avoided
    else:
        there = (r for r in inputs.replicas.values() if not r.gone and not must_move(status, r))
        released = avoided & {r.node for r in there if not inputs.role_policy(r.slot).helper}
    failures = [f for f in status.internal.failure_counts.node_failures if f[0] not in released]
    return _avoiding(status, avoided - released, failures) if released else status


def _limit(inputs: DecisionInput) -> int:
    limit = inputs.plan.monitor.node_failure_limit
    return _DEFAULT_LIMIT if limit is None else limit


def _bad_nodes(inputs: DecisionInput, failures: list[NodeFailure]) -> set[str]:
    """Returns at most half of the job's nodes. An error on more nodes is the job's own fault."""
    known = {replica.node for replica in inputs.replicas.values() if replica.node}
    most = max(len(known | {node for node, _ in failures}) // 2, 1)
    spread = Counter(error for _, error in set(failures))
    counts = Counter(node for node, error in failures if spread[error] <= most)
    bad = {node for node, times in counts.items() if times >= _limit(inputs)}
    return bad if len(bad) <= most else set()


def _on_other_nodes(inputs: DecisionInput, status: Status, node: str) -> list[NodeFailure]:
    """Returns this round's errors on other nodes.

    A bug hits every rank at the same time, and the fastest node would always be blamed.
    """
    found, rules = set(), inputs.plan.monitor.rules
    for replica in inputs.replicas.values():
        if replica.node not in ("", node) and not inputs.role_policy(replica.slot).helper:
            evidence = culprit([replica], status.round, rules)
            if evidence and evidence.blame is Blame.OWN_ERROR:
                found.add((replica.node, evidence.incident.error_id))
    return sorted(found)


def _avoiding(status: Status, nodes: Iterable[str], failures: list[NodeFailure]) -> Status:
    counts, avoided = status.internal.failure_counts, tuple(sorted(nodes))
    has_new = set(avoided) - set(status.avoided_nodes or ())
    after = status.internal.incarnation if has_new else counts.avoided_after
    counts = replace(counts, node_failures=tuple(failures), avoided_after=after)
    return replace(status, avoided_nodes=avoided or None).with_internal(failure_counts=counts)


def _has_no_room(inputs: DecisionInput, timers: Timers, status: Status) -> bool:
    if status.final or inputs.plan.policy.suspend:
        return False
    stuck = {s for s, r in inputs.replicas.items() if r.blocked_reason and not (r.node or r.gone)}
    granted = status.grant.slots()
    members = status.group.slots if status.group else set()
    is_short = any(not inputs.role_policy(slot).dynamic for slot in stuck & members) or any(
        sum(slot[0] == name for slot in granted - stuck) < role.least
        for name, role in inputs.plan.roles.items()
    )
    deadline = inputs.plan.policy.start_deadline_seconds
    wait = min(_CAPACITY_WAIT_SECONDS, deadline / 2) if deadline else _CAPACITY_WAIT_SECONDS
    return is_short and timers.wait_until((status.incident.time if status.incident else 0) + wait)
