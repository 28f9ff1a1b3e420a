"""Runs one remote command on its host."""

import asyncio
import contextlib
import os
import pwd
import re
import signal
from collections.abc import Callable
from dataclasses import replace

from paceline.protocol.messages import Exit

from ..context import Context
from ..output.capture import Capture
from ..process.children import Child, Streams
from ..process.group import Group, failed_to_start, signal_name
from ..tasks import background
from .channel import BROKEN, Channel
from .wire import Kind, Request

_BASH_PREFIX = re.compile(r"^\S*bash: line \d+: +\d+ ")


def _shell() -> list[str]:
    """Chooses the login shell if that is bash, and otherwise sh. Launchers write for these two."""
    with contextlib.suppress(KeyError):
        shell = pwd.getpwuid(os.getuid()).pw_shell
        if os.path.basename(shell) == "bash" and os.access(shell, os.X_OK):
            # Otherwise ~/.bashrc would be read or not, depending on how the submitter logged in.
            return [shell, "--norc"]
    return ["/bin/sh"]


class _ForwardedOutput(Capture):
    """Sends a stream to the launcher, and reads no faster than the launcher does."""

    def __init__(self, channel: Channel, kind: Kind) -> None:
        super().__init__(None, self._forward)
        self._channel, self._kind = channel, kind

    def _forward(self, data: bytes) -> None:
        self._channel.send(self._kind, data)
        if self._channel.is_congested() and asyncio.get_running_loop().remove_reader(self._fd):
            background(self._resume())

    async def _resume(self) -> None:
        with contextlib.suppress(*BROKEN):
            await self._channel.drain()
        if self._fd >= 0:
            asyncio.get_running_loop().add_reader(self._fd, self._read)


class Session:
    def __init__(
        self,
        context: Context,
        channel: Channel,
        request: Request,
        on_exit: Callable[["Session", Exit], None],
    ) -> None:
        self.channel, self.request = channel, request
        self.group = Group(context.children, self._on_group_exit)
        self._context, self._on_exit = context, on_exit
        self._earlier_kills = context.children.out_of_memory_kills()
        self._child: Child | None = None
        self._input = -1
        self._unwritten = b""

    def start(self, env: dict[str, str]) -> None:
        request, context = self.request, self._context
        command = request.get("command") or [*_shell(), "-c", request["line"]]
        cwd = request.get("cwd") or context.setup["main"]["cwd"]
        out = _ForwardedOutput(self.channel, Kind.OUTPUT)
        err = _ForwardedOutput(self.channel, Kind.ERRORS)
        reader, self._input = os.pipe()
        os.set_blocking(self._input, False)
        streams = Streams(reader, out.writer, err.writer)
        try:
            self._child = context.children.spawn(
                command, env | request.get("env", {}), cwd, streams
            )
        except OSError as error:
            failure = failed_to_start(error, request.get("rank"))
            self.channel.send(Kind.ERRORS, os.fsencode(f"paceline: {failure.tail}\n"))
            self.group.record(failure)
        else:
            self.group.add(self._child, [out, err], request.get("rank"))
        finally:
            for fd in streams:
                os.close(fd)

    async def serve(self) -> None:
        """Forwards input and signals until the launcher disconnects, and then stops the command."""
        with contextlib.suppress(*BROKEN):
            while True:
                kind, body = await self.channel.receive()
                if kind == Kind.INPUT:
                    self._feed(body)
                elif kind == Kind.SIGNAL:
                    self._signal(body.decode(errors="replace"))
        self.channel.close()
        self._close_input()
        self._signal("SIGTERM")

    def _signal(self, name: str) -> None:
        if self.group.exits or not self._child or name not in signal.Signals.__members__:
            return
        if name == "SIGTERM":
            self.group.stop(self._context.order()["grace"])
        else:
            # As from a terminal, because the command is seldom the shell itself.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.Signals[name])

    def _feed(self, data: bytes) -> None:
        if not data:
            self._close_input()
        elif self._input >= 0:
            self._unwritten = data
            asyncio.get_running_loop().add_writer(self._input, self._write)

    def _write(self) -> None:
        try:
            self._unwritten = self._unwritten[os.write(self._input, self._unwritten) :]
        except BlockingIOError:
            return
        except OSError:
            self._close_input()
        if not self._unwritten:
            asyncio.get_running_loop().remove_writer(self._input)
            self.channel.send(Kind.TAKEN)

    def _close_input(self) -> None:
        if self._input >= 0:
            asyncio.get_running_loop().remove_writer(self._input)
            os.close(self._input)
            self._input = -1

    def _on_group_exit(self, exit_: Exit) -> None:
        if "line" in self.request and not exit_.signal and 128 < exit_.code < 128 + signal.NSIG:
            # That is how a shell reports a signal that ended its command.
            kills = self._context.children.out_of_memory_kills() - self._earlier_kills
            before, _, last = exit_.tail.rstrip().rpartition("\n")
            last = _BASH_PREFIX.sub("", last)
            is_the_shells = last.startswith(signal.strsignal(exit_.code - 128) or "\n")
            exit_ = replace(
                exit_,
                tail=before if is_the_shells else exit_.tail,
                signal=signal_name(exit_.code - 128),
                out_of_memory=kills > 0 and exit_.code == 128 + signal.SIGKILL,
            )
        self._close_input()
        self._on_exit(self, exit_)
