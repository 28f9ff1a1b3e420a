"""Finds, in the source of the script's loop, the variables that a resumed run needs."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import loop_source
from .loop_source import called_name, last_name, names_in

BEST = re.compile(r"(^|_)(best|(min|max)(?![a-z]))")
# A time limit must not be reached again at once, so no time of an earlier round is restored.
CLOCK = re.compile(
    r"(^|_)(\w*times?|timer|monotonic|perf_counter|now|clock|elapsed|seconds|duration|eta)(_|$)"
)
_OF_CONSTANTS = {"float", "math", "np", "numpy", "torch", "inf", "Inf", "tensor", "zeros"}


class _Assignment(NamedTuple):
    name: str
    value: ast.expr
    line: int
    is_sum: bool


class Step(NamedTuple):
    """The variables of one function, as seen from the line that commits."""

    later: set[str]  # also the attributes and keys that the code after the line mentions
    sources: dict[str, set[str]]  # what each value of this step is computed from
    excluded: set[str]  # times, and sums over several steps


class Carried(NamedTuple):
    """The variables that the loops around a line carry from one step to the next."""

    scores: set[str]  # the best score so far, and what changes with it, such as a patience
    sums: set[str]  # they start anew in each epoch


@functools.lru_cache(maxsize=256)
def of_step(file: str, line: int) -> Step:
    scope, loops = loop_source.scope_and_loops(file, line)
    outer, inner = (loops[0], loops[-1]) if loops else (scope, scope)
    nodes = [each for each in ast.walk(outer) if getattr(each, "lineno", 0) >= line]
    later = [word for each in nodes for word in (last_name(each), getattr(each, "value", ""))]
    assigned = list(_assignments(inner))
    sources: dict[str, set[str]] = {}
    for each in assigned:
        if each.line <= line and (each.name in sources or not each.is_sum):
            sources.setdefault(each.name, set()).update(_words(each.value))
    sums = {each.name for each in assigned if each.is_sum and loops} - sources.keys()
    return Step({each for each in later if isinstance(each, str)}, sources, sums | _times(outer))


@functools.lru_cache(maxsize=256)
def carried(file: str, line: int) -> Carried:
    scope, loops = loop_source.scope_and_loops(file, line)
    times = _times(loops[0]) if loops else set()
    scores = {name for loop in loops for name in _scores(file, scope, loop)}
    sums = _of_epoch(of_step(file, line).excluded, *loops[-2:]) if loops[1:] else set()
    return Carried(scores - times, sums - times)


def _times(node: ast.AST) -> set[str]:
    found: set[str] = set()
    for each in _assignments(node):
        if any(CLOCK.search(word) or word in found for word in {each.name, *_words(each.value)}):
            found.add(each.name)
    return found


def _words(node: ast.AST) -> set[str]:
    return set(map(last_name, ast.walk(node))) - {""}


def _assignments(node: ast.AST) -> Iterator[_Assignment]:
    """Yields the assignments to plain variables in the order of the source, in one scope."""
    for each in ast.iter_child_nodes(node):
        if isinstance(each, loop_source.SCOPES):
            continue
        yield from _assignments(each)
        if isinstance(each, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)):
            yield from _of_statement(each)


def _of_statement(node: Any) -> Iterator[_Assignment]:
    for target in getattr(node, "targets", None) or [node.target]:
        parts = getattr(target, "elts", [target])
        values = getattr(node.value, "elts", []) if parts[1:] else []
        for part, value in zip(parts, values or [node.value] * len(parts)):
            if isinstance(part, ast.Name) and value:
                is_added = last_name(getattr(value, "left", None)) == part.id
                is_added &= isinstance(getattr(value, "op", None), ast.Add)
                is_sum = is_added or isinstance(node, ast.AugAssign)
                yield _Assignment(part.id, value, node.lineno, is_sum)


def _constants(outer: ast.AST, loop: Any) -> set[str]:
    """Returns the variables that enter the loop with a constant, so the script restores none."""
    before = [each for each in _assignments(outer) if each.line < loop.lineno]
    computed = {each.name for each in before if each.is_sum or _words(each.value) - _OF_CONSTANTS}
    return {each.name for each in before} - computed


def _scores(file: str, scope: ast.AST, loop: Any) -> set[str]:
    assigned = list(_assignments(loop))
    best = [each for each in assigned if BEST.search(each.name)]
    if any({"state_dict", "deepcopy"} & _words(each.value) for each in best):
        return set()  # the score belongs to a model that is lost with this process
    found = {each.name for each in best}
    found |= {
        each.name
        for each in assigned
        if called_name(each.value) in ("min", "max") and each.name in names_in(each.value)
    }
    for node in (each for each in ast.walk(loop) if isinstance(each, ast.If)):
        tested = names_in(node.test)
        direct = [e for s in node.body if isinstance(s, ast.Assign) for e in _of_statement(s)]
        is_ordered = any(isinstance(each, (ast.Lt, ast.Gt)) for each in ast.walk(node.test))
        if any(
            each.name in found
            or (is_ordered and each.name in tested and names_in(each.value) & tested - {each.name})
            for each in direct
        ):
            if "deepcopy" in _words(node):
                return set()
            found |= {each.name for each in _assignments(node)}
    module, _ = loop_source.scope_and_loops(file, 0)
    statements = [each for node in module.body for each in getattr(node, "body", ())]
    shared = {name for each in statements if isinstance(each, ast.Global) for name in each.names}
    shared = set(filter(BEST.search, shared))
    own = {each.name for each in _assignments(scope) if each.line < loop.lineno}
    return (found | shared) & (_constants(scope, loop) | (shared - own) & _constants(module, loop))


def _of_epoch(sums: set[str], epoch: Any, loop: Any) -> set[str]:
    """Returns the sums, unless the script relates them to a count that starts at 0 on a resume."""
    sums = sums & _constants(epoch, loop)
    restarting = names_in(getattr(loop, "target", ast.Pass()))
    for node in ast.walk(epoch):
        if isinstance(node, ast.Compare) and "len" in names_in(node):
            restarting |= sums & names_in(node)  # see `Sampler.__len__`
    divisions = [e for e in ast.walk(epoch) if isinstance(getattr(e, "op", None), ast.Div)]
    divisors = [vars(each).get("right") or vars(each)["value"] for each in divisions]
    counts = restarting - {name for e in ast.walk(epoch) for name in _indexed(e)}
    return set() if any(names_in(each) & counts for each in divisors) else sums - restarting


def _indexed(node: ast.AST) -> set[str]:
    """Returns the variable of `x.size(0)` or `len(x)`, which is a batch and not a count."""
    if isinstance(node, ast.Attribute):
        return {last_name(node.value)}
    return names_in(node) if called_name(node) == "len" else set()
