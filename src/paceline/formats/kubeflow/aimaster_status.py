"""Provides the status that AIMaster's clients read, and takes their requests to restart."""

from paceline.api.manifest import Job
from paceline.api.status import Status
from paceline.json_types import Json

ROLE = "aimaster"
# The annotation by which an AIMaster says that it manages a job. Paceline sets it at once.
READY_ANNOTATION = {"aimaster": "ready"}
RESTART = "kubedl.io/immediately-start-worker"


def status_of(job: Job, status: Status) -> Json | None:
    """Returns `status.aimaster`, or None for a job that has no AIMaster."""
    return _block(job.dump() | {"status": status.dump()})


def with_aimaster_status(view: Json) -> Json:
    """Returns the job that `get` shows, with `status.aimaster` added."""
    block = _block(view)
    return view | {"status": view["status"] | {"aimaster": block}} if block else view


def take_restart(job: Job) -> tuple[Job, bool]:
    """Returns the job with its restart annotation cleared, and whether that annotation was set."""
    notes = job.metadata.annotations
    if notes.get(RESTART, "").lower() != "true":
        return job, False
    return job.with_metadata(annotations=notes | {RESTART: "false"}), True


def _block(view: Json) -> Json | None:
    role = view["spec"]["roles"].get(ROLE, {})
    if not (
        role.get("helper")
        or READY_ANNOTATION.items() <= view["metadata"].get("annotations", {}).items()
    ):
        return None
    phase = _pod_phase(view["status"], role)
    return {"aimasterPodPhase": phase, "serviceReady": phase == "Running"}


def _pod_phase(status: Json, role: Json) -> str:
    has_ended = status["phase"] in ("Succeeded", "Failed")
    counts = status["roles"].get(ROLE) if role.get("helper") else None
    if counts is None:  # there is no pod, so the phase is that of Paceline's monitor
        is_waiting = status["phase"] in ("Queued", "Suspended")
        return "Succeeded" if has_ended else "Pending" if is_waiting else "Running"
    if counts["active"]:
        return "Running"
    if counts["succeeded"]:
        return "Succeeded"
    if counts["failed"] and role.get("restartPolicy") in ("Never", "ExitCode"):
        return "Failed"
    return "Succeeded" if has_ended else "Pending"
