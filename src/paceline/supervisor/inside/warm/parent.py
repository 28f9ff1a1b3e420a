"""Imports libraries when the supervisor asks, and forks standbys or becomes a rank."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import Any

from ..channel import Channel, flush_output
from . import forking, libraries, settings, variables
from .import_hook import ImportHook
from .rank import FD_VARIABLE, Program
from .scan import Scan
from .stage import in_order

# Of the messages. A supervisor outlives an upgrade, and then starts us from the new files.
_VERSION = 2


class _Rejected(Exception):
    """An import that must not be kept. It cannot be undone, so this parent must exit."""


class Parent:
    def __init__(self, channel: Channel, program: Program) -> None:
        self._channel = channel
        self._program = program
        self._recorder = program.recorder
        self._banned: set[str] = set()
        self._first_bans: set[str] = set()
        self._baseline, self._first_env = variables.snapshot(), variables.snapshot()
        # A sitecustomize or a .pth file may have done either of these before we started.
        self._may_be_seeded = bool(settings.generators())
        self._holds_code = getattr(sys.modules.get("_paceline_pinned"), "has_run_code", False)
        self._code_link = self._baseline.get("PYTHONPATH", "").partition(":")[0] + "/code/current"
        self._code = os.path.realpath(self._code_link)
        self._scanned: list[dict[str, Any]] | None = None

    def serve(self) -> tuple[ImportHook, dict[str, Any], list[int]]:
        """Serves the supervisor's requests. It returns only in a process that is to be a rank."""
        while True:
            message, fds = self._channel.receive()
            if "load" in message:
                self._load(message["load"])
            elif "check" in message:
                self._channel.send(outdated=self._outdated(**message["check"]))
            elif "go" in message:
                return self.import_hook(), message["go"], fds
            elif standby := self._fork(fds[0]):
                self._channel = standby
                self._recorder.unique_values.renew()
                import_hook = self.import_hook()
                standby.send(pid=os.getpid())
                message, fds = standby.receive()
                return import_hook, message["go"], fds

    def import_hook(self) -> ImportHook:
        return ImportHook(self._channel, self._recorder, self._banned, self._program.start_over)

    def _outdated(
        self, changed: list[str], unwatched: list[str], arguments: list[str], files: bool
    ) -> bool:
        """Says whether a new parent would differ, now that these variables have other values."""
        stages = self._recorder.stages
        reads = {name for stage in stages for each in stage.segments for name in each.reads}
        native = {file for stage in stages for file in stage.native} if unwatched else set()
        return (
            not reads.isdisjoint(changed)
            or any(libraries.is_read_at_start(name) for name in changed)
            or any(libraries.native_code_may_read(native, name) for name in unwatched)
            or any(stage.arguments and stage.arguments[1:] != arguments for stage in stages)
            or any(stage.may_list(name) for stage in stages for name in unwatched)
            or self._new_code_differs()
            or (files and self._recorder.stamps.changed() is not None)
        )

    def _new_code_differs(self) -> bool:
        """Says whether the code from a `restart` has other first imports, or shadows a library."""
        before, self._code = self._code, os.path.realpath(self._code_link)
        if before == self._code:
            return False
        variables.apply(variables.difference(variables.snapshot(), self._first_env))
        return (
            self._holds_code
            or any(stage.other_code() for stage in self._recorder.stages)
            or self._scanned not in (None, self._scan())
        )

    def _scan(self) -> list[dict[str, Any]]:
        return Scan(self._first_bans).program(self._program.mode, self._program.target)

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
        if request.get("version") != _VERSION:
            sys.exit("Paceline was upgraded while this replica ran; suspend and resume the job")
        steps = request["steps"]
        self._banned = set(request["banned"])
        if request["scan"]:
            self._first_bans = self._banned
            steps = self._scanned = self._scan()
        # Libraries make much that lasts and little garbage, so collecting meanwhile is wasted.
        gc.disable()
        for at, step in enumerate(steps):
            for name in _import_chain(step["module"]):
                if name in sys.modules:
                    continue
                if not (libraries.may_preload(name, self._banned) and _is_importable(name)):
                    break
                try:
                    self._import(name, step, request["volatile"])
                except _Rejected as rejected:
                    self._channel.send(rejected=name, why=str(rejected), step=at)
                    os._exit(0)
        # The collector writes to all that it visits, which would make each fork copy those pages.
        gc.freeze()
        gc.enable()
        flush_output()
        self._channel.send(
            pid=os.getpid(), unforkable=self._why_unforkable() if request["fork"] else None
        )

    def _why_unforkable(self) -> str | None:
        if self._may_be_seeded:
            return "code that Python runs at its start may have seeded a random generator"
        return forking.why_unforkable(self._channel.fd)

    def _import(self, name: str, step: dict[str, Any], volatile: list[str]) -> None:
        wanted, home = dict(self._baseline), os.getcwd()
        variables.apply(step["given"], wanted)
        variables.apply(variables.difference(variables.snapshot(), wanted))
        try:
            os.chdir(step.get("folder") or home)
            stages = self._recorder.record(name, variables.difference(self._baseline, wanted))
            os.chdir(home)
        except BaseException as error:
            raise _Rejected(f"importing it raised {type(error).__name__}") from None
        if self._recorder.problem:
            raise _Rejected(self._recorder.problem)
        for segment in in_order(stages):
            if read := set(volatile) & set(segment.reads) - set(step["given"]):
                raise _Rejected(f"it reads {min(read)}, which changes with every round")
            if both := set(step.get("altered", ())) & set(segment.values):
                raise _Rejected(f"it sets {min(both)}, which the script has already changed")
            variables.apply(segment.writes, self._baseline)
        for stage in stages:
            if banned := self._banned & set(stage.modules):
                raise _Rejected(f"it imports {min(banned)}")
            if own := [file for file in stage.files() if not libraries.is_installed(file)]:
                raise _Rejected(f"it imports {own[0]}, which is not an installed library")
        if forking.holds_gpu_memory():
            raise _Rejected("it initializes CUDA")


def _import_chain(dotted: str) -> Iterator[str]:
    """Yields the modules that `import` loads in turn. Load each before asking for the next."""
    name, *rest = dotted.split(".")
    yield name
    while rest:
        last = rest.pop(0)
        # Hugging Face's packages import a class's module only when the class is asked for.
        lazy = libraries.namespace(sys.modules.get(name)).get("_class_to_module", {})
        if not rest and isinstance(home := lazy.get(last), str) and home != last:
            last, *rest = (*home.split("."), last)
        name = f"{name}.{last}"
        yield name


def _is_importable(name: str) -> bool:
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
        program.run(parent.import_hook(), None, [])
    else:
        program.run(*parent.serve())
