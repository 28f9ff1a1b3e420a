"""MPI: a plain `mpirun` finds the workers and their slots, whichever implementation it is."""

import re

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import Conduct
from paceline.errors import FieldError
from paceline.frameworks import launching
from paceline.frameworks.contract import Seat, host_name
from paceline.frameworks.launching import FOLDER, REMOTE_SHELL, STAND_IN, lines
from paceline.protocol.messages import FrameworkEnv

_OPEN_MPI_FORM, _HYDRA_FORM = "{} slots={}", "{}:{}"
_OPEN_MPI_HOSTS, _HYDRA_HOSTS = f"{FOLDER}/hostfile.openmpi", f"{FOLDER}/hostfile.hydra"
_ONE_MACHINE, _PLACE_RANK = f"{FOLDER}/hostfile.local", f"{FOLDER}/place_rank.sh"
_DEEPSPEED_FOLDER = "/job"
_WANTS_JOB_HOSTFILE = re.compile(
    r"""(?:^|[;&|(\n]|\s-[a-z]*c\s)[\s"']*(?:(?:exec|env|time|nohup|then|else|do|\w+=\S*)\s+)*"""
    r"(?:[^\s=]*/)?deepspeed(?:\.pt)?\s"
    r"|\s-m\s+deepspeed\.launcher\.runner\b"
    r"|(?<![\w./-])/job/hostfile(?![\w.-])"
)
_OTHER_JOB_PATH = re.compile(r"(?<![\w./-])/job(?![\w.-]|/hostfile(?![\w.-]))")
# By the names that they run under. Open MPI 5's mpirun becomes prterun.
_STARTERS = [
    *(
        name + kind
        for name in ("mpirun", "mpiexec")
        for kind in ("", ".openmpi", ".mpich", ".hydra")
    ),
    "orterun",
    "prterun",
]
_SHARE_MEMORY = ("btl_vader", "osc_sm", "osc_rdma")
_NOT_FROM_HERE = """#!/bin/sh
echo "paceline: only the launcher can run commands in other replicas" >&2
exit 255
"""
_NO_DAEMONS = """case $* in *prted*--prtemca*)
  echo "paceline: on one machine Open MPI 5 cannot tell hosts apart; name none, and no hostfile" >&2
  exit 255
esac
"""


def wire(seat: Seat) -> FrameworkEnv:
    wiring = launching.wire(seat, elastic=False, checks=_NO_DAEMONS if seat.loopback else "")
    if seat.role == "launcher":
        _wire_launcher(seat, wiring)
    else:
        # Open MPI's daemons never call it, but do not start unless it is there.
        wiring["files"] = {REMOTE_SHELL: _NOT_FROM_HERE}
    if seat.loopback and launching.slots(seat.job):
        _share_machine(seat, wiring)
    return wiring


def _hosts(seat: Seat) -> list[tuple[str, int]]:
    job = seat.job
    hosts = [(host_name(job.name, peer), launching.slots(job)) for peer in seat.of_role("worker")]
    if launching.settings(job).launcher_has_slots or "worker" not in job.spec.roles:
        hosts.insert(0, ("localhost", job.spec.roles["launcher"].processes))
    return hosts


def _wire_launcher(seat: Seat, wiring: FrameworkEnv) -> None:
    open_mpi, hydra = lines(_OPEN_MPI_FORM, _hosts(seat)), lines(_HYDRA_FORM, _hosts(seat))
    is_open_mpi = launching.settings(seat.job).implementation == "OpenMPI"
    wiring["files"] |= {
        _OPEN_MPI_HOSTS: open_mpi,
        _HYDRA_HOSTS: hydra,
        f"{FOLDER}/hostfile": open_mpi if is_open_mpi else hydra,
        f"{FOLDER}/discover_hosts.sh": launching.printer(_HYDRA_HOSTS),
    }
    if _DEEPSPEED_FOLDER in folders(seat.job, seat.role):
        wiring["files"][f"{_DEEPSPEED_FOLDER}/hostfile"] = open_mpi
    if any(name == "localhost" for name, _ in _hosts(seat)):
        wiring["relay"]["starters"] = [*_STARTERS, *wiring["relay"]["daemons"]]
    shell = "{root}" + REMOTE_SHELL
    # Each implementation ignores the others' variables, and would then run all in the launcher.
    wiring["variables"] |= {
        "OMPI_MCA_plm_rsh_agent": shell,
        "PRTE_MCA_plm_ssh_agent": shell,
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": shell,
        "I_MPI_HYDRA_BOOTSTRAP": "ssh",
        "I_MPI_HYDRA_BOOTSTRAP_EXEC": shell,
        # Only the launcher has the keys, so no daemon may be left to start another.
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        "I_MPI_HYDRA_BRANCH_COUNT": "0",
    }
    wiring["defaults"] |= {
        "OMPI_MCA_orte_default_hostfile": "{root}" + _OPEN_MPI_HOSTS,
        "PRTE_MCA_prte_default_hostfile": "{root}" + _OPEN_MPI_HOSTS,
        "HYDRA_HOST_FILE": "{root}" + _HYDRA_HOSTS,
        "I_MPI_HYDRA_HOST_FILE": "{root}" + _HYDRA_HOSTS,
        "I_MPI_PERHOST": str(launching.slots(seat.job) or _hosts(seat)[0][1]),
        # Or the daemons detach themselves, and nobody learns how one ended.
        "OMPI_MCA_orte_leave_session_attached": "1",
        "PRTE_MCA_prte_leave_session_attached": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }


def _share_machine(seat: Seat, wiring: FrameworkEnv) -> None:
    """Open MPI takes it that each host has a name, cores and a /tmp of its own."""
    assert seat.loopback
    if seat.role != "launcher":
        for each in ("orte_tmpdir_base", *(f"{c}_backing_directory" for c in _SHARE_MEMORY)):
            wiring["defaults"][f"OMPI_MCA_{each}"] = "{scratch}"
        return
    wiring["defaults"] |= {
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_mpi_yield_when_idle": "1",
    }
    # Open MPI refuses to have both an include list and an exclude list.
    said = " ".join([*pod_of(seat.job, seat.role).command, *seat.env])
    for part in ("btl", "oob"):
        if f"{part}_tcp_if_exclude" not in said:
            wiring["defaults"][f"OMPI_MCA_{part}_tcp_if_include"] = seat.loopback
    # The daemons of version 5 refuse loopback, and mix up hosts that have the same name. So it is
    # told the truth, that there is one machine, and we take each rank from there to its worker.
    total = sum(count for _, count in _hosts(seat))
    wiring["files"][_ONE_MACHINE] = lines(_OPEN_MPI_FORM, [("localhost", total)])
    wiring["files"][_PLACE_RANK] = _rank_placer(seat)
    wiring["defaults"]["PRTE_MCA_prte_default_hostfile"] = "{root}" + _ONE_MACHINE
    wiring["variables"]["PRTE_MCA_odls_base_exec_agent"] = "{root}" + _PLACE_RANK


def _rank_placer(seat: Seat) -> str:
    places = [name for name, count in _hosts(seat) for _ in range(count)]
    # The launcher's environment goes with the rank, but must not undo what the worker's role sets.
    own = [variable.name for variable in pod_of(seat.job, "worker").main.env]
    own = [name for name in own if name.isascii() and name.isidentifier()]
    script = [
        "#!/bin/sh",
        f"case $((PMIX_RANK % {len(places)})) in",
        *(f"{rank}) place={name} ;;" for rank, name in enumerate(places)),
        "esac",
        '[ "$place" != localhost ] || exec "$@"',
        'set -- --rank "$PMIX_RANK" "$place" "$@"',
        " ".join(["unset place", *own]),
        f'exec {STAND_IN} "$@"',
    ]
    return "\n".join(script) + "\n"


def conduct(job: Job, role: str) -> Conduct:
    if role == "launcher":
        return Conduct(duty="launcher")
    return Conduct(awaited="none", serves=True, duty="host")


def folders(job: Job, role: str) -> tuple[str, ...]:
    # Not for every job, since a folder with so plain a name may well be the image's own.
    takes = _wants_job_hostfile(job, role) and not _has_own_job_folder(job, role)
    return (FOLDER, _DEEPSPEED_FOLDER) if takes else (FOLDER,)


def _wants_job_hostfile(job: Job, role: str) -> bool:
    return bool(_WANTS_JOB_HOSTFILE.search(" ".join(pod_of(job, role).command)))


def _has_own_job_folder(job: Job, role: str) -> bool:
    pod = pod_of(job, role)
    return bool(_OTHER_JOB_PATH.search(" ".join([*pod.command, pod.main.working_dir or ""])))


def settle(job: Job) -> tuple[Job, list[FieldError]]:
    job, warnings = launching.settle(job)
    knows = f"{FOLDER}/hostfile" in " ".join(pod_of(job, "launcher").command)
    if _wants_job_hostfile(job, "launcher") and _has_own_job_folder(job, "launcher") and not knows:
        problem = (
            "has files of its own in /job, so it gets no /job/hostfile; "
            f"pass --hostfile {FOLDER}/hostfile"
        )
        warnings.append(FieldError(("spec", "roles", "launcher"), problem))
    return job, warnings


FRAMEWORK = launching.framework(
    wire=wire,
    settle=settle,
    conduct=conduct,
    folders=folders,
)
