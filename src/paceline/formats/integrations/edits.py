"""Builds merge patches that write changes of a job into the object that owns the job."""

from collections.abc import Mapping, Sequence
from typing import Any

from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.api.status import Status
from paceline.formats.integrations.foreign_status import EDL_ROLES, foreign_role_names
from paceline.formats.integrations.kinds import EDL, TRAINER, Kind
from paceline.formats.integrations.reader import RECORD, read
from paceline.formats.kubeflow.aimaster_status import RESTART
from paceline.json_types import Json


def merge_patch(under: Json, patch: Json) -> Json:
    """Returns the result of a JSON merge patch."""
    result = dict(under)
    for key, value in patch.items():
        if isinstance(value, dict):
            inner = result.get(key)
            result[key] = merge_patch(inner if isinstance(inner, dict) else {}, value)
        elif value is None:
            result.pop(key, None)
        else:
            result[key] = value
    return result


def spec_patch(
    kind: Kind,
    written: Json,
    runtime: Json | None,
    job: Job,
    sizes: Mapping[str, int],
    *,
    suspend: bool,
) -> Json:
    """Returns the patch that gives `written` these sizes and this suspension.

    `job` is the result of reading `written`. The patch omits what the kind cannot express, and any
    edit that would change more than was asked, such as a range that follows from the size.
    """
    tries: list[tuple[Sequence[str], Any, Job]] = []
    if kind.suspend and suspend != job.spec.run_policy.suspend:
        value = str(suspend).lower() if kind.suspend[0] == "metadata" else suspend
        tries.append((kind.suspend, value, job.with_run_policy(suspend=suspend)))
    for name, role in job.spec.roles.items():
        size = sizes.get(name, role.replicas)
        if size != role.replicas and (path := _size_at(kind, job, name)):
            tries.append((path, size, job.with_role(name, replicas=size)))
    patch: Json = {}
    for path, value, meant in tries:
        edit = _setting(written, path, value)
        if (result := read(merge_patch(written, edit), runtime).job) and result.spec == meant.spec:
            patch = merge_patch(patch, edit)
    return patch


def restart_patch(stored: Json) -> Json:
    """Returns the patch that clears AIMaster's restart annotation, or an empty patch."""
    signals = (stored["metadata"].get("annotations") or {}).get(RESTART, "").lower() == "true"
    return {"metadata": {"annotations": {RESTART: "false"}}} if signals else {}


def edl_patch(kind: Kind, stored: Json, job: Job, status: Status) -> Json:
    """Returns the patch that records each role's workload, as EDL's controller does."""
    patch: Json = {}
    for name, role in job.spec.roles.items() if kind.group == EDL and status.roles else ():
        theirs, pod, size = EDL_ROLES[name], pod_of(job, name), status.roles[name].desired
        container = {"name": theirs, "image": role.image, "command": pod.command}
        labels = dict.fromkeys(role.known_as.labels if role.known_as else (), job.name)
        template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
        count = "parallelism" if theirs == "trainer" else "replicas"
        record = {
            "metadata": {"name": f"{job.name}-{theirs}", "namespace": job.namespace},
            "spec": merge_patch({count: size}, {"template": template}),  # drops a missing image
        }
        edit = _setting(stored, ("spec", theirs), {RECORD: record})
        if merge_patch(stored, edit) != stored:
            patch = merge_patch(patch, edit)
    return patch


def _size_at(kind: Kind, job: Job, role: str) -> Sequence[str]:
    """Returns the path of a role's size. EDL and et-operator have no field for a current size."""
    if kind.roles and (theirs := foreign_role_names(job).get(role)):
        return "spec", kind.roles, theirs, "replicas"
    return kind.workers if (kind.group, role) == (TRAINER, "worker") else ()


def _setting(under: object, path: Sequence[str], value: Any) -> Json:
    """Returns a patch that sets `path`, with each key in the letter case that the object uses."""
    there = under if isinstance(under, dict) else {}
    key = next((each for each in there if each.lower() == path[0].lower()), path[0])
    return {key: _setting(there.get(key), path[1:], value) if path[1:] else value}
