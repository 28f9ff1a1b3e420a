"""Builds a CRD, and converts a pydantic model's JSON schema to the structural schema of a CRD."""

import json

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from paceline.installation.manifests.names import metadata
from paceline.json_types import Json
from paceline.kube.api import Resource
from paceline.kube.resources import CATEGORY

OPEN = "x-kubernetes-preserve-unknown-fields"
RULES = "x-kubernetes-validations"
AGE = ("Age", "date", ".metadata.creationTimestamp", False)

_KEPT = (
    *("type", "description", "enum", "pattern", "required", "minimum", "maximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
QUANTITY = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2}|[numkMGTPE]|[KMGTPE]i)?$"


def definition_of(
    resource: Resource,
    schema: Json,
    columns: list[tuple[str, str, str, bool]],
    *,
    short_names: list[str] | None = None,
    scale: Json | None = None,
) -> Json:
    group, version = resource.group_version.split("/")
    # Deleting a definition would delete every object of its kind.
    keep = {"annotations": {"helm.sh/resource-policy": "keep"}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": metadata(f"{resource.plural}.{group}") | keep,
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


def flat_schema(model: type, mode: JsonSchemaMode = "validation") -> Json:
    """Resolves references, and turns `X | None` into X, because an API server drops a null."""
    source = TypeAdapter(model).json_schema(mode=mode)
    return _flatten(source, source.pop("$defs"))


def _flatten(node: Json, definitions: Json) -> Json:
    node = dict(node)
    if "$ref" in node:
        return _flatten(definitions[node.pop("$ref").rpartition("/")[2]] | node, definitions)
    if "anyOf" in node:
        node["anyOf"] = [option for option in node["anyOf"] if option.get("type") != "null"]
        if len(node["anyOf"]) == 1:
            return _flatten(node.pop("anyOf")[0] | node, definitions)
    if "patternProperties" in node:
        ((pattern, node["additionalProperties"]),) = node.pop("patternProperties").items()
        node["propertyNames"] = node.get("propertyNames", {}) | {"pattern": pattern}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = _flatten(node[key], definitions)
    if "properties" in node:
        fields = node["properties"].items()
        node["properties"] = {name: _flatten(field, definitions) for name, field in fields}
    return node


def structural(node: Json) -> Json:
    """Converts a flat schema. Defaults are only described, so that unset stays unset."""
    schema = {key: node[key] for key in _KEPT if key in node}
    if node.get("default") is not None and "description" in node:
        schema["description"] += " The default is " + json.dumps(node["default"]).strip('"') + "."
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
    if is_quantity(node):
        # A quantity is left without a type, because x-kubernetes-int-or-string refuses 0.5.
        schema |= {"pattern": QUANTITY, "minimum": 0}
    if "patternRule" in (keys := node.get("propertyNames", {})):
        wrong = f"!name.matches({json.dumps(keys['pattern'])})"
        schema[RULES] = [refuse_any("self", wrong, not_allowed("name", keys))]
    return schema


def is_quantity(node: Json) -> bool:
    return {each.get("type") for each in node.get("anyOf", ())} == {"string", "integer", "number"}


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
