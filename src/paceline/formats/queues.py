"""Reads Paceline's queues, flavors and priority classes, and Kubernetes' PriorityClass."""

from typing import Literal

from paceline.api.documents import Document
from paceline.api.manifest import API_VERSION
from paceline.api.queues import KINDS, Priority, QueueAlias
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, located, validated
from paceline.formats.foreign import Source, Translation


class KubernetesClass(Source):
    value: Priority = 0
    global_default: bool = False
    description: str | None = None
    preemption_policy: Literal["PreemptLowerPriority", "Never"] = "PreemptLowerPriority"


def read(document: Document, bundle: Bundle, original: Document | None = None) -> None:
    new = validated(KINDS[document.value["kind"]], document)
    if not isinstance(new, QueueAlias):
        new = new.with_metadata(namespace=None)  # as an API server does
    for other, source, _ in bundle.sharing:
        if other.key == new.key:
            problem = f"also the name of the {new.kind} at {source.position}; rename one"
            raise FieldError(("metadata", "name"), problem)
    bundle.sharing.append((new, document, original or document))


def read_pod_class(document: Document, bundle: Bundle) -> None:
    source = validated(KubernetesClass, document)
    made = begin(source)
    made.put("value", source.value, ("value",))
    made.put("globalDefault", source.global_default)
    made.put("description", source.description)
    if source.preemption_policy == "Never":
        made.warn(("preemptionPolicy",), "applies only to pods; a job's queue sets preemption")
    add("PriorityClass", made, document, bundle)


def begin(source: Source) -> Translation:
    return Translation(source.kept_metadata(), list(source.unknown_fields()))


def add(kind: str, made: Translation, document: Document, bundle: Bundle) -> None:
    bundle.warn(document, made.warnings)
    manifest = {"apiVersion": API_VERSION, "kind": kind, "metadata": made.metadata}
    ours = document.translated(manifest | {"spec": made.spec}, made.origins)
    with located(ours):
        read(ours, bundle, document)
