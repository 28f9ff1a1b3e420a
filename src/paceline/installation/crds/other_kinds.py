"""The definitions of ScaleRequest, and of et-operator's two spellings of it."""

from paceline.api.scaling import CHANGES, ScaleRequest
from paceline.formats.et_operator import scale
from paceline.installation.crds.job import AGE, OPEN_STATUS, definition_of
from paceline.installation.crds.schema import RULES, flatten, structural
from paceline.json_types import Json
from paceline.kube.resources import ET_OPERATOR_KINDS, SCALE_REQUESTS

_FIXED = {
    "rule": "self == oldSelf",
    "message": "a scale request cannot be changed; give the new one another name, or delete this",
}


def request_crd() -> Json:
    source = ScaleRequest.model_json_schema()
    spec = structural(flatten(source, source["$defs"])["properties"]["spec"])
    given = ", ".join(f"has(self.{name})" for name in CHANGES)
    one = {"rule": f"[{given}].exists_one(is, is)", "message": f"give one of {', '.join(CHANGES)}"}
    about = "Asks Paceline to resize a job, once."
    schema = _schema(about, spec | {RULES: [one, _FIXED]})
    return definition_of(SCALE_REQUESTS, schema, _columns(".spec.job"), short_names=["sr"])


def et_operator_crds() -> list[Json]:
    """As with et-operator, the server takes nearly anything, and the status says what is wrong."""
    found = []
    for resource in ET_OPERATOR_KINDS:
        source = scale.KINDS[resource.kind].model_json_schema()
        spec = _lenient(flatten(source, source["$defs"])["properties"]["spec"])
        about = "et-operator's spelling of a ScaleRequest, served by Paceline."
        schema = _schema(about, spec | {RULES: [_FIXED]})
        found.append(definition_of(resource, schema, _columns(".spec.selector.name")))
    return found


def _schema(about: str, spec: Json) -> Json:
    fields = {"spec": spec, "status": OPEN_STATUS}
    return {"type": "object", "description": about, "required": ["spec"], "properties": fields}


def _lenient(node: Json) -> Json:
    schema = {"type": node["type"]}
    if "items" in node:
        schema["items"] = _lenient(node["items"])
    if "properties" in node:
        schema["properties"] = {name: _lenient(field) for name, field in node["properties"].items()}
    return schema


def _columns(job: str) -> list[tuple[str, str, str, bool]]:
    return [
        ("Job", "string", job, False),
        ("Phase", "string", ".status.phase", False),
        AGE,
        ("Message", "string", ".status.message", False),
    ]
