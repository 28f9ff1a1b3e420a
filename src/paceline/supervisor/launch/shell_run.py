"""Represents one run of a shell, from its first line to its exit, with its calls of launchers."""

import asyncio
import os
import signal
import stat
from collections.abc import Mapping

from paceline.protocol.commands.launchers import always_calls_launcher
from paceline.protocol.environment import environment, rank_facts
from paceline.protocol.messages import Exit, Order

from ..context import Context
from ..output.capture import Capture
from ..process import procfs
from ..process.group import Group, failed_to_start, refusal
from ..tasks import background
from .interception import Call
from .program import Program
from .ranks import Ranks

TERMINATED = 128 + signal.SIGTERM
_TRAP_SECONDS = 0.25  # a shell that outlives SIGTERM by this long has a trap for it
_MAX_LATE_CALLS = 8  # more of them, from a shell that was told to end, are a loop of retries


class ShellRun:
    def __init__(self, context: Context, program: Program, order: Order, *, is_rank: bool) -> None:
        """Starts the shell. It `is_rank` unless it is known to call a launcher."""
        self.pending: tuple[Call, Ranks] | None = None
        self.fatal_error: Exit | None = None  # why the shell must not go on
        self.latest: Call | None = None  # which is under way, unless it has been answered
        self.overlapped = self.ending = False
        self.output: list[Capture] = []
        self._late_calls = self._pid = 0
        self._changed = asyncio.Event()
        self._group = Group(context.children, lambda _: self._changed.set())
        known = rank_facts(order["place"], context.setup["processes"], 1, 0)
        env = environment(program.env, order, known, context.setup, python=False)
        self._defaults = {name: env[name] for name in env.keys() - program.env.keys()}
        rank, what = (known["rank"], "") if is_rank else (None, "the shell")
        # A script's streams stay a rank's in every round, also once its call has become known.
        is_wrapper = always_calls_launcher(context.setup["main"]["command"])
        source = "@shell" if is_wrapper else known["rank"]
        sink = context.output.sink(str(source))
        with context.output.open(sink, reads_input=source == 0) as (streams, out, err):
            inputs = (os.fstat(streams.stdin), os.stat(os.devnull))
            self._own_streams, self.output = {out.identity, err.identity}, [out, err]
            self._own_inputs = {(status.st_dev, status.st_ino) for status in inputs}
            try:
                command = program.command_of(0, env, order["wiring"])
                child = context.children.spawn(command, env, program.cwd, streams)
            except OSError as error:
                self._group.record(failed_to_start(error, rank, what))
            else:
                self._pid = child.pid
                self._group.add(child, [out, err], rank, what)

    @property
    def exit(self) -> Exit | None:
        return next(iter(self._group.exits), None)

    async def wait(self) -> None:
        await self._group.wait()

    async def call_or_exit(self) -> None:
        while True:
            if self.pending and self.pending[0].hung_up.done():
                self.answer(0)
            if self.pending or self.fatal_error or self.exit:
                return
            self._changed.clear()
            await self._changed.wait()

    def own_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns a call's environment without the defaults that we gave the shell."""
        return {name: value for name, value in env.items() if self._defaults.get(name) != value}

    def take(self, call: Call, ranks: Ranks) -> None:
        for name, fd in list(call.streams.items()):
            status = os.fstat(fd)
            own = self._own_inputs if name == "stdin" else self._own_streams
            if (status.st_dev, status.st_ino) in own:
                del call.streams[name]
        ranks.redirects, ranks.shell_output = call.streams, self.output
        ranks.umask = call.umask
        self.pending = call, ranks
        self._changed.set()

    def answer(self, code: int) -> None:
        if self.pending:
            self.pending[0].answer(code)
        self.pending = None

    def refuse(self, launcher: str, why: str) -> None:
        """Fails the round. An exit code alone would be lost on a shell without `set -e`."""
        self.fatal_error = refusal(launcher, why)
        self._changed.set()

    def reject_late_call(self, call: Call) -> None:
        """Fails a call that comes after the shell was told to end."""
        call.answer(TERMINATED)
        self._late_calls += 1
        if self._late_calls > _MAX_LATE_CALLS:
            self._group.stop(0)

    def stop(self, grace: float) -> None:
        """Stops the shell and lets its traps run. A further call can shorten the grace period."""
        was_ending, self.ending, self.pending = self.ending, True, None
        if self.exit:
            return
        call = None if was_ending or not self.latest or self.latest.over() else self.latest
        waiting = (call and procfs.ancestors(call.pid)) or []
        self._group.stop(grace)
        # Before the call returns, or a nested script or a subshell would go on to its next line.
        for pid in waiting:
            if pid != self._pid:
                self._group.signalled.add(pid)
                procfs.send_signal([pid], signal.SIGTERM)
        if call:
            background(self._fail(call, waiting))

    async def _fail(self, call: Call, waiting: list[int]) -> None:
        """Fails the call even behind `| tee`, because a shell with a trap outlives SIGTERM."""
        output = call.streams.get("stdout")
        if waiting and output is not None and stat.S_ISFIFO(os.fstat(output).st_mode):
            await asyncio.wait([call.hung_up], timeout=_TRAP_SECONDS)
            survivors = [pid for pid in waiting if procfs.parent_of(pid)]
            if not call.over() and (last := procfs.end_of_pipeline(call.pid, survivors)):
                procfs.send_signal([last], signal.SIGTERM)
        call.answer(TERMINATED)
