"""A job as the pure core sees it: its spec and the requests made since, reduced to numbers."""

from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count, filterfalse, islice
from typing import Literal

from paceline.api.manifest import RestartPolicy, RunPolicy
from paceline.api.monitor import Monitor
from paceline.api.status import Slot
from paceline.api.submission import Requests
from paceline.protocol.messages import Hook


@dataclass(frozen=True)
class RolePolicy:
    """How a role's replicas restart and count for success. By default they form one gang."""

    restarts_alone: bool = False  # a failed or lost replica restarts within the same round
    # The next three fields need `restarts_alone`.
    dynamic: bool = False  # replicas join and leave without a new round
    optional: bool = False  # the job continues without a replica that cannot be retried
    first_saves_model: bool = False  # unless a shard queue chooses another replica
    must_succeed: Literal["all", "first", "none"] = "all"  # for the job to succeed
    is_server: bool = False  # it never exits by itself, so it is stopped when the job is done
    essential: bool = True  # nothing trains while no replica of the role runs
    stable_name: bool = False  # peers must find a replacement under the same host name
    duty: Literal["ranks", "launcher", "host"] = "ranks"  # see `protocol.Setup`
    helper: bool = False  # it is not a member of any round; see `lifecycle.rounds.helper_roles`

    @property
    def needs_command(self) -> bool:
        """Whether the role must have a command. A host runs what its launcher sends."""
        return self.duty != "host"


@dataclass(frozen=True)
class RolePlan:
    desired: int
    least: int
    processes: int = 1
    restart_policy: RestartPolicy = "OnFailure"
    resources: dict[str, Decimal] = field(default_factory=dict)  # of one replica
    supervised: bool = True  # False for a container that has no command to wrap
    policy: RolePolicy = RolePolicy()
    port: int = 0  # the default, if each replica needs a port that its peers know
    vacant: frozenset[int] = frozenset()  # indexes that were removed by name

    def indexes(self, size: int) -> list[int]:
        return list(islice(filterfalse(self.vacant.__contains__, count()), size))


@dataclass(frozen=True)
class Plan:
    roles: dict[str, RolePlan]  # in the default order of ranks, and then the helpers
    policy: RunPolicy
    requests: Requests = field(default_factory=Requests)
    monitor: Monitor = field(default_factory=Monitor)
    invalid: str = ""  # why the back end will never be able to make its replicas
    held: frozenset[Slot] = frozenset()  # new replicas that start, but do not train yet
    hook: Hook | None = None  # a scale request's script, for the round's first replica
    falls_back: bool = False  # its sizes are held within `Status.size_fallback`

    @property
    def helpers(self) -> list[str]:
        return [name for name, role in self.roles.items() if role.policy.helper]

    @property
    def training(self) -> dict[str, RolePlan]:
        return {name: role for name, role in self.roles.items() if not role.policy.helper}

    @property
    def grace(self) -> float:
        """The grace period of a planned stop."""
        return 0 if self.requests.force else self.policy.grace_period_seconds

    @property
    def desired(self) -> set[Slot]:
        return {(name, i) for name, role in self.roles.items() for i in role.indexes(role.desired)}
