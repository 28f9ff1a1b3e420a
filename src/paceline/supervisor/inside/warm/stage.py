"""Records a preloaded import: what it depended on, and what it changed."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from typing import Any, Optional

from . import libraries, settings, variables
from .patches import Patch

# These go through the whole environment, but only to find their own variables.
_LISTS_ONLY_FOR = {"tqdm": "TQDM_", "fsspec": "FSSPEC_", "cpuinfo": "CPUINFO_"}
Stamp = Optional[tuple[int, int, int]]
_SMALL_BYTES = 1 << 16
_UNSETTLED = (0, 0, 0)


class Stage:
    """The import of one package, or of one part of it, without the other packages that it needs."""

    def __init__(self, name: str, given: variables.Changes, conditions: dict[str, Any]) -> None:
        self.name = name
        self.given = given
        self.conditions = conditions
        self.modules: dict[str, Any] = {}
        self.needs: set[Stage] = set()
        self.segments: list[Segment] = []
        self.missed: set[str] = set()  # packages that it looked for in vain
        self.data: dict[str, object] = {}  # files that it opened, other than installed ones
        self.native: set[str] = set()
        self.arguments: list[str] | None = None  # the command's, if it looked at them
        self.lists_variables = False
        self.began = self.ended = 0  # how many segments of all stages had been recorded then

    def files(self) -> list[str]:
        return list(filter(None, map(libraries.origin, self.modules.values())))

    def may_list(self, variable: str) -> bool:
        prefix = _LISTS_ONLY_FOR.get(libraries.package_of(self.name), "")
        return self.lists_variables and variable.startswith(prefix)

    def may_read(self, variable: str) -> bool:
        """Says whether the import may read a variable by listing all of them, or in native code."""
        is_framework = libraries.package_of(self.name) in libraries.FRAMEWORKS
        return self.may_list(variable) or libraries.native_code_may_read(
            self.native, variable, is_framework=is_framework
        )

    def may_use(self, patch: Patch) -> bool:
        """Says whether it has imported the module that `patch` changes, or need not import it."""
        module = patch.space.module
        if patch.key.startswith("_") or libraries.is_standard_module(self.name):
            return False
        return module in ("os", "builtins") or any(module in each.modules for each in self.needs)

    def why_stale(
        self,
        given: variables.Changes,
        conditions: dict[str, Any],
        listing: libraries.Listing | None,
    ) -> str | None:
        """Says why importing this now might not give what we have loaded, or returns None."""
        for name in variables.difference(self.given, given):
            if self.may_read(name):
                return f"{name} has changed since it was imported"
        for name in settings.changed(self.conditions, conditions):
            return f"{name} has changed since it was imported"
        if self.arguments is not None and self.arguments != sys.argv:
            return "sys.argv has changed since it was imported"
        for path, known in self.data.items():
            if content(path) != known:
                return f"{path} has changed since it was imported"
        return self.other_code(listing)

    def other_code(self, listing: libraries.Listing | None = None) -> str | None:
        """Describes code that an import would now find in place of ours, as after a path change."""
        for name in self.modules.keys() & sys.modules.keys():
            if sys.modules[name] is not self.modules[name]:
                return f"the script has put another {name} into sys.modules"
        for name in self.modules.keys() & listing.own if listing else self.modules:
            module = self.modules[name]
            if "." not in name and (origin := libraries.origin(module)):
                is_alias = libraries.namespace(module)["__spec__"].name != name
                found = None if is_alias else libraries.find(name)
                if found and found.origin != origin:
                    return f"{name} is now found at {found.origin}"
        for name in self.missed:
            may_be_there = not listing or name in listing.anywhere
            if sys.modules.get(name) or (may_be_there and libraries.find(name)):
                return f"{name} can now be imported"
        return None


class Segment:
    """What a stage read and changed, from one import of another package to the next."""

    def __init__(self, number: int, stage: Stage) -> None:
        self.number, self.stage = number, stage
        self.reads: variables.Changes = {}
        self.writes: variables.Changes = {}
        self.values: dict[str, tuple[Any, Any]] = {}  # before and after
        self.edits: list[settings.ListEdit] = []
        self.patches: list[Patch] = []
        self.words: dict[str, int] = {}  # that it drew, by generator

    def __bool__(self) -> bool:
        return any((self.reads, self.writes, self.values, self.edits, self.patches, self.words))

    def why_stale(self, env: dict[str, str]) -> str | None:
        for name, value in self.reads.items():
            if env.get(name) != value:
                return f"{name} has changed since it was imported"
        now = settings.values() if self.values else {}
        for name, (before, _) in self.values.items():
            if now.get(name, before) != before:
                return f"it sets {name}, which the script has already changed"
        for patch in self.patches:
            if not patch.is_undone():
                return f"it replaces {patch.name}, which the script has already changed"
        return None

    def undo(self) -> None:
        """Undoes everything but `writes`, since a rank's environment is set anew when it starts."""
        for name, (before, _) in self.values.items():
            settings.assign(name, before)
        for edit in self.edits:
            edit.undo()
        for patch in self.patches:
            patch.space.assign(patch.key, patch.old)

    def redo(self) -> None:
        variables.apply(self.writes, os.environ)
        for name, (_, after) in self.values.items():
            settings.assign(name, after)
        for edit in self.edits:
            edit.redo()
        for patch in self.patches:
            patch.space.assign(patch.key, patch.new)
        for generator, words in self.words.items():
            settings.draw(generator, words)


def in_order(stages: Iterable[Stage]) -> list[Segment]:
    return sorted((each for stage in stages for each in stage.segments), key=lambda s: s.number)


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Not the time of the last change of status, which a new hard link moves.
    return status.st_ino, status.st_size, status.st_mtime_ns


def content(path: str) -> object:
    """Returns a small file's content, as a script may rewrite its settings in every round."""
    found = stamp(path)
    if found is None or found[1] > _SMALL_BYTES or not os.path.isfile(path):
        return found
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return found


def _listing(directory: str) -> set[str]:
    try:
        return set(os.listdir(directory)) - {"__pycache__"}
    except OSError:
        return set()


class Stamps:
    def __init__(self, directories: Iterable[str]) -> None:
        """Lists `directories`, which change when a package is installed, upgraded or removed."""
        self._listings = {directory: _listing(directory) for directory in directories}
        self._files: dict[str, Stamp] = {}
        self.contents: dict[str, object] = {}  # of files that are not code

    def add(self, paths: Iterable[str], read_since_ns: int) -> None:
        for path in paths:
            found = stamp(path)
            # Which of its two versions was read is unknown.
            unsettled = found and read_since_ns <= found[2] <= time.time_ns()
            self._files.setdefault(path, _UNSETTLED if unsettled else found)

    def changed(self) -> str | None:
        for directory, names in self._listings.items():
            if _listing(directory) != names:
                return directory
        for path, known in self.contents.items():
            if content(path) != known:
                return path
        return next((path for path, known in self._files.items() if stamp(path) != known), None)
