"""Gets a launcher or a host ready."""

from ..context import Context
from .command import Command
from .host import Host
from .launcher import Launcher

_REPLACED = "its command starts sshd, so it is not run here: the supervisor takes its place"


async def prepare_relay(context: Context) -> Launcher | Host:
    setup = context.setup
    if setup.get("duty") == "host":
        if context.order()["wiring"]["relay"]["sshd"] and "ssh_key" not in setup:
            context.output.say_once(_REPLACED)
            return Host(context, None)
        if not setup["main"]["command"]:
            return Host(context, None)
    command = Command(context)
    work = (Host if setup.get("duty") == "host" else Launcher)(context, command)
    await command.become_startable()
    return work
