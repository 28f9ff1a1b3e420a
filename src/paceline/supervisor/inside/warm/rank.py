"""Runs the user's program in this process, the way that the interpreter itself would."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import builtins
import os
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from ..channel import Channel, flush_output
from . import forking, variables
from .import_hook import ImportHook
from .libraries import namespace
from .recorder import Recorder

FD_VARIABLE = "PACELINE_WARM_FD"
INTERPRETER_VARIABLE = "PACELINE_WARM_INTERPRETER"
_STALE_EXIT_CODE = 75
_INSIDE = os.path.dirname(os.path.dirname(__file__))
_TIMEOUT_SECONDS = 1.0


class Program:
    def __init__(self, safe_path: bool) -> None:
        """Sets `sys.argv` and `sys.path` at once, because imports of libraries read them."""
        self._spelled = os.environ.pop(INTERPRETER_VARIABLE)
        self._boot_file, self.mode, self.target, *arguments = sys.argv
        self._set_arguments(arguments)
        script = self.mode == "script"
        self._cwd = os.getcwd()
        if not safe_path:
            directory = os.path.dirname(_real_path(self.target)) if script else self._cwd
            sys.path.insert(0, "" if self.mode == "-c" else directory)
        # Whatever an import does to these belongs to that import, not to the rank's start.
        self._env = variables.snapshot()
        self._pid = os.getpid()
        self._writes: int | None = None
        self.recorder = Recorder()

    def run(self, import_hook: ImportHook, go: dict[str, Any] | None, fds: list[int]) -> None:
        if go:
            self._become_rank(import_hook, go, fds)
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
        self.recorder.side_effects.saw_change_outside()  # only later changes are the script's
        self._writes = _scripts_writes(import_hook.channel)
        if go and go["recheck"] and (file := self.recorder.stamps.changed()):
            self.start_over(import_hook.channel, "", f"{file} has changed")
        import_hook.open(main)
        try:
            self._execute(vars(main))
        except BaseException as error:
            _limit_jax_shutdown(error)
            if not isinstance(error, SystemExit):
                _leave_out_our_frames()
            raise
        finally:
            # The work is done; an import in an exit handler is no reason to do it again.
            import_hook.checking = False

    def start_over(self, channel: Channel, module: str, why: str) -> NoReturn:
        """Abandons the warm start, because `module` is not what a cold start would get."""
        flush_output()
        alone = not self._has_acted(channel)
        channel.send(stale=module, why=why, alone=alone)
        if not alone:
            if os.getpid() != self._pid:  # the rank might wait for this worker for ever
                os.kill(self._pid, _signal.SIGKILL)
            os._exit(_STALE_EXIT_CODE)
        os.chdir(self._cwd)
        os.set_inheritable(channel.fd, True)
        ours = {FD_VARIABLE: f"{channel.fd},over", INTERPRETER_VARIABLE: self._spelled}
        os.execve(self._boot[0], self._boot, {**self._env, **ours})

    def _has_acted(self, channel: Channel) -> bool:
        """Says whether anyone could notice if the script started again in the same round."""
        return (
            os.getpid() != self._pid
            or forking.holds_socket(channel.fd)
            or self.recorder.side_effects.saw_change_outside()
            or self._writes is None
            or self._writes != _scripts_writes(channel)
        )

    def _set_arguments(self, arguments: list[str]) -> None:
        interpreter, script = self._spelled.split("\n"), self.mode == "script"
        ours = [self._boot_file, self.mode, self.target]
        self._boot = [sys.executable, *interpreter[1:], *ours, *arguments]
        sys.argv[:] = [self.target if script else self.mode, *arguments]
        if hasattr(sys, "orig_argv"):
            how = [] if script else [self.mode]
            sys.orig_argv = [*interpreter, *how, self.target, *arguments]

    def _become_rank(self, import_hook: ImportHook, go: dict[str, Any], fds: list[int]) -> None:
        flush_output()
        for standard, fd in enumerate(fds[:3]):  # any further one only has to stay open
            os.dup2(fd, standard)
            os.close(fd)
        if go.get("umask", -1) >= 0:
            os.umask(go["umask"])
        self._set_arguments(go["arguments"])
        variables.apply(go["changes"], self._env)
        variables.apply(variables.difference(variables.snapshot(), self._env))
        self._pid = os.getpid()
        if go["code"]:
            self.mode, self.target, import_hook.checking = "-c", go["code"], False

    def _execute(self, main: dict[str, Any]) -> None:
        if self.mode == "-m":
            __import__("runpy")._run_module_as_main(self.target)
        elif self.mode == "-c":
            exec(compile(self.target, "<string>", "exec", dont_inherit=True), main)
        else:
            path = os.path.join(self._cwd, self.target)
            loader = SourceFileLoader("__main__", path)
            try:
                source = loader.get_data(path)
            except OSError as error:
                reason = f"[Errno {error.errno}] {error.strerror}"
                python = self._spelled.partition("\n")[0]
                print(f"{python}: can't open file {path!r}: {reason}", file=sys.stderr)
                sys.exit(2)
            main.update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(source, path, "exec", dont_inherit=True), main)


def _real_path(script: str) -> str:
    """Resolves the path as it was when the job was submitted, if the job's code is pinned."""
    resolve = getattr(sys.modules.get("_paceline_pinned"), "real_path", os.path.realpath)
    return str(resolve(script))


def _scripts_writes(channel: Channel) -> int | None:
    """Counts this process's writes to anything but the channel, where the system reports them."""
    try:
        with open("/proc/self/io", "rb") as counts:
            return int(counts.read().partition(b"syscw:")[2].split()[0]) - channel.writes
    except (OSError, IndexError):
        return None


def _leave_out_our_frames() -> None:
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and trace.tb_frame.f_code.co_filename.startswith(_INSIDE):
            trace = trace.tb_next
        sys.excepthook = theirs
        theirs(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook


def _limit_jax_shutdown(error: BaseException) -> None:
    """Limits JAX's exit handler, which waits five minutes for every rank and then aborts."""
    state = namespace(sys.modules.get("jax._src.distributed")).get("global_state")
    if not (code := _exit_code(error)) or state is None or not getattr(state, "client", None):
        return
    shut_down = state.shutdown
    begun, ended = _thread.allocate_lock(), _thread.allocate_lock()

    def watch() -> None:
        begun.acquire()
        if not ended.acquire(timeout=_TIMEOUT_SECONDS):
            flush_output()
            os._exit(code)

    def watched() -> None:
        state.shutdown = shut_down
        begun.release()
        try:
            shut_down()
        finally:
            ended.release()

    begun.acquire()
    ended.acquire()
    # Now, because newer Pythons start no thread in an exit handler.
    _thread.start_new_thread(watch, ())
    state.shutdown = watched


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
        return (error.code or 0) & 0xFF
    return 130 if isinstance(error, KeyboardInterrupt) else 1
