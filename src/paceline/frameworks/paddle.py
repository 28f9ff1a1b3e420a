"""PaddlePaddle: one collective group, or parameter servers with trainers that come and go."""

import re
import shlex

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.frameworks import generic
from paceline.frameworks.contract import (
    Framework,
    Peer,
    ReplicaContext,
    default_role_policy,
    endpoint,
)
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


def build_env(context: ReplicaContext) -> FrameworkEnv:
    env = generic.sharing_cores(context, generic.build_env(context))
    env["variables"] |= {
        "PADDLE_JOB_ID": context.job.name,
        "PADDLE_MASTER": endpoint(context.host, context.port),
        "PADDLE_NNODES": "{group_size}",
        "PADDLE_RANK": "{group_rank}",
        "POD_IP": context.me.address,
    }
    env["volatile"] += ["PADDLE_MASTER"]
    env["defaults"] |= _log_directory(context)
    least = str(context.job.spec.roles["worker"].least)
    env["defaults"] |= {
        "PADDLE_JOB_NAME": context.job.name,
        "PSERVERS": str(len(context.of_role("ps"))),
        "TRAINERS": least,
        "PADDLE_INIT_NUM_GRADIENT_SERVERS": least,
    }
    if context.runtime.loopback:
        env["defaults"]["GLOO_SOCKET_IFNAME"] = context.runtime.loopback
    (_add_parameter_server_env if _has_servers(context.job) else _add_collective_env)(context, env)
    return env


def _add_collective_env(context: ReplicaContext, env: FrameworkEnv) -> None:
    """Sets variables for a script and for the launcher, since a shell may run either."""
    endpoints, own = _endpoints(context)
    env["variables"] |= {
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
    env["defaults"] |= {"TRAINING_ROLE": "TRAINER", "PADDLE_INIT_TRAINER_ID": "{rank}"}
    if len({peer.address for peer in context.peers}) < len(context.peers):
        # The launcher counts hosts to find how many peers to wait for, so replicas that share an
        # address would each train alone. This list goes first, and only its head is connected to.
        others = [f"{peer.role}-{peer.index}:{peer.port}" for peer in context.peers[1:]]
        listed = [endpoint(context.host, context.port), *others]
        env["variables"]["DISTRIBUTED_TRAINER_ENDPOINTS"] = ",".join(listed)
        env["volatile"] += ["DISTRIBUTED_TRAINER_ENDPOINTS"]
    if _LAUNCHER.search(_line(context.job, context.role)):
        env["errors_on_stdout"] = True
    else:  # the launcher chooses these itself, from the devices that it finds
        env["defaults"]["FLAGS_selected_gpus"] = "{local_rank}"
        if not _has_accelerator(context):
            env["defaults"]["PADDLE_DISTRI_BACKEND"] = "gloo"


def _endpoints(context: ReplicaContext) -> tuple[list[str], str]:
    """Returns the endpoints of all ranks, and a template for this replica's endpoints."""
    processes = context.job.spec.roles[context.role].processes
    if processes == 1:
        found = [endpoint(peer.address, peer.port) for peer in context.peers]
        return found, endpoint(context.me.address, context.me.port)
    # A replica holds only one port. But with a dynamic graph nothing listens at an endpoint, which
    # then only has to tell one rank from another.
    addresses = [peer.address for peer in context.peers for _ in range(processes)]
    found = [f"{address}:1{rank:04}" for rank, address in enumerate(addresses)]
    return found, f"{context.me.address}:1{{rank:04}}"


def _add_parameter_server_env(context: ReplicaContext, env: FrameworkEnv) -> None:
    me, servers, trainers = context.me, context.of_role("ps"), context.of_role("worker")
    is_server = context.role == "ps"
    role = "PSERVER" if is_server else "TRAINER"
    # Scripts pick their share of the data by id, so every id must lie below the count.
    count = max((peer.index for peer in trainers), default=0) + 1
    env["variables"] |= {
        "TRAINING_ROLE": role,
        "PADDLE_ROLE": role,
        "PADDLE_PORT": str(me.port),
        "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(endpoint(p.address, p.port) for p in servers),
        "PADDLE_TRAINERS_NUM": str(count),
        "PADDLE_SERVER_NUM" if is_server else "PADDLE_TRAINER_NUM": "1",
    }
    env["defaults"] |= {
        "PADDLE_INIT_PSERVERS": ",".join(peer.address for peer in servers),
        "PADDLE_INIT_PORT": str(me.port if is_server or not servers else servers[0].port),
    }
    if is_server:
        return
    number = str(_trainer_id(me, trainers))
    env["variables"] |= {"PADDLE_TRAINER_ID": number, "PADDLE_INIT_TRAINER_ID": number}
    if me.attempt and number == "0":
        # The servers hold a trained model by now. Paddle reads this for nothing but to leave out
        # the push of initial weights; another id would cost the trainer its data and its saving.
        env["variables"]["TEST_MODE"] = "1"


def _trainer_id(me: Peer, trainers: list[Peer]) -> int:
    """Returns the index, or 0 for the first trainer, which initializes the servers and saves."""
    first = trainers[0]
    if first.index == 0 and first.attempt and not first.rejoined and len(trainers) > 1:
        first = trainers[1]  # the round began without index 0, so its id has been given away
    return 0 if me == first else me.index or first.index


def _log_directory(context: ReplicaContext) -> dict[str, str]:
    """Gives each replica its own directory, because the launcher names logs by local rank."""
    flag = _LOG_DIR.search(_line(context.job, context.role))
    parent = flag[1] if flag else "log"
    if not _PLAIN_PATH.fullmatch(parent):  # only the shell can expand it
        return {}
    job = context.job
    return {"PADDLE_LOG_DIR": f"{parent}/{job.namespace}.{job.name}.{context.role}-{context.index}"}


def _has_accelerator(context: ReplicaContext) -> bool:
    resources = pod_of(context.job, context.role).resources
    asks = any("/" in name and amount for name, amount in resources.items())
    return asks or bool(context.env.get("CUDA_VISIBLE_DEVICES"))


def _has_servers(job: Job) -> bool:
    return "ps" in job.spec.roles


def _line(job: Job, role: str) -> str:
    return " ".join(pod_of(job, role).command)


def role_policy(job: Job, role: str) -> RolePolicy:
    if not _has_servers(job):
        return default_role_policy(job, role, _ROLES)
    if role == "ps":
        return RolePolicy(must_succeed="none", is_server=True)
    leader = job.spec.success_policy == "Leader"
    return RolePolicy(
        restarts_alone=True,
        dynamic=True,
        optional=not leader,
        first_saves_model=True,
        must_succeed="first" if leader else "all",
    )


def apply_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    if "worker" not in job.spec.roles:
        raise FieldError(("spec", "roles"), "servers need trainers; add the role worker")
    warnings = []
    for name, role in job.spec.roles.items():
        launches = _LAUNCHER.search(_line(job, name))
        if role.processes > 1 and (launches or _has_servers(job)):
            problem = "but a replica is one server or one trainer; raise replicas instead"
            if not _has_servers(job):
                problem = "but the launcher starts the ranks; give it --nproc_per_node instead"
            at = ("spec", "roles", name, "processes")
            raise FieldError(at, f"is {role.processes}, {problem}")
        if launches and _has_servers(job):
            path = ("spec", "roles", name, "command" if role.command else "template")
            job = job.with_role(name, command=_without_launcher(pod_of(job, name).command))
            why = "it would start a server in every replica, and never end"
            if _LAUNCHER.search(_line(job, name)):
                raise FieldError(path, f"run the script without Paddle's launcher: {why}")
            warnings.append(FieldError(path, f"Paddle's launcher is removed: {why}"))
    return job, warnings


def _without_launcher(command: list[str]) -> list[str]:
    """Removes Paddle's launcher from the command's own words, or from a shell line in it."""

    def cut(line: str) -> str:
        return _UP_TO_THE_SCRIPT.sub(lambda call: "python " if call[1] else "", line)

    if any(_LAUNCHER.search(word) and len(word.split()) > 1 for word in command):
        return [cut(word) for word in command]
    return shlex.split(cut(shlex.join(command)))


FRAMEWORK = Framework(
    roles=_ROLES,
    build_env=build_env,
    apply_defaults=apply_defaults,
    processes_variable="PADDLE_NPROC_PER_NODE",
    role_policy=role_policy,
    port=_PORT,
)
