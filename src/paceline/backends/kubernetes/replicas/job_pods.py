"""One job's replicas on a cluster: what is seen of them, and what the lifecycle wants for them."""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.status import Phase, Slot, Status
from paceline.backends.kubernetes.admission.pod_groups import Gang
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.replicas.log_tails import Tails
from paceline.backends.kubernetes.replicas.pod_info import Sighting
from paceline.backends.kubernetes.replicas.pod_replica import Member
from paceline.backends.kubernetes.replicas.quota import Shortage
from paceline.backends.kubernetes.replicas.services import dns_name
from paceline.json_types import Json
from paceline.lifecycle.observations import Replica, last_known
from paceline.lifecycle.population import Create, Dismiss, Forget, Kill
from paceline.lifecycle.verdict import delay
from paceline.supervisor.protocol import Lessons

_NOWHERE_YET = "127.0.0.1"


@dataclass(eq=False)
class Crew:
    owner: Owner
    tails: Tails
    job: Job
    plan: Plan
    status: Status
    workdir: str
    members: dict[Slot, Member] = field(default_factory=dict)
    lessons: dict[str, Lessons] = field(default_factory=dict)  # by role
    credential: str = ""  # the digest that new pods get
    services: set[str] = field(default_factory=set)  # that have been made
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)
    shortage: Shortage | None = None
    shortages: int = 0
    scouts: dict[str, Member] = field(
        default_factory=dict
    )  # of a refused role, the one that retries
    invalid: str = ""
    vouched: float = -math.inf  # when one of its own last served as a witness
    _stopping: set[Slot] = field(default_factory=set)
    basis: object = None  # of its latest orders
    # What each role's pods get with their flavors. None until the scheduler has looked that up.
    additions: dict[str, Json] | None = None
    rooms: dict[Slot, str] = field(default_factory=dict)  # the node where it has found room
    pod_group: Json | None = None  # as last written
    gang: Gang | None = None  # if the cluster has taken that
    lost_credentials: set[str] = field(default_factory=set)
    _false_starts: dict[Slot, int] = field(default_factory=dict)

    @property
    def is_setting_out(self) -> bool:
        """Nothing of it has run yet, so no recovery waits for it."""
        return not self.status.group and self.status.ledger.interlude is Phase.STARTING

    def follow(self, status: Status, replicas: list[Replica]) -> None:
        """Takes a status that has been stored, and what it was decided from."""
        self.status, self._stopping = status, set()
        if (group := status.group) and group.ending and group.ending.grace is not None:
            busy = {each.slot for each in replicas if not each.is_settled(status.round)}
            self._stopping = busy & group.present

    def still_awaits_others(self, member: Member) -> bool:
        """Of a round that has been told to stop, only the last to do so is urgent news."""
        if member.report.state not in ("starting", "running"):
            self._stopping.discard(member.slot)
        return bool(self._stopping)

    def see(self, pod: Sighting) -> bool:
        """False for a pod that is no replica's any more."""
        member = self.members.get(pod.slot)
        if member is None or member.incarnation < pod.incarnation:
            if pod.slot[0] not in self.plan.roles or (pod.deleting and not pod.held):
                return False
            member = self.members[pod.slot] = self._adopt(pod)
        if member.incarnation != pod.incarnation:
            return False
        member.see(pod)
        if not self.credential and pod.credential not in self.lost_credentials:
            self.credential = pod.credential
        return True

    def member_of(self, pod: Sighting) -> Member | None:
        member = self.members.get(pod.slot)
        return member if member and member.pod and member.pod.uid == pod.uid else None

    def address(self, slot: Slot) -> str:
        """As its peers know it. An unwrapped pod is made only after they have been told."""
        roles = self.plan.roles
        if roles[slot[0]].conduct.named or not roles[slot[0]].supervised:
            return dns_name(self.job, self.owner, slot)
        member = self.members.get(slot)
        known = member and member.pod and (member.report.address or member.pod.address)
        return known or _NOWHERE_YET

    def observe(self, lost_nodes: set[str], vouched: Mapping[str, float]) -> list[Replica]:
        """`vouched` says, by node, when a witness in this namespace was last heard."""
        final, group, found = self.status.final, self.status.group, []
        # Of a round that has yet to run, a new leader knows no more than who is in it.
        awaited = group.present if group and not group.running else set()
        for member in self.members.values():
            heard = -math.inf
            is_needed = member.report.state == "running" or member.slot in awaited
            if member.pod and not member.connected and is_needed:
                heard = max(self.vouched, vouched.get(member.pod.node, heard))
            found.append(member.observed(lost_nodes, final=final, vouched=heard))
        return found

    def carry_out(self, action: Create | Dismiss | Kill | Forget) -> Member:
        """Only notes it. The chores that follow from it are done apart from deciding."""
        slot, now = action.slot, time.monotonic()
        if isinstance(action, Create):
            member = Member(slot, action.incarnation, self.plan.roles[slot[0]].supervised)
            member.create_after = now + delay(self._false_starts.get(slot, 0))
            member.refusal = self.shortage.message if self.shortage else ""
            return self.members.setdefault(slot, member)
        member = self.members[slot]
        if isinstance(action, Dismiss):
            member.dismiss_by = member.dismiss_by or now + action.within
        elif isinstance(action, Kill):
            member.fence = True
        else:
            member.release = member.forget = True
        return member

    def drop(self, member: Member) -> None:
        if self.members.get(member.slot) is member:
            del self.members[member.slot]
            if member.follower:
                member.follower.cancel()
            # A node may turn a pod down as fast as it can be made, and that is no failure.
            rejected = member.pod and member.pod.vanished and not member.reported
            count = self._false_starts.pop(member.slot, 0)
            self._false_starts |= {member.slot: count + 1} if rejected else {}

    def let_go_for(self, scout: Member) -> bool:
        """Whether the job, which has not begun and cannot reach its minimum, gives up its pods."""
        role, group = scout.slot[0], self.status.group
        begun = (group and group.running) or self.status.ledger.interlude is not Phase.STARTING
        # By its second refusal, the pods that were asked for along with it have been made.
        if self.shortage or begun or scout.refusals < 2:
            return False
        made = sum(m.slot[0] == role and m.pod is not None for m in self.members.values())
        if made < self.plan.roles[role].least:
            self.shortage = Shortage.of(scout.refusal, role, self.plan.roles)
            self.shortages += 1
        return self.shortage is not None

    def lacks_flavors(self) -> bool:
        """A pod that was made now might land on nodes that it has no quota for."""
        grant = self.status.grant
        return self.additions is None and bool(grant.queue or grant.flavors)

    def open_gates(self) -> list[Member]:
        """The unwrapped members that may now start, because all of their group have a node."""
        group = self.status.group
        if not group or group.running or group.ending:
            return []
        members = [self.members.get(s) for s in group.present if not group.turn(s).version]
        if not all(
            m and m.pod and (m.supervised or m.pod.at_gate or m.pod.let_in) for m in members
        ):
            return []
        waiting = [m for m in members if m and not m.supervised and not m.let_in]
        for member in waiting:
            member.let_in = True
        return waiting

    def _adopt(self, pod: Sighting) -> Member:
        report = last_known(self.status, pod.slot, pod.incarnation)
        return Member(pod.slot, pod.incarnation, supervised=pod.rank < 0, report=report)
