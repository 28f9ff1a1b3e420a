"""Turns the JSON schema of a pydantic model into the structural schema that a CRD needs."""

import json

from paceline.json_types import Json

OPEN = "x-kubernetes-preserve-unknown-fields"
RULES = "x-kubernetes-validations"

_KEPT = (
    *("type", "description", "enum", "pattern", "required", "minimum", "maximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
_QUANTITY = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2}|[numkMGTPE]|[KMGTPE]i)?$"


def flatten(node: Json, definitions: Json) -> Json:
    """Without references, and with `X | None` as X: an API server drops a null, as we do."""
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
    """`node` is flat. Defaults are only described, because the code tells unset from default."""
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
    """A rule that no `name` in a CEL collection is `wrong`. The message is about the first."""
    return {
        "rule": f"!{collection}.exists(name, {wrong})",
        "messageExpression": f"{collection}.map(name, {wrong}, {message})[0]",
    }


def not_allowed(text: str, node: Json) -> str:
    """What `matching()` says of a CEL string that does not match."""
    return worded('"%s" is not allowed: %s', text, json.dumps(node["patternRule"]))


def worded(message: str, *values: str) -> str:
    # Unlike + and string(), format() has a cost that the API server can estimate.
    return f"{json.dumps(message)}.format([{', '.join(values)}])"
