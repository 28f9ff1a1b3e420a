"""Runs the manifest's own command in a launcher or a host. The command is not a rank."""

import re
from collections.abc import Collection

from paceline.protocol.environment import replica_environment
from paceline.protocol.messages import Order

from ..context import Context
from ..launch.program import Program
from ..masking.redaction import Tail
from ..process.group import Group, failed_to_start

_TAIL_BYTES = 4096


class Command(Tail):
    def __init__(self, context: Context) -> None:
        main = context.setup["main"]
        # Of both streams, since launchers differ in where they say what failed.
        super().__init__(_TAIL_BYTES)
        self._context = context
        self._program = Program(main["command"], main["env"], main["cwd"], 1)

    async def wait_until_startable(self) -> None:
        await self._context.wait_while(self._program.start_error)

    def start(self, group: Group, order: Order, withheld: Collection[str] = ()) -> None:
        context, program = self._context, self._program
        env = replica_environment(context.setup, order)
        command = program.command_of(0, env, order["wiring"])
        if edit := order["wiring"]["relay"].get("edit"):
            line, done = re.subn(edit["pattern"], edit["replacement"], "\0".join(command), count=1)
            command = line.split("\0")
            if done:
                context.output.note_once(edit["note"])
        env = {name: value for name, value in env.items() if name not in withheld}
        leads = context.setup.get("duty") == "launcher"
        log = context.output.sink("@command", progress=leads)
        self.tail = b""

        def sink(stream: str, data: bytes) -> None:
            self.append(data)
            log(stream, data)

        with context.output.open(sink, reads_input=leads) as (streams, out, err):
            try:
                child = context.children.spawn(command, env, program.cwd, streams)
            except OSError as error:
                group.record(failed_to_start(error, None, "the command"))
            else:
                group.add(child, [out, err], None, "the command")
