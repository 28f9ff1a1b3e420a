"""Decides for how long the ranks of a pod may run. The caller gives every time, from one clock.

A replica that is cut off cannot hear that it has been replaced, so it must stop by itself. Its
ranks run on a lease of LEASE_SECONDS, and the operator lets a successor start only after that. The
operator renews the lease. While the operator is down, witnesses renew it: they show that the
network still works. The module `predecessors` has the operator's half of the argument.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from paceline.protocol.messages import (
    FROZEN_SECONDS,
    HEARTBEAT_SECONDS,
    LEASE_SECONDS,
    NODE_PORTS,
    Witnesses,
)

# The operator's renewal is overdue by then, and there is still time for several tries.
_PROBE_AFTER_SECONDS = HEARTBEAT_SECONDS + 0.4
# A Service picks a pod for each connection. One pick could be a standby on our own node.
_SERVICE_TRIES = 8

ProbeResult = Literal["accepted", "refused"]


class Target(NamedTuple):
    kind: Literal["api", "node", "operator"]
    host: str
    port: int
    number: int = 0  # tells apart several tries of one address


Answers = Mapping[Target, ProbeResult]


class Lease:
    def __init__(self, stamp: float) -> None:
        self._renewed = self._supervised = stamp
        self._has_lapsed = False

    def renew(self, stamp: float, now: float) -> None:
        """Renews from `stamp`, the time of the heartbeat that the operator has answered.

        So an answer that a network partition has delayed does not extend the lease.
        """
        self._renewed = max(self._renewed, stamp)
        self._has_lapsed &= now >= stamp + LEASE_SECONDS

    def extend_by_witness(self, asked: float) -> None:
        """Extends a lease that has not expired. Only the operator can revive an expired lease."""
        if asked < self.end:
            self._renewed = max(self._renewed, asked)

    def note_supervisor(self, now: float) -> None:
        """Notes that the supervisor is alive. The operator replaces a frozen supervisor too."""
        self._supervised = now

    @property
    def end(self) -> float:
        if self._has_lapsed:
            return -math.inf
        return min(self._renewed + LEASE_SECONDS, self._supervised + FROZEN_SECONDS)

    @property
    def probe_at(self) -> float:
        """Returns the time from which witnesses are needed."""
        return math.inf if self._has_lapsed else self._renewed + _PROBE_AFTER_SECONDS

    def holds(self, now: float) -> bool:
        self._has_lapsed = now >= self.end
        return not self._has_lapsed


class Reachability:
    """Chooses the witnesses to probe, and decides whether their answers prove a working network.

    Only an accepted connection is proof, since a refusal may come from a rule on our own node. But
    a NetworkPolicy may hide the witnesses at all times, and an absent operator must not pause that
    pod either. So a refusal counts where no better witness has ever answered.
    """

    def __init__(self, api: tuple[str, int] | None, operator: tuple[str, int]) -> None:
        self._api = Target("api", *api) if api else None
        self._operator = [Target("operator", *operator, each) for each in range(_SERVICE_TRIES)]
        self._witnesses: Witnesses | None = None
        self._knows_api = self._knows_nodes = False

    def set_witnesses(self, witnesses: Witnesses) -> None:
        self._knows_nodes &= witnesses == self._witnesses
        self._witnesses = witnesses

    def targets(self, tries: int) -> Iterator[Target]:
        """Yields what to probe. The first try asks only the API server, which usually answers."""
        if self._api:
            yield self._api
        if tries and self._witnesses:
            hosts = filter(None, {self._witnesses["leader"], *self._witnesses["nodes"]})
            yield from (Target("node", host, port) for host in hosts for port in NODE_PORTS[:tries])
        if tries and not (self._knows_api or self._knows_nodes):
            yield from self._operator

    @property
    def knows_all(self) -> bool:
        """Says whether each kind of witness has answered before."""
        return (self._knows_api or not self._api) and (self._knows_nodes or not self._witnesses)

    def is_proven_by(self, answers: Answers) -> bool:
        api, nodes = self._api and answers.get(self._api), self._nodes_answer(answers)
        self._knows_api |= api == "accepted"
        self._knows_nodes |= nodes
        if api == "accepted" or nodes:
            return True
        if self._knows_nodes:
            return False
        return bool(api) if self._knows_api else all(each in answers for each in self._operator)

    def _nodes_answer(self, answers: Answers) -> bool:
        """Requires a quorum and the leader's node, since several nodes may be cut off together."""
        if (witnesses := self._witnesses) is None:
            return False
        up = {t.host for t, answer in answers.items() if (t.kind, answer) == ("node", "accepted")}
        has_leader = not witnesses["leader"] or witnesses["leader"] in up
        return has_leader and len(up.intersection(witnesses["nodes"])) >= witnesses["quorum"]
