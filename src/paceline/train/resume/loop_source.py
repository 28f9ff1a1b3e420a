"""Reads the source and the bytecode of the script's training loop.

A commit only looks up its own where in the source. Expressions of the script are evaluated at the
first commit and during a save, and only if they call no function.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Collection, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_MAX_DEPTH = 16  # calls between the loop and this module
_UNSHARED_REFERENCES = 3  # a dict has more if the script keeps the result of `locals()`
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_UPDATING_METHODS = ("step", "update", "update_parameters", "append")


class _Effect(NamedTuple):
    """A statement that ends the loop or changes an object."""

    conditions: tuple[ast.expr | None, ...]  # None for a condition that cannot be evaluated early
    target: ast.expr | None  # the object that it changes, or None if it ends the loop
    keys: frozenset[object] = frozenset()  # the keys or attributes of `target` that it changes


class CommitSite:
    """The line of the script's loop that commits, and the statements that follow that line."""

    def __init__(self, frame: FrameType, objects: Collection[object]) -> None:
        self.code, self.line, self._objects = frame.f_code, frame.f_lineno, objects
        self.effects = self._effects_from(frame)
        self._keys: dict[int, set[object]] = {}
        for each in self.effects:
            if each.target:
                self._keys.setdefault(id(_evaluate(each.target, frame)), set()).update(each.keys)

    def has_pending_effect(self, *, is_exiting: bool) -> bool:
        """Returns whether a run that resumes at the top of the loop would miss a statement.

        With `is_exiting`, the state of the commit is being saved. Otherwise the present state is.
        """
        frame = next((each for each in _callers() if each.f_code is self.code), None)
        if is_exiting:
            return any(False not in _outcomes(each, frame) for each in self.effects)
        loop, _ = _rest_of_loop(self.code.co_filename, self.line)
        if frame is None or loop.lineno <= frame.f_lineno < self.line:
            return False
        if loop.lineno <= frame.f_lineno <= loop.end_lineno:
            effects = self._effects_from(frame)
        else:
            effects = [each for each in self.effects if not each.target]
        # An exit whose condition is unknown, such as a deadline, is taken at very few steps.
        return any(
            False not in _outcomes(each, frame) if each.target else all(_outcomes(each, frame))
            for each in effects
        )

    def keys_changed(self, target: object) -> set[object] | None:
        """Returns the keys that the later statements change, or None if they ignore `target`."""
        return self._keys.get(id(target))

    def _effects_from(self, frame: FrameType) -> list[_Effect]:
        loop, rest = _rest_of_loop(frame.f_code.co_filename, frame.f_lineno)
        test = getattr(loop, "test", None)
        flag = getattr(getattr(test, "operand", test), "id", "")  # as in `while not done`
        registered = set(map(id, self._objects))
        return [
            each
            for each in _effects(rest, (), set(), flag)
            if not each.target or id(_evaluate(each.target, frame)) in registered
        ]


def find_commit_site(
    known: dict[tuple[str, int], CommitSite], objects: Collection[object]
) -> CommitSite | None:
    """Returns the site of the innermost caller that is in a loop, and adds that site to `known`."""
    for frame in _callers():
        where = frame.f_code.co_filename, frame.f_lineno
        if where not in known and _rest_of_loop(*where)[0]:
            known[where] = CommitSite(frame, objects)
        if where in known:
            return known[where]
    return None


def is_in_loop(function: str, line: int) -> bool:
    """Returns whether a caller is inside the loop around this line of the function."""
    for frame in _callers():
        if frame.f_code.co_name == function:
            loop, _ = _rest_of_loop(frame.f_code.co_filename, line)
            if loop and loop.lineno <= frame.f_lineno <= loop.end_lineno:
                return True
    return False


def missed_last_step(rest: int, whole: int) -> str:
    """Returns the test for an optimizer step that finds the last of `whole` batches, not of `rest`.

    An example is `(i + 1) % k == 0 or i + 1 == n`, where `n` was stored before the loop.
    """
    for frame in _callers():
        for index, first, test in _step_tests(frame.f_code.co_filename, frame.f_lineno):
            at_whole, at_rest = ({index: first + count - 1} for count in (whole, rest))
            ends = [each for each in test.values if "%" not in ast.unparse(each)]
            finds_end = any(_holds(each, frame, at_whole) for each in ends)
            if finds_end and _holds(test, frame, at_rest) is False:
                return ast.unparse(test)
    return ""


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    for _ in range(_MAX_DEPTH):
        if frame is None:
            return
        if not str(frame.f_globals.get("__name__")).startswith("paceline.train."):
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=16)
def _parse(file: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has shown them when it loaded the file
            return ast.parse("".join(linecache.getlines(file))).body
    except (SyntaxError, ValueError, RecursionError):
        return []


def _enclosing(block: list[Any], line: int) -> Iterator[tuple[Any, list[Any]]]:
    """Yields the statements that hold the line, outermost first, with the rest of each block."""
    for at, node in enumerate(block):
        if node.lineno <= line <= node.end_lineno:
            yield node, block[at + 1 :]
            for name in ("body", "orelse", "finalbody"):
                yield from _enclosing(getattr(node, name, []), line)
            return


@functools.lru_cache(maxsize=256)
def _rest_of_loop(file: str, line: int | None) -> tuple[Any, list[ast.stmt]]:
    """Returns the innermost loop around the line, or None, and the statements after the line."""
    later: list[ast.stmt] = []
    for node, rest in reversed(list(_enclosing(_parse(file), line or 0))):
        if isinstance(node, _SCOPES):
            break
        if isinstance(node, (ast.For, ast.While)):
            return node, later
        later += rest
    return None, []


def _effects(
    block: list[ast.stmt], path: tuple[ast.expr | None, ...], changed: set[str], flag: str
) -> Iterator[_Effect]:
    """Yields the effects of a block. `changed` collects the names that the block assigns."""
    for node in block:
        if isinstance(node, ast.If):
            changed |= _names_changed_by(node.test)
            is_known = _only_reads(node.test) and not changed & _names(node.test)
            opposite = ast.UnaryOp(ast.Not(), node.test)
            for test, branch in ((node.test, node.body), (opposite, node.orelse)):
                yield from _effects(branch, (*path, test if is_known else None), changed, flag)
        elif isinstance(node, (ast.With, ast.Try)):
            yield from _effects(node.body, path, changed, flag)
        else:
            if isinstance(node, (ast.Break, ast.Return)):
                yield _Effect(path, None)
            elif isinstance(node, ast.Assign) and flag in _names(node.targets[0]):
                yield _Effect(path if isinstance(node.value, ast.Constant) else (*path, None), None)
            yield from (_Effect(path, *each) for each in _objects_updated_by(node))
            changed |= _names_changed_by(node)


def _objects_updated_by(node: ast.AST) -> Iterator[tuple[ast.expr, frozenset[object]]]:
    for each in ast.walk(node):
        part = (
            each.func if isinstance(each, ast.Call) and _method(each) in _UPDATING_METHODS else each
        )
        is_update = part is not each or isinstance(getattr(each, "ctx", None), ast.Store)
        keywords = [keyword.arg for keyword in getattr(each, "keywords", ())]
        while is_update and isinstance(part, (ast.Attribute, ast.Subscript)):
            key = part.attr if isinstance(part, ast.Attribute) else getattr(part.slice, "value", "")
            is_call = part is getattr(each, "func", None)
            part = part.value
            if isinstance(part, (ast.Name, ast.Attribute)) and _only_reads(part):
                yield part, frozenset(keywords if is_call else [key])


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _method(node: ast.AST) -> str:
    return getattr(node.func, "attr", "") if isinstance(node, ast.Call) else ""


def _names_changed_by(node: ast.AST) -> set[str]:
    found: set[str] = set()
    for each in ast.walk(node):
        if isinstance(getattr(each, "ctx", None), ast.Store):
            found |= _names(each)
        elif isinstance(each, ast.Call) and _method(each) not in ("item", "save"):
            found |= _names(each.func)
    return found


def _only_reads(test: ast.expr) -> bool:
    return not any(
        isinstance(each, (ast.Call, ast.NamedExpr, ast.Yield, ast.Await))
        and _method(each) != "item"
        for each in ast.walk(test)
    )


def _locals(frame: FrameType) -> dict[str, Any]:
    """Copies the variables. Before Python 3.13 the frame has a copy too, which keeps tensors."""
    shared = frame.f_locals
    found, is_copy = dict(shared), frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and type(shared) is dict and sys.getrefcount(shared) <= _UNSHARED_REFERENCES:
        shared.clear()
    return found


def _evaluate(node: ast.expr, frame: FrameType, values: dict[str, int] | None = None) -> object:
    try:
        code = compile(ast.fix_missing_locations(ast.Expression(node)), "<loop>", "eval")
        return eval(code, frame.f_globals, {**_locals(frame), **(values or {})})
    except Exception:  # a variable may have no value yet, and a tensor no truth value
        return None


def _holds(test: ast.expr, frame: FrameType, values: dict[str, int] | None = None) -> bool | None:
    is_false = _evaluate(ast.UnaryOp(ast.Not(), test), frame, values)
    return None if is_false is None else not is_false


def _outcomes(effect: _Effect, frame: FrameType | None) -> Iterator[bool | None]:
    """Yields the value of each condition, or None if that value is unknown."""
    return (_holds(each, frame) if each and frame else None for each in effect.conditions)


def _step_tests(file: str, line: int | None) -> Iterator[tuple[str, int, ast.BoolOp]]:
    """For a loop over `enumerate`, yields its index and start with each test for a step."""
    around = list(_enclosing(_parse(file), line or 0))
    if not around or not isinstance(loop := around[-1][0], ast.For):
        return
    calls = [each for each in ast.walk(loop.iter) if isinstance(each, ast.Call)]
    counting = [each for each in calls if getattr(each.func, "id", "") == "enumerate"]
    if not counting or not isinstance(loop.target, ast.Tuple):
        return
    starts = [*counting[0].args[1:], *(each.value for each in counting[0].keywords)]
    first = getattr(starts[0], "value", None) if starts else 0
    index, inside = getattr(loop.target.elts[0], "id", ""), list(ast.walk(loop))
    stored = [e.id for e in inside if isinstance(e, ast.Name) and isinstance(e.ctx, ast.Store)]
    if not isinstance(first, int) or stored.count(index) != 1:  # the script may correct its index
        return
    assigned = {ast.unparse(e.targets[0]): e.value for e in inside if isinstance(e, ast.Assign)}
    for node in inside:
        if isinstance(node, ast.If) and "step" in map(_method, ast.walk(node)):
            test = assigned.get(ast.unparse(node.test), node.test)
            is_known = _only_reads(test) and _names(test) & set(stored) == {index}
            if is_known and isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
                yield index, first, test


def _script_frame(frame: FrameType | None) -> FrameType | None:
    """Skips the frames of generators that wrap the loop, such as a progress bar."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def is_leaving_loop(frame: FrameType | None) -> bool:
    """Returns whether `break` or `return`, and not an exception, drops the loop's iterator."""
    if (frame := _script_frame(frame)) is None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def looks_for_last_batch(frame: FrameType | None) -> bool:
    """Returns whether the caller of `len` uses it as in `i + 1 == len(loader)`."""
    while frame and frame.f_code.co_name == "__len__":
        frame = frame.f_back
    return frame is not None and _is_compared(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=64)
def _is_compared(code: CodeType, call: int) -> bool:
    later = [each for each in dis.get_instructions(code) if each.offset > call]
    if dis.opname[code.co_code[call]] == "PRECALL":  # Python 3.11 makes some calls there
        del later[0]
    use = next(each for each in later if not each.opname.startswith(("LOAD", "EXTENDED")))
    if use.opname == "BINARY_MODULO" or use.argrepr == "%":
        return "enumerate" in code.co_names
    return use.opname in ("COMPARE_OP", "BINARY_SUBTRACT") or use.argrepr == "-"


def uses_last_batch(frame: FrameType | None) -> bool:
    """Returns whether code after the loop over batches may read a variable of that loop."""
    if (frame := _script_frame(frame)) is None:
        return True
    code = list(dis.get_instructions(frame.f_code))
    loops = [range(each.offset, each.argval) for each in code if each.opname == "FOR_ITER"]
    around = [loop for loop in loops if frame.f_lasti in loop]
    inner = [loop for loop in loops if around and loop.start in around[-1][1:]]

    def names(verb: str, where: range) -> set[object]:
        found = [
            each.argval
            for each in code
            if each.offset in where and verb in each.opname and "CONST" not in each.opname
        ]
        return {name for each in found for name in (each if type(each) is tuple else [each])}

    return not inner or any(
        names("STORE", loop) & names("LOAD", range(loop.stop, around[-1].stop)) for loop in inner
    )
