"""Reads from a script the imports that it is certain to begin with, without running any of it."""

from __future__ import annotations

import ast
import os
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from . import libraries, variables

# Calls that often stand among imports and that no library's import depends on.
_HARMLESS = {"getLogger", "filterwarnings", "simplefilter", "getenv", "int", "Path", "TypeVar"}
_HARMLESS_DECORATORS = {"dataclass", "property", "staticmethod", "classmethod", "contextmanager"}


class _Opaque(Exception):
    """A statement that might change what later imports do."""


class Scan:
    def __init__(self, banned: Collection[str]) -> None:
        self._steps: list[dict[str, Any]] = []
        self._banned = banned
        self._given: variables.Changes = {}
        self._visited: set[str] = set()

    def program(self, mode: str, target: str) -> list[dict[str, Any]]:
        try:
            if mode == "-m":
                self._module(target)
            elif mode == "-c":
                self._block(ast.parse(target).body, "")
            else:
                self._file(target, "")
        except Exception:  # whatever is wrong, the rank will meet it and say so
            pass
        return self._steps

    def _module(self, name: str) -> None:
        """Reads a module without importing it, which would run a module that has no main guard."""
        if list(_specs(name + ".__main__"))[name.count(".") + 1 :]:
            name += ".__main__"
        if package := name.rpartition(".")[0]:
            self._import(package)
        for module, spec in _specs(name):
            if module == name and spec.origin:
                self._file(spec.origin, package)

    def _file(self, path: str, package: str) -> None:
        if path not in self._visited:
            self._visited.add(path)
            # A pipe, such as /dev/stdin, could be read only once.
            if os.path.exists(path) and not os.path.isfile(path):
                raise _Opaque
            self._block(ast.parse(SourceFileLoader("", path).get_data(path)).body, package)

    def _block(self, statements: list[ast.stmt], package: str) -> None:
        for statement in statements:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                for name in _imported(statement, package):
                    self._import(name)
            elif isinstance(statement, ast.Try):
                self._block(statement.body, package)
                for rest in (*statement.handlers, *statement.orelse, *statement.finalbody):
                    _check(rest)
            elif isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test):
                self._block(statement.orelse, package)
            elif not self._sets_variable(statement):
                _check(statement)

    def _sets_variable(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript):
            target = statement.targets[0]
            how, operands = ast.unparse(target.value), [target.slice, statement.value]
        elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            how, operands = ast.unparse(statement.value.func), statement.value.args
        else:
            return False
        if how not in ("os.environ", "os.environ.setdefault"):
            return False
        name, value = (ast.literal_eval(operand) for operand in operands)
        if not isinstance(name, str) or not isinstance(value, str):
            raise _Opaque
        if how == "os.environ" or (name not in os.environ and name not in self._given):
            self._given[name] = value
        return True

    def _import(self, name: str) -> None:
        if libraries.may_preload(name, self._banned):
            self._steps.append({"module": name, "given": dict(self._given)})
            return
        for module, spec in _specs(name):
            if spec.origin:
                is_package = spec.submodule_search_locations
                self._file(spec.origin, module if is_package else module.rpartition(".")[0])


def _check(node: ast.AST) -> None:
    """Raises _Opaque unless running this is certain to change nothing for later imports."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        for decorator in node.decorator_list:
            if _last_name(getattr(decorator, "func", decorator)) not in _HARMLESS_DECORATORS:
                raise _Opaque
        children = [*node.bases, *node.body] if isinstance(node, ast.ClassDef) else [node.args]
    elif isinstance(node, ast.Call):
        harmless = _last_name(node.func) in _HARMLESS or ast.unparse(node.func) == "os.environ.get"
        if not harmless or "'error'" in ast.unparse(node):
            raise _Opaque
    elif isinstance(node, (ast.Import, ast.ImportFrom)) or (
        isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load)
    ):
        raise _Opaque
    for child in children:
        _check(child)


def _last_name(node: ast.AST) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _specs(name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """Yields each package on the way to a module, and the module, as far as they exist."""
    parts, search = name.split("."), None
    for depth, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, search) if search else libraries.find(part)
        if spec is None:
            return
        yield ".".join(parts[:depth]), spec
        if not (search := list(spec.submodule_search_locations or ())):
            return


def _imported(statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[str]:
    if isinstance(statement, ast.Import):
        yield from (alias.name for alias in statement.names)
        return
    base = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
    module = ".".join(filter(None, [base, statement.module]))
    yield module
    # Each name may be a submodule. Those that are not are passed over later.
    yield from (f"{module}.{alias.name}" for alias in statement.names if alias.name != "*")
