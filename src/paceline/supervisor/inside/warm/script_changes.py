"""Tracks what a rank's script changes in its process, and reports the imports that it makes.

The supervisor has the warm parent preload those imports, under the same changes.
"""

from __future__ import annotations

import gc
import sys
from importlib.machinery import PathFinder
from typing import Any

from ..channel import Channel
from . import libraries, settings, variables
from .patches import Patch, PatchDetector

_MANY_OBJECTS = 50_000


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
        now = settings.cwd()
        return None if now == self._directory else now

    def path(self) -> list[str]:
        return [entry for entry in sys.path if entry not in self._path]

    def why_not_preloadable(self, conditions: dict[str, Any]) -> str | None:
        """Describes a change that an import would see now, and that the parent cannot repeat."""
        self._patches = {name: each for name, each in self._patches.items() if not each.is_undone()}
        for name in self._patches:
            return f"the script has replaced {name} before the import"
        for name in settings.changed(self._conditions, conditions):
            if name != settings.CWD:
                return f"the script has changed {name} before the import"
        return None


class ImportReport:
    """One import of a framework or a standard module, which is under way in a rank."""

    def __init__(self, name: str, channel: Channel, script_changes: ScriptChanges) -> None:
        self._name, self._channel, self._script_changes = name, channel, script_changes
        script_changes.note_script()
        self._why_not_preloadable = script_changes.why_not_preloadable(settings.conditions())
        self._given, self._directory = script_changes.given(), script_changes.directory()
        self._env, self._path, self._loaded = variables.snapshot(), sys.path[:], set(sys.modules)
        self._mapped = libraries.native_files() if self._given else set()
        self._reads = variables.Reads()
        self._collecting = gc.isenabled()
        try_send(channel, importing=name)
        gc.disable()  # libraries make much that lasts and little garbage
        if self._given:
            self._reads.__enter__()

    def end(self, loaded: bool) -> None:
        if self._given:
            self._reads.__exit__()
        if self._collecting:
            if gc.get_count()[0] > _MANY_OBJECTS:
                gc.collect(1)  # one pass over them, where the collector would soon make two
            gc.enable()
        modules = {name: sys.modules.get(name) for name in sys.modules.keys() - self._loaded}
        writes = variables.difference(self._env, variables.snapshot())
        self._script_changes.note_library(writes, self._path)
        self._script_changes.note_modules(modules)
        if not loaded:
            try_send(self._channel, imported=None)
        elif why := self._why_not_preloadable or self._found_by_script(modules):
            is_quick = libraries.is_standard_module(self._name)
            try_send(self._channel, unfit=self._name, why="" if is_quick else why)
        else:
            step: dict[str, Any] = {"module": self._name, "given": self._given}
            step.update(folder=self._directory, altered=sorted(self._script_changes.values))
            try_send(self._channel, imported=step, doubtful=self._doubtful())

    def _found_by_script(self, modules: dict[str, Any]) -> str | None:
        added = self._script_changes.path()
        for name, module in modules.items() if added else ():
            found = "." not in name and PathFinder.find_spec(name, added)
            if found and found.origin and found.origin == libraries.origin(module):
                return f"it finds {name} in a directory that the script has put on sys.path"
        return None

    def _doubtful(self) -> bool:
        """Says whether the import used something that the script may change in each round."""
        if self._directory is not None:
            return True
        if not self._given:
            return False
        if not self._reads.names.isdisjoint(self._given):
            return True
        files = libraries.native_files() - self._mapped
        return any(libraries.native_code_may_read(files, name) for name in self._given)


def try_send(channel: Channel, **message: Any) -> None:
    try:  # noqa: SIM105 - contextlib would be loaded for this alone
        channel.send(**message)
    except OSError:  # the script closed our descriptor, so this import is not preloaded
        pass
