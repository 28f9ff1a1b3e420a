"""Hides what was imported ahead of time, and hands each part over when the script asks for it.

That moment is when a cold start would have run the import, so it is the moment to check that the
import would have seen the same and found the same files, and to apply its side effects.
"""

from __future__ import annotations

import _thread
import os
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from ..channel import Channel
from . import inductor, libraries, settings, variables
from .recorder import Recorder, hide_frames, machinery, replace_in_importlib
from .script_changes import ImportReport, ScriptChanges, try_send
from .stage import Stage, in_order

_Attributes = list[tuple[dict[str, Any], str, Any]]  # a package's globals, a name and a submodule


class ImportHook:
    def __init__(
        self,
        channel: Channel,
        recorder: Recorder,
        banned: Collection[str],
        start_over: Callable[[Channel, str, str], None],
    ) -> None:
        self.channel = channel
        self.checking = True
        self._banned = banned
        self._start_over = start_over
        self._script_changes = ScriptChanges(recorder.watch, recorder.conditions)
        self._hidden = {name: stage for stage in recorder.stages for name in stage.modules}
        self._attributes: dict[Stage, _Attributes] = {stage: [] for stage in recorder.stages}
        self._patching = [each for each in in_order(recorder.stages) if each.patches]
        self._submodules: dict[int, _HiddenSubmodules] = {}
        self._lock = _thread.RLock()
        self._importing: set[int] = set()
        self._not_preloaded: list[str] = []  # packages in which a banned import is under way
        self._pid = os.getpid()
        self._hide(recorder.stages)
        recorder.watch.patches()  # our own, which a standby can look at before its round
        libraries.Listing()  # likewise, to fill its cache

    def open(self, main: ModuleType) -> None:
        """Installs the hook. Call it just before the script, with the rank's environment set."""
        self._script_changes.begin(settings.cwd())
        if "__mp_main__" in self._hidden:
            self._hidden["__mp_main__"].modules["__mp_main__"] = main
        original = machinery._find_and_load

        def _find_and_load(name: str, import_: object) -> Any:
            if name in self._hidden and name not in sys.modules:
                self.reveal(self._hidden[name])
            under_way = self._begin_import(name)
            if under_way is None:
                if name not in self._banned:
                    return original(name, import_)
                self._not_preloaded.append(package := libraries.package_of(name))
                try:
                    return original(name, import_)
                finally:
                    self._not_preloaded.remove(package)
            try:
                return original(name, import_)
            finally:
                try:
                    under_way.end(loaded=name in sys.modules)
                    inductor.remember_probes()
                finally:
                    self._importing.discard(_thread.get_ident())

        replace_in_importlib("_find_and_load", _find_and_load)
        os.register_at_fork(after_in_child=self._forget_lock)

    def reveal(self, wanted: Stage) -> None:
        """Makes a stage visible, with the stages that it has imported and no others."""
        with self._lock:
            stages = self._take_hidden(wanted)
            if self.checking and stages:
                self._check(wanted, stages)
            for stage, attributes in stages.items():
                for name, module in stage.modules.items():
                    sys.modules.setdefault(name, module)
                    self._hidden.pop(name, None)
                for package, name, module in attributes:
                    package.setdefault(name, module)
                    self._submodules[id(package)].release(name)
            env, path, writes = variables.snapshot(), sys.path[:], {}
            for segment in in_order(stages):
                if self.checking and (why := segment.why_stale(env)):
                    self._start_over(self.channel, segment.stage.name, why)
                segment.redo()
                variables.apply(segment.writes, env)
                writes.update(segment.writes)
            self._script_changes.note_library(writes, path)
            inductor.remember_probes()

    def _take_hidden(self, wanted: Stage) -> dict[Stage, _Attributes]:
        taken, waiting = {}, [wanted]
        while waiting:
            if (stage := waiting.pop()) in self._attributes:
                taken[stage] = self._attributes.pop(stage)
                waiting += stage.needs
        return taken

    def _check(self, wanted: Stage, stages: Collection[Stage]) -> None:
        if _thread.get_ident() in self._importing:
            self._script_changes.note_import()
        else:
            self._script_changes.note_script()
        given, conditions = self._script_changes.given(), settings.conditions()
        if why := self._script_changes.why_not_preloadable(conditions):
            self._start_over(self.channel, wanted.name, why)
        listing = None if self._script_changes.search_order else libraries.Listing()
        for stage in stages:
            why = stage.why_stale(given, conditions, listing)
            if why := why or self._reordered(stage, wanted, stages):
                self._start_over(self.channel, stage.name, why)

    def _reordered(self, stage: Stage, wanted: Stage, together: Collection[Stage]) -> str | None:
        """Describes a changed order of imports, where one library may have used another's patch."""
        for patch in filter(stage.may_use, self._script_changes.by_imports):
            return f"another import has replaced {patch.name}"
        for segment in self._patching:
            if segment.stage in together:
                # What came before `wanted` in the parent would now come somewhere within it.
                is_older = segment.number <= wanted.began or stage.began < wanted.began
                differs = is_older and segment.stage is not stage
            else:
                differs = (segment.number <= stage.ended) == (segment.stage in self._attributes)
            if differs:
                for patch in filter(stage.may_use, segment.patches):
                    return f"{segment.stage.name} replaces {patch.name}, and the order has changed"
        return None

    def _hide(self, stages: list[Stage]) -> None:
        for segment in reversed(in_order(stages)):
            segment.undo()
        for name, stage in self._hidden.items():
            package, _, last = name.rpartition(".")
            owner = sys.modules.get(package)
            known = libraries.namespace(owner)
            # Left in place, `from package import submodule` would get past the import hook.
            apart = self._hidden.get(package) is not stage and isinstance(owner, ModuleType)
            if apart and last in known and known[last] is sys.modules.get(name):
                if id(known) not in self._submodules:
                    self._submodules[id(known)] = _HiddenSubmodules(known, self.reveal)
                self._submodules[id(known)].stages[last] = stage
                self._attributes[stage].append((known, last, known.pop(last)))
        for name, stage in self._hidden.items():
            stage.modules[name] = sys.modules.pop(name, stage.modules[name])

    def _begin_import(self, name: str) -> ImportReport | None:
        thread = _thread.get_ident()
        if thread in self._importing or name in sys.modules or os.getpid() != self._pid:
            return None
        if not self.checking or libraries.package_of(name) in self._not_preloaded:
            return None
        self._importing.add(thread)
        under_way = None
        try:
            if libraries.may_preload(name, self._banned):
                under_way = ImportReport(name, self.channel, self._script_changes)
            elif "." not in name and libraries.is_library(name):
                self._note_other_library(name)
        finally:
            if under_way is None:
                self._importing.discard(thread)
        return under_way

    def _note_other_library(self, name: str) -> None:
        """Bans a library whose import by the script would differ from its import by a framework."""
        self._script_changes.note_script()
        if self._script_changes.why_not_preloadable(settings.conditions()):
            try_send(self.channel, unfit=name, why="")

    def _forget_lock(self) -> None:
        self._lock = _thread.RLock()


class _HiddenSubmodules:
    """Reveals a package's hidden submodules to code that reaches for them without importing."""

    def __init__(self, package: dict[str, Any], reveal: Callable[[Stage], None]) -> None:
        self._package = package
        self._reveal = reveal
        self.stages: dict[str, Stage] = {}  # by submodule
        self._own = package.get("__getattr__")
        package["__getattr__"] = self

    def release(self, name: str) -> None:
        self.stages.pop(name, None)
        if not self.stages and self._package.get("__getattr__") is self:
            del self._package["__getattr__"]
            if self._own:
                self._package["__getattr__"] = self._own

    @hide_frames  # the package's own function may warn, and the warning must name its caller
    def __call__(self, name: str) -> Any:
        if name in self.stages:
            self._reveal(self.stages[name])
        if name in self._package:
            return self._package[name]
        if self._own:
            return self._own(name)
        raise AttributeError(f"module {self._package['__name__']!r} has no attribute {name!r}")
