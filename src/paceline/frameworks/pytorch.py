"""PyTorch: every rank gets what torchrun would have given it."""

import re
from collections.abc import Mapping, Sequence

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.errors import FieldError
from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, ReplicaContext
from paceline.protocol.commands.launchers import (
    hidden_launch,
    is_caught_in_python,
    launcher_called,
    parse_launch,
    shell_calls,
)
from paceline.protocol.commands.multi_node import check_nodes, check_started_once, node_options
from paceline.protocol.commands.torchrun import Torchrun, TorchrunError, parse_command
from paceline.protocol.membership import IN_PLACE_VARIABLE, JOIN_VARIABLE
from paceline.protocol.messages import FrameworkEnv, OneMachine

_NO_LIMIT = 2**31 - 1
_MAX_RESTARTS = re.compile(r"\s--max[-_]restarts[=\s]+([0-9]{1,9})\s")
_OTHER_LAUNCHER = re.compile(r"(?:^|[\s;&|/])(mpirun|horovodrun)\s")
_UNSUPPORTED_FLAG = re.compile(r"\s(--tpu|--autotuning)[=\s]")


def build_env(context: ReplicaContext) -> FrameworkEnv:
    env = generic.build_env(context)
    limit = context.job.spec.run_policy.backoff_limit or 0
    env["variables"] |= {
        "RANK": "{rank}",
        "LOCAL_RANK": "{local_rank}",
        "GROUP_RANK": "{group_rank}",
        "ROLE_RANK": "{rank}",
        "ROLE_NAME": "default",
        "WORLD_SIZE": "{world_size}",
        "LOCAL_WORLD_SIZE": "{local_size}",
        "GROUP_WORLD_SIZE": "{group_size}",
        "ROLE_WORLD_SIZE": "{world_size}",
        "MASTER_ADDR": context.host,
        "MASTER_PORT": str(context.port),
        "TORCHELASTIC_RUN_ID": context.uid,
        # Some versions of PyTorch key the rendezvous on this, so it must differ in every round.
        "TORCHELASTIC_RESTART_COUNT": str(context.round - 1),
        "TORCHELASTIC_MAX_RESTARTS": str(_NO_LIMIT if limit < 0 else limit),
        "TORCHELASTIC_USE_AGENT_STORE": "{store}",
        "TORCHELASTIC_ERROR_FILE": f"{{scratch}}/error-{context.round}-{{local_rank}}.json",
    }
    env["defaults"] |= {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    # For a torchrun that we fail to take over, so that it at least joins the right group.
    env["shell_defaults"] = {
        "PET_NNODES": "{group_size}",
        "PET_NODE_RANK": "{group_rank}",
        "PET_MASTER_ADDR": context.host,
        "PET_MASTER_PORT": str(context.port),
    }
    env["volatile"] += ["MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE"]
    env["volatile"] += [IN_PLACE_VARIABLE, JOIN_VARIABLE]  # the supervisor sets these
    shares_store = context.env.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") != "1"
    env["wants_store"] = context.supervised and shares_store
    if loopback := context.runtime.loopback:
        env["defaults"] |= {f"{name}_SOCKET_IFNAME": loopback for name in ("GLOO", "NCCL", "TP")}
        # For a store that a rank serves itself; see `supervisor/inside/startup/torch_startup.py`.
        env["defaults"]["PACELINE_STORE_ADDRESS"] = "127.0.0.1"
        env["one_machine"] = _one_machine(context.job, context.role)
    return generic.sharing_cores(context, env)


def _one_machine(job: Job, role: str) -> OneMachine:
    roles = job.spec.roles
    replicas = sum(each.most for each in roles.values() if not each.helper)
    return OneMachine(replicas=replicas, elastic_nodes=bool(roles[role].known_as))


def check_one_machine(job: Job, env: Mapping[str, str]) -> None:
    """Raises FieldError for a local job whose command expects several machines.

    `env` is the submitter's. Calls that a shell makes, or that a config file describes, are checked
    by the supervisor.
    """
    try:
        check_started_once(env)
    except TorchrunError as error:
        raise FieldError(("spec",), str(error)) from None
    names = [name for name in FRAMEWORK.roles if name in job.spec.roles]
    for name in names if job.spec.framework == "pytorch" else ():
        pod = pod_of(job, name)
        known = {**env, **{variable.name: variable.value for variable in pod.main.env}}
        try:
            if pod.command and (call := parse_command(pod.command, known)):
                own_ranks = (0,) if name == names[0] else None
                check_nodes(node_options(call, known), _one_machine(job, name), own_ranks)
        except TorchrunError as error:
            if "$(" not in str(error):
                field = "command" if job.spec.roles[name].command else "template"
                raise FieldError(("spec", "roles", name, field), f"torchrun: {error}") from None


def apply_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    """Moves what a launcher's command states into the fields that mean the same."""
    warnings = []
    for name in job.spec.roles:
        pod = pod_of(job, name)
        path = ("spec", "roles", name, "command" if job.spec.roles[name].command else "template")
        if pod.command and (other := _not_taken_over(pod.command, job.spec.roles[name].processes)):
            role = job.spec.roles[name]
            job = job.with_role(name, min_replicas=role.replicas, max_replicas=role.replicas)
            problem = f"Paceline does not take over from {other}, so resizing is off"
            warnings.append(FieldError(path, problem))
        try:
            env = {variable.name: variable.value for variable in pod.main.env}
            if pod.command and (call := parse_command(pod.command, env)):
                job = _adopt_flags(job, name, call)
                warnings += [FieldError(path, note) for note in _notes(job, name, call)]
            elif pod.command:
                for limit in _MAX_RESTARTS.findall(_launcher_flags(pod.command)):
                    job = _limit_retries(job, int(limit))
        except TorchrunError as error:
            # A value that is filled in later is checked by the supervisor.
            if "$(" not in str(error):
                raise FieldError(path, f"torchrun: {error}") from None
    return job, warnings


def _launcher_flags(command: Sequence[str]) -> str:
    """Returns text with the launcher's flags. For a shell line, it has the script's too."""
    if launch := parse_launch(command):
        return f" {' '.join(launch.flags())} "
    return " ".join(command) if shell_calls(command) else ""


def _not_taken_over(command: Sequence[str], processes: int) -> str:
    if other := _OTHER_LAUNCHER.search(" ".join(command)):
        return other[1]
    hidden = hidden_launch(command)
    if hidden and (processes > 1 or not is_caught_in_python(hidden, " ".join(command))):
        return f"{hidden} when it is called in this way"
    if launcher_called(command) != "torchrun" and (
        flag := _UNSUPPORTED_FLAG.search(_launcher_flags(command))
    ):
        return f"{launcher_called(command)} {flag[1]}"
    return ""


def _adopt_flags(job: Job, name: str, call: Torchrun) -> Job:
    role = job.spec.roles[name]
    # auto, cpu and gpu depend on the machine.
    if call.flags.get("nproc-per-node") not in (None, "auto", "cpu", "gpu"):
        processes = call.processes(0, 0)
        if "processes" in role.model_fields_set and role.processes != processes:
            raise FieldError(
                ("spec", "roles", name, "processes"),
                f"is {role.processes}, but the command says --nproc-per-node {processes}; "
                "remove one of them",
            )
        job = job.with_role(name, processes=processes)
    limit = call.max_restarts()
    return job if limit is None else _limit_retries(job, limit)


def _limit_retries(job: Job, limit: int) -> Job:
    """The smallest stated limit wins."""
    policy = job.spec.run_policy
    if policy.backoff_limit is not None:
        limit = min(limit, policy.backoff_limit, key=lambda n: _NO_LIMIT if n < 0 else n)
    return job.with_run_policy(backoff_limit=limit)


def _notes(job: Job, name: str, call: Torchrun) -> list[str]:
    roles = job.spec.roles.values()
    sizes = sum(role.least for role in roles), sum(role.most for role in roles)
    if "nnodes" in call.flags and call.nodes() != sizes:
        return [*call.notes(), f"--nnodes is overridden by the sizes of the role {name}"]
    return call.notes()


FRAMEWORK = Framework(
    roles=("master", "worker"),
    build_env=build_env,
    apply_defaults=apply_defaults,
    takes_over_torchrun=True,
    recovers_in_place=True,
    lists_peers=False,
    processes_variable="PET_NPROC_PER_NODE",
)
