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
from paceline.frameworks.contract import Framework, Seat, literal
from paceline.protocol.messages import (
    ADDRESS_VARIABLE,
    MARK_VARIABLE,
    RANK_SOCKET_VARIABLE,
    FrameworkEnv,
    RelayConfig,
)

ROLES = ("launcher", "worker")
PORT = 29022
FOLDER = "/etc/mpi"
REMOTE_SHELL = f"{FOLDER}/kubexec.sh"
STAND_IN = '"{scratch}/bin/ssh"'

_STARTS_SSHD = re.compile(
    r"(?:^|[\s;&|(])(?:(?:\S*/s?bin/)?sshd|(?:service |/etc/init\.d/)sshd? (?:re)?start)"
    r"(?=$|[\s;&|)])"
)
# Horovod and Hydra copy their whole environment over that of every rank.
_OF_ONE_REPLICA = [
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


def ssh_folder(job: Job) -> str:
    """Where the job's keys go on a cluster, if it needs any."""
    folder = settings(job).ssh_auth_mount_path
    return folder.rstrip("/") if starts_sshd(job) or folder != Mpi().ssh_auth_mount_path else ""


def slots(job: Job) -> int:
    return job.spec.roles["worker"].processes if "worker" in job.spec.roles else 0


def lines(form: str, hosts: Iterable[tuple[str, int]]) -> str:
    return "".join(form.format(*host) + "\n" for host in hosts)


def printer(path: str) -> str:
    return f'#!/bin/sh\nexec cat "{{root}}{path}"\n'


def wire(seat: Seat, *, elastic: bool, checks: str = "") -> FrameworkEnv:
    """`checks` are shell lines that see each remote command before it is sent."""
    wiring = generic.wire(seat)
    withheld = [*_OF_ONE_REPLICA, *_of_workers_alone(seat.job)] if slots(seat.job) else []
    if seat.loopback and slots(seat.job):
        wiring["defaults"]["OMP_NUM_THREADS"] = "1"
        launcher = pod_of(seat.job, "launcher").main
        if all(variable.name != "CUDA_VISIBLE_DEVICES" for variable in launcher.env):
            withheld.append("CUDA_VISIBLE_DEVICES")
    wiring["relay"] = RelayConfig(
        elastic=elastic,
        sshd=starts_sshd(seat.job),
        daemons=["orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy"],
        rank_mark="HOROVOD_RANK=",
        dropped_mark="has been removed from elastic job",
        withheld=withheld,
        rank_names=["HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"],
    )
    if seat.role == "launcher":
        call_back = literal(_CALL_BACK.replace("ADDRESS", shlex.quote(seat.me.address)))
        wiring["files"] = {REMOTE_SHELL: f'#!/bin/sh\n{checks}{call_back}exec {STAND_IN} "$@"\n'}
    return wiring


def _of_workers_alone(job: Job) -> list[str]:
    """The launcher may have these too: as our defaults, from its image or from the submitter."""
    worker, launcher = (
        {variable.name for variable in pod_of(job, role).main.env}
        for role in ("worker", "launcher")
    )
    return sorted(name for name in worker - launcher if not _NEEDED.fullmatch(name))


def settle(job: Job) -> tuple[Job, list[FieldError]]:
    roles, framework = job.spec.roles, job.spec.framework
    if "launcher" not in roles:
        problem = f"{framework} needs the role launcher, whose command starts the ranks; add it"
        raise FieldError(("spec", "roles"), problem)
    launcher, at = roles["launcher"], ("spec", "roles", "launcher")
    if launcher.most != 1:
        field = "replicas" if launcher.replicas != 1 else "maxReplicas"
        raise FieldError((*at, field), "there is only ever one launcher; remove it")
    if launcher.processes != 1 and "worker" in roles and not settings(job).launcher_has_slots:
        problem = "the launcher's command runs once; slots are the processes of the role worker"
        raise FieldError((*at, "processes"), problem)
    if job.spec.success_policy == "AllWorkers":
        problem = f"under {framework} the launcher's exit decides; remove it"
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
    """The supervisor takes the place of the entrypoint, which only the node knows."""
    pod = pod_of(job, name)
    if pod.main.args[0].startswith("-"):
        problem = "has args for the image's entrypoint, which is not run; name it in `command`"
        raise FieldError(("spec", "roles", name, "template"), problem)
    template = copy.deepcopy(job.spec.roles[name].template)
    container = template["spec"]["containers"][pod.main_at]
    container["command"] = container.pop("args")
    return job.with_role(name, template=template)


framework = functools.partial(
    Framework, roles=ROLES, port=PORT, settings="mpi", ssh_folder=ssh_folder
)
