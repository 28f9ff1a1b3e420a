"""Makes imports in the warm parent, and records them as stages."""

from __future__ import annotations

import _frozen_importlib
import _thread
import os
import sys
import time
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from . import libraries, settings, variables
from .forking import UniqueValues
from .libraries import package_of
from .patches import PatchDetector
from .side_effects import SideEffects
from .stage import Segment, Stage, Stamps, content

machinery: Any = _frozen_importlib
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
# They draw ids of links and pauses between retries, so it is enough for a rank to draw as much.
_HARMLESS_DRAWS = ("rich", "jax")


def hide_frames(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes tracebacks and warnings pass over a function's frames, as over importlib's own."""
    file = machinery._gcd_import.__code__.co_filename
    function.__code__ = function.__code__.replace(co_filename=file)
    return function


def replace_in_importlib(name: str, function: Callable[..., Any]) -> None:
    """Replaces a function of importlib, since a finder is not told when an import ends."""
    setattr(machinery, name, hide_frames(function))


class Recorder:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.owners: dict[str, Stage] = {}  # by module
        self.side_effects = SideEffects()
        self.watch = PatchDetector()
        self.unique_values = UniqueValues(lambda: self._importing[-1] if self._importing else "")
        self.stamps = Stamps(entry for entry in sys.path if entry.endswith("-packages"))
        self.conditions = settings.conditions()  # as each library has them at first
        self.problem: str | None = None  # why the latest import must not be kept
        self._open: list[Stage] = []
        # A standard module's few effects count as its importer's, which saves most of our time.
        self._recording: list[Stage] = []
        self._importing: list[str] = []
        self._given: variables.Changes = {}
        self._known = set(sys.modules)
        self._lazy: list[tuple[dict[str, Any], set[str]]] = []
        self._reads = variables.Reads()
        self._segments = 0
        self._state = _State()
        self.watch.add(sys.modules)
        at_start = filter(None, map(libraries.origin, sys.modules.values()))
        self.stamps.add(filter(libraries.is_installed, at_start), time.time_ns())

    def record(self, name: str, given: variables.Changes) -> list[Stage]:
        """Imports `name`, and lets whatever that raises escape."""
        first, began, mapped = len(self.stages), time.time_ns(), libraries.native_files()
        self._given, self._state = given, _State()
        self.conditions[settings.CWD] = settings.cwd()
        arguments, watched = sys.argv, _Arguments(sys.argv, self._read_arguments)
        finder, restore = _Misses(self._missed), self._hook_importlib()
        sys.argv = watched
        sys.meta_path.append(finder)
        self._state.lists["meta_path"].append(finder)
        self.unique_values.watch()
        self.side_effects.on_read = self._opened
        self.side_effects.on_mkdtemp = lambda: self.unique_values.note("a temporary directory")
        try:
            with self._reads:
                __import__(name)
        finally:
            self.side_effects.on_read = lambda _: None
            self.side_effects.on_mkdtemp = lambda: None
            self.side_effects.watch_sockets()
            sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]
            sys.argv = arguments
            restore()
            originals = self.unique_values.unwatch(sys.modules)
        if watched[:] != arguments:
            self.problem = "it changes sys.argv"
        self.problem = self.problem or self.unique_values.problem
        stages = self.stages[first:]
        mapped = libraries.native_files() - mapped
        for stage in stages:
            self._complete(stage, mapped, {**originals, id(watched): arguments})
            self.stamps.add([*stage.files(), *stage.native], began)
            self.stamps.contents.update(stage.data)
        self.watch.patches()  # our own
        return stages

    def _hook_importlib(self) -> Callable[[], None]:
        find_and_load, handle_fromlist = machinery._find_and_load, machinery._handle_fromlist
        thread = _thread.get_ident()

        def _find_and_load(name: str, import_: object) -> Any:
            if name in sys.modules or _thread.get_ident() != thread:
                self._need(name)
                return find_and_load(name, import_)
            stage = self._begin(name)
            try:
                return find_and_load(name, import_)
            finally:
                self._end(name, stage)

        def _handle_fromlist(module: Any, names: Any, *rest: Any, **options: Any) -> Any:
            package = libraries.namespace(module).get("__name__")
            for name in names:
                self._need(f"{package}.{name}")
            return handle_fromlist(module, names, *rest, **options)

        def is_initializing(spec: ModuleSpec) -> object:
            self._need(spec.name)
            return vars(spec).get("_initializing", False)

        def restore() -> None:
            machinery._find_and_load, machinery._handle_fromlist = find_and_load, handle_fromlist
            del machinery.ModuleSpec._initializing

        replace_in_importlib("_find_and_load", _find_and_load)
        replace_in_importlib("_handle_fromlist", _handle_fromlist)
        # For a module that is loaded already, this attribute is all that `import` looks at.
        machinery.ModuleSpec._initializing = property(
            is_initializing, lambda spec, value: vars(spec).update(_initializing=value)
        )
        return restore

    def _need(self, name: str) -> None:
        if self._open and (owner := self.owners.get(name)):
            self._open[-1].needs.add(owner)

    def _begin(self, name: str) -> Stage | None:
        outer = self._open[-1] if self._open else None
        stage = None
        if not outer or package_of(name) != package_of(outer.name) or _is_above(name, outer.name):
            stage = Stage(name, self._given, self.conditions.copy())
            if not outer or name in settings.HOLDERS or not libraries.is_standard_module(name):
                if self._recording:
                    self._end_segment()
                self._recording.append(stage)
            stage.began = self._segments
            self._open.append(stage)
        self.owners[name] = self._open[-1]
        self._importing.append(name)
        return stage

    def _end(self, name: str, stage: Stage | None) -> None:
        self._need(name.rpartition(".")[0])
        owner = self._open[-1]
        if name in sys.modules:
            owner.modules[name] = sys.modules[name]
            self._known.add(name)
        else:
            self.owners.pop(name, None)
        self._importing.pop()
        if stage is None:
            return
        if self._recording[-1] is stage:
            self._end_segment()
            self._recording.pop()
        self._open.pop()
        if self._open:
            self._open[-1].needs.add(stage)
        self.stages.append(stage)
        stage.ended = self._segments
        self.watch.add(stage.modules)
        self.unique_values.watch()
        for module in stage.modules.values():
            if type(module).__name__ == "_LazyModule":
                self._lazy.append((vars(module), set(vars(module))))

    def _end_segment(self) -> None:
        """Ends a segment of the stage that is being recorded."""
        stage, before = self._recording[-1], self._state
        names, bulk = self._reads.take()
        self._segments += 1
        segment, after = Segment(self._segments, stage), _State()
        self._state = after
        stage.lists_variables |= bulk
        segment.reads = {name: before.env.get(name) for name in names}
        segment.writes = variables.difference(before.env, after.env)
        for name in settings.changed(before.values, after.values):
            segment.values[name] = before.values[name], after.values[name]
        for name in settings.changed(before.lists, after.lists):
            segment.edits.append(settings.ListEdit(name, before.lists[name], after.lists[name]))
        segment.patches = [
            patch
            for patch in self.watch.patches()
            if not patch.deletes and not self.unique_values.is_wrapper(patch.new)
        ]
        for name in settings.changed(before.generators, after.generators):
            if package_of(stage.name) in _HARMLESS_DRAWS:
                segment.words[name] = settings.words_drawn(name, before.generators[name])
            if not segment.words.get(name):
                self.problem = self.problem or f"{stage.name} seeds or uses {name}"
        if segment:
            stage.segments.append(segment)
        conditions = settings.conditions()
        self.conditions = {**conditions, **self.conditions}
        if len(self._recording) == 1 and not self._importing:  # it may restore what it changes
            for name in settings.changed(self.conditions, conditions):
                self.problem = self.problem or f"it changes {name}"
        self._claim_inserted_modules(stage)
        self._reads.take()  # our own

    def _claim_inserted_modules(self, stage: Stage) -> None:
        """Records modules that were put directly into `sys.modules`, as `os.path` is."""
        for name in sorted(sys.modules.keys() - self._known - set(self._importing)):
            near = "multiprocessing" if name == "__mp_main__" else name.rpartition(".")[0]
            owner = self.owners.get(near) if not self._is_older(near) else None
            owner = self.owners[name] = owner or stage
            owner.modules[name] = sys.modules[name]
            self._known.add(name)
        # Hugging Face's packages keep what they have imported on demand, and would not ask again.
        for attributes, original in self._lazy:
            for name in attributes.keys() - original:
                if not isinstance(attributes[name], type(sys)):
                    del attributes[name]

    def _is_older(self, name: str) -> bool:
        """Says whether another import has finished the module, which now has a new submodule."""
        return name != "multiprocessing" and self.owners.get(name) not in self._open

    def _complete(self, stage: Stage, mapped: set[str], originals: dict[int, object]) -> None:
        for name in list(stage.modules):
            if name in sys.modules and self.owners.get(name) is stage:
                stage.modules[name] = sys.modules[name]
            else:
                del stage.modules[name]
        env = self._state.env
        for module in stage.modules.values():
            attributes = libraries.namespace(module)
            if not originals.keys().isdisjoint(map(id, attributes.values())):
                kept = {k: originals[id(v)] for k, v in attributes.items() if id(v) in originals}
                attributes.update(kept)
            if stage.lists_variables and any(_is_copy(v, env) for v in attributes.values()):
                copied = Segment(stage.segments[0].number if stage.segments else 0, stage)
                written = {name for each in self.stages for s in each.segments for name in s.writes}
                copied.reads = {name: env[name] for name in env.keys() - written}
                stage.segments.insert(0, copied)
        own = {f for f in stage.files() if f.endswith(".so") and not libraries.is_standard(f)}
        # Which of the stages has loaded a shared library is not known, so all of them may have.
        is_framework = package_of(stage.name) in libraries.FRAMEWORKS
        stage.native = own | mapped if is_framework and (own or stage is self.stages[-1]) else own
        stage.missed = {name for name in stage.missed if name not in sys.modules}
        stage.missed = {name for name in stage.missed if not libraries.find(name)}

    def _missed(self, name: str) -> None:
        if self._recording:
            self._recording[-1].missed.add(name)

    def _read_arguments(self) -> None:
        if self._recording:
            self._recording[-1].arguments = sys.argv.copy()  # a slice would count as a read

    def _opened(self, file: Any) -> None:
        path = os.path.join(settings.cwd(), os.fsdecode(file))
        is_code = libraries.is_installed(path) or path.endswith(".py") or path in sys.path
        if self._recording and not is_code and not path.startswith(_NOT_DATA):
            data = self._recording[-1].data
            if path not in data:
                data[path] = None  # `content` opens the file too
                data[path] = content(path)


class _State:
    def __init__(self) -> None:
        self.env = variables.snapshot()
        self.values = settings.values()
        self.generators = settings.generators()
        self.lists = {name: items[:] for name, items in settings.lists().items()}


class _Misses:
    """The last finder, which is asked only for what no other has found."""

    def __init__(self, missed: Callable[[str], None]) -> None:
        self._missed = missed

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if "." not in name:
            self._missed(name)


class _Arguments(list[str]):
    """A `sys.argv` that reports any read of more than the program's name."""

    def __init__(self, arguments: list[str], note: Callable[[], None]) -> None:
        super().__init__(arguments)
        self._note = note

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._note()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self._note()
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self._note()
        return super().__contains__(word)


def _is_above(name: str, other: str) -> bool:
    return other.startswith(name + ".")


def _is_copy(value: object, env: dict[str, str]) -> bool:
    half = len(env) / 2
    return type(value) is dict and len(value) > half and len(env.keys() & value) > half
