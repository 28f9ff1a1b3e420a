"""Defines the messages between a supervisor and its controller: one JSON object a line.

Jobs outlive upgrades, so fields may be added, with a default, but never changed within a VERSION.
Every message carries whole state, so that repeating one is harmless and only the last matters.

    supervisor: {"hello": Hello}, then {"report": Report}, {"lessons": Preloads} or {} (heartbeat)
    controller: {"setup": Setup}, then {"order": Order}, {"lessons": Preloads} or {"refused": why}

A supervisor whose ranks make steps also sends {"progress": ReplicaProgress}, about once a second.

On a cluster the operator sends heartbeats too, and {"dismissed": true} in place of a signal. The
supervisor also sends {"output": Excerpt}, the one message that adds to those before it. Each of
its heartbeats has {"lease": the time on its own clock}, which the operator sends back to renew the
lease of its ranks. The operator also sends {"witnesses": Witnesses}. See `lease.py`.

For recovery in place the controller sends {"membership": Membership}. See `membership.py`.

For its ranks, a supervisor sends {"question": RankRequest} until it gets {"answer": RankResponse}.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal, NotRequired, TypedDict

from .membership import RankReport

VERSION = 1
MAX_MESSAGE_BYTES = 4 << 20
HEARTBEAT_SECONDS = 2.0
LEASE_SECONDS = 5.0
FROZEN_SECONDS = 30.0  # after which a pod's silent supervisor is replaced
TAIL_CHARACTERS = 16 << 10  # of a pod's output, which the operator keeps
SERVER_NAME = "operator.paceline"  # in the operator's certificate, whatever its address

# The supervisor's only input: JSON of `Identity`. It is never passed on to the job.
IDENTITY_VARIABLE = "PACELINE_SUPERVISOR"
# Set in every process of a replica, so that strays can be found after the supervisor has died.
MARK_VARIABLE = "PACELINE_REPLICA_MARK"
ADDRESS_VARIABLE = "PACELINE_POD_IP"
RANK_SOCKET_VARIABLE = "PACELINE_SOCKET"
LIBRARY_SIGTERM_VARIABLE = "PACELINE_LIBRARY_SIGTERM"  # set if the framework catches SIGTERM
# A directory in memory that outlives the ranks, for the snapshots of `paceline.train`.
MEMORY_VARIABLE = "PACELINE_MEMORY"
KEEP_STATE_VARIABLE = "PACELINE_KEEP_STATE"  # `spec.keepState`, which the supervisor makes absolute
# kube-proxy's health port, then the kubelet's, which logs every connection.
NODE_PORTS = (10256, 10250)


class Hello(TypedDict):
    version: int
    job: str
    role: str
    index: int
    incarnation: int
    token: str


class TlsEndpoint(TypedDict):
    hosts: list[str]  # of the controller, tried in turn
    port: int
    authority_file: str
    token_file: str


class PodIdentity(TlsEndpoint):
    interpreter: list[str]  # the command that runs our own Python


class Identity(TypedDict):
    hello: Hello
    address: NotRequired[str]  # a Unix socket; or else
    pod: NotRequired[PodIdentity]


class Witnesses(TypedDict):
    """Addresses of other nodes. A pod that reaches enough of them is not cut off."""

    leader: str  # the operator's node, which must be reached; empty if that is the pod's own node
    nodes: list[str]
    quorum: int  # of `nodes`


class Excerpt(TypedDict):
    text: str  # whole lines, each behind its time
    whole: bool  # it replaces what came before
    last: bool


class RankRequest(TypedDict):
    id: int
    topic: str
    rank: int  # as the asker has it, or -1
    round: int
    body: Any
    turn: NotRequired[int]  # the replica's, when the request was first sent


class RankResponse(TypedDict):
    id: int
    body: NotRequired[Any]
    error: NotRequired[str]


class Container(TypedDict):
    name: str
    command: list[str]
    env: dict[str, str]
    cwd: str
    sidecar: bool


class Inherited(TypedDict, total=False):
    """What a child of the submitting command would have inherited, besides its environment."""

    umask: int
    nice: int
    cpus: list[int]
    limits: dict[str, int]
    terminal: list[int]  # rows and columns
    stdin: str  # a named pipe


class Secrets(TypedDict, total=False):
    """What to mask. A pod is told only where the values are, since the operator has none."""

    values: list[str]  # in base64
    variables: list[str]
    paths: list[str]  # of files and directories


class Setup(TypedDict):
    """All that stays the same for the life of a replica.

    In a pod, the supervisor's own arguments, environment and directory complete `main`.
    """

    main: Container
    helpers: list[Container]  # in starting order
    processes: int
    warm: bool
    takes_over_torchrun: bool
    inherited: Inherited
    files: dict[str, str]  # path -> base64
    folders: list[str]
    scratch: str
    log_prefix: str
    launcher_socket: str
    result_file: str
    # A host runs no ranks of its own accord, only the commands that a launcher sends it.
    duty: NotRequired[Literal["ranks", "launcher", "host"]]
    root: NotRequired[str]  # what stands in for / in the paths of `FrameworkEnv.files`
    own_port: NotRequired[int]  # hold this port for the ranks, or any if it is 0 or taken
    own_name: NotRequired[str]  # the replica is not ready until this resolves to its address
    ssh_key: NotRequired[str]  # a file, where the job's hosts run an sshd of their own
    secrets: NotRequired[Secrets]
    certificate: NotRequired[str]  # a host's, with its private key, in PEM
    code: NotRequired[str]  # the job's snapshot of its Python code, where the controller keeps one


class Place(TypedDict):
    first_rank: int
    world_size: int
    group_rank: int
    group_size: int


class CommandEdit(TypedDict):
    """A change to a launcher's command as it starts: one `re.sub` over its words, joined by NUL."""

    pattern: str
    replacement: str
    note: str  # for the user


class IdleLauncher(TypedDict):
    """A launcher that may wait for a long time before it starts any rank."""

    program: str
    note: str  # for the job's status, while the launcher waits


class RelayConfig(TypedDict):
    """What a launcher and its hosts must know of the framework that runs between them."""

    elastic: bool  # the launcher goes on without a host whose rank has failed
    sshd: bool  # a host's own command starts one
    daemons: list[str]  # programs whose children are ranks
    rank_mark: str  # in a remote command that is itself a rank
    dropped_mark: str  # in the last output of a rank that its launcher has dropped
    withheld: list[str]  # variables that the launcher's command would copy over those of the hosts
    starters: NotRequired[list[str]]  # programs whose children in the launcher itself are ranks
    edit: NotRequired[CommandEdit]
    idling: NotRequired[IdleLauncher]
    rank_names: NotRequired[list[str]]  # variables in which a launched process has its rank


class OneMachine(TypedDict):
    """Lets a local job tell a launcher's call for its replicas from a call for other machines."""

    replicas: int  # the most that the job may have
    elastic_nodes: bool  # a range of nodes in the call says nothing, as under a cluster's operator


class FrameworkEnv(TypedDict):
    """A framework's environment variables and files. Values are templates over `rank_facts`."""

    variables: dict[str, str]
    defaults: dict[str, str]  # unless the user has set them
    crowded_defaults: dict[str, str]  # likewise, and only with several ranks in the replica
    shell_defaults: dict[str, str]  # likewise, and only for a command that is not Python
    volatile: list[str]  # those that change with every round
    wants_store: bool
    files: NotRequired[dict[str, str]]  # by path, kept up to date; executable if they begin with #!
    relay: NotRequired[RelayConfig]
    one_machine: NotRequired[OneMachine]
    errors_on_stdout: NotRequired[bool]  # the command repeats there what its own ranks have said


class RelayHost(TypedDict):
    """How a launcher reaches one host. `key` is empty until the controller knows the key."""

    name: str  # as the hostfile has it
    replica: str  # like worker-1
    address: str
    port: int
    key: str


class Hook(TypedDict):
    """A command that is run beside the ranks, once for each `id`."""

    id: str
    line: str  # for sh
    env: dict[str, str]
    timeout: float


class Fault(TypedDict):
    """A signal for the replica's first rank, sent once for each `id`."""

    id: str
    signal: str


ShellStage = Literal["ended", "called", "trained"]


class ShellOrder(TypedDict):
    """What the shells of a round must agree on."""

    goes_on: bool  # each shell goes on from the last round, and does not run again from its top
    pending: list[ShellStage]  # that some shell has yet to reach
    sees_failure: NotRequired[bool]  # a call whose ranks fail returns their code to the shell


class Order(TypedDict):
    """What a replica must do now. `prepare` names its most likely next round and place."""

    leader: int
    verb: Literal["prepare", "run", "stop"]
    round: int
    launch: int
    grace: float
    hang_timeout: float | None
    place: Place
    wiring: FrameworkEnv
    # Within a round, a replica that restarts alone runs again for each higher number.
    turn: NotRequired[int]
    own_port: NotRequired[int]  # the port that its peers were told, which may be a predecessor's
    drain: NotRequired[float]  # with `stop`: how long a host's commands get to end by themselves
    hosts: NotRequired[list[RelayHost]]  # for a launcher
    shells: NotRequired[ShellOrder]
    errand: NotRequired[Hook]
    fault: NotRequired[Fault]
    stacks: NotRequired[str]  # take the ranks' stacks first, once for each value
    progress_pattern: NotRequired[str]
    helps: NotRequired[bool]  # the replica does not train, whatever it prints
    mirror: NotRequired[str]  # how the paths of its files in `logFolder` begin
    code: NotRequired[str]  # names the snapshot of the code; each `restart` changes it
    in_place: NotRequired[str]  # the value of `IN_PLACE_VARIABLE`
    # Pairs of a rank and an attempt. A higher attempt replaces the rank's process with a joiner.
    joiners: NotRequired[list[tuple[int, int]]]
    leaves: NotRequired[bool]  # with `stop`: the other replicas go on, once this step is complete
    # The ranks are placeholders. A later order of the same turn may give them their true numbers.
    spare: NotRequired[bool]


class PreloadedImport(TypedDict):
    """One import, with the changes that the script had made to its environment by then."""

    module: str
    given: dict[str, str | None]


class PreloadedCommand(TypedDict):
    """What a shell's call of a launcher has started, without the script's arguments."""

    command: list[str]
    cwd: str
    env: dict[str, str]  # of the shell's own variables, those that a warm parent depends on
    processes: int


class Preloads(TypedDict):
    """What a replica's ranks have imported, so that a new replica of the role can preload it."""

    launcher: bool
    call: NotRequired[PreloadedCommand]
    imports: list[list[PreloadedImport]]  # by local rank


@dataclass(frozen=True)
class Exit:
    """How one process ended. Signals are reported as 128 + signal."""

    rank: int | None
    code: int
    time: float
    signal: str = ""
    asked: bool = False
    stale: bool = False  # its warm start proved stale, too late to start again alone
    what: str = ""  # for a process that is not a rank
    tail: str = ""
    out_of_memory: bool = False
    erred: float = 0.0  # when it printed the traceback in `tail`; also for an asked exit
    printed: str = ""  # the end of its standard output, which is shown but never judged
    private: bool = False  # `tail` may hold a Secret that nobody could mask: never quote it


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str = ""


@dataclass(frozen=True)
class Stack:
    """What one rank is doing. The innermost frame comes last."""

    rank: int
    pid: int
    state: str
    frames: tuple[Frame, ...] = ()  # of its main thread
    threads: tuple[tuple[Frame, ...], ...] = ()
    note: str = ""  # why it has no frames


@dataclass(frozen=True)
class HookResult:
    """How the latest hook ended."""

    id: str
    code: int
    timed_out: bool = False
    tail: str = ""


@dataclass(frozen=True)
class ShellReport:
    """The progress of a command that may call a launcher. The values are numbers of rounds."""

    alive_in: int = 0  # the last round of the shell that lives now, if one does
    called_in: int = 0  # its ranks were ready to start
    trained_in: int = 0  # its ranks had succeeded
    kept_for: int = 0  # it can go on in that round, if `Order.launch` is then `kept_launch`
    kept_launch: int = 0
    went_on_in: int = 0  # it was told to go on, so all other shells of that round go on too
    failed_calls: int = 0  # that have returned a failure to the shell


@dataclass(frozen=True)
class Report:
    ready: bool = False
    waiting_for: str = ""
    address: str = ""  # at which its peers reach it
    port: int = 0  # held open, on offer for the next round
    round: int = 0
    # `between` is a shell line that has finished one torchrun and reached another.
    state: Literal["idle", "starting", "running", "stopped", "finished", "between"] = "idle"
    exits: tuple[Exit, ...] = ()
    silent: bool = False
    leaving: bool = False
    saving: bool = False  # a rank that was told to stop may still be saving its work
    broken: Exit | None = None  # why the replica failed outside any round
    turn: int = 0
    own_port: int = 0
    key: str = ""  # a host's, for this turn; it is never stored
    errand: HookResult | None = None  # a field's name is its key on the wire
    motion: Literal["moving", "still", "stopped"] = "moving"
    still_since: float = 0.0
    stacks: tuple[Stack, ...] = ()
    stacks_for: str = ""  # `Order.stacks`
    resumes: bool = False  # a rank has said that its script continues from saved state
    # The --max-restarts of the launcher call that this round's shell has made, if it gave one.
    max_restarts: int | None = None
    shell: ShellReport | None = None
    replaceable: int = 0  # how many ranks it has, if it can replace each of them alone
    ranks: tuple[RankReport, ...] = ()  # empty, or all of its ranks
    spare_rank: int = 0  # while its ranks are placeholders, the first of them, which is never 0

    def kept(self) -> "Report":
        """Returns the part of the report that may be stored."""
        return replace(self, key="", errand=None, stacks=(), stacks_for="", ranks=())


def rank_socket(launcher_socket: str) -> str:
    """Returns the path of the ranks' socket. It is no longer than the launcher's, which fits."""
    return "desk".join(launcher_socket.rsplit("launcher", 1))


_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def encode(message: dict[str, Any]) -> bytes:
    return _ENCODER.encode(message).encode() + b"\n"


def last_lines(text: str) -> str:
    """Returns the last whole lines that fit in a tail, or the start of a line that is too long."""
    if len(text) <= TAIL_CHARACTERS:
        return text
    kept = text[-TAIL_CHARACTERS - 1 :].partition("\n")[2]
    return kept or text[:-1].rpartition("\n")[2][: TAIL_CHARACTERS - 1] + "\n"
