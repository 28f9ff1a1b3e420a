"""The nodes that a supervisor asks when neither the operator nor the API server answers."""

import heapq
import zlib
from typing import NamedTuple

from paceline.json_types import Json
from paceline.protocol.messages import Witnesses

_COUNT = 5


class NodeAddress(NamedTuple):
    name: str
    address: str
    ready: bool

    @staticmethod
    def of(node: Json) -> "NodeAddress":
        status = node.get("status", {})
        inner = (a["address"] for a in status.get("addresses", ()) if a["type"] == "InternalIP")
        conditions = {(each["type"], each["status"]) for each in status.get("conditions", ())}
        return NodeAddress(
            node["metadata"]["name"], next(inner, ""), ("Ready", "True") in conditions
        )


class WitnessNodes:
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
            names = heapq.nsmallest(_COUNT, self._ready, key=lambda n: (zlib.crc32(n.encode()), n))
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
