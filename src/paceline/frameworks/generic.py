"""Any command, as one group, with only the variables that every rank gets."""

from paceline.frameworks.contract import Framework, ReplicaContext
from paceline.protocol.messages import FrameworkEnv


def identity(job: str, role: str, index: int) -> dict[str, str]:
    """Returns the variables that name a replica. Init containers and sidecars get them too."""
    return {"PACELINE_JOB": job, "PACELINE_ROLE": role, "PACELINE_INDEX": str(index)}


def build_env(context: ReplicaContext) -> FrameworkEnv:
    variables = identity(context.job.name, context.role, context.index)
    return {
        "variables": variables | {"PACELINE_ROUND": str(context.round)},
        # Otherwise a killed rank loses its last lines of output.
        "defaults": {"PYTHONUNBUFFERED": "1"},
        "crowded_defaults": {},
        "shell_defaults": {},
        "volatile": ["PACELINE_ROUND"],
        "wants_store": False,
    }


def sharing_cores(context: ReplicaContext, env: FrameworkEnv) -> FrameworkEnv:
    """Limits ranks that share a machine to one thread. Each would use every core otherwise."""
    env["crowded_defaults"]["OMP_NUM_THREADS"] = "1"
    replicas = sum(role.most for role in context.job.spec.roles.values())
    if context.runtime.shares_hosts and replicas > 1:
        env["defaults"]["OMP_NUM_THREADS"] = "1"
    return env


FRAMEWORK = Framework(roles=(), build_env=build_env, lists_peers=False)
