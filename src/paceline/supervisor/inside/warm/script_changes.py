"""Separates what a rank's script has changed in its process from what frameworks have changed."""

from __future__ import annotations

import sys
from typing import Any

from . import libraries, settings, variables
from .patches import Patch, PatchDetector


class ScriptChanges:
    def __init__(self, watch: PatchDetector, conditions: dict[str, Any]) -> None:
        self.values: set[str] = set()  # names of `settings.values`
        self.by_imports: list[Patch] = []  # which no hidden library has seen
        self.search_order = False  # whether the script has changed it
        self._search_order: list[object] = []
        self._watch = watch
        self._conditions = conditions
        self._patches: dict[str, Patch] = {}
        self._env: dict[str, str] = {}
        self._values: dict[str, Any] = {}
        self._directory = ""
        self._path: list[str] = []

    def begin(self, directory: str) -> None:
        self._env, self._directory, self._path = variables.snapshot(), directory, sys.path[:]
        self._values, self._search_order = settings.values(), libraries.search_order()

    def note_script(self) -> None:
        """Records the changes that the script has made since the last note."""
        for patch in self._watch.patches():
            if not patch.is_undone():
                self._patches.setdefault(patch.name, patch)
        before, self._values = self._values, settings.values()
        self.values.update(settings.changed(before, self._values))
        self.search_order |= libraries.search_order() != self._search_order

    def note_library(self, writes: variables.Changes, path: list[str]) -> None:
        """Records the import of a framework, before which `sys.path` was `path`."""
        variables.apply(writes, self._env)
        self._path += [entry for entry in sys.path if entry not in path]
        self._values, self._search_order = settings.values(), libraries.search_order()

    def note_import(self) -> None:
        """Records the patches of a framework's import that was not preloaded."""
        self.by_imports += self._watch.patches()

    def note_modules(self, modules: dict[str, Any]) -> None:
        """Starts watching the modules of a framework that was not preloaded."""
        self.note_import()
        self._watch.add(modules)
        self._conditions = {**settings.conditions(), **self._conditions}

    def given(self) -> variables.Changes:
        return variables.difference(self._env, variables.snapshot())

    def directory(self) -> str | None:
        now = settings.directory()
        return None if now == self._directory else now

    def path(self) -> list[str]:
        return [entry for entry in sys.path if entry not in self._path]

    def why_not_preloadable(self, conditions: dict[str, Any]) -> str | None:
        """Describes a change that an import would see now, and that the parent cannot repeat."""
        self._patches = {name: each for name, each in self._patches.items() if not each.is_undone()}
        for name in self._patches:
            return f"the script has replaced {name} before the import"
        for name in settings.changed(self._conditions, conditions):
            if name != settings.DIRECTORY:
                return f"the script has changed {name} before the import"
        return None
