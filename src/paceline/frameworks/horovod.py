"""Elastic Horovod: `horovodrun` reads a live list of the workers, which come and go."""

import re

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.plan import Conduct
from paceline.errors import FieldError
from paceline.frameworks import launching
from paceline.frameworks.contract import Framework, Seat, host_name
from paceline.frameworks.launching import FOLDER, REMOTE_SHELL, lines
from paceline.supervisor.protocol import Wiring

_EDL_FOLDER = "/etc/edl"
_HOSTS = f"{_EDL_FOLDER}/hostfile"
_MIN_RANKS = re.compile(r"\s--min-(?:np|num-proc)[=\s]+([0-9]{1,9})\s")


def wire(seat: Seat) -> Wiring:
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
    fewest = job.spec.roles["worker"].least * launching.slots(job)
    if (least := _MIN_RANKS.search(command)) and int(least[1]) > fewest:
        problem = (
            f"with --min-np {least[1]}, training stops at the role worker's minimum of {fewest} "
            "slots; raise minReplicas"
        )
        warnings.append(FieldError(("spec", "roles", "launcher"), problem))
    return job, warnings


def conduct(job: Job, role: str) -> Conduct:
    if role == "launcher":
        return Conduct(duty="launcher")
    return Conduct(
        alone=True, transient=True, expendable=True, awaited="none", serves=True, duty="host"
    )


FRAMEWORK = Framework(
    roles=launching.ROLES,
    wire=wire,
    settle=settle,
    conduct=conduct,
    port=launching.PORT,
    folders=lambda job, role: (FOLDER, _EDL_FOLDER) if role == "launcher" else (),
    settings="mpi",
    ssh_folder=launching.ssh_folder,
)
