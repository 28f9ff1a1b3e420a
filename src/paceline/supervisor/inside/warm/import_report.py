"""Reports the imports that a rank had to make itself, so that the warm parent preloads them."""

from __future__ import annotations

import gc
import sys
from importlib.machinery import PathFinder
from typing import Any

from ..channel import Channel
from . import libraries, native, settings, variables
from .script_changes import ScriptChanges


class ImportReport:
    """One import of a framework or a standard module, which is under way in a rank."""

    def __init__(self, name: str, channel: Channel, script_changes: ScriptChanges) -> None:
        self._name, self._channel, self._script_changes = name, channel, script_changes
        script_changes.note_script()
        self._why_not_preloadable = script_changes.why_not_preloadable(settings.conditions())
        self._given, self._directory = script_changes.given(), script_changes.directory()
        self._env, self._path, self._loaded = variables.snapshot(), sys.path[:], set(sys.modules)
        self._mapped = native.mapped() if self._given else set()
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
            step = {"module": self._name, "given": self._given, "folder": self._directory}
            altered = sorted(self._script_changes.values)
            try_send(
                self._channel, imported={**step, "altered": altered}, doubtful=self._doubtful()
            )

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
        files = native.mapped() - self._mapped
        return any(native.may_read(files, name) for name in self._given)


def try_send(channel: Channel, **message: Any) -> None:
    try:  # noqa: SIM105 - contextlib would be loaded for this alone
        channel.send(**message)
    except OSError:  # the script closed our descriptor, so this import is not preloaded
        pass
