"""The warm parent: it imports libraries when told to, and forks standbys or becomes a rank."""

from __future__ import annotations

import gc
import os
import sys
from importlib.machinery import PathFinder
from typing import Any

from . import forking, libraries, variables
from .channel import Channel, flush_output
from .gate import Gate
from .rank import FD_VARIABLE, Program
from .scan import Scan
from .stage import Stage, signal_handlers


class _Rejected(Exception):
    """An import that must not be kept. It cannot be undone, so this parent is spoiled."""


class Parent:
    def __init__(self, channel: Channel, program: Program) -> None:
        self._channel = channel
        self._program = program
        self._stages: list[Stage] = []
        self._baseline = variables.snapshot()
        self._handlers = signal_handlers()

    def serve(self) -> tuple[Gate, dict[str, Any], list[int]]:
        """Returns only in a process that is to be a rank."""
        while True:
            message, fds = self._channel.receive()
            if "load" in message:
                self._load(message["load"])
            elif "go" in message:
                return self.gate(), message["go"], fds
            elif standby := self._fork(fds[0]):
                self._channel = standby
                forking.refresh(sys.modules)
                gate = self.gate()
                standby.send(pid=os.getpid())
                message, fds = standby.receive()
                return gate, message["go"], fds

    def gate(self) -> Gate:
        return Gate(self._channel, self._stages, self._handlers, self._program.start_over)

    def _fork(self, fd: int) -> Channel | None:
        """Forks twice, so that the standby becomes the supervisor's child and outlives us."""
        flush_output()
        if between := forking.fork():
            os.close(fd)
            os.waitpid(between, 0)
            self._channel.send(forked=True)
            return None
        if forking.fork():
            os._exit(0)
        os.close(self._channel.fd)
        return Channel(fd)

    def _load(self, request: dict[str, Any]) -> None:
        steps = [(step["module"], step["given"]) for step in request["steps"]]
        if request["scan"]:
            steps = Scan().program(self._program.mode, self._program.target).steps
        # Libraries make much that lasts and little garbage, so collecting meanwhile is wasted.
        gc.disable()
        for dotted, given in steps:
            parts = dotted.split(".")
            for name in (".".join(parts[: depth + 1]) for depth in range(len(parts))):
                if name in sys.modules:
                    continue
                if name in request["banned"] or not _is_importable_library(name):
                    break
                try:
                    self._import(name, given, request)
                except _Rejected as rejected:
                    self._channel.send(rejected=name, why=str(rejected))
                    os._exit(0)
        # The collector writes to all that it visits, which would make each fork copy those pages.
        gc.freeze()
        gc.enable()
        flush_output()
        self._channel.send(
            pid=os.getpid(),
            reads=sorted({name for stage in self._stages for name in stage.reads}),
            installed=[e for e in sys.path if e.endswith("-packages") and os.path.isdir(e)],
            unforkable=forking.objection(self._channel.fd) if request["fork"] else None,
        )

    def _import(self, name: str, given: variables.Changes, request: dict[str, Any]) -> None:
        wanted = dict(self._baseline)
        variables.apply(given, wanted)
        variables.apply(variables.difference(variables.snapshot(), wanted))
        try:
            stage = Stage(name, variables.difference(self._baseline, wanted))
        except BaseException as error:
            raise _Rejected(f"importing it raised {type(error).__name__}") from None
        if volatile := set(request["volatile"]) & set(stage.reads) - set(given):
            raise _Rejected(f"it reads {min(volatile)}, which changes with every round")
        if banned := set(request["banned"]) & set(stage.modules):
            raise _Rejected(f"it imports {min(banned)}")
        if own := [file for file in stage.files() if not libraries.is_installed(file)]:
            raise _Rejected(f"it imports {own[0]}, which is not an installed library")
        if forking.holds_gpu_memory():
            raise _Rejected("it initialises CUDA")
        variables.apply(stage.writes, self._baseline)
        self._stages.append(stage)


def _is_importable_library(name: str) -> bool:
    if not libraries.is_library(name):
        return False
    package, _, last = name.rpartition(".")
    if not package:
        return True
    # `from package import name` loads no submodule if the package has something of that name.
    known = libraries.namespace(sys.modules.get(package))
    return last not in known and bool(PathFinder.find_spec(last, list(known.get("__path__", ()))))


def main(safe_path: bool) -> None:
    fd, _, starting_over = os.environ.pop(FD_VARIABLE).partition(",")
    program = Program(safe_path)
    parent = Parent(Channel(int(fd)), program)
    if starting_over:
        program.run(parent.gate(), None, [])
    else:
        program.run(*parent.serve())
