"""The interface between a framework module and the rest of Paceline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.api.manifest import Job
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.protocol.messages import FrameworkEnv


@dataclass(frozen=True)
class RuntimeTraits:
    """The facts about a back end's replicas that a framework's environment depends on."""

    loopback: str = ""  # that interface's name, if a job is on one machine and may use no other
    shares_hosts: bool = False  # replicas may run on one host, with the same cores and /tmp
    containers: bool = False  # each replica has its own image, root file system and GPUs
    interface: str = ""  # the network interface of a replica that has a network of its own
    resolves_known_as: bool = False  # the host names of `knownAs` resolve
    # Returns a directory that all replicas share, and that is deleted with the job of that uid.
    job_directory: Callable[[str], str] | None = None


POD_TRAITS = RuntimeTraits(containers=True, interface="eth0", resolves_known_as=True)


@dataclass(frozen=True)
class Peer:
    """One member of a round, as the others know it."""

    role: str
    index: int
    address: str  # an IP address, unless its role has `stable_name` or runs unwrapped
    port: int  # its own, if the framework has a `port`; it never changes within a round
    attempt: int = 0  # the membership version at which it last joined
    rejoined: bool = False  # its index has had an earlier attempt in this round
    training: bool = True  # False while it is absent, held, starting or leaving


@dataclass(frozen=True)
class ReplicaContext:
    """Everything that a framework may use to build one replica's environment in one round."""

    job: Job
    uid: str
    role: str
    index: int
    round: int
    host: str  # of the round's rendezvous
    port: int
    env: Mapping[str, str]  # the user's own
    runtime: RuntimeTraits
    supervised: bool = True  # whether every replica of the job has a supervisor
    # In rank order, including this replica. Before the round opens, this list is a guess.
    peers: Sequence[Peer] = ()
    helpers: Mapping[str, str] = field(default_factory=dict)  # their addresses, by role

    @property
    def me(self) -> Peer:
        return next(p for p in self.peers if (p.role, p.index) == (self.role, self.index))

    def of_role(self, role: str) -> list[Peer]:
        return [peer for peer in self.peers if peer.role == role]


def literal(text: str) -> str:
    """Escapes `text`, because the values of a framework's environment are templates."""
    return text.replace("{", "{{").replace("}", "}}")


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def host_name(job: str, peer: Peer) -> str:
    """Returns a new name for each attempt, because Horovod never reuses a failed host."""
    return f"{job}-{peer.role}-{peer.index}" + (f"-{peer.attempt}" if peer.rejoined else "")


def default_role_policy(job: Job, role: str, order: Sequence[str]) -> RolePolicy:
    """One gang, in which all must succeed, or under `successPolicy: Leader` only the first."""
    if job.spec.success_policy != "Leader":
        return RolePolicy()
    first = next(name for name in order or sorted(job.spec.roles) if name in job.spec.roles)
    return RolePolicy(must_succeed="first" if role == first else "none")


@dataclass(frozen=True)
class Framework:
    """A framework's roles, its checks of a job, and the environment that its ranks need."""

    roles: tuple[str, ...]  # in the order of their ranks; empty allows any
    build_env: Callable[[ReplicaContext], FrameworkEnv]
    # Returns the job with the framework's defaults, and warnings. Raises FieldError.
    apply_defaults: Callable[[Job], tuple[Job, list[FieldError]]] = lambda job: (job, [])
    takes_over_torchrun: bool = False
    recovers_in_place: bool = False  # with `paceline.train`
    # If False, `ReplicaContext.peers` is empty, which saves time in a large job.
    lists_peers: bool = True
    # Tells an image's own entrypoint how many ranks to start, where that is several.
    processes_variable: str = ""
    role_policy: Callable[[Job, str], RolePolicy] | None = None  # see `default_role_policy`
    # Each replica then holds a port of its own: this port in a pod, and any free port locally.
    port: int = 0
    # Where a role's `files` go. Without containers, these paths are rewritten in the manifest.
    directories: Callable[[Job, str], tuple[str, ...]] = lambda job, role: ()
    settings: str = ""  # the block of `spec` that it reads
    # Where pods get the job's ssh keys; "" if the job needs no keys.
    ssh_directory: Callable[[Job], str] = lambda job: ""
