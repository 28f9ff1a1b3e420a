"""Converts a job's status into the status of each other system."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from paceline.api.manifest import Job
from paceline.api.model import load
from paceline.api.overlay import host_of, labels_of
from paceline.api.status import Phase, RoleStatus, Status, format_time, from_ranges
from paceline.errors import FieldError
from paceline.formats.integrations.kinds import EDL, ET, JOB_KINDS, KUBEFLOW, TRAINER, Kind
from paceline.formats.kubeflow import aimaster_status
from paceline.json_types import Json

EDL_ROLES = {"ps": "pserver", "worker": "trainer"}
_KUBEFLOW_ROLE, _ET_ROLE = "training.kubeflow.org/replica-type", "training-job-role"
_OPERATOR, _STEP = "training.kubeflow.org/operator-name", "jobset.sigs.k8s.io/replicatedjob-name"
_GROUP_BY_LABEL = {_STEP: TRAINER, _ET_ROLE: ET, "paddle-job": EDL}
_OF_ONE_POD = ("index", "job-role")
# Before its ranks run, a job is only Created.
_STATES: dict[Phase, str] = {
    phase: phase.value for phase in Phase if phase not in (Phase.QUEUED, Phase.STARTING)
}
_TRAINER_REASONS = {"Complete": "AllJobsCompleted", "Failed": "FailedJobs"}
_EDL_PHASES = {
    Phase.QUEUED: "",
    Phase.SUSPENDED: "",
    Phase.RUNNING: "running",
    Phase.SUCCEEDED: "succeeded",
    Phase.FAILED: "failed",
}


@dataclass(frozen=True)
class StatusInput:
    """Everything from which another system's status is computed."""

    kind: Kind
    job: Job | None  # None until the job exists; `status` then says why
    status: Status
    created: float
    earlier: Json = field(default_factory=dict)  # the result last time
    edit_error: str = ""  # why the latest edit has not been applied
    scaler: str = ""  # the scale request under way, as KIND:NAMESPACE/NAME

    @property
    def message(self) -> str:
        return "; ".join(filter(None, [self.edit_error, self.status.message]))

    def role(self, name: str) -> RoleStatus:
        role = self.status.roles.get(name, RoleStatus())
        if self.status.phase is Phase.SUCCEEDED:
            # Whatever still ran then, such as a parameter server, counts as having succeeded.
            return RoleStatus(role.desired, 0, role.desired, role.failed)
        return role


def convert_status(inputs: StatusInput) -> Json:
    converters = {TRAINER: _trainer, ET: _et_operator, EDL: _edl}
    return converters.get(inputs.kind.group, _kubeflow)(inputs)


def status_as_written(view: Json) -> Json:
    """Returns a job's status in the format from which the job was converted."""
    with contextlib.suppress(FieldError):  # it is invalid, or is a scale request
        if kind := _origin_of(job := load(Job, view)):
            created = datetime.fromisoformat(view["metadata"]["creationTimestamp"]).timestamp()
            return convert_status(StatusInput(kind, job, Status.load(view["status"]), created))
    return dict(view["status"])


def _origin_of(job: Job) -> Kind | None:
    """Returns the kind from which a job was converted, judging by its pods' labels."""
    labels = {k: v for role in job.spec.roles for k, v in labels_of(job, (role, 0)).items()}
    if operator := labels.get(_OPERATOR):
        wanted = operator.partition("-")[0].removesuffix("job") + "job"
        kinds = (kind for kind in JOB_KINDS if kind.group == KUBEFLOW)
        return next((kind for kind in kinds if kind.name.lower() == wanted), None)
    groups = [group for label, group in _GROUP_BY_LABEL.items() if label in labels]
    return next((kind for kind in JOB_KINDS if kind.group in groups), None)


def foreign_role_names(job: Job) -> dict[str, str]:
    """Returns the key in `replicaStatuses` of each role."""
    found = {}
    for name in job.spec.roles:
        labels = labels_of(job, (name, 0))
        if theirs := labels.get(_KUBEFLOW_ROLE) or labels.get(_ET_ROLE):
            found[name] = "PS" if theirs == "ps" else theirs.title()
    return found


def _conditions(
    inputs: StatusInput, state: str | None, milestones: Sequence[str] = ()
) -> list[Json]:
    """Returns the conditions, with the current state last.

    Clients take the last condition, or the newest true condition, for the job's state. So a true
    condition always has a type that they know.
    """
    status, earlier = inputs.status, {c["type"]: c for c in inputs.earlier.get("conditions", ())}
    now = max((each.last_transition_time for each in status.conditions), default=inputs.created)

    def condition(name: str, holds: bool, message: str, reason: str = "") -> Json:
        old, value = earlier.get(name, {}), str(holds)
        since = old["lastTransitionTime"] if old.get("status") == value else format_time(now)
        since = format_time(inputs.created) if name == "Created" else since
        said = {"reason": reason or _reason(inputs.kind, name), "message": message}
        times = {"lastTransitionTime": since, "lastUpdateTime": since}
        return {"type": name, "status": value, **said, **times}

    ended = "Resumed" if state is None or state == "Running" else state
    over = []
    for name, old in earlier.items():
        if name in ("Running", "Restarting", "Scaling", "Suspended") and name != state:
            reason = _reason(inputs.kind, ended if name == "Suspended" else state or "Created")
            over.append(old if old["status"] == "False" else condition(name, False, "", reason))
    if inputs.edit_error:
        over.append(condition("Accepted", False, inputs.edit_error, "Invalid"))
    if inputs.job is None:
        failed = status.phase is Phase.FAILED
        reason = f"{inputs.kind.name}FailedValidation" if failed else status.reason
        return [condition("Failed" if failed else "Created", failed, status.message, reason)]
    begun = [condition("Created", True, "" if state else status.message)]
    begun += [condition(name, True, "") for name in milestones]
    return [*begun, *over, condition(state, True, status.message)] if state else [*over, *begun]


def _reason(kind: Kind, state: str) -> str:
    return _TRAINER_REASONS.get(state, state) if kind.group == TRAINER else kind.name + state


def _job_status(inputs: StatusInput, state: str | None, milestones: Sequence[str] = ()) -> Json:
    status, job, replicas = inputs.status, inputs.job, {}
    for name, theirs in foreign_role_names(job).items() if job else ():
        assert job
        role, labels = inputs.role(name), sorted(labels_of(job, (name, 1)).items())
        selector = ",".join(f"{k}={v}" for k, v in labels if not k.endswith(_OF_ONE_POD))
        counts = {"active": role.active, "succeeded": role.succeeded, "failed": role.failed}
        replicas[theirs] = counts | {"selector": selector}
    # Flyte fails a job that has no start time after a minute, even in a queue.
    waits = job is not None and status.phase is not Phase.SUSPENDED
    times = {
        "startTime": status.start_time or (inputs.created if waits else None),
        "completionTime": status.completion_time,
    }
    return {
        "conditions": _conditions(inputs, state, milestones),
        "replicaStatuses": replicas,
        **{name: format_time(when) for name, when in times.items() if when is not None},
    }


def _kubeflow(inputs: StatusInput) -> Json:
    state = (_STATES | {Phase.SCALING: "Restarting"}).get(inputs.status.phase)
    aimaster = inputs.job and aimaster_status.status_of(inputs.job, inputs.status)
    return _job_status(inputs, state) | ({"aimaster": aimaster} if aimaster else {})


def _et_operator(inputs: StatusInput) -> Json:
    status, job, group = inputs.status, inputs.job, inputs.status.group
    scaling = inputs.scaler and status.phase is Phase.RUNNING
    state = "Scaling" if scaling else _STATES.get(status.phase)
    milestones = ["WorkersCreated", "WorkersReady", "LauncherCreated"] if status.round else []

    def workers(slots: set[tuple[str, int]]) -> list[str]:
        return [host_of(job, slot)[0] for slot in sorted(slots) if job and slot[0] == "worker"]

    running = group.present - group.held - group.dropped if group and group.running else set()
    return _job_status(inputs, state, milestones) | {
        "phase": state or "Created",
        "restartCount": max(status.round - 1, 0),
        "targetWorkers": workers(status.grant.slots()),
        "currentWorkers": workers(running - from_ranges(group.finished if group else {})),
        **({"currentScaler": inputs.scaler} if inputs.scaler else {}),
    }


def _trainer(inputs: StatusInput) -> Json:
    """Returns the status of a TrainJob. It counts batch Jobs, and each role stands for one."""
    phase, job, jobs = inputs.status.phase, inputs.job, []
    states = _STATES | {Phase.SCALING: "Restarting", Phase.SUCCEEDED: "Complete"}
    for name in job.spec.roles if job else ():
        assert job
        role = inputs.role(name)
        facts = {
            "active": not inputs.status.final and inputs.status.replicas > 0,
            "ready": role.active > 0 and role.active + role.succeeded >= role.desired,
            "succeeded": phase is Phase.SUCCEEDED,
            "failed": phase is Phase.FAILED,
            "suspended": phase is Phase.SUSPENDED,
        }
        counts = {key: int(holds) for key, holds in facts.items()}
        jobs.append({"name": labels_of(job, (name, 0)).get(_STEP, name), **counts})
    return {"conditions": _conditions(inputs, states.get(phase)), "jobsStatus": jobs}


def _edl(inputs: StatusInput) -> Json:
    status, roles = inputs.status, inputs.job.spec.roles if inputs.job else {}
    phase = _EDL_PHASES.get(status.phase, "creating")
    parts = {
        theirs.upper(): inputs.role(name) for name, theirs in EDL_ROLES.items() if name in roles
    }
    if "worker" in roles and roles["worker"].restart_policy != "Never":
        # The controller does the work of a fault-tolerant job's master, which is always up.
        master = RoleStatus(1, int(phase in ("creating", "running")), int(phase == "succeeded"))
        parts = {"MASTER": master} | parts
    return {
        "phase": phase,
        "reason": inputs.message,
        "scale_status": {},
        "replica_statuses": [
            {"training_resource_type": name, **_edl_states(role, phase)}
            for name, role in parts.items()
        ],
    }


def _edl_states(role: RoleStatus, phase: str) -> Json:
    live = phase in ("creating", "running")
    counts = {
        "starting": max(role.desired - role.active - role.succeeded, 0) if live else 0,
        "running": role.active,
        "succeeded": role.succeeded,
        "failed": role.failed,
    }
    order = ("running", "starting", "succeeded") if live else ()
    state = next((each for each in order if counts[each]), "" if live else phase)
    return {"state": state, "resource_states": {name: n for name, n in counts.items() if n}}
