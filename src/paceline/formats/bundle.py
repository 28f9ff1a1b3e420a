"""All that a set of files holds."""

from dataclasses import dataclass, field

from paceline.api.documents import Document
from paceline.api.manifest import Job


@dataclass
class Bundle:
    command: list[str] | None = None  # for roles that have none
    jobs: list[tuple[Job, Document]] = field(default_factory=list)
    data: dict[str, dict[str, str]] = field(default_factory=dict)  # see `Submission.data`
    sources: list[Document] = field(default_factory=list)  # of `data`, as they are written
    warnings: list[str] = field(default_factory=list)
