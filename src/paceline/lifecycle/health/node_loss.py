"""Decides whether a node that has become silent is lost.

Silence alone proves nothing: a supervisor may get no processor time, or the controller itself may
be cut off. So the node must also fail to answer probes while the API server does answer. It must
then miss a renewal of its Lease, unless a witness shows sooner that the controller's network works.
"""

from typing import NamedTuple

from paceline.api.status import Status
from paceline.protocol.messages import LEASE_SECONDS

# After so many seconds without a renewal, the ranks of a replica have paused. The extra second is
# for the pause to take effect.
HOLD_SECONDS = LEASE_SECONDS + 1.0
_FAILED_PROBES = 3
# A kubelet waits up to 10.4 s between renewals. A busy API server adds the time of two writes.
_RENEWAL_SECONDS = 13.0
# Where a firewall blocks all probes, only the Lease is evidence. It may be late after an outage.
_RENEWAL_SECONDS_UNPROBED = 22.0


class Silence(NamedTuple):
    """The facts about a node that has failed every probe, and whose Lease has not changed."""

    seconds: float  # since the first of these probes
    lease_age: float | None  # None if the node's Lease is missing or may not be read
    probes_work: bool  # some node has answered a probe
    node_has_answered: bool  # this node has answered a probe, before the silence


def is_lost(silence: Silence, failed_probes: int, *, has_witness: bool) -> bool:
    """Returns whether the node's replicas should be replaced.

    A witness is a supervisor on a third node that has sent a message during the silence, or a job
    with a replica on this node for which `misses_a_member` is true.
    """
    if failed_probes < _FAILED_PROBES:
        return False
    return (silence.node_has_answered and has_witness) or _lease_is_overdue(silence)


def is_isolated(silence: Silence) -> bool:
    """Returns whether the node has reached nobody for so long that all of its ranks have paused."""
    return silence.seconds >= HOLD_SECONDS and _lease_is_overdue(silence)


def may_have_quorum(witnesses: int, answers: int, *, probes_work: bool) -> bool:
    """Returns whether most witness nodes are silent too, so that the lost node may reach them."""
    return probes_work and 2 * answers < witnesses


def misses_a_member(status: Status) -> bool:
    """Returns whether the job's ranks have failed, as they do when a node disappears."""
    if status.group and status.group.in_place and status.group.in_place.broken_since:
        return True
    ending = status.group.ending if status.group else None
    return bool(ending and not ending.planned and ending.kind == "failure")


def _lease_is_overdue(silence: Silence) -> bool:
    if silence.lease_age is None:
        return False
    if not silence.probes_work:
        return silence.seconds > _RENEWAL_SECONDS_UNPROBED
    return max(silence.lease_age, silence.seconds) > _RENEWAL_SECONDS
