"""Notes in the journal what this process does to Python files, and which programs it starts."""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys

from .pinned_commands import NEW, text_of, write_targets
from .pinned_imports import Imports, Replacement, update_pathlib, watch
from .pinned_snapshot import is_library
from .pinned_sources import Current, setting

TYPE_CHECKING = False  # importing typing would slow the start of every Python process
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR
# Of programs that name no Python file. A data loader may start one for each sample.
_MAX_PROGRAMS = 100
_MAX_DIRS = 20


class Writes:
    def __init__(self, current: Current, imports: Imports, replica: str) -> None:
        self._current, self._imports, self._replica = current, imports, replica
        self._programs = 0
        self._pid = 0  # that has paused the command
        self._life: object = None

    def install(self) -> None:
        """Wraps the functions that write. An audit hook would slow `id`, and so `deepcopy`."""
        builtins.open = watch(io, "open", self._opened)
        watch(sys, "audit", self._audited)
        watchers: dict[str, Callable[..., None]] = {
            "open": self._opened_by_flags,
            "rename": self._renamed,
            "replace": self._renamed,
            "link": lambda src, dst, dst_dir_fd=None, **_: self._wrote(dst, dst_dir_fd),
            "symlink": lambda src, dst, *_, dir_fd=None, **__: self._wrote(dst, dir_fd, True),
            "remove": self._wrote,
            "unlink": self._wrote,
            "scandir": self._scanned,
        }
        for name, watcher in watchers.items():
            watch(os, name, watcher)
        os.system = Replacement(os.system, self._system, "os")
        os.putenv = Replacement(os.putenv, self._putenv, "os")
        update_pathlib()
        self._imports.on_run = self._pause_command
        atexit.register(self._resume_command)

    def _pause_command(self) -> None:
        """Notes that the shell that has started the user's Python only waits while Python runs."""
        # A warm parent may become a rank rounds after it has read the script.
        if (life := (os.getpid(), setting("round"))) != self._life:
            self._life = life
            if self._is_outermost():
                self._pid = os.getpid()
                self._note("paused", self._replica)

    def _resume_command(self) -> None:
        if os.getpid() == self._pid:
            self._note("resumed", self._replica)

    def _is_outermost(self) -> bool:
        """Says whether the replica's command, and not another Python, waits for this process."""
        pid = os.getppid()
        try:
            while not _program_of(pid).startswith(("python", "ld.so")):
                with open(f"/proc/{pid}/stat", "rb") as stat:
                    pid = int(stat.read().rpartition(b")")[2].split()[1])
            with open(f"/proc/{pid}/cmdline", "rb") as command:
                return b"/supervisor/__main__.py" in command.read()
        except OSError:
            return True

    def _note(self, kind: str, *fields: str) -> None:
        try:
            if sources := self._current():
                sources.journal.add(kind, *fields)
        except OSError:  # no job fails for a full state directory
            return

    # The parameters of these have the names that Python's functions give them.
    def _opened(self, file: Any, mode: str = "r", *_: object, **__: object) -> None:
        if mode.strip("rbt") and not isinstance(file, int):
            self._wrote(file)

    def _opened_by_flags(
        self, path: Any, flags: int, mode: int = 0, dir_fd: int | None = None
    ) -> None:
        if flags & _WRITING:
            self._wrote(path, dir_fd)

    def _renamed(
        self, src: Any, dst: Any, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        is_code = src_dir_fd is None and (os.path.islink(src) or _holds_code(os.fsdecode(src)))
        self._wrote(dst, dst_dir_fd, is_code)
        self._wrote(src, src_dir_fd, is_code)

    def _wrote(self, path: Any, dir_fd: int | None = None, always: bool = False) -> None:
        path = os.fsdecode(path)
        if (always or path.endswith((".py", ".sh"))) and (sources := self._current()):
            within = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            path = os.path.join(within, path).rstrip("/")
            if not is_library(path) and not path.startswith(sources.snapshot.directory):
                sources.note_write(path)

    def _scanned(self, path: Any = None) -> None:
        path = os.path.abspath(os.fsdecode(path or "."))
        if path not in self._imports.scanned and os.path.exists(f"{path}/__init__.py"):
            self._imports.scanned.add(path)

    def _begin(self, command: Any, cwd: Any, env: Any = None) -> str:
        words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
        targets = write_targets(text_of(list(map(os.fsdecode, words)), os.fsdecode(cwd or ".")))
        if env is not None and "/pinned-code" not in str(env.get("PYTHONPATH")):
            targets.add(NEW)  # what a Python among them writes is not seen
        self._programs += targets == {NEW}
        if not targets or (targets == {NEW} and self._programs > _MAX_PROGRAMS):
            return ""
        key = os.urandom(8).hex()
        self._note("began", key, *targets)
        return key

    def _audited(self, event: str, *arguments: Any) -> None:
        """Sees `subprocess` through its call of `sys.audit`, so we need not import it."""
        if event == "subprocess.Popen":
            frame: Any = sys._getframe()
            while frame.f_code.co_name != "_execute_child":
                frame = frame.f_back
            self._started(frame.f_locals["self"], *arguments[1:])

    def _started(self, popen: Any, command: Any, cwd: Any, env: Any) -> None:
        if not (key := self._begin(command, cwd, env)):
            return
        take_status = popen._handle_exitstatus

        def ended(*arguments: Any) -> None:
            vars(popen).pop("_handle_exitstatus", None)
            self._note("paused", key)
            take_status(*arguments)

        popen._handle_exitstatus = ended

    def _putenv(self, original: Any, name: Any, value: Any) -> Any:
        """Keeps our directory on PYTHONPATH, or the script's children would run the edited code."""
        if os.fsdecode(name) == "PYTHONPATH" and "/pinned-code" not in os.fsdecode(value):
            value = ":".join(filter(None, [self._replica, os.fsdecode(value)]))
        return original(name, value)

    def _system(self, original: Any, command: Any) -> Any:
        key = self._begin(command, None)
        try:
            return original(command)
        finally:
            if key:
                self._note("paused", key)


def _program_of(pid: int) -> str:
    return os.path.basename(os.readlink(f"/proc/{pid}/exe"))


def _holds_code(directory: str) -> bool:
    for count, (_, _, names) in enumerate(os.walk(directory)):
        if count == _MAX_DIRS or any(name.endswith(".py") for name in names):
            return count < _MAX_DIRS
    return False
