"""Puts our stand-in wherever a shell would find torchrun, and takes its calls."""

import asyncio
import contextlib
import os
import shlex
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

from .line import Line
from .program import Program
from .protocol import Container, Setup
from .tasks import background
from .torchrun import escaping_call, shell_calls, shell_line

_STAND_IN = os.path.join(os.path.dirname(__file__), "standin.py")
_MAX_SCRIPT_CHARACTERS = 1 << 18


@dataclass
class Call:
    container: Container
    streams: dict[str, int]
    line: Line
    hung_up: asyncio.Future[None] = field(default_factory=asyncio.Future)

    def answer(self, code: int, error: str = "") -> None:
        with contextlib.suppress(OSError):
            self.line.send({"code": code, **({"error": error} if error else {})})


def intercept(program: Program, setup: Setup, interpreter: list[str]) -> Program:
    """The same program, but any torchrun that it runs is our stand-in."""
    stand_in = shlex.join([*interpreter, _STAND_IN, setup["launcher_socket"]])
    folder = _folder(setup)
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "torchrun"), "w") as script:
        script.write(f'#!/bin/sh\nexec {stand_in} torchrun "$@"\n')
        os.fchmod(script.fileno(), 0o700)
    command = list(program.command)
    if (position := shell_line(command)) is not None:
        # PATH cannot catch a full path or `python -m`, so in a line that we can read we step in.
        for offset in reversed(shell_calls(command)):
            text = command[position]
            command[position] = f"{text[:offset]}{stand_in} {text[offset:]}"
    env = {
        **program.env,
        "PATH": os.pathsep.join([folder, *os.get_exec_path(program.env)]),
        # Activating an environment puts the real one first on PATH; a function still wins.
        "BASH_FUNC_torchrun%%": f'() {{ {stand_in} torchrun "$@"; }}',
    }
    return replace(program, command=command, env=env)


def escapes(program: Program) -> list[str]:
    """A warning for each script that the command names, and whose torchrun we cannot take over."""
    warnings = []
    for name in dict.fromkeys(" ".join(program.command).replace(";", " ").split()):
        path = os.path.join(program.cwd, name)
        if os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                text = file.read(_MAX_SCRIPT_CHARACTERS)
                if (name.endswith(".sh") or text.startswith("#!")) and (
                    call := escaping_call(text)
                ):
                    warnings.append(
                        f"{name} calls `{call}`, which Paceline cannot take over: restarts are "
                        "cold, and rendezvous flags break resizing; write plain `torchrun`"
                    )
    return warnings


def _folder(setup: Setup) -> str:
    return os.path.join(setup["scratch"], "bin")


def take_calls(setup: Setup, on_call: Callable[[Call], None]) -> None:
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(setup["launcher_socket"])
    listener.bind(setup["launcher_socket"])
    listener.listen()
    listener.setblocking(False)

    async def accept() -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            background(_converse(connection, setup, on_call))

    background(accept())


async def _converse(
    connection: socket.socket, setup: Setup, on_call: Callable[[Call], None]
) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    await readable.wait()
    loop.remove_reader(connection)
    line, call = Line(connection), None
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as cleanup:
        cleanup.callback(line.close)
        fds = socket.recv_fds(connection, 1, 3)[1]
        for fd in fds:
            cleanup.callback(os.close, fd)
        container = cast(Container, await line.receive())
        env = container["env"]
        env.pop("BASH_FUNC_torchrun%%", None)
        env["PATH"] = os.pathsep.join(f for f in os.get_exec_path(env) if f != _folder(setup))
        call = Call(container, dict(zip(("stdin", "stdout", "stderr"), fds, strict=True)), line)
        on_call(call)
        await line.receive()
    if call:
        call.streams.clear()
        call.hung_up.set_result(None)
