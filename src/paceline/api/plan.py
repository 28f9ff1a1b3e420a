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
class Conduct:
    """How a role's replicas take part in a round. The default is one group of equals."""

    alone: bool = False  # a replica that fails or is lost restarts by itself, in the same round
    transient: bool = False  # and replicas also join and leave without a new round
    expendable: bool = False  # and one that may not be retried is given up, not the job
    first_saves: bool = False  # but only the first saves the model, unless shards choose another
    awaited: Literal["all", "first", "none"] = "all"  # whose success the job's success needs
    serves: bool = False  # it never ends by itself, so it is stopped as soon as the job is done
    essential: bool = True  # nothing trains while none of them runs
    named: bool = False  # peers must find a replacement at its predecessor's name
    duty: Literal["ranks", "launcher", "host"] = "ranks"  # see `protocol.Setup`
    helper: bool = False  # it is no member of any round; see `lifecycle.helpers`

    @property
    def needs_command(self) -> bool:
        """A host has work without one: what its launcher sends it."""
        return self.duty != "host"


@dataclass(frozen=True)
class RolePlan:
    desired: int
    least: int
    processes: int = 1
    restart_policy: RestartPolicy = "OnFailure"
    resources: dict[str, Decimal] = field(default_factory=dict)  # of one replica
    supervised: bool = True  # False for a container that has no command to wrap
    conduct: Conduct = Conduct()
    port: int = 0  # the usual one, where each replica needs a port that its peers know
    vacant: frozenset[int] = frozenset()  # indexes that were removed by name

    def indexes(self, size: int) -> list[int]:
        return list(islice(filterfalse(self.vacant.__contains__, count()), size))


@dataclass(frozen=True)
class Plan:
    roles: dict[str, RolePlan]  # in the order of their ranks, and then the helpers
    policy: RunPolicy
    requests: Requests = field(default_factory=Requests)
    monitor: Monitor = field(default_factory=Monitor)
    invalid: str = ""  # why the back end will never be able to make its replicas
    held: frozenset[Slot] = frozenset()  # newcomers that are started, but kept out of training
    errand: Hook | None = None  # for the round's first replica
    falls_back: bool = False  # its sizes are held within `Status.size_fallback`

    @property
    def helpers(self) -> list[str]:
        return [name for name, role in self.roles.items() if role.conduct.helper]

    @property
    def training(self) -> dict[str, RolePlan]:
        return {name: role for name, role in self.roles.items() if not role.conduct.helper}

    @property
    def desired(self) -> set[Slot]:
        return {(name, i) for name, role in self.roles.items() for i in role.indexes(role.desired)}
