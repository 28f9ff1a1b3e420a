"""A job as the pure core sees it: its spec and the requests made since, reduced to numbers."""

from dataclasses import dataclass, field
from decimal import Decimal

from paceline.api.manifest import RestartPolicy, RunPolicy
from paceline.api.submission import Requests


@dataclass(frozen=True)
class RolePlan:
    desired: int
    least: int
    processes: int = 1
    restart_policy: RestartPolicy = "OnFailure"
    resources: dict[str, Decimal] = field(default_factory=dict)  # of one replica
    supervised: bool = True  # False for a container that has no command to wrap


@dataclass(frozen=True)
class Plan:
    roles: dict[str, RolePlan]  # in the order of their ranks
    policy: RunPolicy
    requests: Requests = field(default_factory=Requests)
    hang_timeout: int | None = None
    invalid: str = ""  # why the back end will never be able to make its replicas
