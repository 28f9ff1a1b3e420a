"""Describes the script's loops around one line that fetches a batch."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from torch import distributed

from ...resume import loop_source
from ...resume.loop_source import called_name, last_name
from .statements import Listing, Namespaces, Place, Statement, arguments, assignments

RANK = re.compile(r"(?i)_?(get_)?((global|world|ddp|dist|my)_)?rank|process_index|SLURM_PROCID")
LOCAL_RANK = re.compile(r"(?i)_?(get_)?(ddp_)?local_(rank|process_index)|gpu(_id)?")
MAIN = re.compile(r"_?is_(main|master|chief|primary)(_process)?|(main|master)_process")
_SIZE = re.compile(r"(?i)_?(get_)?(ddp_)?world_?size|(?-i:world)|num_replicas|SLURM_NTASKS")
_SIZE_CALL = re.compile(r"[\w.]*get_world_size\(\)|int\([\w.]+[\[(]'WORLD_SIZE'(, '?1'?)?[\])]\)")
_FOR_PRESENCE = re.compile(r" (None|-1|>= 0|< 0|in (os\.)?environ)$")
_PASSING = ("int", "bool", "float", "min", "max", "round", "ceil", "get", "getenv")


class Site:
    """The statements around a fetch, divided by the loops that are running.

    The step's loop is the innermost loop that commits. The loops around it are training loops too,
    unless they create the State, as a loop over trials or folds does.
    """

    def __init__(self, frames: Sequence[FrameType], namespaces: Namespaces, package: str) -> None:
        listing = Listing(frames, namespaces, package)
        self.statements, self.scopes = listing.statements, listing.scopes
        self.running, self.modules = listing.running, listing.modules
        self.fetch = self.running[-1]
        self.headers = {
            each.node: each for each in self.statements if each.node in self.fetch.context.loops
        }
        committing = [
            loop
            for loop in self._loops_with("commit")
            if not self.headers[loop].context.scope.code.co_flags & inspect.CO_GENERATOR
        ]
        self.loop: Any = committing[-1] if committing else None
        trials = [each for each in self._loops_with("State") if each is not self.loop]
        self.loops = self.fetch.context.loops[len(trials) :]
        at = self.statements.index(self.fetch)
        ordered = self.statements[at:] + self.statements[:at]
        # Both begin at the fetch, and go once around the loop.
        self.training = [e for e in ordered if self.loops and self.loops[0] in e.context.loops]
        self.step = [each for each in self.training if self.loop in each.context.loops]
        self.definitions: dict[str, list[ast.expr]] = {}
        self._read_definitions({each.context.scope.code.co_filename for each in self.statements})
        words = {word for each in self.statements for word in each.words} | self._defining_words()
        ranks = {e for e in words if any(p.fullmatch(e) for p in (RANK, LOCAL_RANK, MAIN))}
        self.rank_words = self.derived_from(ranks)
        self.size_words = self.derived_from(filter(_SIZE.fullmatch, words))

    def depends_on_rank(self, statement: Statement) -> bool:
        """Returns whether the statement runs only on some ranks."""
        return any(
            each.source.words & self.rank_words - _tested_for_presence(each.test)
            for each in statement.context.conditions
        )

    def derived_from(self, words: Iterable[str]) -> set[str]:
        """Returns the words, and the names of the numbers and flags that are computed from them."""
        found, size = set(words), -1
        while size != (size := len(found)):
            found |= {name for name, used in self._sources.items() if used & found}
        return found

    def holds_world_size(self, place: Place, namespaces: Namespaces) -> bool:
        """A name such as `size` may also mean something else, so its value must fit too."""
        name, value = str(place.keys[-1]), place.get(namespaces)
        if type(value) is not int or not self._is_world_size(ast.Name(name)):
            return False
        is_variable = len(place.keys) == 1 and distributed.is_initialized()
        return bool(
            _SIZE.fullmatch(name) or (is_variable and value == distributed.get_world_size())
        )

    def _is_world_size(self, node: Any, depth: int = 4) -> bool:
        """Returns whether an expression is the world size itself, or 1 without a process group."""
        if isinstance(node, ast.IfExp):
            branches = [each for each in (node.body, node.orelse) if ast.unparse(each) != "1"]
            return bool(branches) and all(self._is_world_size(each, depth) for each in branches)
        if isinstance(node, ast.Call):
            return bool(_SIZE_CALL.fullmatch(ast.unparse(node)))
        name = last_name(node)
        given = [each for each in self.definitions.get(name, ()) if last_name(each) != name]
        given = [each for each in given if ast.unparse(each) != "1"]
        return bool(given and depth) and all(self._is_world_size(each, depth - 1) for each in given)

    def _loops_with(self, name: str) -> list[Any]:
        around = {loop for e in self.statements if e.has_call(name) for loop in e.context.loops}
        return [each for each in self.fetch.context.loops if each in around]

    def _defining_words(self) -> set[str]:
        return set(self._sources).union(*self._sources.values())

    def _read_definitions(self, files: set[str]) -> None:
        nodes = [e for file in files for top in loop_source._parse(file) for e in ast.walk(top)]
        functions = {each.name: each for each in nodes if isinstance(each, ast.FunctionDef)}
        for kind in (each for each in nodes if isinstance(each, ast.ClassDef)):
            methods = (each for each in kind.body if isinstance(each, ast.FunctionDef))
            functions.update((kind.name, each) for each in methods if each.name == "__init__")
        pairs = [(last_name(target), value) for e in nodes for target, value in assignments(e)]
        for node in nodes:  # as in `rank, size = set_up()`
            function = functions.get(called_name(node.value)) if type(node) is ast.Assign else None
            for each in ast.walk(function) if function else ():
                if isinstance(each, ast.Return) and isinstance(each.value, ast.Tuple):
                    targets = getattr(node.targets[0], "elts", ())  # type: ignore[attr-defined]
                    pairs += zip(map(last_name, targets), each.value.elts)
        optional = {name for name, value in pairs if getattr(value, "value", 0) is None}
        for node in nodes:
            if function := functions.get(called_name(node)):
                has_self = [each.arg for each in function.args.args[:1]] == ["self"]
                pairs += arguments(function, node, has_self)  # type: ignore[arg-type]
            elif isinstance(node, ast.FunctionDef):
                returns = (each.value for each in ast.walk(node) if isinstance(each, ast.Return))
                pairs += [(node.name, each) for each in returns if each]
            elif isinstance(node, ast.If):  # as in `if rank == 0: writer = Writer()`
                names = {last_name(target) for e in node.body for target, _ in assignments(e)}
                value = ast.IfExp(node.test, ast.Constant(True), ast.Constant(None))
                pairs += [(name, value) for name in names & optional]
        self._sources: dict[str, set[str]] = {}
        for name, each in pairs:
            if name:
                self.definitions.setdefault(name, []).append(each)
                used = set(operands(each)) - _tested_for_presence(each)
                self._sources.setdefault(name, set()).update(used)


def _tested_for_presence(test: ast.expr | None) -> set[str]:
    """Returns the rank of `local_rank != -1` or `"RANK" in environ`. All ranks answer alike."""
    found, other, pending = set[str](), set[str](), [test]
    for each in pending:  # the list grows by the operands
        if isinstance(each, ast.Compare):
            is_sum = isinstance(each.left, ast.BinOp)
            is_for_presence = _FOR_PRESENCE.search(ast.unparse(each)) and not is_sum
            (found if is_for_presence else other).update(operands(each))
        elif isinstance(each, (ast.BoolOp, ast.UnaryOp, ast.IfExp)):
            pending += [e for e in ast.iter_child_nodes(each) if isinstance(e, ast.expr)]
        else:
            other.update(operands(each))
    return {e for e in found - other if any(p.fullmatch(e) for p in (RANK, LOCAL_RANK, _SIZE))}


def operands(node: Any) -> Iterator[str]:
    """Yields the names that arithmetic or a comparison uses, without the arguments of calls."""
    if isinstance(node, ast.Constant):
        yield from [node.value] if isinstance(node.value, str) and node.value.isupper() else []
    elif isinstance(node, ast.Call):
        yield called_name(node)
        for each in node.args if called_name(node) in _PASSING else ():
            yield from operands(each)
    elif name := last_name(node):
        yield name
    elif isinstance(node, ast.Subscript):
        yield from operands(node.slice if isinstance(node.slice, ast.Constant) else None)
        yield last_name(node.value)
    elif isinstance(node, (ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp)):
        for child in ast.iter_child_nodes(node):
            yield from operands(child)


def inputs(statement: Statement) -> set[Place]:
    return statement.reads.union(*(each.source.reads for each in statement.context.conditions))


def sources(statements: list[Statement], places: set[Place]) -> set[Statement]:
    """Returns the statements on which the values of the places may depend."""
    found: set[Statement] = set()
    while places:
        owners = {prefix for each in places for prefix in each.prefixes()}
        new = [
            each
            for each in statements
            if each not in found
            and any(e in owners or not places.isdisjoint(e.prefixes()) for e in each.stores)
        ]
        found.update(new)
        places = {place for each in new for place in inputs(each)}
    return found
