"""What the files refer to and do not hold. It may exist already, so this only draws a warning."""

from collections.abc import Iterator

from paceline.api.queues import PriorityClass, Queue, QueueAlias
from paceline.formats.bundle import Bundle

_NOT_IN_FILES = "is not in the file, so it must exist already"


def dangling(bundle: Bundle) -> Iterator[str]:
    """Yields a warning for each object that the files refer to and do not contain."""

    def names(*kinds: type) -> set[str]:
        return {each.name for each, _, _ in bundle.sharing if isinstance(each, kinds)}

    yield from bundle.lacking
    for job, document in bundle.jobs:
        if (queue := job.spec.queue) and queue not in names(Queue, QueueAlias):
            yield document.locate(("spec", "queue"), f"the queue {queue} {_NOT_IN_FILES}")
        if (name := job.spec.priority_class) and name not in names(PriorityClass):
            yield document.locate(("spec", "priorityClass"), f"the class {name} {_NOT_IN_FILES}")
    for alias, document, _ in bundle.sharing:
        if isinstance(alias, QueueAlias) and (queue := alias.spec.queue) not in names(Queue):
            yield document.locate(("spec", "queue"), f"the queue {queue} {_NOT_IN_FILES}")
