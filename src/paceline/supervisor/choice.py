"""Chooses how a replica's command is run, and gets that ready."""

import asyncio
import time
from dataclasses import replace

from .calls import is_bound_to_call, launcher_called
from .context import Context
from .launcher import escapes, intercept
from .program import resolve
from .protocol import Exit
from .python_command import parse_python
from .ranks import Ranks
from .shell import Shell
from .torchrun import TorchrunError
from .translation import translate

_RECHECK_SECONDS = 0.25


async def prepare_ranks(context: Context) -> Ranks | Shell | Exit:
    """An Exit says why the replica gives up."""
    setup = context.setup
    try:
        while obstacle := (program := resolve(setup["main"], setup)).obstacle():
            context.report(waiting_for=obstacle)
            await asyncio.sleep(_RECHECK_SECONDS)
        plain = program.through_torchrun or parse_python(program.command)
        calls_torchrun = is_bound_to_call(program.command)
        if program.launch:
            context.report(waiting_for=f"{program.launch.launcher} is reading its options")
            if isinstance(ended := await translate(context, program), Exit):
                return ended if ended.code else replace(ended, code=2, tail="it started no ranks")
            program = ended
        elif setup["takes_over_torchrun"] and not plain:
            for warning in escapes(program):
                context.output.say_once(warning)
            launcher = launcher_called(program.command)
            program = intercept(program, setup, context.interpreter)
            if calls_torchrun or program.processes == 1:
                shell = Shell(context, program, calls_torchrun=calls_torchrun)
                context.report(waiting_for=f"its command is on its way to {launcher}")
                return await shell.prepare(context.order()) or shell
    except TorchrunError as error:
        return Exit(None, 2, time.time(), what="the supervisor", tail=str(error))
    context.report(waiting_for="it is importing the script's libraries")
    ranks = Ranks(context, program)
    await ranks.prepare(context.order())
    return ranks
