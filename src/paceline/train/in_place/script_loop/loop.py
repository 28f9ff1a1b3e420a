"""Takes the script's loop back to the beginning of a step, so that the loop can repeat the step.

After a fault the loop runs extra iterations, which its counters and variables must not show. A
joiner needs the counters and variables of the survivors. Each method that returns a string returns
"" or a reason, and the job then restarts.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import operator
import pickle
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar, cast

from ...objects.registry import Registry
from ...resume import loop_source
from ...resume.after_commit import _is_script, _package
from ...resume.loop_source import called_name, names_in
from . import iterators as iterators
from .iterators import Position
from .site import Site
from .statements import MISSING, Namespaces, Place, function_of, root_of
from .variables import Variables, is_plain, is_sum, portable
from .work import Forecast, Work

_LIBRARIES = ("paceline", "torch", "contextlib", *iterators.PROGRESS_BARS)
# Unusual code must cost a restart at most, and never the job.
_UNUSUAL = "the script's loop cannot be analysed: {!r}"
_Method = TypeVar("_Method", bound=Callable[..., str])


@dataclasses.dataclass
class Captured:
    """The state of the loop at one fetch."""

    owner: str  # the Loop that captured it
    step: int
    loops: tuple[int, ...] = ()  # their lines
    fixed: list[Any] = dataclasses.field(default_factory=list)  # of loops that cannot be moved
    positions: list[tuple[int, Position]] = dataclasses.field(default_factory=list)
    values: dict[Place, Any] = dataclasses.field(default_factory=dict)
    obstacle: str = ""

    def sums(self) -> bytes:
        """Returns the numbers that may differ between the ranks, such as a sum of the losses."""
        found = {place: portable(each) for place, each in self.values.items() if is_sum(each)}
        return pickle.dumps(found) if found else b""

    def use_sums(self, sums: bytes) -> None:
        """Takes the numbers that the lost process of this rank had at the same step."""
        self.values.update(pickle.loads(sums) if sums else {})

    def __getstate__(self) -> dict[str, Any]:
        values = {place: portable(value) for place, value in self.values.items()}
        return {**vars(self), "values": {k: v for k, v in values.items() if v is not MISSING}}


class _ObstacleError(Exception):
    """Its message says why the loop cannot repeat a step."""


def _error_as_reason(method: _Method) -> _Method:
    @functools.wraps(method)
    def guarded(*arguments: Any, **options: Any) -> str:
        try:
            return method(*arguments, **options)
        except Exception as error:
            return _UNUSUAL.format(error)

    return cast(_Method, guarded)


class _Analysis:
    """What is known about the loops around one line that fetches."""

    def __init__(self, frames: list[FrameType], registry: Registry, package: str) -> None:
        if not iterators.is_supported():
            raise _ObstacleError("the loops of this version of Python cannot be taken back")
        for frame in frames:
            if not function_of(frame.f_code):
                raise _ObstacleError(f"the source of {frame.f_code.co_filename} cannot be read")
        namespaces = _namespaces(frames)
        self.site = site = Site(frames, namespaces, package)
        if site.loop is None or len(site.running) != len(frames):
            raise _ObstacleError(f"no loop around the fetch at {site.fetch.where} calls commit")
        namespaces.update(site.modules)
        self.variables = Variables(site, registry, namespaces)
        self.work = Work(site, self.variables, namespaces)
        self.lines = tuple(each.lineno for each in site.fetch.context.loops)
        self.size_obstacle: str | None = None
        self._for_loops = [
            [e for e, h in site.headers.items() if h.context.scope is scope and hasattr(e, "iter")]
            for scope in site.scopes
        ]
        self._held = self._held_iterators(namespaces)
        self._inner = site.loops[site.loops.index(site.loop) :]
        self.obstacle = self._unknown_caller(frames) or self._fetch_ahead()
        self.obstacle = self.obstacle or self.unknown_iterator(frames, namespaces)

    def counters(
        self, frames: list[FrameType], namespaces: Namespaces
    ) -> tuple[list[tuple[int, Any]], list[Any]]:
        """Returns each counter with its loop's line, and the state of the loops that stay put."""
        counters: dict[int, tuple[int, Any]] = {}
        fixed = []
        for loop, parts in self._iterators(frames, namespaces):
            own = [each for each in parts if iterators.is_counter(each)]
            if loop is None or loop in self.site.loops:
                for each in own:
                    counters.setdefault(id(each), (loop.lineno if loop else 0, each))
            if loop and loop not in self._inner and (own != parts or loop not in self.site.loops):
                scope = self.site.headers[loop].context.scope
                place = scope.place(getattr(loop.target, "elts", [loop.target])[-1])
                item = place.get(namespaces) if place else None
                left = [operator.length_hint(each) for each in parts]
                fixed.append((left, item if is_plain(item) else None))
        return list(counters.values()), fixed

    def unknown_iterator(self, frames: list[FrameType], namespaces: Namespaces) -> str:
        """Finds an iterator that a step advances, and that neither counts nor gives this batch."""
        fetching = {
            id(loop_source.local_variables(each).get(each.f_code.co_varnames[0]))
            for each in _stack(sys._getframe(), frames[0])
            if each.f_code.co_argcount
        }
        for loop, parts in self._iterators(frames, namespaces):
            for each in parts if loop is None or loop in self._inner else ():
                is_source = id(each) in fetching or getattr(each, "gi_running", False)
                if not is_source and not iterators.is_counter(each):
                    where = self.site.headers[loop or self.site.loop].where
                    return (
                        f"the loop at {where} also advances a {type(each).__name__}, which cannot "
                        "be taken back; take all data from the loader that has the Sampler"
                    )
        return ""

    def _iterators(
        self, frames: list[FrameType], namespaces: Namespaces
    ) -> Iterator[tuple[Any, list[Any]]]:
        for frame, loops in zip(frames, self._for_loops):
            for loop, each in zip(loops, iterators.of_frame(frame) if loops else ()):
                yield loop, list(iterators.parts(each))
        for place in self._held:
            if hasattr(type(each := place.get(namespaces)), "__next__"):
                yield None, list(iterators.parts(each))

    def _held_iterators(self, namespaces: Namespaces) -> list[Place]:
        """Returns the variables with iterators that the step uses."""
        found: set[Place] = set()
        for each in self.site.step:
            for place in each.reads:
                value = place.get(namespaces)
                if hasattr(type(value), "__next__") and not hasattr(value, "fileno"):
                    found.add(place)
            for argument in (e.args[0] for e in each.calls if called_name(e) == "next" and e.args):
                scope = each.context.scope
                if known := scope.place(argument):
                    found.add(known)
                elif scope.container(argument):
                    raise _ObstacleError(f"the loop chooses among iterators at {each.where}")
        return sorted(found - self.variables.overwritten, key=str)

    def _unknown_caller(self, frames: list[FrameType]) -> str:
        """Finds a library between the loop and the loader. Such a library may fetch ahead."""
        at = self.site.scopes.index(self.site.headers[self.site.loop].context.scope)
        own = {_package(each.f_globals.get("__name__")) for each in frames}
        for frame in _stack(sys._getframe(), frames[at]):
            if (name := _package(frame.f_globals.get("__name__"))) not in (*_LIBRARIES, *own):
                return f"the batches pass through {name}; iterate over the DataLoader itself"
        return ""

    def _fetch_ahead(self) -> str:
        at = self.site.scopes.index(self.site.headers[self.site.loop].context.scope)
        fetch = self.site.running[at]
        if not isinstance(fetch.node, ast.Assign):
            return ""
        nodes = [e for e in ast.walk(self.site.loop) if isinstance(e, (ast.Name, ast.Attribute))]
        later = {ast.unparse(each) for each in nodes if each.lineno > fetch.node.lineno}
        if later & names_in(fetch.node.targets[0]):
            return ""
        return f"the loop fetches the next step's batch at {fetch.where}; fetch it as a step begins"


class Loop:
    """The script's training loop. Call its methods while the loop fetches a batch.

    `rank_work`, `early_end` and `size_obstacle` also work later in the step, on any thread.
    """

    def __init__(self, registry: Registry, step: Callable[[], int]) -> None:
        self._registry, self._step, self._id = registry, step, uuid.uuid4().hex
        self._package, self._thread = "", 0
        self._is_own: dict[object, bool] = {}
        self._known: dict[object, _Analysis | str] = {}
        self._latest: _Analysis | str = ""
        self._history: dict[int, Captured] = {}

    def capture(self) -> Captured:
        """Returns the state of the loop. It can be pickled for a joiner."""
        frames, analysis = self._analyse()
        found = Captured(self._id, self._step())
        if isinstance(analysis, str):
            found.obstacle = analysis
            return found
        namespaces = {**_namespaces(frames), **analysis.site.modules}
        try:
            counters, found.fixed = analysis.counters(frames, namespaces)
            found.positions = [(line, iterators.position(each)) for line, each in counters]
            found.loops, found.values = analysis.lines, analysis.variables.capture(namespaces)
        except Exception as error:
            analysis.obstacle = _UNUSUAL.format(error)
        found.obstacle = analysis.obstacle or analysis.variables.obstacle
        self._history.pop(found.step, None)
        self._history[found.step] = found
        if len(self._history) > 3:
            del self._history[next(iter(self._history))]
        return found

    @_error_as_reason
    def restore(self, captured: Captured) -> str:
        """Sets the loop to a captured state, in the same process or in a joiner's first fetch."""
        frames, analysis = self._analyse()
        if isinstance(analysis, str):
            return analysis
        site, variables = analysis.site, analysis.variables
        namespaces = {**_namespaces(frames), **site.modules}
        reason = captured.obstacle or analysis.obstacle or variables.obstacle
        if reason := reason or analysis.unknown_iterator(frames, namespaces):
            return reason
        counters, fixed = analysis.counters(frames, namespaces)
        kinds = [(line, iterators.position(each).kind) for line, each in counters]
        if (
            (analysis.lines, fixed) != (captured.loops, captured.fixed)
            or kinds != [(line, each.kind) for line, each in captured.positions]
            or not all(iterators.can_move(each) for _, each in counters)
        ):
            return f"the loops around {site.fetch.where} cannot return to where the step began"
        for (_, counter), (_, position) in zip(counters, captured.positions):
            iterators.move(counter, position)
        own = variables.of_rank | variables.of_process if captured.owner != self._id else set()
        values = {place: value for place, value in captured.values.items() if place not in own}
        variables.restore(values, {root_of(each.f_code): each for each in frames}, namespaces)
        return ""

    @_error_as_reason
    def set_size(self, size: int) -> str:
        """Gives the variables in which the script has stored the world size their new value."""
        frames, analysis = self._analyse()
        if not isinstance(analysis, str):
            namespaces = {**_namespaces(frames), **analysis.site.modules}
            values = dict.fromkeys(analysis.work.sizes, size)
            analysis.variables.restore(values, {root_of(e.f_code): e for e in frames}, namespaces)
        return ""

    def labels_output(self, frame: FrameType) -> bool:
        """Returns whether a line uses `state.step` only as the label of what it writes."""
        return not isinstance(self._latest, str) and self._latest.work.labels_output(frame)

    def obstacle(self) -> str:
        """Returns why an iteration of this loop cannot be repeated."""
        _, analysis = self._analyse()
        if isinstance(analysis, str):
            return analysis
        return analysis.obstacle or analysis.variables.obstacle

    @_error_as_reason
    def size_obstacle(self) -> str:
        """Returns why the code that can still run would go wrong at another world size."""
        if isinstance(analysis := self._latest or self._analyse()[1], str):
            return analysis
        if analysis.size_obstacle is None:
            namespaces = self._running(analysis.site)
            forecast = Forecast(analysis.site, analysis.variables, namespaces)
            analysis.size_obstacle = analysis.work.size_obstacle(forecast, namespaces)
        return analysis.size_obstacle

    @_error_as_reason
    def rank_work(
        self,
        ranks: set[int],
        captured: Captured,
        *,
        previous: bool,
        batches: int,
        commits: int,
        ends_epoch: bool,
    ) -> str:
        """Returns the work that needs any of `ranks` in the captured step, or the step before."""
        if isinstance(analysis := self._latest, str) or not analysis.work.needs_ranks:
            return analysis if isinstance(analysis, str) else ""
        if previous:
            step = captured.step - commits
            captured = self._history.get(step) or Captured(self._id, step)
        counters = self._step_counters(analysis, captured)
        first = next((each for each in counters if each.kind != "islice"), None)
        for rank in sorted(ranks):
            forecast = self._forecast(analysis, captured)
            forecast.rank = rank
            if reason := analysis.work.rank_work(
                forecast, first, batches, commits, ends=ends_epoch, is_past=previous
            ):
                return reason
        return ""

    @_error_as_reason
    def early_end(self, captured: Captured, *, batches: int) -> str:
        """Returns a reason if the loop is known to end after a void step, with no further fetch.

        A loop ends so if it counts its steps itself, and the captured step is the last step.
        """
        if isinstance(analysis := self._latest, str):
            return analysis
        counters = self._step_counters(analysis, captured)
        return analysis.work.early_end(self._forecast(analysis, captured), counters, batches)

    def ends_training(
        self, captured: Captured, *, batches: int, commits: int, ends_epoch: bool
    ) -> bool:
        """Returns whether the captured step is known to be the last, as far as the loops tell."""
        if isinstance(analysis := self._latest, str):
            return False
        site, forecast = analysis.site, self._forecast(analysis, captured)
        counters, outer = self._step_counters(analysis, captured), site.loops[0]
        if analysis.work.early_end(forecast, counters, batches, commits):
            return True
        left = [each.left for line, each in captured.positions if line == outer.lineno]
        return ends_epoch and (0 in left or forecast.ends(site.headers[outer]))

    def _step_counters(self, analysis: _Analysis, captured: Captured) -> list[Position]:
        return [each for line, each in captured.positions if line == analysis.site.loop.lineno]

    def _forecast(self, analysis: _Analysis, captured: Captured) -> Forecast:
        site, variables = analysis.site, analysis.variables
        forecast = Forecast(site, variables, self._running(site))
        forecast.step = captured.step
        forecast.values = {
            place: value
            for place, value in captured.values.items()
            if is_plain(value)
            and place not in variables.of_rank
            and place.keys[-1] not in site.rank_words
        }
        # See `Sampler.__len__`, whose result then depends on the caller.
        samplers = self._registry.samplers
        forecast.has_lengths = not any(each._is_partial and each._accumulates for each in samplers)
        return forecast

    def _running(self, site: Site) -> Namespaces:
        """Returns the variables of the loop's thread. Kept frames would keep their objects."""
        codes = {id(each.code) for each in site.scopes}
        frames = _stack(sys._current_frames().get(self._thread))
        return {**_namespaces([f for f in frames if id(f.f_code) in codes]), **site.modules}

    def _analyse(self) -> tuple[list[FrameType], _Analysis | str]:
        frames, self._thread = self._script_frames(), threading.get_ident()
        key = tuple([(id(each.f_code), each.f_lineno) for each in frames])
        if key not in self._known:
            try:
                self._known[key] = _Analysis(frames, self._registry, self._package)
            except _ObstacleError as error:
                self._known[key] = str(error)
            except Exception as error:
                self._known[key] = _UNUSUAL.format(error)
        self._latest = self._known[key]
        return frames, self._latest

    def _script_frames(self) -> list[FrameType]:
        """Returns the frames of the script's functions, outermost first."""
        found: list[FrameType] = []
        for frame in _stack(sys._getframe(2)):
            module, code = frame.f_globals.get("__name__"), frame.f_code
            if (is_own := self._is_own.get(module)) is None:
                self._package = self._package or _calling_package(frame)
                is_own = _package(module) not in _LIBRARIES and _is_script(module, self._package)
                self._is_own[module] = is_own
            if is_own and code.co_name == "<module>":
                return [frame, *reversed(found)]
            if is_own and code.co_name[0] != "<":  # a comprehension has no statements
                found.append(frame)
        return found[::-1]


def _stack(frame: FrameType | None, last: FrameType | None = None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = None if frame is last else frame.f_back


def _calling_package(frame: FrameType) -> str:
    """Returns the package of the loop. It counts as the script even if it is installed."""
    callers = (each for each in _stack(frame) if not each.f_code.co_flags & inspect.CO_GENERATOR)
    packages = (_package(each.f_globals.get("__name__")) for each in callers)
    return next((each for each in packages if each not in _LIBRARIES), "")


def _namespaces(frames: list[FrameType]) -> Namespaces:
    functions = (each for each in frames if each.f_code.co_name != "<module>")
    return {root_of(each.f_code): loop_source.local_variables(each) for each in functions}
