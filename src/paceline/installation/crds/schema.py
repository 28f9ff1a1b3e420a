"""Builds a CRD, and converts a pydantic model's JSON schema to the structural schema of a CRD."""

import json

from paceline.json_types import Json
from paceline.kube.api import Resource
from paceline.kube.resources import CATEGORY

OPEN = "x-kubernetes-preserve-unknown-fields"
RULES = "x-kubernetes-validations"
OPEN_STATUS = {"type": "object", "description": "Only the operator writes it.", OPEN: True}
AGE = ("Age", "date", ".metadata.creationTimestamp", False)

_KEPT = (
    *("type", "description", "enum", "pattern", "required", "minimum", "maximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_QUANTITY = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2}|[numkMGTPE]|[KMGTPE]i)?$"


def definition_of(
    resource: Resource,
    schema: Json,
    columns: list[tuple[str, str, str, bool]],
    *,
    short_names: list[str] | None = None,
    scale: Json | None = None,
) -> Json:
    group, version = resource.group_version.split("/")
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced" if resource.namespaced else "Cluster",
            "names": {
                "kind": resource.kind,
                "listKind": f"{resource.kind}List",
                "plural": resource.plural,
                "singular": resource.kind.lower(),
                **({"shortNames": short_names} if short_names else {}),
                "categories": [CATEGORY],
            },
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, **({"scale": scale} if scale else {})},
                    "additionalPrinterColumns": [
                        {"name": name, "type": kind, "jsonPath": path, "priority": int(wide)}
                        for name, kind, path, wide in columns
                    ],
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def flatten(node: Json, definitions: Json) -> Json:
    """Resolves references, and turns `X | None` into X, because an API server drops a null."""
    node = dict(node)
    if "$ref" in node:
        return flatten(definitions[node.pop("$ref").rpartition("/")[2]] | node, definitions)
    if "anyOf" in node:
        node["anyOf"] = [option for option in node["anyOf"] if option.get("type") != "null"]
        if len(node["anyOf"]) == 1:
            return flatten(node.pop("anyOf")[0] | node, definitions)
    if "patternProperties" in node:
        ((pattern, node["additionalProperties"]),) = node.pop("patternProperties").items()
        node["propertyNames"] = node.get("propertyNames", {}) | {"pattern": pattern}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = flatten(node[key], definitions)
    if "properties" in node:
        fields = node["properties"].items()
        node["properties"] = {name: flatten(field, definitions) for name, field in fields}
    return node


def structural(node: Json) -> Json:
    """Converts a flat schema. Defaults are only described, so that unset stays unset."""
    schema = {key: node[key] for key in _KEPT if key in node}
    if node.get("default") is not None and "description" in node:
        schema["description"] += " The default is " + json.dumps(node["default"]).strip('"') + "."
    if "const" in node:
        schema["enum"] = [node["const"]]
    for exclusive, bound in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")]:
        if exclusive in node:
            schema |= {bound: node[exclusive], exclusive: True}
    if "items" in node:
        schema["items"] = structural(node["items"])
    elif "properties" in node:
        schema["properties"] = {name: structural(f) for name, f in node["properties"].items()}
    elif isinstance(node.get("additionalProperties"), dict):
        schema["additionalProperties"] = structural(node["additionalProperties"])
    elif node.get("type") == "object":
        # A map of opaque values, not an opaque object: CEL takes two of those for equal when they
        # have as many keys and share none.
        schema["additionalProperties"] = {OPEN: True}
    elif "type" not in node:
        schema[OPEN] = True
    if {option.get("type") for option in node.get("anyOf", [])} == {"string", "integer", "number"}:
        # A quantity is left without a type, because x-kubernetes-int-or-string refuses 0.5.
        schema |= {"pattern": _QUANTITY, "minimum": 0}
    if "patternRule" in (keys := node.get("propertyNames", {})):
        wrong = f"!name.matches({json.dumps(keys['pattern'])})"
        schema[RULES] = [refuse_any("self", wrong, not_allowed("name", keys))]
    return schema


def refuse_any(collection: str, wrong: str, message: str) -> Json:
    """Returns a rule that no `name` in a CEL collection is `wrong`. It reports the first."""
    return {
        "rule": f"!{collection}.exists(name, {wrong})",
        "messageExpression": f"{collection}.map(name, {wrong}, {message})[0]",
    }


def not_allowed(text: str, node: Json) -> str:
    """Returns the CEL message for a string that does not match, in the models' words."""
    return cel_format('"%s" is not allowed: %s', text, json.dumps(node["patternRule"]))


def cel_format(message: str, *values: str) -> str:
    # Unlike + and string(), format() has a cost that the API server can estimate.
    return f"{json.dumps(message)}.format([{', '.join(values)}])"
