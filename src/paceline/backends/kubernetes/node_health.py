"""Probes silent nodes, to notice a lost node within seconds. Kubernetes needs most of a minute.

This module only collects the facts. `lifecycle.health.node_loss` has the rules.
"""

import asyncio
import contextlib
import errno
import heapq
import itertools
import logging
import math
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import LEASES, condition
from paceline.lifecycle.health import node_loss
from paceline.protocol.messages import HEARTBEAT_SECONDS, NODE_PORTS, Witnesses

log = logging.getLogger(__name__)
_QUIET_SECONDS = 1.5 * HEARTBEAT_SECONDS
_PROBE_SECONDS = 1.0
_PAUSE_SECONDS = 2.0
_FORGET_SECONDS = 120.0  # by then Kubernetes itself keeps pods off a lost node
_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)
_WITNESS_COUNT = 5


@dataclass
class _Node:
    name: str
    address: str = ""
    port: int = 0  # on which it has answered a probe
    last_heard: float = -math.inf  # from one of its supervisors
    last_used: float = 0.0  # when it last had a pod of a job

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self.last_heard

    @property
    def is_in_use(self) -> bool:
        return time.monotonic() - self.last_used < _FORGET_SECONDS


class NodeMonitor:
    def __init__(
        self,
        api: Api,
        own_node: str,
        is_missed: Callable[[str], bool],
        on_change: Callable[[], None],
        witnesses: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`api` must have no rate limit. `is_missed` says if a job misses a member on a node."""
        self.lost: set[str] = set()
        # The lost nodes that have not reached the operator or the API server for a whole lease.
        self.isolated: set[str] = set()
        # The lost nodes whose supervisors may still reach a majority of the witness nodes.
        self.with_quorum: set[str] = set()
        self._api, self._own_node, self._is_missed = api, own_node, is_missed
        self._on_change, self._witnesses = on_change, witnesses
        self._nodes: dict[str, _Node] = {}

    def note_message(self, name: str) -> None:
        """Notes that a supervisor on this node has sent a message."""
        if node := self._nodes.get(name):
            node.last_heard = time.monotonic()
            self.isolated.discard(name)
            self.with_quorum.discard(name)

    async def run(self, in_use: Callable[[], Iterable[tuple[str, str]]]) -> None:
        """Watches the nodes with live pods. `in_use` returns their names and known addresses."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                for name, address in in_use():
                    if (node := self._nodes.get(name)) is None:
                        node = self._nodes[name] = _Node(name)
                        tasks.create_task(self._watch(node))
                    node.address, node.last_used = address or node.address, time.monotonic()
                await asyncio.sleep(_PROBE_SECONDS)

    async def _watch(self, node: _Node) -> None:
        was_probed = False
        while node.is_in_use:
            if node.quiet_seconds > _QUIET_SECONDS:
                with contextlib.suppress(ApiError):  # the operator itself may be cut off
                    await self._examine(node)
                await asyncio.sleep(_PAUSE_SECONDS if node.address else _PROBE_SECONDS)
            elif not (was_probed or node.port):
                was_probed = True
                await _probe(node)
            await asyncio.sleep(max(_QUIET_SECONDS - node.quiet_seconds, 0))
        del self._nodes[node.name]

    async def _examine(self, node: _Node) -> None:
        """Probes a silent node until it shows a sign of life, or has been lost and is back."""
        began, renewals = time.monotonic(), set()
        for failed_probes in itertools.count(1):
            if await _probe(node):
                return
            renewals.add(renewal := await self._read_renewal(node))
            if len(renewals) > 1 or node.quiet_seconds < _QUIET_SECONDS:
                return
            others = (n for n in self._nodes.values() if n is not node and n.name != self._own_node)
            # An earlier message would say nothing about a network that has failed since.
            has_witness = any(n.last_heard > began for n in others) or self._is_missed(node.name)
            silence = self._silence(node, renewal, began)
            if node_loss.is_lost(silence, failed_probes, has_witness=has_witness):
                await self._keep_as_lost(node, renewal, began)
                return
            if not node.is_in_use:
                return

    @property
    def _probes_work(self) -> bool:
        return any(each.port for each in self._nodes.values())

    def _silence(self, node: _Node, renewal: str, began: float) -> node_loss.Silence:
        age = time.time() - datetime.fromisoformat(renewal).timestamp() if renewal else None
        return node_loss.Silence(time.monotonic() - began, age, self._probes_work, bool(node.port))

    async def _keep_as_lost(self, node: _Node, renewal: str, began: float) -> None:
        """Marks a node as lost until it is back. It has failed every probe since `began`."""
        log.warning("%s is lost; last heard %.1f s ago", node.name, node.quiet_seconds)
        # A supervisor that knows this leader accepts no quorum without this leader's node.
        witnesses = self._witnesses() if node.last_heard == -math.inf else {}
        await self._check_quorum(node, witnesses)
        self._check_isolation(node, renewal, began)
        self.lost.add(node.name)
        self._on_change()
        is_silent = True
        while node.is_in_use:
            if is_silent and node.name not in self.isolated:
                is_silent = not await _probe(node)
            else:
                await asyncio.sleep(_PROBE_SECONDS)
            if node.name in self.with_quorum:
                await self._check_quorum(node, witnesses)
            with contextlib.suppress(ApiError):
                # A node answers probes long before its kubelet can run pods, so the Lease decides.
                is_renewed = await self._read_renewal(node) != renewal
                if is_renewed or (not renewal and await _probe(node)):
                    log.info("%s is back", node.name)
                    break
                if is_silent and self._check_isolation(node, renewal, began):
                    self._on_change()
        for nodes in (self.lost, self.isolated, self.with_quorum):
            nodes.discard(node.name)
        self._on_change()

    def _check_isolation(self, node: _Node, renewal: str, began: float) -> bool:
        """Returns whether the node has now become isolated."""
        is_candidate = node.name not in self.isolated and node.last_heard < began
        if is_new := is_candidate and node_loss.is_isolated(self._silence(node, renewal, began)):
            self.isolated.add(node.name)
        return is_new

    async def _check_quorum(self, node: _Node, witnesses: Mapping[str, str]) -> None:
        others = [_Node(*each) for each in witnesses.items() if each[0] != node.name]
        answers = sum(await asyncio.gather(*map(_probe, others)))
        if node_loss.may_have_quorum(len(witnesses), answers, probes_work=self._probes_work):
            self.with_quorum.add(node.name)
        else:
            self.with_quorum.discard(node.name)

    async def _read_renewal(self, node: _Node) -> str:
        """Returns the time in the node's Lease. It is empty if there is none that may be read."""
        try:
            lease = await self._api.get(
                LEASES, "kube-node-lease", node.name, timeout=_PROBE_SECONDS
            )
        except ApiError as error:
            if error.code not in (403, 404):
                raise
            return ""
        return str(lease["spec"].get("renewTime", ""))


async def _probe(node: _Node) -> bool:
    """Returns whether the node accepts or refuses a connection. All failures take equally long."""
    ports = [node.port] if node.port else NODE_PORTS if node.address else []
    deadline = time.monotonic() + _PROBE_SECONDS
    for port in ports:
        try:
            async with asyncio.timeout(_PROBE_SECONDS / len(ports)):
                _, writer = await asyncio.open_connection(node.address, port)
            writer.close()
        except OSError as error:
            if error.errno in _OWN_ERRORS:
                return True
            if error.errno != errno.ECONNREFUSED:
                continue
        node.port = port
        return True
    await asyncio.sleep(max(deadline - time.monotonic(), 0))
    return False


class NodeAddress(NamedTuple):
    name: str
    address: str
    ready: bool

    @staticmethod
    def of(node: Json) -> "NodeAddress":
        addresses = node.get("status", {}).get("addresses", ())
        inner = (each["address"] for each in addresses if each["type"] == "InternalIP")
        is_ready = bool(condition(node, "Ready"))
        return NodeAddress(node["metadata"]["name"], next(inner, ""), is_ready)


class WitnessNodes:
    """The nodes that a supervisor asks when neither the operator nor the API server answers."""

    def __init__(self, own_node: str) -> None:
        self._own_node = own_node
        self._ready: dict[str, str] = {}
        self._chosen: dict[str, str] | None = None

    def update(self, old: NodeAddress | None, new: NodeAddress | None) -> None:
        if old != new:
            self._chosen = None
            if old:
                self._ready.pop(old.name, None)
            if new and new.ready and new.address:
                self._ready[new.name] = new.address

    @property
    def chosen(self) -> dict[str, str]:
        """The addresses by name. The hash gives every leader the same nodes, across racks."""
        if self._chosen is None:
            names = heapq.nsmallest(
                _WITNESS_COUNT, self._ready, key=lambda n: (zlib.crc32(n.encode()), n)
            )
            self._chosen = {name: self._ready[name] for name in names}
        return self._chosen

    def for_pod_on(self, node: str) -> Witnesses | None:
        """Returns a pod's witnesses. A majority must answer, and the pod's own node counts."""
        if not (chosen := self.chosen):
            return None
        return Witnesses(
            leader="" if node == self._own_node else self._ready.get(self._own_node, ""),
            nodes=[address for name, address in chosen.items() if name != node],
            quorum=len(chosen) // 2 + 1 - (node in chosen),
        )
