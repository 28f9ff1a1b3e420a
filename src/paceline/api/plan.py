"""A job as the pure core sees it: its spec and the requests made since, reduced to numbers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import count, filterfalse, islice
from typing import Literal

from paceline.api.manifest import RestartPolicy, RunPolicy
from paceline.api.monitor import Monitor
from paceline.api.status import Slot, Status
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
    vacant: frozenset[int] = frozenset()  # positions that were removed by name
    spares: int = 0
    # The position of each index whose position is not the index; see `lifecycle.spares`.
    moved: Mapping[int, int] = field(default_factory=dict)

    def indexes(self, size: int) -> list[int]:
        """Returns the indexes of the replicas at the first `size` positions."""
        positions = islice(filterfalse(self.vacant.__contains__, count()), size)
        return list(map(self.index_at, positions) if self.moved else positions)

    def position(self, index: int) -> int:
        return self.moved.get(index, index)

    def index_at(self, position: int) -> int:
        return self._index_by_position.get(position, position)

    @cached_property
    def _index_by_position(self) -> dict[int, int]:
        return {position: index for index, position in self.moved.items()}


@dataclass(frozen=True)
class Plan:
    roles: dict[str, RolePlan]  # in the default order of ranks, and then the helpers
    policy: RunPolicy
    requests: Requests = field(default_factory=Requests)
    monitor: Monitor = field(default_factory=Monitor)
    invalid: str = ""  # why the back end will never be able to make its replicas
    held_positions: frozenset[Slot] = frozenset()  # see `held`
    hook: Hook | None = None  # a scale request's script, for the round's first replica
    falls_back: bool = False  # its sizes are held within `Status.size_fallback`
    in_place: bool = False  # its rounds may recover in place; see `lifecycle.rounds.in_place`
    keeps_state: bool = False  # the spec has `keepState`

    def with_positions(self, status: Status) -> "Plan":
        """Returns the plan with the positions that promotions of spares have left."""
        if not (positions := status.internal.positions):
            return self
        roles = {n: replace(role, moved=positions.get(n, {})) for n, role in self.roles.items()}
        return replace(self, roles=roles)

    def at(self, positions: Iterable[Slot]) -> set[Slot]:
        """Returns the replicas at these positions."""
        return {(name, self.roles[name].index_at(position)) for name, position in positions}

    def spares_among(self, slots: set[Slot]) -> set[Slot]:
        """Returns the slots of roles with spares that are not at a position that trains."""
        roles = {name for name, role in self.roles.items() if role.spares}
        return {slot for slot in slots - self.desired if slot[0] in roles} if roles else set()

    @property
    def has_spares(self) -> bool:
        return any(role.spares for role in self.roles.values())

    @property
    def held(self) -> set[Slot]:
        """The new replicas of a scale request, which start but do not train yet."""
        return self.at(self.held_positions)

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
