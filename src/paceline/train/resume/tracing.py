"""Calls a function when the script reaches a place where it does not call this library.

Tracing slows Python down. So it is on only before the script's loop and after its last step.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any

from . import loop_source

Handler = Callable[[FrameType, str], bool]  # it gets the event, and returns whether it is finished
_handlers: dict[Handler, Collection[str]] = {}
_functions: set[str] = set()
_earlier: Any = None  # the trace function of a debugger or of a coverage tool


def name_of(code: CodeType) -> str:
    """Returns a name for a function that is the same in every round."""
    return f"{code.co_filename.rpartition('/')[2]}:{code.co_name}"


def watch(functions: Collection[str], handler: Handler) -> None:
    """Calls `handler` before each line of these functions, and when they return."""
    global _earlier
    _earlier = _earlier if _handlers else sys.gettrace()
    _handlers[handler] = functions
    _functions.update(functions)
    for frame in loop_source.callers():
        if name_of(frame.f_code) in functions:
            frame.f_trace = _on_event
    sys.settrace(_on_call)


def stop(handler: Handler) -> None:
    if _handlers.pop(handler, None) is not None and not _handlers:
        sys.settrace(_earlier)


def after_step(code: CodeType, line: int, action: Callable[[], None]) -> None:
    """Calls `action` when the loop around this line begins its next pass, or ends normally."""
    loop, _ = loop_source.rest_of_loop(code.co_filename, line)
    handled = sys.exc_info()[1]

    def handle(frame: FrameType, event: str) -> bool:
        if frame.f_code is not code:
            return False
        if event == "return" and "RETURN" not in dis.opname[code.co_code[frame.f_lasti]]:
            return not code.co_flags & inspect.CO_GENERATOR  # a `yield`, or else an exception
        if event != "return" and line <= frame.f_lineno <= loop.end_lineno:
            return False
        if sys.exc_info()[1] is handled:
            action()
        return True

    watch([name_of(code)], handle)


def _on_call(frame: FrameType, *_: object) -> Any:
    return _on_event if name_of(frame.f_code) in _functions else None


def _on_event(frame: FrameType, event: str, _: object) -> None:
    name = name_of(frame.f_code)
    for handler in [each for each in _handlers if name in _handlers[each] and event != "exception"]:
        is_finished = True
        try:
            is_finished = handler(frame, event)
        finally:
            # Python now copies `f_locals` back to the frame, and `local_variables` has emptied it.
            _ = frame.f_locals
            if is_finished:
                stop(handler)
