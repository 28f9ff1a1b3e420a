"""Parses label selectors in kubectl's syntax."""

import re
from collections.abc import Callable

from paceline.errors import InputError
from paceline.json_types import Json

Selects = Callable[[Json], bool]
_TERM = re.compile(
    r"(?P<absent>!\s*)?(?P<present>[\w./-]+)"
    r"|(?P<key>[\w./-]+)(?:\s*(?P<sign>==?|!=)\s*(?P<value>[\w.-]*)"
    r"|\s+(?P<word>in|notin)\s*\((?P<values>[\w.,\s-]*)\))"
)


def parse_selector(text: str) -> Selects:
    """Returns a test for objects. A blank selector is refused, as it may be an unset variable."""
    terms = []
    for term in map(str.strip, re.split(r",(?![^(]*\))", text) if text else ()):
        if not term and text.strip(", \t"):
            continue
        if not (found := _TERM.fullmatch(term)):
            forms = "a=b, a!=b, a, !a, a in (b,c) and a notin (b,c)"
            raise InputError(f"the label selector {term!r} is not one of {forms}")
        terms.append(found)
    return lambda obj: all(_holds(term, obj["metadata"].get("labels", {})) for term in terms)


def _holds(term: re.Match[str], labels: dict[str, str]) -> bool:
    if term["present"]:
        return (term["present"] in labels) != bool(term["absent"])
    values = [term["value"]] if term["sign"] else map(str.strip, term["values"].split(","))
    return (labels.get(term["key"]) in values) != (term["sign"] == "!=" or term["word"] == "notin")
