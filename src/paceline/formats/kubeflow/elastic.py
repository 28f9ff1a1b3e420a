"""Reads the `elasticPolicy` of a PyTorchJob or a PaddleJob."""

from typing import Any

from paceline.api.manifest import RestartPolicy
from paceline.errors import FieldError
from paceline.formats.foreign import Foreign, Translation
from paceline.formats.replicas import Number, Role, Size

AT = ("spec", "elasticPolicy")


class Policy(Foreign):
    min_replicas: Size = 0
    max_replicas: Size = 0
    max_restarts: Number | None = None
    metrics: Any = None


def apply(job: Translation, policy: Policy, worker: Role | None, others: int = 0) -> None:
    """Applies the policy. Its sizes include `others` replicas besides the workers."""
    if worker is None:
        raise FieldError(AT, "needs the role Worker; add it, or remove this policy")
    if policy.min_replicas or policy.max_replicas:
        least = policy.min_replicas or policy.max_replicas
        most = policy.max_replicas or policy.min_replicas
        if least > most:
            raise FieldError(
                (*AT, "minReplicas"), f"is {least}, above maxReplicas, which is {most}"
            )
        worker.resize_within(max(least - others, 1), max(most - others, 1), AT)
    job.limit_retries(policy.max_restarts, (*AT, "maxRestarts"))
    if policy.metrics:
        job.warn_ignored(
            policy, AT, "metrics", "no autoscaler is created; let yours scale the PacelineJob"
        )


def restart(role: Role, default: RestartPolicy, *, retried: bool) -> None:
    """Sets the restart policy.

    With `retried`, the launcher retries whatever the pod's policy is.
    """
    policy = role.source.restart_policy or default
    role.restart("OnFailure" if retried and policy in ("Never", "ExitCode") else policy)
