"""Lists the statements that the script can still run, through the script's own functions."""

from __future__ import annotations

import ast
import dataclasses
import functools
import gc
import inspect
import os
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from ...objects.registry import _unwrap
from ...resume import loop_source
from ...resume.after_commit import _attribute, _is_assigned, _is_script
from ...resume.loop_source import called_name, last_name

MISSING: Any = object()
CHANGES = re.compile(r"append(left)?|extend|insert|pop(left)?|clear|add|update|setdefault|[a-z]+_")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MAX_DEPTH, _MAX_CALLBACKS = 8, 16
Namespaces = dict[str, dict[str, Any]]


class Place(NamedTuple):
    """A variable, or an attribute or item below a variable. It is the same in every rank."""

    root: str  # a module, a running function, or "call N" for a function that the loop calls
    keys: tuple[Any, ...]

    def __str__(self) -> str:
        return ".".join(map(str, self.keys))

    @property
    def is_temporary(self) -> bool:
        return self.root.startswith("call ")

    def prefixes(self) -> list[Place]:
        return [Place(self.root, self.keys[: at + 1]) for at in range(len(self.keys))]

    def get(self, namespaces: Namespaces) -> Any:
        value = namespaces.get(self.root, MISSING)
        for key in self.keys:
            value = value.get(key, MISSING) if type(value) is dict else child(value, key)
        return value


def child(owner: Any, key: Any) -> Any:
    """Returns an item or attribute. It runs no code of the script, not even a property."""
    if owner is MISSING:
        return MISSING
    if isinstance(owner, dict) and key in owner:
        return owner[key]
    if type(key) is int:
        return owner[key] if type(owner) in (list, tuple) and key < len(owner) else MISSING
    own = vars(owner) if type(owner).__dictoffset__ else {}
    if key in own or key in (own := own.get("_modules", ())):
        return own[key]
    if type(owner) is types.CellType:
        return next(iter(gc.get_referents(owner)), MISSING)
    return MISSING if (found := _attribute(owner, key)) is None else found


class Scope:
    """Says which place each name of one call of a function refers to."""

    def __init__(self, root: str, code: types.CodeType, module: str) -> None:
        self.root, self.code, self.module = root, code, module
        self.aliases: dict[str, Place] = {}
        self.results: dict[ast.AST, Place] = {}  # of the calls of the script's functions

    def place(self, node: Any) -> Place | None:
        if isinstance(node, ast.Name):
            code = self.code
            is_own = node.id in code.co_varnames + code.co_cellvars + code.co_freevars
            return self.aliases.get(node.id) or Place(
                self.root if is_own else self.module, (node.id,)
            )
        key = getattr(node, "attr", None) or getattr(getattr(node, "slice", None), "value", None)
        if isinstance(key, str) and (owner := self.place(node.value)):
            return Place(owner.root, (*owner.keys, key))
        return self.results.get(node)

    def container(self, node: Any) -> Place | None:
        """Returns the place of `totals` for `totals[name].sum`."""
        while not (found := self.place(node)) and isinstance(node, (ast.Attribute, ast.Subscript)):
            node = node.value
        return found


class Condition(NamedTuple):
    test: ast.expr | None  # None for a branch such as `except`
    is_true: bool
    source: Statement


class Context(NamedTuple):
    scope: Scope
    conditions: tuple[Condition, ...] = ()
    loops: tuple[Any, ...] = ()
    callers: tuple[types.CodeType, ...] = ()

    def given(self, test: ast.expr | None, is_true: bool, source: Statement) -> Context:
        return self._replace(conditions=(*self.conditions, Condition(test, is_true, source)))


@dataclasses.dataclass(eq=False)
class Statement:
    """A simple statement, or the first line of a compound statement."""

    node: Any
    context: Context
    reads: set[Place] = dataclasses.field(default_factory=set)
    stores: dict[Place, ast.expr | None] = dataclasses.field(default_factory=dict)
    calls: list[ast.Call] = dataclasses.field(default_factory=list)  # those into libraries
    words: set[str] = dataclasses.field(default_factory=set)  # the names and keys that it reads

    @property
    def where(self) -> str:
        return f"{os.path.basename(self.context.scope.code.co_filename)}:{self.node.lineno}"

    @property
    def lines(self) -> range:
        """The statement's lines, without those of its blocks."""
        first, body = self.node.lineno, getattr(self.node, "body", None)
        return range(first, max(first + 1, body[0].lineno) if body else self.node.end_lineno + 1)

    def has_call(self, *names: str) -> bool:
        return any(called_name(each) in names for each in self.calls)


def root_of(code: types.CodeType) -> str:
    return f"{code.co_name}:{code.co_firstlineno}"


def function_of(code: types.CodeType) -> Any:
    """Returns the source of a function or module, or None."""
    if code.co_name == "<module>":
        return ast.Module(body, []) if (body := loop_source._parse(code.co_filename)) else None
    return _functions(code.co_filename).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=64)
def _functions(file: str) -> dict[tuple[str, int], Any]:
    nodes = ast.walk(ast.Module(loop_source._parse(file), []))
    found = (each for each in nodes if isinstance(each, _FUNCTIONS))
    return {(e.name, min(part.lineno for part in (e, *e.decorator_list))): e for e in found}


def assignments(node: Any) -> Iterator[tuple[Any, ast.expr]]:
    """Yields each target of an assignment whose value can be written as an expression."""
    if isinstance(node, ast.AugAssign):
        yield node.target, ast.BinOp(node.target, node.op, node.value)
    elif isinstance(node, (ast.Assign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Tuple):
                yield from zip(target.elts, _items(node.value))
            else:
                yield target, node.value


def _items(node: Any) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [ast.IfExp(node.test, *each) for each in zip(_items(node.body), _items(node.orelse))]
    return getattr(node, "elts", [])


def arguments(function: Any, call: ast.Call, skipped: int) -> Iterator[tuple[str, ast.expr]]:
    """Yields the parameters of a function with the expressions that a call gives them."""
    names = [each.arg for each in function.args.posonlyargs + function.args.args]
    yield from zip(names[skipped:], call.args)
    yield from ((each.arg, each.value) for each in call.keywords if each.arg)


class Listing:
    """The statements in the order of the source, with each call's statements before the call."""

    def __init__(self, frames: Sequence[types.FrameType], namespaces: Namespaces, package: str):
        """`frames` are the script's running frames, outermost first."""
        self.statements: list[Statement] = []
        self.scopes = [Scope(root_of(f.f_code), f.f_code, f.f_globals["__name__"]) for f in frames]
        self.running: list[Statement] = []  # the statement that each frame is in
        self.modules: Namespaces = {each.f_globals["__name__"]: each.f_globals for each in frames}
        self._lines = {scope: frame.f_lineno for scope, frame in zip(self.scopes, frames)}
        self._values, self._package, self._calls = {**namespaces, **self.modules}, package, 0
        for scope in self.scopes:
            self._alias_free_variables(scope)
        self._block(function_of(frames[0].f_code).body, Context(self.scopes[0]))
        self._values = {}  # the script's objects must not outlive their variables

    def _block(self, block: list[Any], context: Context) -> None:
        line = self._lines.get(context.scope, 0)
        for node in block:
            is_past = not context.loops and node.end_lineno < line
            if is_past or isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                continue
            if isinstance(node, (ast.For, ast.While)):
                self._loop(node, context)
                continue
            first = self._add(node, context)
            if isinstance(node, ast.If):
                context = self._branches(first, line)
                continue
            for name in ("body", "orelse", "finalbody"):
                self._block(getattr(node, name, []), context)
            for branch in getattr(node, "cases", None) or getattr(node, "handlers", ()):
                self._block(branch.body, context.given(None, True, first))

    def _branches(self, first: Statement, line: int) -> Context:
        """Lists both branches of an `if`, and returns the context of the statements after it."""
        node, context, after = first.node, first.context, first.context
        is_decided = not context.loops and node.body[0].lineno <= line <= node.end_lineno
        for is_true, block in ((True, node.body), (False, node.orelse)):
            if not is_decided:
                self._block(block, context.given(node.test, is_true, first))
                if block and isinstance(block[-1], (ast.Return, ast.Continue)):
                    after = context.given(node.test, not is_true, first)
            elif block and block[0].lineno <= line <= block[-1].end_lineno:
                self._block(block, context)
        return after

    def _loop(self, node: Any, context: Context) -> None:
        inner, scope = context._replace(loops=(*context.loops, node)), context.scope
        self._add(node, inner)
        owner = scope.place(getattr(node, "iter", None))
        items = owner.get(self._values) if owner else None
        is_running = node.lineno <= self._lines.get(scope, 0) <= node.end_lineno
        is_short = type(items) in (list, tuple) and 0 < len(items or ()) <= _MAX_CALLBACKS
        if owner and items and is_short and not is_running and self._is_own(type(items[0])):
            for at in range(len(items)):  # as in `for callback in callbacks`
                scope.aliases[last_name(node.target)] = Place(owner.root, (*owner.keys, at))
                self._block(node.body, inner)
            del scope.aliases[last_name(node.target)]
        else:
            self._block(node.body, inner)
        self._block(node.orelse, context)

    def _add(self, node: Any, context: Context) -> Statement:
        statement, scope = Statement(node, context), context.scope
        blocks = (ast.stmt, ast.ExceptHandler, getattr(ast, "match_case", ast.stmt))
        head = [each for each in ast.iter_child_nodes(node) if not isinstance(each, blocks)]
        last = max((getattr(e, "end_lineno", 0) or 0 for p in head for e in ast.walk(p)), default=0)
        at = self.scopes.index(scope) if scope in self._lines else -1
        if at == len(self.running) and node.lineno <= self._lines[scope] <= last:
            self.running.append(statement)
            for inner in self.scopes[at + 1 : at + 2]:
                self._block(function_of(inner.code).body, context._replace(scope=inner))
        for part in head:
            self._scan(part, statement)
        for target, value in assignments(node):
            if place := scope.place(target):
                statement.stores[place] = value
                statement.reads |= {place} if isinstance(node, ast.AugAssign) else set()
        if isinstance(node, ast.Return) and at < 0:
            statement.stores[Place(scope.root, ("return",))] = node.value
        self.statements.append(statement)
        return statement

    def _scan(self, node: Any, statement: Statement) -> None:
        scope, parts = statement.context.scope, list(ast.iter_child_nodes(node))
        if isinstance(node, ast.comprehension):
            parts.remove(node.target)
        elif isinstance(node, ast.Call):
            parts = self._call(node, statement)
        elif isinstance(node, (ast.IfExp, ast.BoolOp)) and not loop_source.only_reads(node):
            test, *branches = parts if isinstance(node, ast.IfExp) else node.values
            self._scan(test, statement)
            for branch in cast("list[ast.expr]", branches):
                is_else = branch is getattr(node, "orelse", None) or isinstance(parts[0], ast.Or)
                wrapped = ast.copy_location(ast.Expr(branch), branch)
                inner = self._add(
                    wrapped, statement.context.given(cast(ast.expr, test), not is_else, statement)
                )
                statement.reads |= inner.reads
                statement.words |= inner.words
            return
        elif place := scope.container(node):
            if _is_assigned(node):
                statement.stores[place] = None
            else:
                statement.reads.add(place)
                statement.words |= {last_name(node), str(place.keys[-1])}
            parts = [] if scope.place(node) else parts
        elif isinstance(node, ast.Constant) and str(node.value).isupper():
            statement.words.add(str(node.value))  # an environment variable
        for part in parts:
            self._scan(part, statement)

    def _call(self, call: ast.Call, statement: Statement) -> list[Any]:
        """Follows a call into the script's code. Returns the parts that are left to scan."""
        context, given = statement.context, [*call.args, *(each.value for each in call.keywords)]
        statement.words.add(called_name(call))
        function, owner = self._callee(call.func, context.scope)
        code = getattr(function, "__code__", None)
        if any(code is each.code for each in self.scopes) and statement in self.running:
            return given
        is_new = code not in context.callers and len(context.callers) < _MAX_DEPTH
        if not (code and is_new and (source := function_of(code))):
            statement.calls.append(call)
            base = getattr(call.func, "value", None)
            if CHANGES.fullmatch(called_name(call)) and (place := context.scope.container(base)):
                statement.stores[place] = None
            return [base or call.func, *given]
        self._calls += 1
        scope = Scope(f"call {self._calls}", code, function.__globals__["__name__"])
        self.modules[scope.module] = self._values[scope.module] = function.__globals__
        self._alias_free_variables(scope, function.__closure__ or ())
        stored = {getattr(each, "id", "") for each in ast.walk(source) if _is_assigned(each)}
        if owner and code.co_argcount:
            scope.aliases[code.co_varnames[0]] = owner
        for name, value in arguments(source, call, bool(owner)):
            given.remove(value)
            if (place := context.scope.place(value)) and name not in stored:
                scope.aliases[name] = place
            else:
                passing = self._add(ast.copy_location(ast.Expr(value), value), context)
                passing.stores[Place(scope.root, (name,))] = value
        self._block(source.body, context._replace(scope=scope, callers=(*context.callers, code)))
        context.scope.results[call] = Place(scope.root, ("return",))
        statement.reads.add(context.scope.results[call])
        return given

    def _callee(self, node: Any, scope: Scope) -> tuple[Any, Place | None]:
        """Returns the script's function that a call runs, and the place of its `self`."""
        if not (place := scope.place(node)):
            return None, None
        value, owner = place.get(self._values), Place(place.root, place.keys[:-1])
        holder = owner.get(self._values)
        is_method = _attribute(type(holder), str(place.keys[-1])) is value
        if isinstance(value, torch.nn.Module):
            while _unwrap(value) is not value:
                key = "module" if "module" in value._modules else "_orig_mod"
                value, place = child(value, key), Place(place.root, (*place.keys, key))
            value, owner, is_method = _attribute(type(value), "forward"), place, True
        elif isinstance(value, staticmethod):
            value, is_method = value.__func__, False
        elif self._is_own(type(value)):
            value, owner, is_method = _attribute(type(value), "__call__"), place, True
        if type(value) is not types.FunctionType or not self._is_own(
            value := inspect.unwrap(value)
        ):
            return None, None
        return value, owner if is_method else None

    def _alias_free_variables(self, scope: Scope, cells: Sequence[Any] = ()) -> None:
        names = scope.code.co_freevars
        if outer := [each for each in self.scopes if scope.code in each.code.co_consts]:
            scope.aliases.update({n: p for n in names if (p := outer[0].place(ast.Name(n)))})
        elif cells:
            root = root_of(scope.code)
            self.modules[root] = self._values[root] = dict(zip(names, cells))
            scope.aliases.update({name: Place(root, (name, "cell_contents")) for name in names})

    def _is_own(self, value: Any) -> bool:
        return _is_script(value.__module__, self._package) and value.__module__ != "builtins"
