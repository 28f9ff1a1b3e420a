"""XGBoost and LightGBM: one group, whose first rank serves the tracker."""

from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, ReplicaContext
from paceline.protocol.messages import FrameworkEnv

_WORKER_PORTS = range(10_000, 30_000)  # below those that the system hands out


def build_env(context: ReplicaContext) -> FrameworkEnv:
    env = generic.build_env(context)
    of_the_round = {
        "DMLC_TRACKER_URI": context.host,
        "DMLC_TRACKER_PORT": str(context.port),
        "MASTER_ADDR": context.host,
        "MASTER_PORT": str(context.port),
    }
    if others := context.peers[1:]:
        of_the_round["WORKER_ADDRS"] = ",".join(peer.address for peer in others)
        # LightGBM can bind neither a port that is held for it, nor one that it has just used.
        of_the_round["WORKER_PORT"] = str(_WORKER_PORTS[context.port % len(_WORKER_PORTS)])
    env["volatile"] += of_the_round
    env["variables"] |= of_the_round | {
        "DMLC_NUM_WORKER": "{world_size}",
        "DMLC_TASK_ID": "{rank}",
        "WORLD_SIZE": "{world_size}",
        "RANK": "{rank}",
    }
    return generic.sharing_cores(context, env)


FRAMEWORK = Framework(roles=("master", "worker"), build_env=build_env)
