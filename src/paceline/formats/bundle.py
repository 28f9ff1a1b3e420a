"""All that a set of files holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.api.documents import Document
from paceline.api.manifest import Job, Manifest
from paceline.api.scaling import ScaleRequest
from paceline.errors import FieldError


@dataclass
class Bundle:
    command: list[str] | None = None  # for roles that have none
    jobs: list[tuple[Job, Document]] = field(default_factory=list)
    requests: list[tuple[ScaleRequest, Document]] = field(default_factory=list)
    data: dict[str, dict[str, str]] = field(default_factory=dict)  # see `Submission.data`
    sources: list[Document] = field(default_factory=list)  # of `data`, as they are written
    warnings: list[str] = field(default_factory=list)


def check_name(new: Manifest, earlier: Sequence[tuple[Manifest, Document]], noun: str) -> None:
    for other, source in earlier:
        if new.metadata.name and (other.namespace, other.name) == (new.namespace, new.name):
            first = source.locate((), "").removesuffix(": ")
            raise FieldError(
                ("metadata", "name"), f"also the name of the {noun} at {first}; rename one"
            )
