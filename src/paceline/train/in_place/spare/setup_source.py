"""Lists the statements of the script's set-up, with what each statement uses and may change."""

from __future__ import annotations

import ast
import functools
import os
from typing import Any, NamedTuple

from ...resume.loop_source import _parse, called_name, last_name

STATE_CALL = "the call of State"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_HARMLESS = ("download", "seed")  # files stay, and the global generators are handed over


class Statement(NamedTuple):
    place: str
    changes: set[str]
    uses: set[str]  # with the names in the conditions around the statement


@functools.lru_cache(maxsize=1)
def statements(calls: tuple[tuple[str, int], ...], files: tuple[str, ...]) -> list[Statement]:
    """Returns what may have run before `calls`, the lines at which the script's frames are.

    A call is taken to run every function of that name in `files`.
    """
    trees = {file: _parse(file) for file in (*files, *(file for file, _ in calls))}
    definitions: dict[str, list[tuple[str, Any]]] = {}
    for file, tree in trees.items():
        for node in (each for top in tree for each in ast.walk(top)):
            if isinstance(node, _FUNCTIONS):
                definitions.setdefault(node.name, []).append((file, node))
            elif isinstance(node, ast.ClassDef):
                first = [e for e in node.body if getattr(e, "name", "").endswith("init__")]
                definitions.setdefault(node.name, []).extend((file, each) for each in first)
    found: list[Statement] = []
    pending: list[tuple[str, list[Any], set[str]]] = [(f, t, set()) for f, t in trees.items()]
    seen = set()

    def visit(file: str, block: list[Any], conditions: set[str]) -> None:
        for node in block:
            lines = range(node.lineno, node.end_lineno + 1)
            is_running = any(name == file and line in lines for name, line in calls)
            if isinstance(node, _FUNCTIONS):
                if is_running:
                    visit(file, node.body, set())
                continue
            inner = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
            inner += [e.body for e in getattr(node, "handlers", getattr(node, "cases", []))]
            heads = [
                each
                for each in ast.iter_child_nodes(node)
                if isinstance(each, (ast.expr, ast.withitem))
            ]
            parts = [part for head in heads for part in ast.walk(head)]
            uses = conditions | set(map(last_name, parts))
            if not isinstance(node, ast.Expr):  # `environ.setdefault("RANK", "0")` uses no rank
                uses |= {str(part.value) for part in parts if isinstance(part, ast.Constant)}
            place = f"{os.path.basename(file)}:{node.lineno}"
            if not any(inner) and file == calls[-1][0] and calls[-1][1] in lines:
                # Its other operands have been computed already, and no variable holds them.
                found.append(Statement(place, {STATE_CALL}, uses - conditions))
            elif not is_running and (changes := _changes(node)):
                found.append(Statement(place, changes, uses))
            for name in map(called_name, parts):
                for where, function in definitions.get(name, ()):
                    if (key := (function, place if conditions else "")) not in seen:
                        seen.add(key)
                        pending.append((where, function.body, conditions))
            for each in inner:
                visit(file, each, uses)
            if is_running and not isinstance(node, ast.ClassDef):
                return
            if any(isinstance(e, (ast.Return, ast.Continue)) for each in inner for e in each):
                conditions = uses

    while pending:
        visit(*pending.pop())
    return found


def _changes(node: Any) -> set[str]:
    """Returns the names that a statement assigns, or whose method it calls for an effect."""
    names = set()
    if isinstance(node, ast.Expr) and isinstance(part := node.value, ast.Call):
        words = [called_name(part), *(each.arg or "" for each in part.keywords)]
        if any(word in each for word in _HARMLESS for each in words):
            return set()
        link: Any = getattr(part.func, "value", part.func)
        while isinstance(link, ast.expr):
            names.add(last_name(link))
            link = getattr(link, "func", None) or getattr(link, "value", None)
    targets = [*getattr(node, "targets", []), getattr(node, "target", None)]
    targets += [each.optional_vars for each in getattr(node, "items", [])]
    for target in targets:  # the list grows by the parts of a target
        if isinstance(target, (ast.Subscript, ast.Starred)):
            targets.append(target.value)
        targets += getattr(target, "elts", [])
        names.add(last_name(target))
    return names - {"", "self"}
