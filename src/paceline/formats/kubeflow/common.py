"""Reads the fields that all kinds of the Training Operator and the MPI Operator share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from paceline.api.documents import Path
from paceline.api.model import NonNegative
from paceline.errors import FieldError
from paceline.formats import kueue
from paceline.formats.foreign import INDEX, JOB, Foreign, Ignored, Translation, in_any_case
from paceline.formats.kubeflow import aimaster
from paceline.formats.replicas import Clean, ReplicaSpec, Role

GROUP = "kubeflow.org"
LABEL = "training.kubeflow.org/"
_POLICY = ("spec", "runPolicy")
_ALWAYS_A_GANG = Ignored("all replicas of a job start together")

Replicas = dict[str, ReplicaSpec | None]


class SchedulingPolicy(Foreign):
    min_available: Annotated[NonNegative | None, _ALWAYS_A_GANG] = None
    queue: str = ""
    min_resources: Annotated[Any, _ALWAYS_A_GANG] = None
    priority_class: str = ""
    schedule_timeout_seconds: NonNegative = 0


class _Limits(Foreign):
    """The limits that the first operators of v1 had directly in `spec`, as many files still do."""

    clean_pod_policy: Clean = None
    ttl_seconds_after_finished: NonNegative | None = None
    active_deadline_seconds: NonNegative | None = None
    backoff_limit: NonNegative | None = None
    scheduling_policy: SchedulingPolicy | None = None


class RunPolicy(_Limits):
    suspend: bool = False
    managed_by: Annotated[str, Ignored("Paceline runs the job")] = ""


class Spec(_Limits):
    run_policy: RunPolicy = Field(default_factory=RunPolicy)
    aimaster_spec: aimaster.Spec | None = None
    replica_specs: Replicas  # each kind gives this field an alias of its own

    @property
    def replicas_at(self) -> Path:
        return "spec", str(type(self).model_fields["replica_specs"].alias)


def run_policy(spec: Spec) -> RunPolicy:
    """Returns the run policy, merged with the limits that are directly in `spec`."""
    older = {
        name: each for name in _Limits.model_fields if (each := getattr(spec, name)) is not None
    }
    for name, value in older.items():
        if getattr(spec.run_policy, name) not in (None, value):
            at = ("spec", _Limits.model_fields[name].alias or name)
            raise FieldError(at, "is not the same as in runPolicy; remove one")
    return spec.run_policy.model_copy(update=older)


def _set_run_policy(job: Translation, spec: Spec) -> None:
    policy = run_policy(spec)
    scheduling = policy.scheduling_policy or SchedulingPolicy()
    scheduling_at = (*(("spec",) if spec.scheduling_policy else _POLICY), "schedulingPolicy")
    kueue.check_manager(policy.managed_by, _POLICY)
    job.put("runPolicy", {"backoffLimit": -1, "suspend": policy.suspend}, _POLICY)
    job.limit_retries(policy.backoff_limit, (*_POLICY, "backoffLimit"))
    job.put("runPolicy.cleanPodPolicy", policy.clean_pod_policy or "None")
    job.put("runPolicy.ttlSecondsAfterFinished", policy.ttl_seconds_after_finished)
    job.put("runPolicy.activeDeadlineSeconds", policy.active_deadline_seconds or None)
    job.put("runPolicy.startDeadlineSeconds", scheduling.schedule_timeout_seconds or None)
    job.put("queue", scheduling.queue or None, (*scheduling_at, "queue"))
    job.put("priorityClass", scheduling.priority_class or None, (*scheduling_at, "priorityClass"))
    kueue.apply_labels(job)


def begin(
    job: Translation, spec: Spec, names: Mapping[str, str], operator: str, main: str
) -> dict[str, Role]:
    """Adds the run policy and the roles, and returns the roles by Kubeflow's names.

    `names` maps Kubeflow's names to ours. `main` is the name of each role's main container.
    """
    _set_run_policy(job, spec)
    at, found = spec.replicas_at, {}
    job.put("roles", {}, at)
    specs = in_any_case(spec.replica_specs, [*names, aimaster.REPLICA], at=at)
    specs.pop(aimaster.REPLICA, None)
    for theirs, source in specs.items():
        if theirs not in names:
            raise FieldError((*at, theirs), f"this role is not supported; use {', '.join(names)}")
        if source and source.replicas:
            role = found[theirs] = Role(job, names[theirs], source, (*at, theirs), main)
            labels = {"job-name": JOB, "replica-type": theirs.lower(), "replica-index": INDEX}
            labels["operator-name"] = operator
            role.label({LABEL + key: value for key, value in labels.items()})
            role.put("knownAs.host", f"{JOB}-{theirs.lower()}-{INDEX}")
    if not found:
        raise FieldError(at, f"has no replicas; add {' or '.join(names)}")
    return found


def end(job: Translation, spec: Spec) -> None:
    """Adds what depends on the complete training roles: AIMaster, and the monitor."""
    replica = in_any_case(spec.replica_specs, [aimaster.REPLICA]).get(aimaster.REPLICA)
    at = (*spec.replicas_at, aimaster.REPLICA)
    aimaster.apply(job, spec.aimaster_spec, replica, at)
    if job.spec["runPolicy"]["backoffLimit"] < 0 and "monitor" not in job.spec:
        # Nobody has asked for retries without end, which would repeat a bug forever.
        job.put("monitor.failFast", True)


def mark_master(role: Role) -> None:
    """Labels the role's first replica as the master, whose log clients show."""
    role.put("knownAs.labelsOfFirst", {LABEL + "job-role": "master"})
