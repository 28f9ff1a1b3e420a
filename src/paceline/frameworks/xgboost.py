"""XGBoost and LightGBM: one group, whose first rank serves the tracker."""

from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, Seat
from paceline.protocol.messages import FrameworkEnv

_WORKER_PORTS = range(10_000, 30_000)  # below those that the system hands out


def wire(seat: Seat) -> FrameworkEnv:
    wiring = generic.wire(seat)
    of_the_round = {
        "DMLC_TRACKER_URI": seat.host,
        "DMLC_TRACKER_PORT": str(seat.port),
        "MASTER_ADDR": seat.host,
        "MASTER_PORT": str(seat.port),
    }
    if others := seat.peers[1:]:
        of_the_round["WORKER_ADDRS"] = ",".join(peer.address for peer in others)
        # LightGBM can bind neither a port that is held for it, nor one that it has just used.
        of_the_round["WORKER_PORT"] = str(_WORKER_PORTS[seat.port % len(_WORKER_PORTS)])
    wiring["volatile"] += of_the_round
    wiring["variables"] |= of_the_round | {
        "DMLC_NUM_WORKER": "{world_size}",
        "DMLC_TASK_ID": "{rank}",
        "WORLD_SIZE": "{world_size}",
        "RANK": "{rank}",
    }
    return generic.sharing_cores(seat, wiring)


FRAMEWORK = Framework(roles=("master", "worker"), wire=wire)
