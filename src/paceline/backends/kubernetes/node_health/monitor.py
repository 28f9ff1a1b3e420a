"""Notices a dead or cut-off node within seconds, where Kubernetes takes most of a minute.

Silence alone proves nothing: it may be a supervisor that is starved, or the operator that is cut
off. So the node must also fail to answer a connection while the API server does answer. And then it
must miss a renewal of its Lease, unless a witness shows sooner that the fault is not on our side.
"""

import asyncio
import contextlib
import errno
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from paceline.backends.kubernetes.replicas.predecessors import HOLD_SECONDS
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import LEASES
from paceline.supervisor.lease import NODE_PORTS
from paceline.supervisor.protocol import HEARTBEAT_SECONDS

log = logging.getLogger(__name__)
_QUIET_SECONDS = 1.5 * HEARTBEAT_SECONDS
_PROBE_SECONDS = 1.0
_MISSES = 3
# A kubelet rests up to 10.4 s between renewals. A busy API server adds the time of two writes.
_RENEWAL_SECONDS = 13.0
# Where a firewall lets no probe through, only the Lease tells, and it may be late after an outage.
_RENEWAL_SECONDS_UNPROBED = 22.0
_REST_SECONDS = 2.0
_FORGET_SECONDS = 120.0  # by then Kubernetes keeps pods off a lost node itself
_OUR_FAULTS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


@dataclass
class _Node:
    name: str
    address: str = ""
    port: int = 0  # on which it has answered
    heard: float = -math.inf
    needed: float = 0.0  # when it last had a pod of ours

    @property
    def quiet(self) -> float:
        return time.monotonic() - self.heard


class Nodes:
    def __init__(
        self,
        api: Api,
        own_node: str,
        is_missed: Callable[[str], bool],
        on_change: Callable[[], None],
        witnesses: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`api` must have no rate limit. `is_missed` says if ranks elsewhere have lost a node."""
        self._own_node, self._is_missed = own_node, is_missed
        self.lost: set[str] = set()
        # Of those, the ones that have reached neither us nor the API server for a whole lease,
        self.isolated: set[str] = set()
        # and the ones whose supervisors may still have a majority of witnesses on their side.
        self.outnumbering: set[str] = set()
        self._witnesses = witnesses
        self._api, self._on_change = api, on_change
        self._nodes: dict[str, _Node] = {}

    def heard(self, name: str) -> None:
        if node := self._nodes.get(name):
            node.heard = time.monotonic()
            self.isolated.discard(name)
            self.outnumbering.discard(name)

    async def run(self, in_use: Callable[[], Iterable[tuple[str, str]]]) -> None:
        """`in_use` gives the name and, if it is known, the address of each node with a live pod."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                for name, address in in_use():
                    if (node := self._nodes.get(name)) is None:
                        node = self._nodes[name] = _Node(name)
                        tasks.create_task(self._follow(node))
                    node.address, node.needed = address or node.address, time.monotonic()
                await asyncio.sleep(_PROBE_SECONDS)

    async def _follow(self, node: _Node) -> None:
        introduced = False
        while time.monotonic() - node.needed < _FORGET_SECONDS:
            if node.quiet > _QUIET_SECONDS:
                with contextlib.suppress(ApiError):  # then it may be we who are cut off
                    await self._examine(node)
                await asyncio.sleep(_REST_SECONDS if node.address else _PROBE_SECONDS)
            elif not (introduced or node.port):
                introduced = True
                await _answers(node)
            await asyncio.sleep(max(_QUIET_SECONDS - node.quiet, 0))
        del self._nodes[node.name]

    async def _examine(self, node: _Node) -> None:
        began, renewals = time.monotonic(), set()
        for misses in itertools.count(1):
            if await _answers(node):
                return
            renewals.add(renewal := await self._renewal(node))
            if len(renewals) > 1 or node.quiet < _QUIET_SECONDS:
                return
            if misses >= _MISSES and self._is_proven(node, renewal, time.monotonic() - began):
                await self._mourn(node, renewal, began)
                return
            if time.monotonic() - node.needed > _FORGET_SECONDS:
                return

    def _is_proven(self, node: _Node, renewal: str, examined: float) -> bool:
        others = (n for n in self._nodes.values() if n is not node and n.name != self._own_node)
        # Heard since the silence began, or it would vouch for a network that we have just lost.
        if node.port and (self._is_missed(node.name) or any(n.quiet < examined for n in others)):
            return True
        return self._is_overdue(renewal, examined)

    @property
    def _can_probe(self) -> bool:
        return any(each.port for each in self._nodes.values())

    def _is_overdue(self, renewal: str, examined: float) -> bool:
        if not self._can_probe:
            return bool(renewal) and examined > _RENEWAL_SECONDS_UNPROBED
        age = time.time() - datetime.fromisoformat(renewal).timestamp() if renewal else -math.inf
        return bool(renewal) and max(age, examined) > _RENEWAL_SECONDS

    async def _mourn(self, node: _Node, renewal: str, began: float) -> None:
        """It has failed every probe since `began`."""
        log.warning("%s is lost; last heard %.1f s ago", node.name, node.quiet)
        # A supervisor that knows us as its leader does not count witnesses without our own node.
        witnesses = self._witnesses() if node.heard == -math.inf else {}
        await self._count(node, witnesses)
        self._note_isolation(node, renewal, began)
        self.lost.add(node.name)
        self._on_change()
        is_unproven = True
        while time.monotonic() - node.needed < _FORGET_SECONDS:
            if is_unproven and node.name not in self.isolated:
                is_unproven = not await _answers(node)
            else:
                await asyncio.sleep(_PROBE_SECONDS)
            if node.name in self.outnumbering:
                await self._count(node, witnesses)
            with contextlib.suppress(ApiError):
                # A node answers long before its kubelet is fit for pods, so the Lease goes first.
                if await self._renewal(node) != renewal or (not renewal and await _answers(node)):
                    log.info("%s is back", node.name)
                    break
                if is_unproven and self._note_isolation(node, renewal, began):
                    self._on_change()
        for nodes in (self.lost, self.isolated, self.outnumbering):
            nodes.discard(node.name)
        self._on_change()

    def _note_isolation(self, node: _Node, renewal: str, began: float) -> bool:
        """Whether that is news."""
        examined = time.monotonic() - began
        is_isolated = examined >= HOLD_SECONDS and node.heard < began
        if node.name in self.isolated or not (is_isolated and self._is_overdue(renewal, examined)):
            return False
        self.isolated.add(node.name)
        return True

    async def _count(self, node: _Node, witnesses: Mapping[str, str]) -> None:
        """Whether most witnesses are out of our reach too, and so may be within the node's."""
        others = [_Node(*each) for each in witnesses.items() if each[0] != node.name]
        answers = sum(await asyncio.gather(*map(_answers, others)))
        # Where a firewall lets no probe through, their silence says nothing.
        if 2 * answers < len(witnesses) and self._can_probe:
            self.outnumbering.add(node.name)
        else:
            self.outnumbering.discard(node.name)

    async def _renewal(self, node: _Node) -> str:
        """Empty where the Lease is missing or not ours to read."""
        try:
            lease = await self._api.get(
                LEASES, "kube-node-lease", node.name, timeout=_PROBE_SECONDS
            )
        except ApiError as error:
            if error.code not in (403, 404):
                raise
            return ""
        return str(lease["spec"].get("renewTime", ""))


async def _answers(node: _Node) -> bool:
    """A refusal is an answer too. When there is none, this takes the same time however it fails."""
    ports = [node.port] if node.port else NODE_PORTS if node.address else []
    deadline = time.monotonic() + _PROBE_SECONDS
    for port in ports:
        try:
            async with asyncio.timeout(_PROBE_SECONDS / len(ports)):
                _, writer = await asyncio.open_connection(node.address, port)
            writer.close()
        except OSError as error:
            if error.errno in _OUR_FAULTS:
                return True
            if error.errno != errno.ECONNREFUSED:
                continue
        node.port = port
        return True
    await asyncio.sleep(max(deadline - time.monotonic(), 0))
    return False
