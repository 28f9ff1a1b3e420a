"""Templates of objects, which can be filled here or written out for Helm to fill.

A template is plain JSON data. A Value stands for a setting. A When or an Each stands for some items
of a list, and a When also stands for a mapping's entry that may be absent.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from paceline.api.documents import to_yaml


@dataclass(frozen=True)
class Value:
    """A setting, by its name in the chart's values. Helm says `missing` if it is left empty."""

    name: str
    missing: str = ""
    as_text: bool = False  # a number, where only text will do


NAMESPACE = Value("<namespace>")  # where the operator runs: to Helm, the release's namespace
ITEM = Value("<item>")  # inside an Each


@dataclass(frozen=True)
class When:
    """`items`, if the setting is not empty; or, with `empty`, if it is."""

    setting: str
    items: list[Any]
    empty: bool = False


@dataclass(frozen=True)
class Each:
    """`items`, once for each entry of a setting that is a list."""

    setting: str
    items: list[Any]


def optional(setting: str) -> When:
    return When(setting, [Value(setting)])


def fill(templates: list[Any], namespace: str, values: dict[str, Any]) -> list[Any]:
    return list(_filled(templates, {**values, NAMESPACE.name: namespace}))


def _filled(nodes: list[Any], values: dict[str, Any]) -> Iterator[Any]:
    for node in nodes:
        if isinstance(node, Value):
            yield str(values[node.name]) if node.as_text else values[node.name]
        elif isinstance(node, When):
            if bool(values[node.setting]) != node.empty:
                yield from _filled(node.items, values)
        elif isinstance(node, Each):
            for item in values[node.setting]:
                yield from _filled(node.items, {**values, ITEM.name: item})
        elif isinstance(node, dict):
            yield {key: made for key, value in node.items() for made in _filled([value], values)}
        elif isinstance(node, list):
            yield list(_filled(node, values))
        else:
            yield node


def for_helm(templates: list[Any]) -> str:
    """Returns a file for a chart's `templates` directory, with a document for each object."""
    lines = [line for template in templates for line in _entry("---", template)]
    return "\n".join(lines) + "\n"


def _entry(lead: str, node: Any) -> list[str]:
    """The lines of one document, list item or mapping entry, which `lead` begins."""
    if isinstance(node, When | Each):
        verb = "range" if isinstance(node, Each) else "if not" if node.empty else "if"
        inside = [line for item in node.items for line in _entry(lead, item)]
        return [f"{{{{- {verb} $.Values.{node.setting} }}}}", *inside, "{{- end }}"]
    if isinstance(node, dict) and node:
        lines = [line for key, value in node.items() for line in _entry(f"{key}:", value)]
    elif isinstance(node, list) and node:
        lines = [line for item in node for line in _entry("-", item)]
    else:
        return [f"{lead} {_scalar(node)}"]
    if lead == "---":
        return [lead, *lines]
    if lead == "-" and not lines[0].startswith("{{"):
        return [f"- {lines[0]}", *(f"  {line}" for line in lines[1:])]
    return [lead, *(f"  {line}" for line in lines)]


def _scalar(node: Any) -> str:
    if not isinstance(node, Value):
        text = to_yaml([node]).removeprefix("- ").rstrip("\n")
        # A text that has been folded would need the indentation of its place.
        return json.dumps(node) if "\n" in text else text
    source = {NAMESPACE: "$.Release.Namespace", ITEM: "."}.get(node, f"$.Values.{node.name}")
    if node.missing:
        source = f"required {json.dumps(node.missing)} {source}"
    # JSON is YAML, and leaves no doubt whether a namespace named 123 is a number.
    return f"{{{{ {source}{' | toJson' * node.as_text} | toJson }}}}"
