"""Chooses how a replica's command is run, and prepares that."""

import asyncio
from dataclasses import replace

from paceline.protocol.commands.launchers import always_calls_launcher, launcher_called
from paceline.protocol.commands.python import parse_python
from paceline.protocol.commands.torchrun import TorchrunError
from paceline.protocol.messages import Exit

from ..context import Context
from ..process.group import refusal
from ..relay.command import Command
from ..relay.host import Host
from ..relay.launcher import Launcher
from .interception import intercept, interception_warnings
from .loopback import keep_servers_on_loopback
from .program import multi_node_error, resolve
from .ranks import Ranks
from .shell import Shell
from .translation import Translator

_RECHECK_SECONDS = 0.25
_IMPORTING = "it is importing the script's libraries"
_REPLACED = "its command starts sshd, so it is not run here: the supervisor replaces sshd"


async def prepare_ranks(context: Context) -> Ranks | Shell | Exit:
    """Prepares a replica that runs ranks of its own. An Exit says why the replica cannot start."""
    setup = context.setup
    # PyTorch's store is given a loopback socket from the start.
    if not setup["takes_over_torchrun"]:
        keep_servers_on_loopback(context)
    try:
        while error_text := (program := resolve(setup["main"], setup)).start_error():
            context.report(waiting_for=error_text)
            await asyncio.sleep(_RECHECK_SECONDS)
        plain = program.torchrun or parse_python(program.command)
        calls_torchrun = always_calls_launcher(program.command)
        if program.launch:
            context.report(waiting_for=f"{program.launch.launcher} is reading its options")
            if isinstance(ended := await Translator(context).translate(program), Exit):
                return ended if ended.code else replace(ended, code=2, tail="it started no ranks")
            program = ended
        elif setup["takes_over_torchrun"] and not plain:
            runs_once = calls_torchrun or program.processes == 1
            for warning in interception_warnings(program, in_python=runs_once):
                context.output.note_once(warning)
            program = intercept(program, setup, context.interpreter, in_python=runs_once)
            if runs_once:
                shell = Shell(context, program, calls_torchrun=calls_torchrun)
                context.report(waiting_for=_IMPORTING)
                await shell.prepare(context.order())
                return shell
    except TorchrunError as error:
        return refusal("the supervisor", error)
    if why := multi_node_error(context, program, setup["main"]["env"]):
        return refusal(launcher_called(setup["main"]["command"]), why)
    context.report(waiting_for=_IMPORTING, max_restarts=program.max_restarts)
    ranks = Ranks(context, program)
    await ranks.prepare(context.order())
    return ranks


async def prepare_relay(context: Context) -> Launcher | Host:
    setup = context.setup
    if setup.get("duty") == "host":
        if context.order()["wiring"]["relay"]["sshd"] and "ssh_key" not in setup:
            context.output.note_once(_REPLACED)
            return Host(context, None)
        if not setup["main"]["command"]:
            return Host(context, None)
    command = Command(context)
    work = (Host if setup.get("duty") == "host" else Launcher)(context, command)
    await command.wait_until_startable()
    return work
