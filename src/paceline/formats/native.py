"""Our own manifest."""

from paceline.api.documents import Document
from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle
from paceline.frameworks import settle

__all__ = ["Job", "read"]


def read(document: Document, bundle: Bundle) -> None:
    job = Job.model_validate(document.value)
    for name in job.spec.roles:
        pod = pod_of(job, name)
        if bundle.command and not pod.command:
            job = job.with_role(name, command=[*bundle.command, *pod.main.args])
    for other, source in bundle.jobs:
        if job.metadata.name and (other.namespace, other.name) == (job.namespace, job.name):
            first = source.locate((), "").removesuffix(": ")
            raise FieldError(
                ("metadata", "name"), f"also the name of the job at {first}; rename one"
            )
    job, warnings = settle(job)
    bundle.jobs.append((job, document))
    bundle.warnings += [document.locate(each.path, each.problem) for each in warnings]
