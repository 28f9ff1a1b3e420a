"""Runs the user's program in this process, the way that the interpreter itself would."""

from __future__ import annotations

import builtins
import os
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from . import farewell, forking, variables
from .channel import Channel, flush_output
from .gate import Gate

FD_VARIABLE = "PACELINE_WARM_FD"
INTERPRETER_VARIABLE = "PACELINE_WARM_INTERPRETER"
_STALE_EXIT_CODE = 75
_HERE = os.path.dirname(__file__)


class Program:
    def __init__(self, safe_path: bool) -> None:
        """Sets `sys.argv` and `sys.path` at once: libraries look at them while being imported."""
        self._spelled = os.environ.pop(INTERPRETER_VARIABLE)
        interpreter = self._spelled.split("\n")
        self._boot = [sys.executable, *interpreter[1:], *sys.argv]
        self.mode, self.target, *arguments = sys.argv[1:]
        script = self.mode == "script"
        sys.argv[:] = [self.target if script else self.mode, *arguments]
        if hasattr(sys, "orig_argv"):
            how = [] if script else [self.mode]
            sys.orig_argv = [*interpreter, *how, self.target, *arguments]
        self._cwd = os.getcwd()
        if not safe_path:
            folder = os.path.dirname(os.path.realpath(self.target)) if script else self._cwd
            sys.path.insert(0, "" if self.mode == "-c" else folder)
        # Whatever an import does to these belongs to that import, not to the rank's start.
        self._env = variables.snapshot()
        self._pid = os.getpid()

    def run(self, gate: Gate, go: dict[str, Any] | None, fds: list[int]) -> None:
        if go:
            self._take_over(gate, go, fds)
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
        gate.open(main)
        try:
            self._execute(vars(main))
        except BaseException as error:
            farewell.cut_short(error)
            if not isinstance(error, SystemExit):
                _leave_out_our_frames()
            raise
        finally:
            # The work is done; an import in an exit handler is no reason to do it again.
            gate.checking = False

    def start_over(self, channel: Channel, module: str, why: str) -> NoReturn:
        """Gives up the warm start, because `module` is not what a cold start would get."""
        # Once a rank is connected to others, they must start over with it.
        alone = os.getpid() == self._pid and not forking.holds_socket(channel.fd)
        flush_output()
        channel.send(stale=module, why=why, alone=alone)
        if not alone:
            os._exit(_STALE_EXIT_CODE)
        os.chdir(self._cwd)
        os.set_inheritable(channel.fd, True)
        ours = {FD_VARIABLE: f"{channel.fd},over", INTERPRETER_VARIABLE: self._spelled}
        os.execve(self._boot[0], self._boot, {**self._env, **ours})

    def _take_over(self, gate: Gate, go: dict[str, Any], fds: list[int]) -> None:
        flush_output()
        for standard, fd in enumerate(fds[:3]):  # any further one only has to stay open
            os.dup2(fd, standard)
            os.close(fd)
        variables.apply(go["changes"], self._env)
        variables.apply(variables.difference(variables.snapshot(), self._env))
        self._pid = os.getpid()
        if go["code"]:
            self.mode, self.target, gate.checking = "-c", go["code"], False

    def _execute(self, main: dict[str, Any]) -> None:
        if self.mode == "-m":
            __import__("runpy")._run_module_as_main(self.target)
        elif self.mode == "-c":
            exec(compile(self.target, "<string>", "exec", dont_inherit=True), main)
        else:
            path = os.path.join(self._cwd, self.target)
            try:
                with open(path, "rb") as script:
                    source = script.read()
            except OSError as error:
                reason = f"[Errno {error.errno}] {error.strerror}"
                python = self._spelled.partition("\n")[0]
                print(f"{python}: can't open file {path!r}: {reason}", file=sys.stderr)
                sys.exit(2)
            main.update(__file__=path, __cached__=None)
            main["__loader__"] = SourceFileLoader("__main__", path)
            exec(compile(source, path, "exec", dont_inherit=True), main)


def _leave_out_our_frames() -> None:
    theirs = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
            trace = trace.tb_next
        sys.excepthook = theirs
        theirs(kind, error.with_traceback(trace), trace)

    sys.excepthook = hook
