"""MPI: a plain `mpirun` finds the workers and their slots, whichever implementation it is."""

import re

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import RolePolicy
from paceline.errors import FieldError
from paceline.frameworks import launching
from paceline.frameworks.contract import ReplicaContext, host_name
from paceline.frameworks.launching import DIRECTORY, REMOTE_SHELL, SSH_SHIM, lines
from paceline.protocol.messages import FrameworkEnv

_OPEN_MPI_FORM, _HYDRA_FORM = "{} slots={}", "{}:{}"
_OPEN_MPI_HOSTS, _HYDRA_HOSTS = f"{DIRECTORY}/hostfile.openmpi", f"{DIRECTORY}/hostfile.hydra"
_ONE_MACHINE, _PLACE_RANK = f"{DIRECTORY}/hostfile.local", f"{DIRECTORY}/place_rank.sh"
_DEEPSPEED_DIRECTORY = "/job"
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
_WORKER_REMOTE_SHELL = """#!/bin/sh
echo "paceline: only the launcher can run commands in other replicas" >&2
exit 255
"""
_REFUSE_PRTED = """case $* in *prted*--prtemca*)
  echo "paceline: on one machine Open MPI 5 cannot distinguish hosts; give no host or hostfile" >&2
  exit 255
esac
"""


def build_env(context: ReplicaContext) -> FrameworkEnv:
    checks = _REFUSE_PRTED if context.runtime.loopback else ""
    env = launching.build_env(context, elastic=False, checks=checks)
    if context.role == "launcher":
        _add_launcher_env(context, env)
    else:
        # Open MPI's daemons never call it, but do not start unless it is there.
        env["files"] = {REMOTE_SHELL: _WORKER_REMOTE_SHELL}
    if context.runtime.shares_hosts and launching.slots(context.job):
        _share_host(context, env)
    if context.runtime.loopback and launching.slots(context.job) and context.role == "launcher":
        _use_loopback(context, env)
    return env


def _hosts(context: ReplicaContext) -> list[tuple[str, int]]:
    job, workers = context.job, context.of_role("worker")
    hosts = [(host_name(job.name, peer), launching.slots(job)) for peer in workers]
    if launching.settings(job).launcher_has_slots or "worker" not in job.spec.roles:
        hosts.insert(0, ("localhost", job.spec.roles["launcher"].processes))
    return hosts


def _add_launcher_env(context: ReplicaContext, env: FrameworkEnv) -> None:
    open_mpi, hydra = lines(_OPEN_MPI_FORM, _hosts(context)), lines(_HYDRA_FORM, _hosts(context))
    is_open_mpi = launching.settings(context.job).implementation == "OpenMPI"
    env["files"] |= {
        _OPEN_MPI_HOSTS: open_mpi,
        _HYDRA_HOSTS: hydra,
        f"{DIRECTORY}/hostfile": open_mpi if is_open_mpi else hydra,
        f"{DIRECTORY}/discover_hosts.sh": launching.cat_script(_HYDRA_HOSTS),
    }
    if _DEEPSPEED_DIRECTORY in directories(context.job, context.role):
        env["files"][f"{_DEEPSPEED_DIRECTORY}/hostfile"] = open_mpi
    if any(name == "localhost" for name, _ in _hosts(context)):
        env["relay"]["starters"] = [*_STARTERS, *env["relay"]["daemons"]]
    shell = "{root}" + REMOTE_SHELL
    # Each implementation ignores the others' variables, and would then run all in the launcher.
    env["variables"] |= {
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
    env["defaults"] |= {
        "OMPI_MCA_orte_default_hostfile": "{root}" + _OPEN_MPI_HOSTS,
        "PRTE_MCA_prte_default_hostfile": "{root}" + _OPEN_MPI_HOSTS,
        "HYDRA_HOST_FILE": "{root}" + _HYDRA_HOSTS,
        "I_MPI_HYDRA_HOST_FILE": "{root}" + _HYDRA_HOSTS,
        "I_MPI_PERHOST": str(launching.slots(context.job) or _hosts(context)[0][1]),
        # Otherwise the daemons detach, and nobody learns how one ended.
        "OMPI_MCA_orte_leave_session_attached": "1",
        "PRTE_MCA_prte_leave_session_attached": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }


def _share_host(context: ReplicaContext, env: FrameworkEnv) -> None:
    """Adapts Open MPI, which assumes that each worker has its own cores and /tmp."""
    if context.role != "launcher":
        for each in ("orte_tmpdir_base", *(f"{c}_backing_directory" for c in _SHARE_MEMORY)):
            env["defaults"][f"OMPI_MCA_{each}"] = "{scratch}"
        return
    env["defaults"] |= {
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_mpi_yield_when_idle": "1",
    }


def _use_loopback(context: ReplicaContext, env: FrameworkEnv) -> None:
    """Makes the launcher's Open MPI use only the loopback interface."""
    # Open MPI refuses to have both an include list and an exclude list.
    said = " ".join([*pod_of(context.job, context.role).command, *context.env])
    for part in ("btl", "oob"):
        if f"{part}_tcp_if_exclude" not in said:
            env["defaults"][f"OMPI_MCA_{part}_tcp_if_include"] = context.runtime.loopback
    # The daemons of version 5 refuse loopback, and mix up hosts that have the same name. So its
    # hostfile lists one machine, and a script moves each rank from there to its worker.
    total = sum(count for _, count in _hosts(context))
    env["files"][_ONE_MACHINE] = lines(_OPEN_MPI_FORM, [("localhost", total)])
    env["files"][_PLACE_RANK] = _rank_placer(context)
    env["defaults"]["PRTE_MCA_prte_default_hostfile"] = "{root}" + _ONE_MACHINE
    env["variables"]["PRTE_MCA_odls_base_exec_agent"] = "{root}" + _PLACE_RANK


def _rank_placer(context: ReplicaContext) -> str:
    places = [name for name, count in _hosts(context) for _ in range(count)]
    # The launcher's environment goes with the rank, but must not undo what the worker's role sets.
    own = [variable.name for variable in pod_of(context.job, "worker").main.env]
    own = [name for name in own if name.isascii() and name.isidentifier()]
    script = [
        "#!/bin/sh",
        f"case $((PMIX_RANK % {len(places)})) in",
        *(f"{rank}) place={name} ;;" for rank, name in enumerate(places)),
        "esac",
        '[ "$place" != localhost ] || exec "$@"',
        'set -- --rank "$PMIX_RANK" "$place" "$@"',
        " ".join(["unset place", *own]),
        f'exec {SSH_SHIM} "$@"',
    ]
    return "\n".join(script) + "\n"


def role_policy(job: Job, role: str) -> RolePolicy:
    if role == "launcher":
        return RolePolicy(duty="launcher")
    return RolePolicy(must_succeed="none", is_server=True, duty="host")


def directories(job: Job, role: str) -> tuple[str, ...]:
    # Not for every job, since the image may have its own directory with that name.
    takes = _wants_job_hostfile(job, role) and not _has_own_job_directory(job, role)
    return (DIRECTORY, _DEEPSPEED_DIRECTORY) if takes else (DIRECTORY,)


def _wants_job_hostfile(job: Job, role: str) -> bool:
    return bool(_WANTS_JOB_HOSTFILE.search(" ".join(pod_of(job, role).command)))


def _has_own_job_directory(job: Job, role: str) -> bool:
    pod = pod_of(job, role)
    return bool(_OTHER_JOB_PATH.search(" ".join([*pod.command, pod.main.working_dir or ""])))


def apply_defaults(job: Job) -> tuple[Job, list[FieldError]]:
    job, warnings = launching.apply_defaults(job)
    knows = f"{DIRECTORY}/hostfile" in " ".join(pod_of(job, "launcher").command)
    needs_hostfile = _wants_job_hostfile(job, "launcher") and not knows
    if needs_hostfile and _has_own_job_directory(job, "launcher"):
        problem = (
            "has files of its own in /job, so it gets no /job/hostfile; "
            f"pass --hostfile {DIRECTORY}/hostfile"
        )
        warnings.append(FieldError(launching.LAUNCHER_PATH, problem))
    return job, warnings


FRAMEWORK = launching.framework(
    build_env=build_env,
    apply_defaults=apply_defaults,
    role_policy=role_policy,
    directories=directories,
)
