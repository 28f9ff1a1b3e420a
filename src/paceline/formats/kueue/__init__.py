"""Applies Kueue's labels, which a job of any kind may have. `objects` reads Kueue's own kinds."""

from collections.abc import Mapping

from paceline.api.documents import Path
from paceline.api.manifest import Job
from paceline.errors import FieldError
from paceline.formats.foreign import Translation

GROUP = "kueue.x-k8s.io"
QUEUE_LABEL, _CLASS = f"{GROUP}/queue-name", f"{GROUP}/priority-class"
MULTI_KUEUE = f"{GROUP}/multikueue"
_TIME_LIMIT = f"{GROUP}/max-exec-time-seconds"


def check_manager(managed_by: str | None, at: Path) -> None:
    if managed_by == MULTI_KUEUE:
        problem = "asks MultiKueue to run the job on another cluster; remove it to run it here"
        raise FieldError((*at, "managedBy"), problem)


def with_labels(job: Job, labels: Mapping[str, str]) -> Job:
    """Returns the job with its labels' queue and class, so that its quota applies."""
    spec = job.spec
    queue, named = labels.get(QUEUE_LABEL), labels.get(_CLASS)
    if not (queue or named):
        return job
    return job.with_spec(queue=spec.queue or queue, priority_class=spec.priority_class or named)


def apply_labels(job: Translation) -> None:
    """Applies the labels to a job that is being built. Call it after `runPolicy` is set."""
    labels, at = job.metadata.get("labels", {}), ("metadata", "labels")
    if queue := labels.get(QUEUE_LABEL):
        job.put("queue", queue, (*at, QUEUE_LABEL))
        # Such a job is suspended only to wait for its admission, which Paceline now grants.
        job.put("runPolicy.suspend", False)
    job.put("priorityClass", labels.get(_CLASS) or None, (*at, _CLASS))
    if (limit := labels.get(_TIME_LIMIT)) is not None:
        if not (isinstance(limit, str) and limit.isascii() and limit.isdecimal()):
            raise FieldError((*at, _TIME_LIMIT), 'must be a number of seconds in quotes, as "600"')
        own = job.spec["runPolicy"].get("activeDeadlineSeconds")
        if own is None or int(limit[:20]) < own:
            job.put("runPolicy.activeDeadlineSeconds", int(limit[:20]), (*at, _TIME_LIMIT))
