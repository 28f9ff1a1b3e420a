"""Puts the shim wherever a shell would find a launcher, and accepts the shim's calls."""

import asyncio
import contextlib
import os
import shlex
import socket
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import cast

from paceline.protocol.commands.launchers import (
    ON_PATH,
    escaping_call,
    is_caught_in_python,
    parse_launch,
    shell_calls,
)
from paceline.protocol.commands.torchrun import shell_line
from paceline.protocol.messages import Container, Setup

from ..files.replica_files import exec_next_on_path, write_shell_script
from ..paths import LAUNCHER_SHIM
from ..process.child_channel import ChildChannel
from ..tasks import background
from .program import Program

# With this set, a Python that starts as a launcher runs the shim; see `torch_startup.py`.
_SHIM_VARIABLE = "PACELINE_STAND_IN"
_MAX_SCRIPT_CHARACTERS = 1 << 18


@dataclass
class Call:
    """One call of the shim, which waits until the call is answered."""

    container: Container
    streams: dict[str, int]
    channel: ChildChannel
    pid: int  # the shim's, or 0
    umask: int
    hung_up: asyncio.Future[None] = field(default_factory=asyncio.Future)
    answered: bool = False

    def over(self) -> bool:
        return self.answered or self.hung_up.done()

    def answer(self, code: int, error: str = "") -> None:
        if self.answered:
            return
        self.answered = True
        with contextlib.suppress(OSError):
            launch = parse_launch(self.container["command"])
            said = {"error": error, "name": launch.launcher if launch else "torchrun"}
            self.channel.send({"code": code, **(said if error else {})})


def intercept(
    program: Program, setup: Setup, interpreter: list[str], *, in_python: bool
) -> Program:
    """Changes a program so that any launcher that it runs is the shim.

    `in_python` also catches a launcher that is not looked for on PATH, as its Python starts.
    """
    words = [*interpreter, LAUNCHER_SHIM, setup["launcher_socket"]]
    shim = shlex.join(words)
    directory = _directory(setup)
    functions = {}
    for name, _, verb in (spelling.partition(" ") for spelling in ON_PATH):
        body = f'{shim} {name} "$@"'
        text = f"exec {body}\n"
        if verb:  # accelerate's other commands go to the real program
            text = f'[ "$1" = {verb} ] && {text}{exec_next_on_path()}'
            body = f'if [ "${{1-}}" = {verb} ]; then {body}; else command {name} "$@"; fi'
        write_shell_script(f"{directory}/{name}", text)
        if name.isidentifier():  # bash as sh refuses to start with a function of any other name
            functions[_function(name)] = f"() {{ {body}; }}"
    command = list(program.command)
    if (position := shell_line(command)) is not None:
        # PATH cannot catch a full path or `python -m`, so a readable shell line is edited.
        for offset in reversed(shell_calls(command)):
            text = command[position]
            command[position] = f"{text[:offset]}{shim} {text[offset:]}"
    env = {
        **program.env,
        "PATH": os.pathsep.join([directory, *os.get_exec_path(program.env)]),
        # Activating an environment puts the real launcher first on PATH; a function still wins.
        **functions,
        **({_SHIM_VARIABLE: "\n".join(words)} if in_python else {}),
    }
    return replace(program, command=command, env=env)


def interception_warnings(program: Program, *, in_python: bool) -> list[str]:
    """Returns a warning for each script of the command whose launcher cannot be intercepted."""
    warnings = []
    for name in dict.fromkeys(" ".join(program.command).replace(";", " ").split()):
        path = os.path.join(program.cwd, name)
        if os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                text = file.read(_MAX_SCRIPT_CHARACTERS)
                is_script = name.endswith(".sh") or text.startswith("#!")
                call = escaping_call(text) if is_script else ""
                if call and not (in_python and is_caught_in_python(call, text)):
                    plain = next((p for p in ON_PATH if p.split()[0] in call), "torchrun")
                    warnings.append(
                        f"{name} calls `{call}`, which Paceline cannot take over: restarts are "
                        f"cold, and rendezvous flags break resizing; write plain `{plain}`"
                    )
    return warnings


def _function(name: str) -> str:
    return f"BASH_FUNC_{name}%%"


def _directory(setup: Setup) -> str:
    return os.path.join(setup["scratch"], "bin")


def accept_calls(setup: Setup, on_call: Callable[[Call], None]) -> None:
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(setup["launcher_socket"])
    listener.bind(setup["launcher_socket"])
    listener.listen()
    listener.setblocking(False)

    async def accept() -> None:
        while True:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            background(_serve(connection, setup, on_call))

    background(accept())


async def _serve(connection: socket.socket, setup: Setup, on_call: Callable[[Call], None]) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    await readable.wait()
    loop.remove_reader(connection)
    pid, channel, call = _peer_of(connection), ChildChannel(connection), None
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as cleanup:
        cleanup.callback(channel.close)
        fds = socket.recv_fds(connection, 1, 3)[1]
        for fd in fds:
            cleanup.callback(os.close, fd)
        message = await channel.receive()
        container, umask = cast(Container, message), message.pop("umask")
        env = container["env"]
        env.pop(_SHIM_VARIABLE, None)
        for spelling in ON_PATH:
            env.pop(_function(spelling.split()[0]), None)
        env["PATH"] = os.pathsep.join(f for f in os.get_exec_path(env) if f != _directory(setup))
        streams = dict(zip(("stdin", "stdout", "stderr"), fds, strict=True))
        call = Call(container, streams, channel, pid, umask)
        on_call(call)
        await channel.receive()
    if call:
        call.streams.clear()
        call.hung_up.set_result(None)


def _peer_of(connection: socket.socket) -> int:
    """Returns the id of the process at the other end, or 0 where the system does not give it."""
    if sys.platform != "linux":
        return 0
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])
