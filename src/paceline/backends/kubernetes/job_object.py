"""Converts between a PacelineJob object and the types of the lifecycle. Pure."""

import contextlib
import json
import re
from dataclasses import dataclass, replace
from datetime import datetime

from paceline.api.manifest import API_VERSION, KIND, Job
from paceline.api.model import load
from paceline.api.overlay import pod_of
from paceline.api.plan import Plan
from paceline.api.scaling import ScaleProgress
from paceline.api.status import Ranges, Status
from paceline.api.submission import Requests
from paceline.backends.kubernetes import conventions
from paceline.errors import FieldError
from paceline.frameworks import apply_defaults, plan_of
from paceline.json_types import Json

_MAX_INDEXES = 100_000


@dataclass(frozen=True)
class Owner:
    """Identifies a job to the objects that it owns, and to its Events."""

    namespace: str
    name: str
    uid: str
    api_version: str = API_VERSION
    kind: str = KIND

    @classmethod
    def of(cls, obj: Json) -> "Owner":
        metadata = obj["metadata"]
        return cls(metadata["namespace"], metadata["name"], metadata["uid"])

    @property
    def own_name(self) -> str:
        return conventions.own_name({"metadata": {"name": self.name, "uid": self.uid}})

    @property
    def reference(self) -> Json:
        named = {"name": self.name, "uid": self.uid}
        return {"apiVersion": self.api_version, "kind": self.kind, **named}

    def metadata(self, name: str) -> Json:
        return {
            "name": name,
            "namespace": self.namespace,
            "labels": {conventions.UID: self.uid, conventions.JOB: self.name},
            "ownerReferences": [self.reference | {"controller": True, "blockOwnerDeletion": True}],
        }


def key_of(obj: Json) -> str:
    return f"{obj['metadata']['namespace']}/{obj['metadata']['name']}"


def creation_time(obj: Json) -> float:
    return datetime.fromisoformat(obj["metadata"]["creationTimestamp"]).timestamp()


def is_deleting(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def slim(obj: Json) -> Json:
    obj["metadata"].pop("managedFields", None)
    return obj


def read_job(obj: Json) -> Job:
    """Returns the native job, or raises FieldError."""
    manifest = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {field: obj["metadata"][field] for field in ("name", "namespace")},
        "spec": {field: value for field, value in obj.get("spec", {}).items() if field != "scale"},
    }
    job, _ = apply_defaults(load(Job, manifest))
    for name, role in job.spec.roles.items():
        if not (role.image or pod_of(job, name).main.image):
            raise FieldError(("spec", "roles", name, "image"), "a cluster needs an image; add one")
    return job


def read_requests(obj: Json) -> Requests:
    notes = obj["metadata"].get("annotations", {})
    return Requests(
        sizes=conventions.sizes(obj),
        restart=notes.get(conventions.RESTART, ""),
        stacks=notes.get(conventions.STACKS, "")[:64],
        cancel=conventions.STOP in notes,
        force=notes.get(conventions.STOP) == "now",
        delete=is_deleting(obj),
        fault=notes.get(conventions.FAULT, "")[:200],
        vacant=_vacant(notes.get(conventions.VACANT, "{}")),
        scaling=_progress(notes.get(conventions.SCALING, "")),
    )


def scaling_patch(obj: Json, requests: Requests) -> Json:
    """Returns a merge patch that stores the sizes with the progress that has led to them."""
    patch = conventions.scale_patch(obj, requests.sizes)
    patch["metadata"]["resourceVersion"] = obj["metadata"]["resourceVersion"]
    patch["metadata"]["annotations"] |= {
        conventions.VACANT: json.dumps(requests.vacant) if requests.vacant else None,
        conventions.SCALING: json.dumps(requests.scaling.dump()) if requests.scaling else None,
    }
    return patch


def _vacant(text: str) -> Ranges:
    """Reads the annotation. Users can edit it, so an invalid annotation counts as absent."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return _checked(dict(json.loads(text)))
    return {}


def _progress(text: str) -> ScaleProgress | None:
    with contextlib.suppress(ValueError, RecursionError):
        progress = ScaleProgress.load(json.loads(text))
        before, after = _checked(progress.before), _checked(progress.after)
        if progress.stage == "over" or (len(before) == 1 and before.keys() == after.keys()):
            return progress
    return None


def _checked(ranges: Ranges) -> Ranges:
    run = r"[0-9]{1,5}(-[0-9]{1,5})?"
    if not all(re.fullmatch(f"{run}(,{run})*", runs) for runs in ranges.values()):
        raise ValueError(ranges)
    # Each index costs time in every reconcile, which all other jobs would wait for.
    ends = (each.split("-") for runs in ranges.values() for each in runs.split(","))
    if sum(abs(int(each[-1]) - int(each[0])) + 1 for each in ends) > _MAX_INDEXES:
        raise ValueError(ranges)
    return ranges


def cluster_plan(job: Job, requests: Requests) -> Plan:
    plan = plan_of(job, requests)
    roles = dict(plan.roles)
    for name, role in roles.items():
        if not pod_of(job, name).command and role.policy.needs_command:
            # All of its pods are replaced in every round, so none is ready before the others.
            roles[name] = replace(role, supervised=False, least=role.desired)
    return replace(plan, roles=roles)


def status_of(obj: Json, status: Status) -> Json:
    """Returns the status with the fields that kubectl and autoscalers look for."""
    metadata, worker = obj["metadata"], status.roles.get("worker")
    return status.dump() | {
        "observedGeneration": metadata["generation"],
        "selector": f"{conventions.UID}={metadata['uid']},{conventions.ROLE}=worker",
        "workers": worker.active if worker else 0,
    }
