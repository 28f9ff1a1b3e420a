"""Converts a PacelineJob object into the job that commands show, as for a local job."""

import contextlib

from paceline.api import manifest
from paceline.api.model import load
from paceline.api.status import Phase, RoleStatus, Status
from paceline.backends.kubernetes import conventions
from paceline.client.base import NO_STATUS_YET, Job
from paceline.errors import FieldError
from paceline.frameworks import apply_defaults
from paceline.json_types import Json

# These belong to one job, and must not travel with its manifest to another.
HIDDEN = (
    conventions.RESTART,
    conventions.STACKS,
    conventions.STOP,
    conventions.SCALED_FROM,
    conventions.VACANT,
    conventions.FAULT,
    conventions.SCALING,
    conventions.WORKDIR,
    conventions.SERVED,
    "kubectl.kubernetes.io/last-applied-configuration",
)
_NAMING_FIELDS = ("name", "generateName", "namespace")
NO_OPERATOR = "check that Paceline's operator is running and watches this namespace"


def _written(stored: Json) -> Json:
    metadata = stored["metadata"]
    annotations = metadata.get("annotations", {})
    return {
        "apiVersion": manifest.API_VERSION,
        "kind": manifest.KIND,
        "metadata": {
            **{key: metadata[key] for key in _NAMING_FIELDS if key in metadata},
            "labels": metadata.get("labels", {}),
            "annotations": {key: text for key, text in annotations.items() if key not in HIDDEN},
        },
        "spec": {key: value for key, value in stored["spec"].items() if key != "scale"},
    }


def manifest_of(stored: Json) -> manifest.Job | None:
    """Returns the job with its defaults filled in, or None if it is invalid."""
    with contextlib.suppress(FieldError):
        return apply_defaults(load(manifest.Job, _written(stored)))[0]
    return None


def status_of(stored: Json) -> Json:
    status = stored.get("status") or _initial_status(stored).dump()
    internal = ("ledger", "observedGeneration", "selector", "workers")
    return {key: value for key, value in (Status().dump() | status).items() if key not in internal}


def _initial_status(stored: Json) -> Status:
    roles = {name: RoleStatus(size) for name, size in conventions.sizes(stored).items()}
    if conventions.STOP in stored["metadata"].get("annotations", {}):
        # An operator can only agree, and Ctrl-C must not wait for one that may never come.
        return Status(Phase.FAILED, "Cancelled", "stopped on request", roles=roles)
    return Status(
        reason=NO_STATUS_YET, message=f"no operator has seen it; {NO_OPERATOR}", roles=roles
    )


def is_observed(stored: Json) -> bool:
    """Returns whether the status reflects the latest spec, or the job has finished."""
    if not (status := stored.get("status")):
        return False
    current = status.get("observedGeneration", 0) >= stored["metadata"]["generation"]
    return current or status.get("phase") in (Phase.SUCCEEDED, Phase.FAILED)


def view_of(stored: Json) -> Job:
    if job := manifest_of(stored):
        view = job.dump()
    else:
        view = _written(stored)
        view["spec"].setdefault("framework", manifest.Spec.model_fields["framework"].default)
        view["spec"]["runPolicy"] = manifest.RunPolicy().dump() | view["spec"].get("runPolicy", {})
    view["metadata"] |= {key: stored["metadata"][key] for key in ("uid", "creationTimestamp")}
    return view | {"status": status_of(stored)}
