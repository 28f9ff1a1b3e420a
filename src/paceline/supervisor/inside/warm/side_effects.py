"""Sees which files a process opens, and whether it has changed anything outside itself.

An audit hook would see all this. But it can never be removed, and it runs for each call of `id`,
which makes `copy.deepcopy` twice as slow. So the few functions that matter are wrapped.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from ..startup.pinned_imports import update_pathlib, watch

_CHANGES_OUTSIDE = (
    *("mkdir", "remove", "unlink", "rename", "replace", "rmdir", "link", "symlink", "utime"),
    *("truncate", "ftruncate", "chmod", "chown", "kill", "killpg", "system", "fork"),
    *("posix_spawn", "posix_spawnp"),
)
# The functions by which we pass on somebody else's call, such as one of `open`.
_PASSING_ON = ("__call__", "_open", "_open_code", "call")


def is_called_by_pinning() -> bool:
    """Says whether our caller was called by the hooks that pin the job's code, not by an import."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in _PASSING_ON and frame.f_back:
        if not str(frame.f_globals.get("__package__")).startswith("_paceline"):
            break
        frame = frame.f_back
    return "/pinned-code/" in frame.f_code.co_filename


class SideEffects:
    def __init__(self) -> None:
        self.on_read: Callable[[Any], None] = lambda _: None
        self.on_mkdtemp: Callable[[], None] = lambda: None
        self._has_changed = False
        self._socket: Any = None  # the module whose class we watch
        for name in _CHANGES_OUTSIDE:
            if hasattr(os, name):
                watch(os, name, self._changed)
        watch(os, "open", self._opened_by_flags)
        watch(sys, "audit", self._audited)
        builtins.open = watch(io, "open", self._opened)
        update_pathlib()

    def watch_sockets(self) -> None:
        """Watches sockets after an import. It does not load `socket`, as a cold start would not."""
        if not self._socket and (module := sys.modules.get("socket")):
            self._socket = module
            for name in ("connect", "connect_ex", "sendto"):
                setattr(module.socket, name, self._method(getattr(module.socket, name)))

    def saw_change_outside(self) -> bool:
        """Says whether a file or process was changed since the last call. Writes are not seen."""
        seen, self._has_changed = self._has_changed, False
        return seen or sys.modules.get("socket", self._socket) is not self._socket

    def _method(self, original: Any) -> Any:
        def method(*arguments: Any) -> Any:
            self._has_changed = True
            return original(*arguments)

        method.__name__, method.__doc__ = original.__name__, original.__doc__
        return method

    def _changed(self, *_: object, **__: object) -> None:
        self._has_changed = self._has_changed or not is_called_by_pinning()

    def _audited(self, event: str, *_: object) -> None:
        """Takes the events for which the standard library's Python code calls `sys.audit`."""
        if event == "subprocess.Popen":
            self._has_changed = True
        elif event == "tempfile.mkdtemp":
            self.on_mkdtemp()

    # The parameters of these have the names that Python's functions give them.
    def _opened(self, file: Any, mode: str = "r", *_: object, **__: object) -> None:
        if isinstance(file, (str, bytes, os.PathLike)) and not is_called_by_pinning():
            self._note(file, writes=bool(mode.strip("rbt")))

    def _opened_by_flags(self, path: Any, flags: int, *_: object, **__: object) -> None:
        if not is_called_by_pinning():
            self._note(path, writes=bool(flags & (os.O_WRONLY | os.O_RDWR)))

    def _note(self, path: Any, *, writes: bool) -> None:
        if not writes:
            self.on_read(path)
        elif path != os.devnull:
            self._has_changed = True
