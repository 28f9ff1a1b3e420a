"""Any command, as one group, with only the variables that every rank gets."""

from paceline.frameworks.contract import Framework, Seat
from paceline.protocol.messages import FrameworkEnv


def identity(job: str, role: str, index: int) -> dict[str, str]:
    """Also given to init containers and sidecars."""
    return {"PACELINE_JOB": job, "PACELINE_ROLE": role, "PACELINE_INDEX": str(index)}


def wire(seat: Seat) -> FrameworkEnv:
    variables = identity(seat.job.name, seat.role, seat.index)
    return {
        "variables": variables | {"PACELINE_ROUND": str(seat.round)},
        # Or a rank that is killed takes its last lines of output with it.
        "defaults": {"PYTHONUNBUFFERED": "1"},
        "crowded_defaults": {},
        "shell_defaults": {},
        "volatile": ["PACELINE_ROUND"],
        "wants_store": False,
    }


def sharing_cores(seat: Seat, wiring: FrameworkEnv) -> FrameworkEnv:
    """Where ranks share a machine, each would otherwise start a thread for every core."""
    wiring["crowded_defaults"]["OMP_NUM_THREADS"] = "1"
    if seat.loopback and sum(role.most for role in seat.job.spec.roles.values()) > 1:
        wiring["defaults"]["OMP_NUM_THREADS"] = "1"
    return wiring


FRAMEWORK = Framework(roles=(), wire=wire, lists_peers=False)
