"""A JSON Schema of the native kinds for editors, generated from the models. It uses draft 7."""

from paceline.api.manifest import API_VERSION, KIND, SERVER_FIELDS, Job, Manifest
from paceline.api.pod import PodTemplate
from paceline.api.queues import KINDS
from paceline.api.scaling import REQUEST_KIND, ScaleRequest
from paceline.frameworks import FRAMEWORKS
from paceline.installation.crds.schema import QUANTITY, flat_schema, is_quantity
from paceline.json_types import Json

_MODELS: dict[str, type[Manifest]] = {KIND: Job, REQUEST_KIND: ScaleRequest, **KINDS}
# `apply` accepts the output of `get -o yaml`, so the schema must accept what `get` adds.
_IGNORED = {"description": "Written by Paceline, and ignored in a file."}


def editor_schema() -> Json:
    kinds = {kind: flat_schema(model) for kind, model in _MODELS.items()}
    spec = kinds[KIND]["properties"]["spec"]["properties"]
    spec["framework"]["enum"] = list(FRAMEWORKS)
    role = spec["roles"]["additionalProperties"]["properties"]
    role["template"] = flat_schema(PodTemplate) | role["template"]
    for node in kinds.values():
        node["properties"]["status"] = _IGNORED
        metadata = node["properties"]["metadata"]
        metadata["properties"] |= dict.fromkeys(SERVER_FIELDS, _IGNORED)
        metadata["anyOf"] = [{"required": ["name"]}, {"required": ["generateName"]}]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Paceline manifest",
        "type": "object",
        "required": ["apiVersion", "kind"],
        "properties": {"apiVersion": {"enum": [API_VERSION]}, "kind": {"enum": list(kinds)}},
        "allOf": [
            {
                "if": {"required": ["kind"], "properties": {"kind": {"const": kind}}},
                "then": _for_editors(node),
            }
            for kind, node in kinds.items()
        ],
    }


def _for_editors(node: Json, *, optional: bool = False) -> Json:
    """Converts a flat schema. An optional field may be null, because null counts as absent."""
    made = {k: v for k, v in node.items() if k != "title" and (k, v) != ("default", None)}
    if rule := made.pop("patternRule", None):
        made["patternErrorMessage"] = rule
    if is_quantity(node):
        del made["anyOf"]
        made |= {"type": ["string", "number"], "pattern": QUANTITY, "minimum": 0}
    for key in ("items", "additionalProperties", "propertyNames"):
        if isinstance(node.get(key), dict):
            made[key] = _for_editors(node[key])
    if "properties" in node:
        made["properties"] = {
            name: _for_editors(field, optional=name not in node.get("required", ()))
            for name, field in node["properties"].items()
        }
    if optional and (types := made.get("type")):
        made["type"] = [*([types] if isinstance(types, str) else types), "null"]
        made |= {"enum": [*made["enum"], None]} if "enum" in made else {}
    return made
