"""Recognizes a command that is started once on each of several machines.

Paceline does not join bare machines. Each would train its own copy of the model, often into the
same directory, and every one would succeed.
"""

import contextlib
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .torchrun import Torchrun, TorchrunError

if TYPE_CHECKING:  # `paceline run` imports this module, and starts sooner without the messages
    from ..messages import OneMachine

INDEPENDENT_VARIABLE = "PACELINE_INDEPENDENT_TASKS"
# Slurm gives the batch script and the shell of `salloc` step numbers from here up.
_SPECIAL_STEPS = 0xFFFFFFF0
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_MPI_RANKS = ("PMIX_RANK", "PMI_RANK", "PALS_RANKID")
_HARM = "Paceline does not join several machines, and each would train its own copy of the model"


@dataclass(frozen=True)
class NodeOptions:
    """What a launcher's call says about its nodes."""

    least: int = 1
    most: int = 1
    rank: int | None = None
    address: str = ""  # of the rendezvous, or of another host; it may have a port


def node_options(call: Torchrun, env: Mapping[str, str]) -> NodeOptions:
    """Reads the options. It skips a value that is no number, which may be a `$(REFERENCE)`."""

    def given(flag: str) -> str:
        return call.flags.get(flag, env.get("PET_" + flag.upper().replace("-", "_"), ""))

    least = most = 1
    with contextlib.suppress(TorchrunError):
        least, most = call.nodes()
    rank = given("node-rank").strip()
    addresses = () if "standalone" in call.flags else map(given, ("rdzv-endpoint", "master-addr"))
    address = next(filter(_is_for_other_machines, addresses), "")
    return NodeOptions(least, most, int(rank) if rank.isdecimal() else None, address)


def check_nodes(
    nodes: NodeOptions, job: "OneMachine", own_ranks: tuple[int, ...] | None = (0,)
) -> None:
    """Raises TorchrunError unless the job's replicas can be the call's nodes.

    `own_ranks` are the node ranks that this replica may claim, or None if it may claim any.
    """
    replicas = job["replicas"]
    count = nodes.most if replicas == 1 and not job["elastic_nodes"] else nodes.least
    if nodes.rank is not None and own_ranks is not None and nodes.rank not in own_ranks:
        sign = f"it is node {nodes.rank}"
    elif count > replicas and nodes.rank is not None:
        sign = f"it is node {nodes.rank} of {count}"
    elif count > replicas and _is_for_other_machines(nodes.address):
        sign = f"{count} nodes connect to {nodes.address}"
    else:
        return
    raise TorchrunError(
        "this call spans several machines: its flags, environment variables or config file say "
        f"that {sign}. {_HARM}. To train on this machine alone, remove the node rank and the "
        "address, and run the command once. To use several machines, submit the job once to "
        "Kubernetes, with --context"
    )


def check_started_once(env: Mapping[str, str]) -> None:
    """Raises TorchrunError if srun or mpirun has started the command that has this environment."""
    if env.get(INDEPENDENT_VARIABLE) == "1":
        return
    if name := _slurm_sign(env):
        starter, remedy = "a Slurm step", "without srun, or with `srun --nodes=1 --ntasks=1`"
    elif name := _above(env, 1, *_MPI_SIZES) or _above(env, 0, *_MPI_RANKS):
        starter, remedy = "an MPI launcher", "without mpirun"
    else:
        return
    raise TorchrunError(
        f"{starter} has started this command several times ({name}={env[name]}). {_HARM}. Run the "
        f"command once, {remedy}, and let --nproc-per-node start the ranks. If each task is meant "
        f"to be a separate job with its own directory, set {INDEPENDENT_VARIABLE}=1"
    )


def _slurm_sign(env: Mapping[str, str]) -> str:
    if name := _above(env, 0, "SLURM_PROCID", "SLURM_NODEID"):
        return name
    step = env.get("SLURM_STEP_ID", env.get("SLURM_STEPID", ""))
    is_special = step.lstrip("-").isdecimal() and not 0 <= int(step) < _SPECIAL_STEPS
    if is_special or "SLURM_PTY_PORT" in env:  # only the first task has the terminal's shell
        return ""
    of_step = ("SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS")
    if any(name in env for name in of_step):
        return _above(env, 1, *of_step)
    # Outside a step these describe the allocation, in which a batch script runs only once.
    return _above(env, 1, "SLURM_NNODES", "SLURM_NTASKS") if step else ""


def _above(env: Mapping[str, str], limit: int, *names: str) -> str:
    return next((n for n in names if env.get(n, "").isdecimal() and int(env[n]) > limit), "")


def _is_for_other_machines(endpoint: str) -> bool:
    """Says whether an address is not loopback. The first node's call names that node itself."""
    host = endpoint.strip()
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        return not (address.is_loopback or address.is_unspecified)
    return host.lower() not in ("", "localhost") and "$(" not in host
