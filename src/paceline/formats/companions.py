"""Objects that come with a job and are not ours to understand, such as a Service."""

from paceline.api.documents import Document
from paceline.api.pod import View
from paceline.formats.bundle import Bundle


class _Metadata(View):
    name: str
    namespace: str | None = None


class Companion(View):
    api_version: str
    kind: str
    metadata: _Metadata


def read(document: Document, bundle: Bundle) -> None:
    Companion.model_validate(document.value)
    bundle.sources.append(document)
    bundle.companions.append(document)
