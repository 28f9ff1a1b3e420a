"""PaddlePaddle: one collective group, or parameter servers with trainers that come and go."""

import re
import shlex

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import Conduct
from paceline.errors import FieldError
from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, Peer, Seat, as_equals, endpoint
from paceline.protocol.messages import FrameworkEnv

_ROLES = ("ps", "worker")
_PORT = 7164

_GAP = r"(?:[ \t]|\\\n)+"
_WORD = r"""(?:'[^']*'|"[^"]*"|\$\([^()]*\)|[^\s\\;&|'"()])+"""
_LAUNCHER = re.compile(
    rf"(?:-m{_GAP}paddle\.distributed\.(?:fleet\.)?launch|(?<![\w.-])(fleetrun))(?![^\s'\"\\])"
)
# Each of the launcher's flags takes one value.
_UP_TO_THE_SCRIPT = re.compile(
    rf"{_LAUNCHER.pattern}(?:{_GAP}--[\w-]+(?:=|{_GAP}){_WORD})*{_GAP}"
    rf"(?=(?!-){_WORD}(?:(?<=\.py)|(?<=\.py['\"]))(?![^\s;&|)]))"
)
_LOG_DIR = re.compile(r"\s--log_dir[=\s]+(\S+)")
_PLAIN_PATH = re.compile(r"[\w./-]+")


def wire(seat: Seat) -> FrameworkEnv:
    wiring = generic.sharing_cores(seat, generic.wire(seat))
    wiring["variables"] |= {
        "PADDLE_JOB_ID": seat.job.name,
        "PADDLE_MASTER": endpoint(seat.host, seat.port),
        "PADDLE_NNODES": "{group_size}",
        "PADDLE_RANK": "{group_rank}",
        "POD_IP": seat.me.address,
    }
    wiring["volatile"] += ["PADDLE_MASTER"]
    wiring["defaults"] |= _log_folder(seat)
    least = str(seat.job.spec.roles["worker"].least)
    wiring["defaults"] |= {
        "PADDLE_JOB_NAME": seat.job.name,
        "PSERVERS": str(len(seat.of_role("ps"))),
        "TRAINERS": least,
        "PADDLE_INIT_NUM_GRADIENT_SERVERS": least,
    }
    if seat.loopback:
        wiring["defaults"]["GLOO_SOCKET_IFNAME"] = seat.loopback
    (_wire_with_servers if _has_servers(seat.job) else _wire_collective)(seat, wiring)
    return wiring


def _wire_collective(seat: Seat, wiring: FrameworkEnv) -> None:
    """Serves a script and the launcher alike, as a shell script may hide which of them runs."""
    endpoints, own = _endpoints(seat)
    wiring["variables"] |= {
        "PADDLE_TRAINER_ID": "{rank}",
        "PADDLE_TRAINERS_NUM": "{world_size}",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": own,
        "PADDLE_GLOBAL_RANK": "{rank}",
        "PADDLE_GLOBAL_SIZE": "{world_size}",
        "PADDLE_LOCAL_RANK": "{local_rank}",
        "PADDLE_LOCAL_SIZE": "{local_size}",
        "PADDLE_RANK_IN_NODE": "{local_rank}",
    }
    # For a script that was written to run with servers or without.
    wiring["defaults"] |= {"TRAINING_ROLE": "TRAINER", "PADDLE_INIT_TRAINER_ID": "{rank}"}
    if len({peer.address for peer in seat.peers}) < len(seat.peers):
        # The launcher counts hosts to find how many peers to wait for, so replicas that share an
        # address would each train alone. This list goes first, and only its head is connected to.
        others = [f"{peer.role}-{peer.index}:{peer.port}" for peer in seat.peers[1:]]
        meeting = [endpoint(seat.host, seat.port), *others]
        wiring["variables"]["DISTRIBUTED_TRAINER_ENDPOINTS"] = ",".join(meeting)
        wiring["volatile"] += ["DISTRIBUTED_TRAINER_ENDPOINTS"]
    if _LAUNCHER.search(_line(seat.job, seat.role)):
        wiring["errors_on_stdout"] = True
    else:  # the launcher chooses these itself, from the devices that it finds
        wiring["defaults"]["FLAGS_selected_gpus"] = "{local_rank}"
        if not _has_accelerator(seat):
            wiring["defaults"]["PADDLE_DISTRI_BACKEND"] = "gloo"


def _endpoints(seat: Seat) -> tuple[list[str], str]:
    """Every rank's, and the template of this replica's."""
    processes = seat.job.spec.roles[seat.role].processes
    if processes == 1:
        found = [endpoint(peer.address, peer.port) for peer in seat.peers]
        return found, endpoint(seat.me.address, seat.me.port)
    # A replica holds only one port. But with a dynamic graph nothing listens at an endpoint, which
    # then only has to tell one rank from another.
    addresses = [peer.address for peer in seat.peers for _ in range(processes)]
    found = [f"{address}:1{rank:04}" for rank, address in enumerate(addresses)]
    return found, f"{seat.me.address}:1{{rank:04}}"


def _wire_with_servers(seat: Seat, wiring: FrameworkEnv) -> None:
    me, servers, trainers = seat.me, seat.of_role("ps"), seat.of_role("worker")
    serves = seat.role == "ps"
    role = "PSERVER" if serves else "TRAINER"
    # Scripts pick their share of the data by id, so every id must lie below the count.
    count = max((peer.index for peer in trainers), default=0) + 1
    wiring["variables"] |= {
        "TRAINING_ROLE": role,
        "PADDLE_ROLE": role,
        "PADDLE_PORT": str(me.port),
        "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(endpoint(p.address, p.port) for p in servers),
        "PADDLE_TRAINERS_NUM": str(count),
        "PADDLE_SERVER_NUM" if serves else "PADDLE_TRAINER_NUM": "1",
    }
    wiring["defaults"] |= {
        "PADDLE_INIT_PSERVERS": ",".join(peer.address for peer in servers),
        "PADDLE_INIT_PORT": str(me.port if serves or not servers else servers[0].port),
    }
    if serves:
        return
    number = str(_trainer_id(me, trainers))
    wiring["variables"] |= {"PADDLE_TRAINER_ID": number, "PADDLE_INIT_TRAINER_ID": number}
    if me.turn and number == "0":
        # The servers hold a trained model by now. Paddle reads this for nothing but to leave out
        # the push of initial weights; another id would cost the trainer its data and its saving.
        wiring["variables"]["TEST_MODE"] = "1"


def _trainer_id(me: Peer, trainers: list[Peer]) -> int:
    """Its index, but somebody must be 0: that one gives the servers their weights, and saves."""
    first = trainers[0]
    if first.index == 0 and first.turn and not first.again and len(trainers) > 1:
        first = trainers[1]  # the round began without index 0, so its id has been given away
    return 0 if me == first else me.index or first.index


def _log_folder(seat: Seat) -> dict[str, str]:
    """The launcher names its files by local rank, and prints whatever turns up in them."""
    flag = _LOG_DIR.search(_line(seat.job, seat.role))
    parent = flag[1] if flag else "log"
    if not _PLAIN_PATH.fullmatch(parent):  # its value is the shell's to work out
        return {}
    job = seat.job
    return {"PADDLE_LOG_DIR": f"{parent}/{job.namespace}.{job.name}.{seat.role}-{seat.index}"}


def _has_accelerator(seat: Seat) -> bool:
    resources = pod_of(seat.job, seat.role).resources
    asks = any("/" in name and amount for name, amount in resources.items())
    return asks or bool(seat.env.get("CUDA_VISIBLE_DEVICES"))


def _has_servers(job: Job) -> bool:
    return "ps" in job.spec.roles


def _line(job: Job, role: str) -> str:
    return " ".join(pod_of(job, role).command)


def conduct(job: Job, role: str) -> Conduct:
    if not _has_servers(job):
        return as_equals(job, role, _ROLES)
    if role == "ps":
        return Conduct(awaited="none", serves=True)
    leader = job.spec.success_policy == "Leader"
    return Conduct(
        alone=True,
        transient=True,
        expendable=not leader,
        first_saves=True,
        awaited="first" if leader else "all",
    )


def settle(job: Job) -> tuple[Job, list[FieldError]]:
    if "worker" not in job.spec.roles:
        raise FieldError(("spec", "roles"), "servers need trainers; add the role worker")
    warnings = []
    for name, role in job.spec.roles.items():
        launches = _LAUNCHER.search(_line(job, name))
        if role.processes > 1 and (launches or _has_servers(job)):
            problem = "but a replica is one server or one trainer; raise replicas instead"
            if not _has_servers(job):
                problem = "but the launcher starts the ranks; give it --nproc_per_node instead"
            raise FieldError(
                ("spec", "roles", name, "processes"), f"is {role.processes}, {problem}"
            )
        if launches and _has_servers(job):
            path = ("spec", "roles", name, "command" if role.command else "template")
            job = job.with_role(name, command=_without_launcher(pod_of(job, name).command))
            why = "it would start a server in every replica, and never end"
            if _LAUNCHER.search(_line(job, name)):
                raise FieldError(path, f"run the script without Paddle's launcher: {why}")
            warnings.append(FieldError(path, f"Paddle's launcher is left out: {why}"))
    return job, warnings


def _without_launcher(command: list[str]) -> list[str]:
    """Whether the call is made of the command's own words, or stands in a shell line."""

    def cut(line: str) -> str:
        return _UP_TO_THE_SCRIPT.sub(lambda call: "python " if call[1] else "", line)

    if any(_LAUNCHER.search(word) and len(word.split()) > 1 for word in command):
        return [cut(word) for word in command]
    return shlex.split(cut(shlex.join(command)))


FRAMEWORK = Framework(
    roles=_ROLES,
    wire=wire,
    settle=settle,
    processes_variable="PADDLE_NPROC_PER_NODE",
    conduct=conduct,
    port=_PORT,
)
