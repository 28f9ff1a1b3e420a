"""JAX: one group, whose first rank serves the coordinator."""

from paceline.api.overlay import pod_of
from paceline.frameworks import generic
from paceline.frameworks.contract import Framework, ReplicaContext, endpoint, literal
from paceline.protocol.messages import LIBRARY_SIGTERM_VARIABLE, FrameworkEnv


def build_env(context: ReplicaContext) -> FrameworkEnv:
    env, coordinator = generic.build_env(context), endpoint(context.host, context.port)
    scheme = "tcp6" if ":" in context.host else "tcp"
    of_the_round = {
        # Scripts join these two with a colon.
        "COORDINATOR_ADDRESS": coordinator.rpartition(":")[0],
        "COORDINATOR_PORT": str(context.port),
        "JAX_COORDINATOR_ADDRESS": coordinator,
        "JAX_COORDINATOR_PORT": str(context.port),
        # JAX itself reads no size or rank but a launcher's, and takes Open MPI's if this is set.
        # It looks there first, and so never asks Kubernetes about a batch Job.
        "OMPI_MCA_orte_hnp_uri": f"0.0;{scheme}://{coordinator}",
    }
    if context.runtime.loopback:
        of_the_round["JAX_COORDINATOR_BIND_ADDRESS"] = coordinator
    env["volatile"] += of_the_round
    env["variables"] |= of_the_round | {
        LIBRARY_SIGTERM_VARIABLE: "1",
        "NUM_PROCESSES": "{world_size}",
        "PROCESS_ID": "{rank}",
        "JAX_NUM_PROCESSES": "{world_size}",
        "JAX_PROCESS_ID": "{rank}",
        "OMPI_COMM_WORLD_SIZE": "{world_size}",
        "OMPI_COMM_WORLD_RANK": "{rank}",
        "OMPI_COMM_WORLD_LOCAL_RANK": "{local_rank}",
    }
    # Under Open MPI, JAX would give a replica's only rank just the first of its GPUs.
    if context.job.spec.roles[context.role].processes == 1 and (gpus := _gpus(context)):
        env["defaults"]["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(gpus)))
    if parent := _shared_directory(context):
        env["defaults"]["JAX_COMPILATION_CACHE_DIR"] = f"{parent}/jax-cache"
    return env


def _shared_directory(context: ReplicaContext) -> str:
    """Returns a directory that all ranks see. Only rank 0 writes JAX's cache."""
    if context.runtime.job_directory:
        return literal(context.runtime.job_directory(context.uid))
    is_one_pod = context.supervised and context.job.spec.roles[context.role].most == 1
    return "{scratch}" if is_one_pod else ""


def _gpus(context: ReplicaContext) -> int:
    resources = pod_of(context.job, context.role).resources
    asked = sum(int(amount) for name, amount in resources.items() if name.endswith("/gpu"))
    visible = context.env.get("CUDA_VISIBLE_DEVICES", "")
    return asked or (len(visible.split(",")) if visible else 0)


FRAMEWORK = Framework(roles=("worker",), build_env=build_env)
