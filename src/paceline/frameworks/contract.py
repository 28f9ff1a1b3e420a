"""What a framework module provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.api.manifest import Job
from paceline.api.plan import Conduct
from paceline.errors import FieldError
from paceline.protocol.messages import FrameworkEnv


@dataclass(frozen=True)
class Peer:
    """One member of a round, as the others know it."""

    role: str
    index: int
    address: str  # an IP address, unless its role is `named` or runs unwrapped
    port: int  # its own, if the framework has a `port`; the same for all of a round
    turn: int = 0  # the membership version at which it last joined; no two turns of it are alike
    again: bool = False  # its index has had an earlier turn in this round
    training: bool = True  # False while it is away, held back, starting or leaving


@dataclass(frozen=True)
class Seat:
    """One replica in one round."""

    job: Job
    uid: str
    role: str
    index: int
    round: int
    host: str  # of the round's rendezvous
    port: int
    env: Mapping[str, str]  # the user's own
    loopback: str | None  # the interface's name, where all replicas share one machine
    supervised: bool = True  # whether every replica of the job is
    # In the order of their ranks, and this one among them. Before its round they are a guess.
    peers: Sequence[Peer] = ()
    helpers: Mapping[str, str] = field(default_factory=dict)  # their addresses, by role

    @property
    def me(self) -> Peer:
        return next(p for p in self.peers if (p.role, p.index) == (self.role, self.index))

    def of_role(self, role: str) -> list[Peer]:
        return [peer for peer in self.peers if peer.role == role]


def literal(text: str) -> str:
    """A wiring's values are templates; this one stands for just `text`."""
    return text.replace("{", "{{").replace("}", "}}")


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def host_name(job: str, peer: Peer) -> str:
    """Horovod never again uses a name under which a rank has failed, so each turn has its own."""
    return f"{job}-{peer.role}-{peer.index}" + (f"-{peer.turn}" if peer.again else "")


def as_equals(job: Job, role: str, order: Sequence[str]) -> Conduct:
    """One group, which is done when all are, or under `successPolicy: Leader` when the first is."""
    if job.spec.success_policy != "Leader":
        return Conduct()
    first = next(name for name in order or sorted(job.spec.roles) if name in job.spec.roles)
    return Conduct(awaited="first" if role == first else "none")


@dataclass(frozen=True)
class Framework:
    roles: tuple[str, ...]  # in the order of their ranks; empty allows any
    wire: Callable[[Seat], FrameworkEnv]
    settle: Callable[[Job], tuple[Job, list[FieldError]]] = lambda job: (job, [])
    takes_over_torchrun: bool = False
    # False spares a large job the list: its wiring then gets no `Seat.peers`.
    lists_peers: bool = True
    # Tells an image's own entrypoint how many ranks to start, where that is several.
    processes_variable: str = ""
    conduct: Callable[[Job, str], Conduct] | None = None  # of a role; by default `as_equals`
    # Each replica then holds a port of its own: this one in a pod, and any free one locally.
    port: int = 0
    # Of a role: where its wiring's `files` go. Locally the manifest's mentions of them are moved.
    folders: Callable[[Job, str], tuple[str, ...]] = lambda job, role: ()
    settings: str = ""  # the block of `spec` that it reads
    # Where pods get ssh keys of the job's own; "" if it needs none.
    ssh_folder: Callable[[Job], str] = lambda job: ""
