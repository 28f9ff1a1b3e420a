"""Finds the statements after a commit that a resumed run must not skip.

Such a statement leaves the loop, uses a registered object, draws random numbers or changes a saved
variable, also through the script's own functions. A false report costs only a repeated step.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from ..objects.registry import Registry
from . import loop_source, loop_variables
from .loop_source import called_name, last_name, names_in

_READS = re.compile(r"get|get_(last_)?lr|get_scale|item|keys|len|zero_grad")
_DRAWS = re.compile(
    r"rand(n|int|perm|om|range)?(_like)?|choices?|shuffle|permutation|sample|multinomial|bernoulli"
    r"|normal|uniform"
)
_EXITS, _LEAVING = {"exit", "SystemExit"}, {ast.Break, ast.Return, ast.Yield}
_WRAPPERS = (types.MethodType, types.CellType, functools.partial, staticmethod, property)
_RUNNERS = {"paceline", "torch", "tqdm", "runpy", "lightning", "pytorch_lightning"}
_MAX_ITEMS = 100  # the items of a larger collection are all of one kind


class _Uses(NamedTuple):
    """What a statement may use, itself or in the script's functions that it calls."""

    objects: set[int]  # the ids of the values
    names: set[str]  # of what it calls or assigns, and its keys

    @property
    def draws(self) -> bool:
        return any(map(_DRAWS.fullmatch, self.names))


class _Effect(NamedTuple):
    code: types.CodeType
    conditions: tuple[ast.expr, ...]  # only those that can be evaluated before the statement runs
    is_exit: bool
    uses: _Uses


class CommitSite:
    """The line of the script's loop that commits, and the statements that follow that line."""

    def __init__(self, frame: types.FrameType, registry: Registry) -> None:
        self.code, self.line = frame.f_code, frame.f_lineno
        self._loop, _ = loop_source.rest_of_loop(self.code.co_filename, self.line)
        test = getattr(self._loop, "test", None)
        self._flag = last_name(getattr(test, "operand", test))  # as in `while not done`
        # The weights reveal a wrapper such as DDP, a layer and an optimizer's `param_groups`.
        self._registered = set(map(id, [*registry.objects.values(), *registry.parameters()]))
        self._known: dict[object, list[_Effect]] = {}
        found = (loop_variables.carried(f.f_code.co_filename, f.f_lineno) for f in script_frames())
        self.carried = {name for each in found for name in each.scores | each.sums}
        self.effects = self._remaining_effects()
        self.draws_ahead = any(_uses(each, frame).draws for each in self._carried_assignments())

    def has_pending_effect(self, *, is_exiting: bool, is_step_over: bool) -> bool:
        """Returns whether a run that resumes at the top of the loop would miss a statement.

        With `is_exiting`, the state of the commit is being saved. Otherwise the present state is.
        """
        frames = {each.f_code: each for each in loop_source.callers()}
        line = frames[self.code].f_lineno if self.code in frames else 0
        if is_exiting:
            effects = self.effects
        elif self._loop.lineno <= line <= self._loop.end_lineno and not is_step_over:
            effects = self._remaining_effects() if line >= self.line else []
        else:
            effects = [each for each in self.effects if each.is_exit]
        return any(
            each.code not in frames
            or False not in (loop_source.holds(test, frames[each.code]) for test in each.conditions)
            for each in effects
        )

    def may_change(self, value: object, keys: Collection[object]) -> bool:
        """Returns whether the later statements may change these keys of a registered object."""
        uses = [each.uses for each in self.effects if id(value) in each.uses.objects]
        return any(type(value) is not dict or each.names.issuperset(keys) for each in uses)

    def _remaining_effects(self) -> list[_Effect]:
        """Returns the effects between the running line and the end of the loop's body."""
        frames = list(loop_source.callers())
        if (where := tuple((each.f_code, each.f_lineno) for each in frames)) not in self._known:
            self._known[where], changed = [], set[str]()
            for frame in frames:
                _, rest = loop_source.rest_of_loop(frame.f_code.co_filename, frame.f_lineno)
                self._known[where] += self._effects(rest, frame, (), changed)
                if frame.f_code is self.code:
                    break
        return self._known[where]

    def _effects(
        self, block: list[Any], frame: Any, conditions: tuple[ast.expr, ...], changed: set[str]
    ) -> Iterator[_Effect]:
        """Yields the effects of a block. `changed` collects the names that the block assigns."""
        for node in block:
            if isinstance(node, ast.With):
                yield from self._effects(node.body, frame, conditions, changed)
                continue
            first = node.test if isinstance(node, ast.If) else node
            uses = _uses(first, frame)
            leaves = frame.f_code is self.code and _LEAVING & set(map(type, ast.walk(first)))
            is_exit = leaves or isinstance(node, ast.Raise) or {self._flag, *_EXITS} & uses.names
            if (
                is_exit
                or uses.draws
                or uses.objects & self._registered
                or uses.names & self.carried
            ):
                yield _Effect(frame.f_code, conditions, bool(is_exit), uses)
            changed |= _names_changed_by(first) | uses.names
            if isinstance(node, ast.If):
                is_known = loop_source.only_reads(first) and not changed & names_in(first)
                opposite = ast.UnaryOp(ast.Not(), first)
                for test, branch in ((first, node.body), (opposite, node.orelse)):
                    inner = (*conditions, test) if is_known else conditions
                    yield from self._effects(branch, frame, inner, changed)

    def _carried_assignments(self) -> Iterator[ast.Assign]:
        """Yields the assignments before the commit whose values the next step reads."""
        nodes = list(ast.walk(self._loop))
        # The first use of each name. A statement reads its names before it assigns them.
        names = [each for each in nodes if isinstance(each, ast.Name)]
        names.sort(key=lambda each: (each.lineno, isinstance(each.ctx, ast.Store)), reverse=True)
        is_read_first = {each.id: isinstance(each.ctx, ast.Load) for each in names}
        for node in nodes:
            if isinstance(node, ast.Assign) and node.lineno < self.line:
                targets = getattr(node.targets[0], "elts", node.targets)
                if any(is_read_first.get(getattr(each, "id", "")) for each in targets):
                    yield node


class CommitSites:
    """Finds the loop that a commit belongs to. Create it where the State is created."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._created = {each.f_code: each.f_lineno for each in loop_source.callers()}
        self._known: dict[tuple[str, int], CommitSite] = {}

    def current(self) -> CommitSite | None:
        for frame in loop_source.callers():
            if (where := (frame.f_code.co_filename, frame.f_lineno)) in self._known:
                return self._known[where]
            if loop := loop_source.rest_of_loop(*where)[0]:
                # A loop around the State's creation runs trials or folds, and not steps.
                if loop.lineno <= self._created.get(frame.f_code, 0) <= loop.end_lineno:
                    break
                return self._known.setdefault(where, CommitSite(frame, self._registry))
        return None


def script_frames() -> Iterator[types.FrameType]:
    """Yields the callers, without those of libraries that only run the script's code."""
    for frame in loop_source.callers():
        if _package(frame.f_globals.get("__name__")) not in _RUNNERS:
            yield frame
        if frame.f_code.co_name == "<module>":
            return


def _is_assigned(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))


def _names_changed_by(node: ast.AST) -> set[str]:
    found: set[str] = set()
    for each in ast.walk(node):
        if _is_assigned(each):
            found |= names_in(each)
        elif isinstance(each, ast.Call) and called_name(each) not in ("item", "save"):
            found |= names_in(each.func)
    return found


def _uses(node: ast.AST, frame: types.FrameType) -> _Uses:
    """Follows the values that a statement uses. It runs no code, not even a property."""
    variables = {**frame.f_globals, **loop_source.local_variables(frame)}
    found = {id(each): each for each in _operands(node, variables)}
    names = {
        last_name(each) if _is_assigned(each) else called_name(each) for each in ast.walk(node)
    }
    names |= {str(each.value) for each in ast.walk(node) if isinstance(each, ast.Constant)}
    names |= {each.arg or "" for each in ast.walk(node) if isinstance(each, ast.keyword)}
    package, size = _package(frame.f_globals.get("__name__")), -1
    while size != (size := len(found) + len(names)):
        for value in list(found.values()):
            found.update({id(each): each for each in _parts(value, names, package)})
    return _Uses(set(found), names - {""})


def _operands(node: ast.AST, variables: dict[str, Any], is_changed: bool = False) -> Iterator[Any]:
    """Yields the values that a statement calls, passes on or changes, but does not only index."""
    if isinstance(node, ast.Name) and (_is_assigned(node) or node.id not in variables):
        return
    is_changed |= _is_assigned(node) or type(_lookup(node, variables)) is types.FunctionType
    if isinstance(node, (ast.Name, ast.Attribute)):
        yield _lookup(node, variables)
    for child in ast.iter_child_nodes(node):
        is_callee, is_base = child is getattr(node, "func", None), hasattr(node, "ctx")
        if is_callee and not _READS.fullmatch(called_name(node)):
            yield from _operands(child, variables, True)
        elif is_changed or not (is_callee or is_base) or not loop_source.only_reads(child):
            yield from _operands(child, variables, is_changed and is_base)


def _lookup(node: ast.AST, variables: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return _attribute(_lookup(node.value, variables), node.attr)
    return variables.get(getattr(node, "id", ""))


def _attribute(value: Any, name: str) -> Any:
    found = inspect.getattr_static(value, name, None)
    with contextlib.suppress(AttributeError, TypeError):  # an empty slot, or the slot of a class
        return found.__get__(value) if type(found) is types.MemberDescriptorType else found


def _parts(value: Any, names: set[str], package: str) -> list[Any]:
    """Returns the values that the script's code may reach from `value`, and adds to `names`."""
    if issubclass(kind := type(value), (*_WRAPPERS, list, tuple, dict)):
        return parts if len(parts := gc.get_referents(value)) <= _MAX_ITEMS else parts[:1]
    if kind is types.FunctionType and _is_script(value.__module__, package):
        names |= (own := _names_of(value.__code__))
        return [*map(value.__globals__.get, own), *(value.__closure__ or ()), value.__defaults__]
    module = value.__name__ if kind is types.ModuleType else kind.__module__
    found = list(torch.nn.Module.parameters(value)) if issubclass(kind, torch.nn.Module) else []
    if kind is types.SimpleNamespace or _is_script(module, package):
        owners = [value, *kind.__mro__[1:-1]]  # the script may call `super()`
        found += [_attribute(each, name) for each in owners for name in {*names, "__call__"}]
    return found


def _names_of(code: types.CodeType) -> set[str]:
    inner = [_names_of(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    keys = {each for each in code.co_consts if isinstance(each, str)}
    return keys.union(code.co_names, code.co_freevars, *inner)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_script(module: object, package: str) -> bool:
    """Returns whether a module is the user's own code. `package` is that of the loop."""
    if (name := _package(module)) in (package, "paceline"):
        return name == package
    file = getattr(sys.modules.get(name), "__file__", "-packages") or ""
    return "-packages" not in file and not file.startswith(sysconfig.get_path("stdlib"))
