"""Reads from a script the imports that it is certain to begin with, without running any of it."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

from . import libraries, variables

# Calls that often stand among imports and that no library's import depends on.
_HARMLESS = {"getLogger", "filterwarnings", "simplefilter", "getenv", "get", "int", "Path"}


class _Opaque(Exception):
    """A statement that might change what later imports do."""


class Scan:
    def __init__(self) -> None:
        self.steps: list[tuple[str, variables.Changes]] = []
        self._given: variables.Changes = {}
        self._visited: set[str] = set()

    def program(self, mode: str, target: str) -> Scan:
        try:
            if mode == "-m":
                self._module(target)
            elif mode == "-c":
                self._block(ast.parse(target).body, "")
            else:
                self._file(target, "")
        except Exception:  # whatever is wrong, the rank will meet it and say so
            pass
        return self

    def _module(self, name: str) -> None:
        """Only read, even in a library: importing one that has no main guard would run it."""
        if list(_specs(name + ".__main__"))[name.count(".") + 1 :]:
            name += ".__main__"
        if package := name.rpartition(".")[0]:
            self._import(package)
        for module, spec in _specs(name):
            if module == name and spec.origin:
                self._file(spec.origin, package)

    def _file(self, path: str, package: str) -> None:
        if path not in self._visited and os.path.isfile(path):
            self._visited.add(path)
            with open(path, "rb") as source:
                self._block(ast.parse(source.read()).body, package)

    def _block(self, statements: list[ast.stmt], package: str) -> None:
        for statement in statements:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                for name in _imported(statement, package):
                    self._import(name)
            elif isinstance(statement, ast.Try):
                self._block(statement.body, package)
            elif not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                self._other(statement)

    def _other(self, statement: ast.stmt) -> None:
        if self._sets_variable(statement):
            return
        for node in ast.walk(statement):
            called = isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2]
            stores = isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(
                node.ctx, ast.Load
            )
            if stores or (called and called not in _HARMLESS):
                raise _Opaque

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
        if libraries.is_library(name):
            self.steps.append((name, dict(self._given)))
            return
        for module, spec in _specs(name):
            if spec.origin:
                is_package = spec.submodule_search_locations
                self._file(spec.origin, module if is_package else module.rpartition(".")[0])


def _specs(name: str) -> Iterator[tuple[str, ModuleSpec]]:
    """Each package on the way to a module, and the module, as far as they exist."""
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
