"""Elastic Horovod: `horovodrun` reads a live list of the workers, which come and go."""

from collections.abc import Iterator

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import Conduct
from paceline.errors import FieldError
from paceline.frameworks import horovodrun, launching
from paceline.frameworks.contract import Seat, host_name
from paceline.frameworks.launching import FOLDER, REMOTE_SHELL, lines
from paceline.protocol.messages import FrameworkEnv, IdleLauncher

_EDL_FOLDER = "/etc/edl"
_HOSTS = f"{_EDL_FOLDER}/hostfile"


def wire(seat: Seat) -> FrameworkEnv:
    wiring = launching.wire(seat, elastic=True)
    if seat.role != "launcher":
        return wiring
    training = [peer for peer in seat.of_role("worker") if peer.training]
    hosts = [(host_name(seat.job.name, peer), launching.slots(seat.job)) for peer in training]
    wiring["files"] |= {
        _HOSTS: lines("{}:{}", hosts),
        f"{FOLDER}/hostfile": lines("{} slots={}", hosts),
        f"{_EDL_FOLDER}/discover_hosts.sh": launching.printer(_HOSTS),
        f"{FOLDER}/discover_hosts.sh": launching.printer(_HOSTS),
    }
    if call := horovodrun.read(pod_of(seat.job, "launcher").command):
        interface = seat.loopback or _pod_interface(seat.job)
        if edit := horovodrun.fit(call, len(hosts), sum(n for _, n in hosts), interface):
            wiring["relay"]["edit"] = edit
    # A call inside a script's file cannot be fitted, so it may wait for more than there is.
    wiring["relay"]["idling"] = IdleLauncher(
        program="horovodrun",
        note="horovodrun runs no rank; it waits for -np slots, and for two hosts unless it has "
        "--network-interface",
    )
    # Given just this path, as in a pod, Horovod calls it whatever has become of PATH.
    wiring["variables"]["OMPI_MCA_plm_rsh_agent"] = "{root}" + REMOTE_SHELL
    # Both are 30 seconds otherwise, in which a new replica may not have imported its libraries.
    # Survivors that wait for it in vain abort, and the state goes with them.
    wiring["defaults"] |= {"HOROVOD_GLOO_TIMEOUT_SECONDS": "120", "HOROVOD_START_TIMEOUT": "120"}
    return wiring


def settle(job: Job) -> tuple[Job, list[FieldError]]:
    if "worker" not in job.spec.roles:
        raise FieldError(("spec", "roles"), "horovod needs the role worker; add it")
    if launching.settings(job).launcher_has_slots:
        problem = "elastic Horovod runs ranks only in workers; remove it"
        raise FieldError(("spec", "mpi", "launcherHasSlots"), problem)
    job, warnings = launching.settle(job)
    command = " ".join(pod_of(job, "launcher").command)
    if "horovodrun" in command and "--host-discovery-script" not in command:
        problem = (
            f"horovodrun follows the workers only with --host-discovery-script {_EDL_FOLDER}/"
            "discover_hosts.sh; for a fixed group, use framework: mpi"
        )
        warnings.append(FieldError(("spec", "roles", "launcher"), problem))
    if call := horovodrun.read(pod_of(job, "launcher").command):
        warnings += [FieldError(("spec", "roles", "launcher"), each) for each in _stalls(job, call)]
    return job, warnings


def _stalls(job: Job, call: horovodrun.Call) -> Iterator[str]:
    """How horovodrun could come to wait for workers that are not coming."""
    worker = job.spec.roles["worker"]
    fewest = worker.least * launching.slots(job)
    least, ranks = horovodrun.number(call.least or call.ranks), horovodrun.number(call.ranks)
    may_ask_too_much = worker.least < worker.most if ranks is None else ranks > fewest
    if least and least > fewest:
        given = f"--min-np {least}" if call.least else f"-np {least} and no --min-np"
        yield (
            f"with {given}, training stops at the role worker's minimum of {fewest} slots; "
            "raise minReplicas"
        )
    elif call.ranks and not call.can_be_lowered and may_ask_too_much:
        yield (
            "horovodrun waits for -np slots at every start, and -np is lowered only if it and "
            f"--min-np are plain numbers; keep it at or below {fewest}"
        )
    finds_interface = call.names_interface or (call.takes_interface and _pod_interface(job))
    if call.ranks and worker.least < 2 and not finds_interface:
        yield "horovodrun cannot start with a single worker without --network-interface; add it"


def _pod_interface(job: Job) -> str:
    """Container runtimes all give it this name. A node's own may have any."""
    specs = (role.template.get("spec") or {} for role in job.spec.roles.values())
    return "" if any(spec.get("hostNetwork") for spec in specs) else "eth0"


def conduct(job: Job, role: str) -> Conduct:
    if role == "launcher":
        return Conduct(duty="launcher")
    return Conduct(
        alone=True, transient=True, expendable=True, awaited="none", serves=True, duty="host"
    )


FRAMEWORK = launching.framework(
    wire=wire,
    settle=settle,
    conduct=conduct,
    folders=lambda job, role: (FOLDER, _EDL_FOLDER) if role == "launcher" else (),
)
