"""Saves and restores the numbers that the script keeps in the variables of its loop.

A repeated step computes another loss, so its commit gives the variables their saved values. A best
score and the sums of an epoch would start anew, so they are restored as the script enters its loop.
"""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import numbers
import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

import torch

from . import loop_source, loop_variables, tracing
from .after_commit import CommitSite, script_frames
from .loop_variables import CLOCK

# The key is the name of a metric, or a function, its variable and the path into that variable.
Values = dict[Any, Any]
_SCORES = "the keys of the scores"
# A request to stop that came from outside would end the resumed run as well.
_OF_STOPS = re.compile(r"stop|exit|quit|halt|kill|signal|preempt|interrupt|terminat|flag|done")
_MAX_OUTPUT, _MAX_ITEMS, _DEPTH = 1 << 16, 64, 2


class Variables:
    """Copies the variables at each commit."""

    def __init__(self) -> None:
        self._members: Values = {}  # of objects, at the last commit
        self._changing: set[Any] = set()  # those members that are results, and not settings
        self._scores: Values = {}
        self._saved: Values = {}  # until the script has them again
        self._earlier_scores: Values = {}
        self._set_before_commit: set[str] = set()
        self._is_first: bool | None = None  # of this round's commits

    def expect(self, saved: Values) -> None:
        """Takes the restored values, and gives the script its scores as it enters its loop."""
        self._saved = {key: value for key, value in saved.items() if type(key) is tuple}
        self._changing = set(self._saved)
        self._scores = {key: saved[key] for key in saved.get(_SCORES, ())}
        if self._scores:
            tracing.watch({function for function, _ in self._scores}, self._restore_scores)

    def restore_sums(self) -> None:
        """Call it when the script begins the batches of an epoch that it had begun before."""
        for frame in script_frames() if self._saved else ():
            self._restore(frame, _carried(frame).sums)

    def at_commit(
        self, site: CommitSite | None, metrics: Mapping[str, Any], *, may_repeat: bool
    ) -> Values:
        """Returns the values to save. `may_repeat` says that a resumed run may repeat this step."""
        tracing.stop(self._restore_scores)
        found = {k: _copy(v) for k, v in metrics.items() if may_repeat and _is_scalar(v)}
        members, self._members, self._saved = self._members, {}, {}
        if site is None or not (may_repeat or site.carried):
            return found
        for frame in script_frames():
            found.update(_numbers(frame, _carried(frame).sums))
            found.update(self._results(frame, site) if may_repeat else {})
            may_repeat &= frame.f_code is not site.code
        self._changing |= {k for k, v in self._members.items() if _differs(v, members.get(k, v))}
        # A meter is right only with its count, so an object's numbers are restored together.
        measured = {k[:-1] for k in self._changing if type(self._members.get(k, 0)) is not int}
        found.update(
            {k: v for k, v in self._members.items() if k in self._changing and k[:-1] in measured}
        )
        self._is_first, self._earlier_scores = self._is_first is None, self._scores
        return {**found, **self.scores()} if site.carried else found

    def must_wait(self) -> bool:
        """Returns whether this step has a new best score, or has numbers that may be settings."""
        is_unknown = any(_is_float(v) and k not in self._changing for k, v in self._members.items())
        return bool(self._is_first and is_unknown) or any(
            float(value) != float({**self._scores, **self._earlier_scores}[key])
            for key, value in self._scores.items()
            if key[1] in self._set_before_commit
        )

    def scores(self, *, is_exiting: bool = False) -> Values:
        """Returns the present scores, or the last known scores if the script has left its loop."""
        for frame in () if is_exiting else script_frames():
            self._scores = {**self._scores, **_numbers(frame, _carried(frame).scores)}
        return {**self._scores, _SCORES: [*self._scores]} if self._scores else {}

    def _results(self, frame: FrameType, site: CommitSite) -> Values:
        """Returns what this step has computed, and notes the members of objects."""
        step = loop_variables.of_step(frame.f_code.co_filename, frame.f_lineno)
        later = step.later.union(*(each.uses.names for each in site.effects))
        function, variables = tracing.name_of(frame.f_code), _variables(frame)
        self._set_before_commit.update(step.sources)
        found: dict[str, Any] = {}
        for name, words in step.sources.items():
            value: Any = variables.get(name)
            is_output = type(value) is torch.Tensor and value.requires_grad
            is_whole = isinstance(value, numbers.Integral) or type(value).__name__[:4] == "bool"
            is_result = (is_output or _is_float(value) or (is_whole and "item" in words)) and not (
                _OF_STOPS.search(name)
            )
            is_result &= not (is_whole and any(map(_OF_STOPS.search, words)))
            is_derived = (is_whole or _is_float(value)) and words & found.keys()
            if (is_result or is_derived) and name not in step.excluded:
                found[name] = value
        for name in (variables.keys() & later) - step.excluded - found.keys():
            if not isinstance(variables[name], numbers.Integral):
                self._members.update(_members(variables[name], (function, name), later))
        return {
            (function, name): _copy(value)
            for name, value in found.items()
            if name in later and (not torch.is_tensor(value) or value.numel() <= _MAX_OUTPUT)
        }

    def _restore(self, frame: FrameType, names: Collection[str]) -> None:
        for key in {(tracing.name_of(frame.f_code), name) for name in names} & self._saved.keys():
            _assign(frame, key[1:], self._saved.pop(key))

    def _restore_scores(self, frame: FrameType, _: str) -> bool:
        self._restore(frame, _carried(frame).scores)
        return not self._saved.keys() & self._scores.keys()


def restore(metrics: Mapping[str, Any], saved: Values) -> None:
    """Gives the metrics and the variables of a repeated step their saved values."""
    for name in metrics.keys() & saved.keys():
        if _is_scalar(metrics[name]):
            metrics[name].data.copy_(saved[name])
    for frame in script_frames():
        for key, value in saved.items():
            if type(key) is tuple and key[0] == tracing.name_of(frame.f_code):
                _assign(frame, key[1:], value)


def take_back_counters(step: int) -> None:
    """Lowers the loop's own copies of `state.step`, because the last step will count again."""
    running = [e for e in script_frames() if not e.f_code.co_flags & inspect.CO_GENERATOR]
    for frame in running[:1]:
        names = loop_source.batch_variables(frame)
        for name, value in _variables(frame).items():
            if name in names and type(value) is int and value == step:
                _assign(frame, (name,), step - 1)


def _carried(frame: FrameType) -> loop_variables.Carried:
    return loop_variables.carried(frame.f_code.co_filename, frame.f_lineno)


def _variables(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **loop_source.local_variables(frame)}


def _is_scalar(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1


def _is_float(value: Any) -> bool:
    is_real = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return is_real or _is_scalar(value)


def _is_number(value: Any) -> bool:
    return _is_scalar(value) or (type(value) is not bool and isinstance(value, numbers.Real))


def _copy(value: Any) -> Any:
    """Returns a copy that loads with `weights_only`, which a number of NumPy does not."""
    if torch.is_tensor(value):
        return value.detach().clone()
    return value.item() if hasattr(value, "item") else value


def _differs(value: Any, other: Any) -> bool:
    """Counts every tensor as changed, because reading a tensor waits for its device."""
    return torch.is_tensor(value) or torch.is_tensor(other) or bool(value != other)


def _numbers(frame: FrameType, names: Collection[str]) -> Values:
    variables = _variables(frame) if names else {}
    found = [name for name in names if _is_number(variables.get(name))]
    return {(tracing.name_of(frame.f_code), name): _copy(variables[name]) for name in found}


def _members(value: Any, path: tuple[Any, ...], later: Collection[str]) -> Iterator[Any]:
    """Yields the numbers in a value that the later code mentions. It runs no code of the script."""
    kind, items = type(value), {}
    if CLOCK.search(str(path[-1])) or _OF_STOPS.search(str(path[-1])):
        return
    if issubclass(kind, (numbers.Real, torch.Tensor)):
        yield from [(path, _copy(value))] if _is_number(value) else []
    elif len(path) >= 2 + _DEPTH or issubclass(kind, (type, ModuleType)):
        return
    elif issubclass(kind, (dict, tuple)) and len(value) <= _MAX_ITEMS:
        items = dict(value if issubclass(kind, dict) else enumerate(value))
    elif kind in (list, deque):
        items = {-1: value[-1]} if value else {}
    elif kind.__dictoffset__:
        own = object.__getattribute__(value, "__dict__")
        items = {name: each for name, each in own.items() if name in later}
        if any(map(_is_float, items.values())):
            items.update({name: each for name, each in own.items() if type(each) in (int, float)})
    for key, each in items.items():
        if type(key) in (str, int):
            yield from _members(each, (*path, key), later)


def _replaced(holder: Any, path: tuple[Any, ...], value: Any) -> Any:
    """Returns `holder` with `value` at the path. It changes the holder in place if it can."""
    if not path and not torch.is_tensor(value):
        return type(holder)(value) if type(holder).__module__ == "numpy" else value
    if not path and torch.is_tensor(holder) and holder.requires_grad:
        holder.data.copy_(value.reshape_as(holder))
        return holder
    if not path:
        return value.to(holder.device if torch.is_tensor(holder) else value.device, copy=True)
    if isinstance(holder, tuple):
        return getattr(holder, "_make", type(holder))(_replaced(list(holder), path, value))
    items = holder if isinstance(holder, (dict, list, deque)) else vars(holder)
    items[path[0]] = _replaced(items[path[0]], path[1:], value)
    return holder


def _assign(frame: FrameType, path: tuple[Any, ...], value: Any) -> None:
    own = frame.f_locals
    # A repeated step may lack a value, or have a batch of another size.
    with contextlib.suppress(LookupError, TypeError, RuntimeError):
        scope = own if path[0] in own else frame.f_globals
        scope[path[0]] = _replaced(scope[path[0]], path[1:], value)
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # before Python 3.13
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
