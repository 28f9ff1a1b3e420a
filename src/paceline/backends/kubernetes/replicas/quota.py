"""Reads a refusal by a ResourceQuota, and tells when trying again is worth it. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from paceline.api.plan import RolePlan
from paceline.api.quantities import parse_quantity
from paceline.json_types import Json

_REFUSAL = re.compile(r"exceeded quota: (?P<quota>[^,]+), requested: (?P<each>\S+), used: ")


def _use(name: str, role: RolePlan) -> Decimal:
    """Never more than the quota will count. A limit is at least its request."""
    if name in ("pods", "count/pods"):
        return Decimal(1)
    return role.resources.get(re.sub(r"^(requests|limits)\.", "", name), Decimal(0))


@dataclass(frozen=True)
class Shortage:
    quota: str
    needed: dict[str, Decimal]
    message: str

    @classmethod
    def of(cls, refusal: str, refused: str, roles: Mapping[str, RolePlan]) -> "Shortage | None":
        """What the job needs at the least, given the refusal of one pod of the role `refused`."""
        if not (found := _REFUSAL.search(refusal)):
            return None
        needed = {}
        for name, _, amount in (item.partition("=") for item in found["each"].split(",")):
            needed[name] = parse_quantity(amount) * roles[refused].least + sum(
                _use(name, role) * role.least for other, role in roles.items() if other != refused
            )
        pods = sum(role.least for role in roles.values())
        return cls(found["quota"], needed, f"{refusal}; no pod is held until all {pods} fit")

    def lasts(self, quotas: list[Json]) -> bool:
        for quota in quotas:
            if quota["metadata"]["name"] == self.quota:
                hard, used = (quota.get("status", {}).get(part, {}) for part in ("hard", "used"))
                return any(
                    parse_quantity(hard[name]) - parse_quantity(used.get(name, 0)) < amount
                    for name, amount in self.needed.items()
                    if name in hard
                )
        return False
