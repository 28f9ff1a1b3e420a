"""Reads Paceline's own job manifest."""

from paceline.api.documents import Document
from paceline.api.manifest import Job
from paceline.api.overlay import pod_of
from paceline.formats.bundle import Bundle, check_name, validated
from paceline.frameworks import apply_defaults, role_policy_of
from paceline.frameworks.helpers import without_helpers


def read(document: Document, bundle: Bundle) -> None:
    job = validated(Job, document)
    for name in without_helpers(job).spec.roles:
        pod = pod_of(job, name)
        if bundle.command and not pod.command and role_policy_of(job, name).needs_command:
            job = job.with_role(name, command=[*bundle.command, *pod.main.args])
    check_name(job, bundle.jobs, "job")
    job, warnings = apply_defaults(job)
    bundle.jobs.append((job, document))
    bundle.warn(document, warnings)
