"""Chooses how a replica's command is run, and gets that ready."""

import asyncio
import time
from dataclasses import replace

from paceline.protocol.commands.launchers import always_calls_launcher, launcher_called
from paceline.protocol.commands.python import parse_python
from paceline.protocol.commands.torchrun import TorchrunError
from paceline.protocol.messages import Exit

from ..context import Context
from ..spanning import refusal_of
from ..tasks import background
from .interception import escapes, intercept
from .loopback import confine_servers
from .program import resolve
from .ranks import Ranks
from .shell import Shell
from .translation import Translator

_RECHECK_SECONDS = 0.25
_IMPORTING = "it is importing the script's libraries"


async def prepare_ranks(context: Context) -> Ranks | Shell | Exit:
    """An Exit says why the replica gives up."""
    setup = context.setup
    if not setup[
        "takes_over_torchrun"
    ]:  # PyTorch's store is given a loopback socket from the start
        background(confine_servers(context))
    try:
        while obstacle := (program := resolve(setup["main"], setup)).obstacle():
            context.report(waiting_for=obstacle)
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
            for warning in escapes(program, in_python=runs_once):
                context.output.say_once(warning)
            program = intercept(program, setup, context.interpreter, in_python=runs_once)
            if runs_once:
                shell = Shell(context, program, calls_torchrun=calls_torchrun)
                context.report(waiting_for=_IMPORTING)
                await shell.prepare(context.order())
                return shell
    except TorchrunError as error:
        return Exit(None, 2, time.time(), what="the supervisor", tail=str(error))
    if why := refusal_of(context, program, setup["main"]["env"]):
        return Exit(None, 2, time.time(), what=launcher_called(setup["main"]["command"]), tail=why)
    context.report(waiting_for=_IMPORTING, max_restarts=program.max_restarts)
    ranks = Ranks(context, program)
    await ranks.prepare(context.order())
    return ranks
