"""Builds the orders for one job's supervisors from the lifecycle's directives."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from paceline.api import faults
from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.status import Slot, Status, slot_name
from paceline.frameworks import framework_of, wiring_of
from paceline.frameworks.contract import Peer, Seat, host_name
from paceline.lifecycle import peers
from paceline.lifecycle.directives import Directive
from paceline.lifecycle.hangs import stacks_wanted
from paceline.lifecycle.observations import Replica, World
from paceline.lifecycle.roster import port_in
from paceline.lifecycle.shells import shell_order
from paceline.protocol.messages import Order, RelayHost, ShellOrder


@dataclass(frozen=True)
class Orders:
    leader: int
    job: Job
    uid: str
    plan: Plan
    status: Status
    replicas: list[Replica]
    address: peers.Address
    loopback: str | None

    def of(self, slot: Slot, directive: Directive, host: str, env: Mapping[str, str]) -> Order:
        """Returns one replica's order. `host` is the address of the rendezvous."""
        round_, port, helpers = directive.round, directive.port, self._helpers
        known = self._expected if directive.verb == "prepare" else self._members
        seat = Seat(
            self.job,
            self.uid,
            *slot,
            round_,
            host,
            port,
            env,
            self.loopback,
            self._supervised,
            known,
            helpers,
        )
        order = Order(
            leader=self.leader,
            verb=directive.verb,
            round=directive.round,
            launch=self.status.ledger.launch,
            grace=directive.grace,
            hang_timeout=self.plan.monitor.hang_timeout_seconds,
            place=directive.place,
            wiring=wiring_of(seat),
            code=self.status.ledger.restart,
        )
        if pattern := self.plan.monitor.progress_pattern:
            order["progress_pattern"] = pattern
        if folder := self.plan.monitor.log_folder:
            order["mirror"] = f"{folder}/{self.job.name}-{self.uid[:8]}/{slot_name(slot)}"
        if slot[0] in helpers:
            order["helps"] = True
        if directive.verb == "prepare" or slot[0] in helpers:
            return order
        order["turn"], order["drain"] = directive.turn, directive.drain
        if self._shells and not self._world.conduct(slot).alone:
            order["shells"] = self._shells
        if self._stacks:
            order["stacks"] = self._stacks
        assert self.status.group
        order["own_port"] = port_in(self._world, self.status.group, slot)
        if self._world.conduct(slot).duty == "launcher":
            order["hosts"] = self._contacts()
        if fault := faults.for_replica(self.plan.requests.fault, slot, round_, directive.turn):
            order["fault"] = fault
        if self.plan.errand and directive.verb == "run" and slot == self._runs_errands:
            order["errand"] = self.plan.errand
        return order

    @property
    def shared_inputs(self) -> object:
        """What all orders depend on. While it is equal, equal arguments give an equal order."""
        group, plan = self.status.group, self.plan
        if self._lists_peers or plan.errand:
            return object()  # a report of any replica may change the orders
        ledger = self.status.ledger
        stored = ledger.launch, ledger.restart, group and group.ports, self._shells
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
    def _world(self) -> World:
        return World(self.plan, {replica.slot: replica for replica in self.replicas}, 0)

    @cached_property
    def _shells(self) -> ShellOrder | None:
        return shell_order(self._world, self.status)

    @cached_property
    def _stacks(self) -> str:
        return stacks_wanted(self._world, self.status)

    @cached_property
    def _peers(self) -> dict[Slot, Peer]:
        return peers.of_round(self._world, self.status, self.address)

    @cached_property
    def _members(self) -> list[Peer]:
        return list(self._peers.values()) if self._lists_peers else []

    @cached_property
    def _expected(self) -> list[Peer]:
        return list(peers.expected(self._world, self.address).values()) if self._lists_peers else []

    @cached_property
    def _runs_errands(self) -> Slot | None:
        assert self.status.group
        members = self._world.members(self.status.group).values()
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
            for slot, member in self._world.members(self.status.group).items()
            if self._world.conduct(slot).duty == "host"
            for peer in [self._peers[slot]]
        ]
