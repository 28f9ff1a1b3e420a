"""Reads the source and the bytecode of the script's training loop."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, cast

_MAX_DEPTH = 12  # calls between the loop and this library
_UNSHARED_REFERENCES = 3  # a dict has more if the script keeps the result of `locals()`
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def is_in_loop(function: str, line: int) -> bool:
    """Returns whether a caller is inside the loop around this line of the function."""
    for frame in callers():
        if frame.f_code.co_name == function:
            loop, _ = rest_of_loop(frame.f_code.co_filename, line)
            if loop and loop.lineno <= frame.f_lineno <= loop.end_lineno:
                return True
    return False


def missed_last_step(rest: int, whole: int) -> str:
    """Returns the test for an optimizer step that finds the last of `whole` batches, not of `rest`.

    An example is `(i + 1) % k == 0 or i + 1 == n`, where `n` was stored before the loop.
    """
    for frame in callers():
        for index, first, test in _step_tests(frame.f_code.co_filename, frame.f_lineno):
            at_whole, at_rest = ({index: first + count - 1} for count in (whole, rest))
            ends = [each for each in test.values if "%" not in ast.unparse(each)]
            finds_end = any(holds(each, frame, at_whole) for each in ends)
            if finds_end and holds(test, frame, at_rest) is False:
                return ast.unparse(test)
    return ""


def callers() -> Iterator[FrameType]:
    """Yields the script's frames, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    others = (
        f for f in frames if not str(f.f_globals.get("__name__")).startswith("paceline.train.")
    )
    return itertools.islice(others, _MAX_DEPTH)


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
            for branch in getattr(node, "cases", None) or getattr(node, "handlers", ()):
                yield from _enclosing(branch.body, line)
            return


@functools.lru_cache(maxsize=256)
def rest_of_loop(file: str, line: int | None) -> tuple[Any, list[ast.stmt]]:
    """Returns the innermost loop around the line, and its statements after the line.

    Without a loop, it returns None and the rest of the function.
    """
    later: list[ast.stmt] = []
    for node, rest in reversed(list(_enclosing(_parse(file), line or 0))):
        if isinstance(node, SCOPES):
            break
        if isinstance(node, (ast.For, ast.While)):
            return node, later
        later += _rest_of_statement(node, line or 0) + rest
    return None, later


def scope_and_loops(file: str, line: int) -> tuple[Any, list[Any]]:
    """Returns the function or module around the line, and its loops there, outermost first."""
    scope: Any = ast.Module(_parse(file), [])
    loops: list[Any] = []
    for node, _ in _enclosing(scope.body, line):
        if isinstance(node, SCOPES):
            scope, loops = node, []
        elif isinstance(node, (ast.For, ast.While)):
            loops.append(node)
    return scope, loops


def _rest_of_statement(node: Any, line: int) -> list[Any]:
    """Returns what the statement may still run or assign when the call in this line returns."""
    if isinstance(node, ast.If):
        return node.body + node.orelse if line <= (node.test.end_lineno or 0) else []
    if isinstance(node, ast.Try):
        return [each for each in node.orelse + node.finalbody if each.lineno > line]
    if isinstance(node, ast.Expr) and any(map(called_name, getattr(node.value, "args", ()))):
        return [ast.Call(cast(ast.Call, node.value).func, [], [])]  # as in `losses.append(step())`
    return [node.target] if isinstance(node, ast.AugAssign) else getattr(node, "targets", [])


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def called_name(node: ast.AST) -> str:
    return last_name(node.func) if isinstance(node, ast.Call) else ""


def last_name(node: object) -> str:
    return getattr(node, "attr", "") or getattr(node, "id", "")


def only_reads(test: ast.AST) -> bool:
    return not any(
        isinstance(each, (ast.Call, ast.NamedExpr, ast.Yield, ast.Await))
        and called_name(each) != "item"
        for each in ast.walk(test)
    )


def local_variables(frame: FrameType) -> dict[str, Any]:
    """Copies the variables. Before Python 3.13 the frame has a copy too, which keeps tensors."""
    shared = frame.f_locals
    found, is_copy = dict(shared), frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and type(shared) is dict and sys.getrefcount(shared) <= _UNSHARED_REFERENCES:
        shared.clear()
    return found


def holds(test: ast.expr, frame: FrameType, values: dict[str, int] | None = None) -> bool | None:
    """Evaluates a condition of the script. Returns None if it has no value now."""
    try:
        code = compile(ast.fix_missing_locations(ast.Expression(test)), "<loop>", "eval")
        return bool(eval(code, frame.f_globals, {**local_variables(frame), **(values or {})}))
    except Exception:  # a variable may have no value yet, and a tensor no truth value
        return None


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
        if isinstance(node, ast.If) and "step" in map(called_name, ast.walk(node)):
            test = assigned.get(ast.unparse(node.test), node.test)
            is_known = only_reads(test) and names_in(test) & set(stored) == {index}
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
    loops = _inner_loops(frame)
    return not loops or any(stored & read_later for stored, read_later in loops)


def batch_variables(frame: FrameType | None) -> set[object]:
    """Returns the names that the loop over batches assigns. `frame` is in the loop over epochs."""
    return {name for stored, _ in _inner_loops(frame) for name in stored}


def _inner_loops(frame: FrameType | None) -> list[tuple[set[object], set[object]]]:
    """Returns the names that each inner loop assigns, and the names that are read after it."""
    if (frame := _script_frame(frame)) is None:
        return []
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

    return [(names("STORE", e), names("LOAD", range(e.stop, around[-1].stop))) for e in inner]
