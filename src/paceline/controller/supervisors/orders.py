"""Builds the orders for one job's supervisors from the lifecycle's directives."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from paceline.api import faults
from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.status import Slot, Status, slot_name
from paceline.frameworks import framework_env_of, framework_of
from paceline.frameworks.contract import Peer, ReplicaContext, RuntimeTraits, host_name
from paceline.lifecycle.failures.hangs import stacks_wanted
from paceline.lifecycle.inputs import DecisionInput, Replica
from paceline.lifecycle.rounds import ranks
from paceline.lifecycle.rounds.directives import Directive, shell_order
from paceline.lifecycle.rounds.in_place_members import current_membership
from paceline.lifecycle.rounds.membership import port_in
from paceline.protocol.messages import Order, RelayHost, ShellOrder, encode


@dataclass(frozen=True)
class Orders:
    leader: int
    job: Job
    uid: str
    plan: Plan
    status: Status
    replicas: list[Replica]
    address: ranks.Address
    traits: RuntimeTraits

    def of(self, slot: Slot, directive: Directive, host: str, env: Mapping[str, str]) -> Order:
        """Returns one replica's order. `host` is the address of the rendezvous."""
        round_, port, helpers = directive.round, directive.port, self._helpers
        known = self._expected if directive.verb == "prepare" else self._members
        context = ReplicaContext(
            self.job,
            self.uid,
            slot[0],
            slot[1] if directive.known_index is None else directive.known_index,
            round_,
            host,
            port,
            env,
            self.traits,
            self._supervised,
            known,
            helpers,
        )
        order = Order(
            leader=self.leader,
            verb=directive.verb,
            round=directive.round,
            launch=self.status.internal.launch,
            grace=directive.grace,
            hang_timeout=self.plan.monitor.hang_timeout_seconds,
            place=directive.place,
            wiring=framework_env_of(context),
            code=self.status.internal.restart,
        )
        if pattern := self.plan.monitor.progress_pattern:
            order["progress_pattern"] = pattern
        if directory := self.plan.monitor.log_folder:
            order["mirror"] = f"{directory}/{self.job.name}-{self.uid[:8]}/{slot_name(slot)}"
        if slot[0] in helpers:
            order["helps"] = True
        if directive.verb == "prepare" or slot[0] in helpers:
            return order
        order["turn"], order["drain"] = directive.attempt, directive.drain
        if self._shells and not self._inputs.role_policy(slot).restarts_alone:
            order["shells"] = self._shells
        if self._stacks:
            order["stacks"] = self._stacks
        assert self.status.group
        order["own_port"] = port_in(self._inputs, self.status.group, slot)
        if in_place := self.status.group.in_place:
            order["in_place"] = "nccl" if in_place.nccl else "1"
            order["joiners"], order["leaves"] = list(directive.joiners), directive.leaves
            order["spare"] = directive.spare
        if self._inputs.role_policy(slot).duty == "launcher":
            order["hosts"] = self._contacts()
        if fault := faults.for_replica(self.plan.requests.fault, slot, round_, directive.attempt):
            order["fault"] = fault
        if self.plan.hook and directive.verb == "run" and slot == self._runs_hooks:
            order["errand"] = self.plan.hook
        return order

    def membership(self, address: ranks.Address) -> tuple[bytes, set[Slot]]:
        """Returns the message with the membership of the ranks, and the replicas that need it."""
        group = self.status.group
        if not (group and group.in_place and group.attempts):
            return b"", set()
        found = current_membership(self._inputs, self.status, address)
        receivers = (group.present if group.version else group.held) | group.spares
        return (encode({"membership": found}), receivers) if found else (b"", set())

    @property
    def shared_inputs(self) -> object:
        """What all orders depend on. While it is equal, equal arguments give an equal order."""
        group, plan = self.status.group, self.plan
        if self._lists_peers or plan.hook:
            return object()  # a report of any replica may change the orders
        internal = self.status.internal
        stored = internal.launch, internal.restart, group and group.ports, self._shells
        return self.leader, self.job, plan, stored, self._stacks, self._helpers

    @cached_property
    def _lists_peers(self) -> bool:
        return framework_of(self.job).lists_peers

    @cached_property
    def _supervised(self) -> bool:
        return all(role.supervised for role in self.plan.training.values())

    @cached_property
    def _helpers(self) -> dict[str, str]:
        return {name: self.address((name, 0)) for name in self.plan.helpers}

    @cached_property
    def _inputs(self) -> DecisionInput:
        plan = self.plan.with_positions(self.status)
        return DecisionInput(plan, {replica.slot: replica for replica in self.replicas}, 0)

    @cached_property
    def _shells(self) -> ShellOrder | None:
        return shell_order(self._inputs, self.status)

    @cached_property
    def _stacks(self) -> str:
        return stacks_wanted(self._inputs, self.status)

    @cached_property
    def _peers(self) -> dict[Slot, Peer]:
        return ranks.peers_of_round(self._inputs, self.status, self.address)

    @cached_property
    def _members(self) -> list[Peer]:
        return list(self._peers.values()) if self._lists_peers else []

    @cached_property
    def _expected(self) -> list[Peer]:
        if not self._lists_peers:
            return []
        return list(ranks.expected_peers(self._inputs, self.address).values())

    @cached_property
    def _runs_hooks(self) -> Slot | None:
        assert self.status.group
        members = self._inputs.members(self.status.group).values()
        able = (m for m in members if not m.gone and self.plan.roles[m.role].supervised)
        return next((member.slot for member in able), None)

    def _contacts(self) -> list[RelayHost]:
        assert self.status.group
        return [
            RelayHost(
                name=host_name(self.job.name, peer),
                replica=slot_name(slot),
                address=peer.address,
                port=peer.port,
                key=member.report.key if member.state_in(self.status.round) != "idle" else "",
            )
            for slot, member in self._inputs.members(self.status.group).items()
            if self._inputs.role_policy(slot).duty == "host"
            for peer in [self._peers[slot]]
        ]
