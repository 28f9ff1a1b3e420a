"""Reads a task as the Kubeflow object that Flyte would create, with Flyte's additions.

A task may be saved by itself, wrapped, or as only its plugin's message.
"""

import re
from typing import Any
from unicodedata import normalize

from paceline.api.documents import Document, Path
from paceline.api.manifest import MOST_RETRIES, Job, KnownAs
from paceline.api.model import field_names
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, located, validated
from paceline.formats.flyte.messages import PLUGINS, Task, normalized
from paceline.formats.flyte.placeholders import PlaceholderValues
from paceline.formats.flyte.plugins import Plugin
from paceline.formats.foreign import JOB, Translation, field_warnings
from paceline.formats.kubeflow import common, mpi, training_operator
from paceline.json_types import Json

# From a TaskSpec, and from what Flyte's server returns, down to the template.
_WRAPPERS = ("closure", "compiledtask", "template")
_OF_A_TASK = {"custom", "container", "k8spod", "tasktypeversion"}
_FIELDS = {
    kind: {normalized(name) for model in models for name in field_names(model)}
    for kind, models in PLUGINS.items()
}
_OF_A_PLUGIN = set.union(*_FIELDS.values())
_ONLY_IN_VERSION_0 = {"workers", "numworkers", "numlauncherreplicas"}
_KINDS = {
    "pytorch": ("PyTorchJob", training_operator.read_pytorch),
    "tensorflow": ("TFJob", training_operator.read_tensorflow),
    "mpi": ("MPIJob", mpi.read_v1),
}
_LONGEST_NAME = 44  # leaves room in a host name for a role and an index


def is_task(document: Document) -> bool:
    if not isinstance(document.value, dict) or {"apiversion", "kind"} & _keys(document.value):
        return False
    keys = _keys(_unwrapped(document).value)
    return bool(keys & (_OF_A_TASK | _OF_A_PLUGIN - {"runpolicy"})) or keys >= {"id", "type"}


def _template_in(document: Document) -> Document:
    """Returns the task template. Its errors spell each field as the file does."""
    document = _unwrapped(document)
    spellings = {tuple(map(_camel, path)): path for path in document.lines}
    return document.translated(document.value, spellings)


def _is_bare(document: Document) -> bool:
    return not _keys(document.value) & {"type", *_OF_A_TASK}


def _wrap_message(document: Document, kind: str | None) -> Document:
    """Returns a task whose `custom` is the document."""
    message = document.value
    fitting = [each for each in PLUGINS if _keys(message) & _OF_A_PLUGIN <= _FIELDS[each]]
    if not kind and len(fitting) != 1:
        choices = " or ".join(fitting or PLUGINS)
        raise FieldError((), f"its fields do not show the task's type; pass --task-type {choices}")
    has_specs = any(
        isinstance(message[key], dict) for key in message if "replicas" in normalized(key)
    )
    version = int(has_specs and not _keys(message) & _ONLY_IN_VERSION_0)
    name = re.sub(r".*/|\.\w+$", "", document.source)
    task = {"id": {"name": name}, "type": kind or fitting[0], "taskTypeVersion": version}
    origins: dict[Path, Path] = {("custom",): (), ("container",): (), ("id",): ()}
    return document.translated(task | {"custom": message}, origins)


def _unwrapped(document: Document) -> Document:
    for wrapper in _WRAPPERS:
        for key, inner in document.value.items():
            if normalized(key) == wrapper and isinstance(inner, dict):
                document = document.part((key,))
                break
    return document


def _keys(value: Json) -> set[str]:
    return set(map(normalized, value))


def _camel(key: Any) -> Any:
    return re.sub(r"_(.)", lambda m: m[1].upper(), key) if isinstance(key, str) else key


def read(document: Document, bundle: Bundle) -> None:
    document = _template_in(document)
    if _is_bare(document):
        document = _wrap_message(document, bundle.task_type)
    with located(document):
        values = PlaceholderValues(bundle)
        task = validated(Task, document.translated(values.fill(document.value), {}))
        job = Translation({}, list(field_warnings(task, ())), origins={("metadata",): ("id",)})
        plugin = Plugin(task, job, values.fill(bundle.command or [], ("container", "command")))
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
