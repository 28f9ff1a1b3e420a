"""Builds and updates the PacelineJob that another system's object owns. Pure.

The job notes what it was last given. Only later changes of the owner are copied to the job, so a
direct change of the job lasts until the owner next changes the same field.
"""

import contextlib
import hashlib
import json
from dataclasses import dataclass

from paceline.api.manifest import FROZEN_IN_SPEC, Job
from paceline.backends.kubernetes import conventions
from paceline.formats.integrations.edits import merge_patch
from paceline.json_types import Json

_VERSION = 1
_SIZES = ("replicas", "minReplicas", "maxReplicas")
_REQUESTS = (conventions.RESTART, conventions.STOP, conventions.WORKDIR)


@dataclass(frozen=True)
class LastApplied:
    given: Json  # a digest of each field that can change
    runtime: Json | None  # a TrainJob's, as it was at the start

    @staticmethod
    def on(job: Json) -> "LastApplied":
        """Reads the annotation. Users can edit it, so an invalid annotation counts as empty."""
        with contextlib.suppress(KeyError, TypeError, ValueError):
            noted = json.loads(job["metadata"]["annotations"][conventions.SERVED])
            if noted["version"] == _VERSION:
                return LastApplied(dict(noted["given"]), dict(noted["runtime"] or {}) or None)
        return LastApplied({}, None)

    def annotation(self) -> Json:
        noted = {"version": _VERSION, "given": self.given, "runtime": self.runtime}
        return {conventions.SERVED: json.dumps(noted, separators=(",", ":"))}


def create(owner: Json, job: Job, runtime: Json | None) -> Json:
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    live, stored = _live(job), job.dump()
    stored["metadata"] |= live["metadata"] | {
        "annotations": live["metadata"]["annotations"]
        | LastApplied(_digests(live), runtime).annotation(),
        "ownerReferences": [reference | {"controller": True, "blockOwnerDeletion": True}],
    }
    return merge_patch(stored, conventions.scale_patch(stored, conventions.sizes(stored)))


def update_patch(stored: Json, job: Job, *, echo: bool) -> Json:
    """Returns a merge patch for the job, which is empty if the owner has not changed.

    An `echo` is our own copy of a direct change of the job. It must not undo later changes.
    """
    note, live = LastApplied.on(stored), _live(job)
    roles = live["spec"]["roles"]
    live["spec"]["roles"] = {name: roles[name] for name in roles if name in stored["spec"]["roles"]}
    if not (patch := _changes(note.given, live)):
        return {}
    spec = patch.get("spec", {})
    # Together, as the server checks each against the others.
    if changed := {name: roles[name] for name in spec.pop("roles", ()) if name in roles}:
        spec["roles"] = changed
    if echo:
        spec.get("runPolicy", {}).pop("suspend", None)
        sizes = conventions.scale_patch(merge_patch(stored, patch), conventions.sizes(stored))
        patch = _joined(patch, sizes)
    metadata = {
        "annotations": LastApplied(_digests(live), note.runtime).annotation(),
        "resourceVersion": stored["metadata"]["resourceVersion"],
    }
    return _joined(patch, {"metadata": metadata})


def _live(job: Job) -> Json:
    spec = {key: value for key, value in job.spec.dump().items() if key not in FROZEN_IN_SPEC}
    spec["roles"] = {name: {k: role[k] for k in _SIZES} for name, role in spec["roles"].items()}
    notes = {
        key: text
        for key, text in job.metadata.annotations.items()
        if key in _REQUESTS or not key.startswith("paceline.dev/")
    }
    return {"metadata": {"labels": job.metadata.labels, "annotations": notes}, "spec": spec}


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= 12 else hashlib.sha256(text.encode()).hexdigest()[:12]


def _digests(live: Json) -> Json:
    return {k: _digests(v) if isinstance(v, dict) else _digest(v) for k, v in live.items()}


def _changes(given: object, live: Json) -> Json:
    before = given if isinstance(given, dict) else {}
    patch: Json = dict.fromkeys(before.keys() - live.keys())
    for key, value in live.items():
        if isinstance(value, dict):
            patch |= {key: inner} if (inner := _changes(before.get(key), value)) else {}
        elif before.get(key) != _digest(value):
            patch[key] = value
    return patch


def _joined(one: Json, other: Json) -> Json:
    """Combines two merge patches. Unlike `merge_patch`, it keeps their nulls."""
    both = (key for key in other if isinstance(one.get(key), dict))
    return one | other | {key: _joined(one[key], other[key]) for key in both}
