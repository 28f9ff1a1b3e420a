"""The definitions of Queue, QueueAlias, Flavor and PriorityClass."""

from paceline.api.queues import KINDS
from paceline.installation.crds.job import AGE, OPEN_STATUS, definition_of
from paceline.installation.crds.schema import flatten, structural
from paceline.json_types import Json
from paceline.kube.resources import SHARING_KINDS

_COLUMNS = {
    "Queue": [
        ("Cohort", "string", ".spec.cohort", False),
        ("Running", "integer", ".status.running", False),
        ("Waiting", "integer", ".status.waiting", False),
        ("Problem", "string", ".status.problem", False),
    ],
    "QueueAlias": [("Queue", "string", ".spec.queue", False)],
    "PriorityClass": [("Value", "integer", ".spec.value", False)],
}


def sharing_crds() -> list[Json]:
    """What the models check across fields is left to the operator, which then stops the queue."""
    found = []
    for resource in SHARING_KINDS:
        source = KINDS[resource.kind].model_json_schema()
        spec = structural(flatten(source, source["$defs"])["properties"]["spec"])
        schema = {
            "type": "object",
            "description": spec["description"],
            **({"required": ["spec"]} if "spec" in source["required"] else {}),
            "properties": {"spec": spec, "status": OPEN_STATUS},
        }
        made = definition_of(resource, schema, [*_COLUMNS.get(resource.kind, ()), AGE])
        made["spec"]["names"]["singular"] = f"paceline{resource.kind.lower()}"
        found.append(made)
    return found
