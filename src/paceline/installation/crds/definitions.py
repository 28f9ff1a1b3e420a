"""Builds the CRDs of jobs, scale requests and queues, and of the other systems' kinds."""

from paceline.api import queues
from paceline.api.scaling import CHANGES, ScaleRequest
from paceline.backends.kubernetes.conventions import OUR_STATUS
from paceline.formats.integrations.kinds import EDL, ET, KINDS, RUNTIME_KINDS, WRITTEN_AS, Kind
from paceline.formats.requests import ET_KINDS
from paceline.installation.crds import job
from paceline.installation.crds.schema import (
    AGE,
    OPEN,
    RULES,
    definition_of,
    flat_schema,
    structural,
)
from paceline.json_types import Json
from paceline.kube.api import Resource
from paceline.kube.resources import ET_OPERATOR_KINDS, SCALE_REQUESTS, SHARING_KINDS

_QUEUE_COLUMNS = {
    "Queue": [
        ("Cohort", "string", ".spec.cohort", False),
        ("Running", "integer", ".status.running", False),
        ("Waiting", "integer", ".status.waiting", False),
        ("Problem", "string", ".status.problem", False),
    ],
    "QueueAlias": [("Queue", "string", ".spec.queue", False)],
    "PriorityClass": [("Value", "integer", ".spec.value", False)],
}
_OPEN_STATUS = {"type": "object", "description": "Only the operator writes it.", OPEN: True}
_IMMUTABLE = {
    "rule": "self == oldSelf",
    "message": "a scale request cannot be changed; use another name, or delete this request",
}


def native() -> list[Json]:
    return [job.crd(), _request_definition(), *_sharing_definitions()]


def _request_definition() -> Json:
    spec = structural(flat_schema(ScaleRequest)["properties"]["spec"])
    given = ", ".join(f"has(self.{name})" for name in CHANGES)
    one = {"rule": f"[{given}].exists_one(is, is)", "message": f"give one of {', '.join(CHANGES)}"}
    about = "Asks Paceline to resize a job, once."
    schema = _schema(about, spec | {RULES: [one, _IMMUTABLE]})
    return definition_of(SCALE_REQUESTS, schema, _columns(".spec.job"), short_names=["sr"])


def of_et_operator() -> list[Json]:
    """Returns CRDs that accept almost anything, as et-operator's do. The status shows errors."""
    found = []
    for resource in ET_OPERATOR_KINDS:
        spec = _lenient(flat_schema(ET_KINDS[resource.kind])["properties"]["spec"])
        about = "et-operator's form of a ScaleRequest, served by Paceline."
        schema = _schema(about, spec | {RULES: [_IMMUTABLE]})
        found.append(definition_of(resource, schema, _columns(".spec.selector.name")))
    return found


def _schema(about: str, spec: Json) -> Json:
    fields = {"spec": spec, "status": _OPEN_STATUS}
    return {"type": "object", "description": about, "required": ["spec"], "properties": fields}


def _lenient(node: Json) -> Json:
    schema = {"type": node["type"]}
    if "items" in node:
        schema["items"] = _lenient(node["items"])
    if "properties" in node:
        schema["properties"] = {name: _lenient(field) for name, field in node["properties"].items()}
    return schema


def _columns(job_path: str) -> list[tuple[str, str, str, bool]]:
    return [
        ("Job", "string", job_path, False),
        ("Phase", "string", ".status.phase", False),
        AGE,
        ("Message", "string", ".status.message", False),
    ]


def _sharing_definitions() -> list[Json]:
    """Returns the CRDs of queues. The operator checks the rules that span fields."""
    found = []
    for resource in SHARING_KINDS:
        source = flat_schema(queues.KINDS[resource.kind])
        spec = structural(source["properties"]["spec"])
        schema = _schema(spec["description"], spec)
        if "spec" not in source["required"]:
            del schema["required"]
        made = definition_of(resource, schema, [*_QUEUE_COLUMNS.get(resource.kind, ()), AGE])
        made["spec"]["names"]["singular"] = f"paceline{resource.kind.lower()}"
        found.append(made)
    return found


def served() -> list[Json]:
    """Returns CRDs that accept any spec. The operator reads it as it reads a file."""
    found = []
    for kind in KINDS:
        first, *others = (_in_version(kind, version) for version in kind.versions)
        for other in others:
            first["spec"]["versions"].append(other["spec"]["versions"][0] | {"storage": False})
        found.append(first)
    return found


def _in_version(kind: Kind, version: str) -> Json:
    about = f"The {kind.name} of {kind.group}, served by Paceline."
    schema = _schema(about, _open_except(kind.workers[1:]))
    if kind.versions[1:]:
        about = "The API version in which the object was created. It has that version's defaults."
        field = {"type": "string", "description": about, "default": version}
        schema["properties"][WRITTEN_AS] = field
    state = ".status.phase" if kind.group in (ET, EDL) else ".status.conditions[-1:].type"
    message = ("Message", "string", f".status.{OUR_STATUS}.message", False)
    scale_paths = {
        "specReplicasPath": "".join(f".{key}" for key in kind.workers),
        "statusReplicasPath": f".status.{OUR_STATUS}.workers",
        "labelSelectorPath": f".status.{OUR_STATUS}.selector",
    }
    return definition_of(
        Resource(f"{kind.group}/{version}", kind.plural, kind.name, kind.namespaced),
        schema,
        [AGE] if kind in RUNTIME_KINDS else [("State", "string", state, False), AGE, message],
        short_names=list(kind.short_names),
        scale=scale_paths if kind.workers else None,
    )


def _open_except(count: tuple[str, ...]) -> Json:
    """Returns an open schema with a typed replica count. An untyped null would be refused."""
    if not count:
        return {"type": "object", OPEN: True}
    inner = _open_except(count[1:]) if count[1:] else {"type": "integer"}
    return {"type": "object", OPEN: True, "properties": {count[0]: inner}}
