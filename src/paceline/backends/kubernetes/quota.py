"""Reads a refusal by a ResourceQuota, and tells when trying again is worth it. Pure."""

import re
from dataclasses import dataclass
from decimal import Decimal

from paceline.api.quantities import parse_quantity
from paceline.backends.kubernetes.conventions import Json

_REFUSAL = re.compile(r"exceeded quota: (?P<quota>[^,]+), requested: (?P<each>\S+), used: ")


@dataclass(frozen=True)
class Shortage:
    quota: str
    needed: dict[str, Decimal]
    message: str

    @classmethod
    def of(cls, refusal: str, replicas: int) -> "Shortage | None":
        """`replicas` is how many pods like the refused one the job cannot start without."""
        if not (found := _REFUSAL.search(refusal)):
            return None
        each = (item.partition("=") for item in found["each"].split(","))
        needed = {name: parse_quantity(amount) * replicas for name, _, amount in each}
        message = f"{refusal}; no pod is held until all {replicas} fit"
        return cls(found["quota"], needed, message)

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
