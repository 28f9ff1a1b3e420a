"""Calls a function when a module has been imported, as the last part of that import.

This file is loaded by its path while the interpreter starts, so it imports nothing of Paceline.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def install(hooks: dict[str, Callable[[Any], None]]) -> None:
    """`hooks` has a function for the name of each module. The function gets the module."""
    sys.meta_path.insert(0, _Finder(hooks))


class _Finder:
    def __init__(self, hooks: dict[str, Callable[[Any], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._hooks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_call(module: Any) -> None:
                del spec.loader.exec_module
                execute(module)
                self._hooks[name](module)

            spec.loader.exec_module = execute_and_call
        return spec
