"""Holds everything that was read from a set of files, and reads Paceline's own kinds."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import ValidationError

from paceline.api.documents import Document
from paceline.api.manifest import Job, Manifest
from paceline.api.model import M, problems
from paceline.api.overlay import pod_of
from paceline.api.queues import KINDS, PriorityClass, Queue, QueueAlias, QueueObject
from paceline.api.scaling import ScaleRequest
from paceline.errors import FieldError, InputError
from paceline.frameworks import apply_defaults, role_policy_of
from paceline.frameworks.helpers import without_helpers

_NOT_IN_FILES = "is not in the file, so it must exist already"


@dataclass
class Bundle:
    command: list[str] | None = None  # for roles that have none
    documents: Sequence[Document] = ()  # all of them, for a job that refers to another object
    placeholders: Mapping[str, str] = field(default_factory=dict)  # for Flyte's tasks
    task_type: str | None = None  # of a Flyte plugin's message that comes without its task
    jobs: list[tuple[Job, Document]] = field(default_factory=list)
    requests: list[tuple[ScaleRequest, Document]] = field(default_factory=list)
    # Queues, flavors and classes, each with the document for errors and the original document.
    sharing: list[tuple[QueueObject, Document, Document]] = field(default_factory=list)
    data: dict[str, dict[str, str]] = field(default_factory=dict)  # see `Submission.data`
    sources: list[Document] = field(default_factory=list)  # of `data`, and `companions`
    companions: list[Document] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)  # a job may be shown with these, but not run
    runtimes: list[str] = field(default_factory=list)  # as KIND/NAME; only TrainJobs use them
    missing_runtimes: list[str] = field(default_factory=list)  # a message for each such TrainJob

    def warn(self, document: Document, warnings: Iterable[FieldError]) -> None:
        self.warnings += [document.locate(each.path, each.problem) for each in warnings]


Reader = Callable[[Document, Bundle], None]  # adds a document to the bundle, or raises FieldError


class Problems(InputError):
    """A list of errors, each of which begins with its file and line."""

    def __init__(self, found: list[str]) -> None:
        super().__init__("\n".join(found))
        self.found = found


@contextlib.contextmanager
def located(document: Document) -> Iterator[None]:
    """Converts an error about a field of the document into Problems."""
    try:
        yield
    except FieldError as error:
        raise Problems([document.locate(error.path, error.problem)]) from None


def validated(model: type[M], document: Document) -> M:
    """Returns the document as a `model`. Raises Problems, which lists every invalid field."""
    try:
        return model.model_validate(document.value)
    except ValidationError as error:
        found = problems(model, error)
        raise Problems([document.locate(each.path, each.problem) for each in found]) from None


def check_name(new: Manifest, earlier: Sequence[tuple[Manifest, Document]], noun: str) -> None:
    for other, source in earlier:
        if new.metadata.name and (other.namespace, other.name) == (new.namespace, new.name):
            problem = f"also the name of the {noun} at {source.position}; rename one"
            raise FieldError(("metadata", "name"), problem)


def missing_references(bundle: Bundle) -> Iterator[str]:
    """Yields a warning for each object that the files refer to and do not contain."""

    def names(*kinds: type) -> set[str]:
        return {each.name for each, _, _ in bundle.sharing if isinstance(each, kinds)}

    yield from bundle.missing_runtimes
    for job, document in bundle.jobs:
        if (queue := job.spec.queue) and queue not in names(Queue, QueueAlias):
            yield document.locate(("spec", "queue"), f"the queue {queue} {_NOT_IN_FILES}")
        if (name := job.spec.priority_class) and name not in names(PriorityClass):
            yield document.locate(("spec", "priorityClass"), f"the class {name} {_NOT_IN_FILES}")
    for alias, document, _ in bundle.sharing:
        if isinstance(alias, QueueAlias) and (queue := alias.spec.queue) not in names(Queue):
            yield document.locate(("spec", "queue"), f"the queue {queue} {_NOT_IN_FILES}")


def read_job(document: Document, bundle: Bundle) -> None:
    job = validated(Job, document)
    for name in without_helpers(job).spec.roles:
        pod = pod_of(job, name)
        if bundle.command and not pod.command and role_policy_of(job, name).needs_command:
            job = job.with_role(name, command=[*bundle.command, *pod.main.args])
    check_name(job, bundle.jobs, "job")
    job, warnings = apply_defaults(job)
    bundle.jobs.append((job, document))
    bundle.warn(document, warnings)


def read_queue_object(document: Document, bundle: Bundle, original: Document | None = None) -> None:
    new = validated(KINDS[document.value["kind"]], document)
    if not isinstance(new, QueueAlias):
        new = new.with_metadata(namespace=None)  # as an API server does
    earlier = [(other, source) for other, source, _ in bundle.sharing if other.kind == new.kind]
    check_name(new, earlier, new.kind)
    bundle.sharing.append((new, document, original or document))
