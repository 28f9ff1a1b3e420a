"""Reads a task template as the Kubeflow object that Flyte would create, with Flyte's additions."""

import re
from unicodedata import normalize

from paceline.api.documents import Document
from paceline.api.manifest import MOST_RETRIES, Job, KnownAs
from paceline.formats.bundle import Bundle, located, validated
from paceline.formats.flyte import forms
from paceline.formats.flyte.messages import Task
from paceline.formats.flyte.placeholders import PlaceholderValues
from paceline.formats.flyte.plugins import Plugin
from paceline.formats.foreign import JOB, Translation, unknown_fields
from paceline.formats.kubeflow import common, mpi, training_operator

_KINDS = {
    "pytorch": ("PyTorchJob", training_operator.read_pytorch),
    "tensorflow": ("TFJob", training_operator.read_tensorflow),
    "mpi": ("MPIJob", mpi.read_v1),
}
_LONGEST_NAME = 44  # leaves room in a host name for a role and an index


def read(document: Document, bundle: Bundle) -> None:
    document = forms.template_in(document)
    if forms.is_bare(document):
        document = forms.wrap_message(document, bundle.task_type)
    with located(document):
        values = PlaceholderValues(bundle)
        task = validated(Task, document.translated(values.fill(document.value), {}))
        job = Translation({}, list(unknown_fields(task, ())), origins={("metadata",): ("id",)})
        plugin = Plugin(task, job, values.fill(bundle.command or [], ("container", "command")))
    _warn_about_platform(task, job)
    bundle.warn(document, job.warnings)
    given = task.metadata.metadata
    metadata = {"name": _name(task), "labels": given.labels}
    metadata["annotations"] = given.annotations | values.annotations()
    kind, reader = _KINDS[task.type]
    made = {"apiVersion": f"{common.GROUP}/v1", "kind": kind, "metadata": metadata}
    with located(theirs := document.translated(made | {"spec": job.spec}, job.origins)):
        reader(theirs, bundle)
    ours, source = bundle.jobs.pop()
    ours = _with_variables(ours, _variables(task) | plugin.variables)
    bundle.jobs.append((_with_retries(ours, task.metadata.retries.retries), source))
    values.report(document, bundle)


def _name(task: Task) -> str:
    """Returns the job's name. It keeps the end of a long name, which names the function."""
    letters = normalize("NFKD", task.id.name).encode("ascii", "ignore").decode().lower()
    words = re.sub(r"[^a-z0-9]+", "-", letters).rstrip("-")
    return words[-_LONGEST_NAME:].lstrip("0123456789-") or task.type


def _warn_about_platform(task: Task, job: Translation) -> None:
    security, container = task.security_context, task.container
    for given, at, why in [
        (task.metadata.discoverable, "metadata.discoverable", "no result is cached"),
        (task.metadata.pod_template_name, "metadata.podTemplateName", "put the pod in k8sPod"),
        (security.secrets, "securityContext.secrets", "mount the Secret in k8sPod"),
        (security.tokens, "securityContext.tokens", "no token is fetched"),
        (
            task.extended_resources.gpu_accelerator,
            "extendedResources.gpuAccelerator",
            "choose nodes with a nodeSelector in k8sPod",
        ),
        (container and container.config, "container.config", "use env"),
        (container and container.architecture, "container.architecture", "any node may be used"),
    ]:
        if given:
            job.warn(tuple(at.split(".")), f"changes nothing: {why}")


def _variables(task: Task) -> dict[str, str]:
    # `pyflyte package` leaves templates in an id, for the registration to fill.
    known = {field: "" if "{{" in str(text) else text for field, text in task.id}
    names = [f"TASK_{each}" for each in ("PROJECT", "DOMAIN", "NAME", "VERSION")]
    names += ["EXECUTION_PROJECT", "EXECUTION_DOMAIN"]
    return {
        **{f"FLYTE_INTERNAL_{name}": known[name.partition("_")[2].lower()] for name in names},
        "FLYTE_INTERNAL_EXECUTION_ID": JOB,
        "FLYTE_ATTEMPT_NUMBER": "0",
        # Or pyflyte-execute leaves its error in a file for Flyte to find, and exits with 0.
        "FLYTE_FAIL_ON_ERROR": "true",
    }


def _with_variables(job: Job, variables: dict[str, str]) -> Job:
    for name, role in job.spec.roles.items():
        known = role.known_as or KnownAs()
        job = job.with_role(name, known_as=known.model_copy(update={"env": known.env | variables}))
    return job


def _with_retries(job: Job, retries: int) -> Job:
    """Adds Flyte's retries. Each of them would create the job again, with a full backoffLimit."""
    if not retries:
        return job
    final = [name for name, role in job.spec.roles.items() if role.restart_policy == "Never"]
    # Without a limit, a failure of a role that is never restarted would be retried forever.
    own = job.spec.run_policy.backoff_limit or 0
    own = 0 if len(final) == len(job.spec.roles) or (final and own < 0) else own
    for name in final:
        job = job.with_role(name, restart_policy="OnFailure")
    limit = -1 if own < 0 else min((own + 1) * (retries + 1) - 1, MOST_RETRIES)
    return job.with_run_policy(backoff_limit=limit)
