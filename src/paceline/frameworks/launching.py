"""What MPI and Horovod share: a launcher, whose command starts the ranks in the workers."""

import copy
import functools
import re
import shlex
from collections.abc import Iterable

from paceline.api.manifest import Job, Mpi
from paceline.api.overlay import pod_of
from paceline.errors import FieldError
from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, ReplicaContext, literal
from paceline.protocol.messages import (
    ADDRESS_VARIABLE,
    MARK_VARIABLE,
    RANK_SOCKET_VARIABLE,
    FrameworkEnv,
    RelayConfig,
)

ROLES = ("launcher", "worker")
LAUNCHER_PATH = ("spec", "roles", "launcher")
PORT = 29022
DIRECTORY = "/etc/mpi"
REMOTE_SHELL = f"{DIRECTORY}/kubexec.sh"
SSH_SHIM = '"{scratch}/bin/ssh"'

_STARTS_SSHD = re.compile(
    r"(?:^|[\s;&|(])(?:(?:\S*/s?bin/)?sshd|(?:service |/etc/init\.d/)sshd? (?:re)?start)"
    r"(?=$|[\s;&|)])"
)
# Horovod and Hydra copy their whole environment over that of every rank.
_PER_REPLICA = [
    "PACELINE_ROLE",
    "PACELINE_INDEX",
    ADDRESS_VARIABLE,
    MARK_VARIABLE,
    RANK_SOCKET_VARIABLE,
    "HOSTNAME",
]
# With these the launcher finds its programs and its hosts, whatever the workers set.
_NEEDED = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHONPATH|PYTHONHOME|HOME|OPAL_PREFIX|HOROVOD_START_TIMEOUT"
    r"|I_MPI_(?:ROOT|PERHOST)"
    r"|(?:PACELINE|OMPI_ALLOW|OMPI_MCA_(?:orte|plm|oob|hwloc)|PRTE|HYDRA|I_MPI_HYDRA)_\w+"
)
# Hydra's proxies are told to call back by a name that only the launcher itself can resolve.
_CALL_BACK = """previous=
for word do
  shift
  case $previous in
  --control-port) word=ADDRESS:${word##*:} ;;
  --upstream-host) word=ADDRESS ;;
  esac
  set -- "$@" "$word"
  previous=$word
done
"""


def settings(job: Job) -> Mpi:
    return job.spec.mpi or Mpi()


def starts_sshd(job: Job) -> bool:
    if "worker" not in job.spec.roles:
        return False
    return bool(_STARTS_SSHD.search(" ".join(pod_of(job, "worker").command)))


def ssh_directory(job: Job) -> str:
    """Returns where a pod gets the job's ssh keys, or an empty string if it needs none."""
    path = settings(job).ssh_auth_mount_path
    return path.rstrip("/") if starts_sshd(job) or path != Mpi().ssh_auth_mount_path else ""


def slots(job: Job) -> int:
    return job.spec.roles["worker"].processes if "worker" in job.spec.roles else 0


def lines(form: str, hosts: Iterable[tuple[str, int]]) -> str:
    return "".join(form.format(*host) + "\n" for host in hosts)


def cat_script(path: str) -> str:
    return f'#!/bin/sh\nexec cat "{{root}}{path}"\n'


def build_env(context: ReplicaContext, *, elastic: bool, checks: str = "") -> FrameworkEnv:
    """Returns the shared part. The shell lines `checks` run before each remote command."""
    env = generic.build_env(context)
    withheld = [*_PER_REPLICA, *_worker_only_variables(context.job)] if slots(context.job) else []
    if context.runtime.shares_hosts and slots(context.job):
        env["defaults"]["OMP_NUM_THREADS"] = "1"
    # Without containers, this variable is how each worker gets its own GPUs.
    if not context.runtime.containers and slots(context.job):
        launcher = pod_of(context.job, "launcher").main
        if all(variable.name != "CUDA_VISIBLE_DEVICES" for variable in launcher.env):
            withheld.append("CUDA_VISIBLE_DEVICES")
    env["relay"] = RelayConfig(
        elastic=elastic,
        sshd=starts_sshd(context.job),
        daemons=["orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy"],
        rank_mark="HOROVOD_RANK=",
        dropped_mark="has been removed from elastic job",
        withheld=withheld,
        rank_names=["HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"],
    )
    if context.role == "launcher":
        call_back = literal(_CALL_BACK.replace("ADDRESS", shlex.quote(context.me.address)))
        env["files"] = {REMOTE_SHELL: f'#!/bin/sh\n{checks}{call_back}exec {SSH_SHIM} "$@"\n'}
    return env


def _worker_only_variables(job: Job) -> list[str]:
    """Returns the variables that only the workers set. The launcher may inherit other values."""
    worker, launcher = (
        {variable.name for variable in pod_of(job, role).main.env}
        for role in ("worker", "launcher")
    )
    return sorted(name for name in worker - launcher if not _NEEDED.fullmatch(name))


def apply_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    roles, framework = job.spec.roles, job.spec.framework
    if "launcher" not in roles:
        problem = f"{framework} needs the role launcher, whose command starts the ranks; add it"
        raise FieldError(("spec", "roles"), problem)
    launcher, at = roles["launcher"], LAUNCHER_PATH
    if launcher.most != 1:
        field = "replicas" if launcher.replicas != 1 else "maxReplicas"
        raise FieldError((*at, field), "a job has exactly one launcher; remove this field")
    if launcher.processes != 1 and "worker" in roles and not settings(job).launcher_has_slots:
        problem = "the launcher's command runs once; slots are the processes of the role worker"
        raise FieldError((*at, "processes"), problem)
    if job.spec.success_policy == "AllWorkers":
        problem = f"under {framework} the launcher's exit code decides the result; remove it"
        raise FieldError(("spec", "successPolicy"), problem)
    warnings = []
    for name in roles:
        pod = pod_of(job, name)
        if pod.main.args and not pod.command:
            job = _args_as_command(job, name)
            problem = "has only args, which are run without the image's entrypoint"
            warnings.append(FieldError(("spec", "roles", name, "template"), problem))
    if not pod_of(job, "launcher").command:
        raise FieldError(at, "has no command; add `command`, such as [mpirun, python, train.py]")
    return job, warnings


def _args_as_command(job: Job, name: str) -> Job:
    """Makes `args` the command, because only the node knows the image's entrypoint."""
    pod = pod_of(job, name)
    if pod.main.args[0].startswith("-"):
        problem = "has args for the image's entrypoint, which is not run; name it in `command`"
        raise FieldError(("spec", "roles", name, "template"), problem)
    template = copy.deepcopy(job.spec.roles[name].template)
    container = template["spec"]["containers"][pod.main_at]
    container["command"] = container.pop("args")
    return job.with_role(name, template=template)


framework = functools.partial(
    Framework, roles=ROLES, port=PORT, settings="mpi", ssh_directory=ssh_directory
)
