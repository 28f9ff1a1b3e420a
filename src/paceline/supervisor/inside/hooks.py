"""Ways to see what the import system and the interpreter do, without showing in tracebacks."""

from __future__ import annotations

import _frozen_importlib
import sys
from _functools import partial  # type: ignore[import-not-found]
from collections.abc import Callable
from types import FunctionType
from typing import Any

machinery: Any = _frozen_importlib
_CHANGES_OUTSIDE = (
    *("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink", "os.utime"),
    *("os.truncate", "os.chmod", "os.chown", "os.kill", "os.killpg", "os.system", "os.fork"),
    *("os.posix_spawn", "subprocess.Popen", "socket.connect", "socket.sendto", "mmap.__new__"),
)
# The functions by which pinning passes on somebody else's call, such as one of `open`.
_PASSING_ON = ("__call__", "_open", "_open_code", "call")


def replace_in_importlib(name: str, function: Callable[..., Any]) -> None:
    """A finder on `sys.meta_path` would be public, but it is not told when an import ends."""
    assert isinstance(function, FunctionType)
    # Under this file name, tracebacks and warnings pass over the frame as over importlib's own.
    file = machinery._gcd_import.__code__.co_filename
    function.__code__ = function.__code__.replace(co_filename=file)
    setattr(machinery, name, function)


def is_called_by_pinning() -> bool:
    """Whether our caller was called by the hooks that pin the job's code, and not by an import."""
    frame: Any = sys._getframe(2)
    while _is_pinning(frame) and frame.f_code.co_name in _PASSING_ON:
        frame = frame.f_back
    return _is_pinning(frame)


def _is_pinning(frame: Any) -> bool:
    return frame is not None and "/pinned-code/" in frame.f_code.co_filename


class Audit:
    """An audit hook can never be removed, so while nobody listens it runs no Python code."""

    def __init__(self) -> None:
        self._seen: set[object] = set()
        noted = dict.fromkeys(_CHANGES_OUTSIDE, property(self._seen.add))
        self._idle = (getattr, (type("Events", (), noted)(),), None, None)
        self._hook = partial(getattr, *self._idle[1])
        sys.addaudithook(self._hook)

    def listen(self, listener: Callable[[str, tuple[Any, ...]], None] | None) -> None:
        self._hook.__setstate__((listener, (), None, None) if listener else self._idle)

    def saw_change_outside(self) -> bool:
        """Of a file or another process, since the last call. Writes are not seen."""
        seen = bool(self._seen)
        self._seen.clear()
        return seen
