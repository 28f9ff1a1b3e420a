"""Runs init containers and sidecars, the processes of a replica that are not ranks."""

import asyncio

from paceline.protocol.messages import Container, Exit

from ..context import Context
from .group import Group, failed_to_start

_SIDECAR_GRACE_SECONDS = 5.0


class InitContainers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._groups: list[Group] = []
        self._stopping = False

    async def start(self, container: Container) -> Exit | None:
        """Starts a sidecar, or runs an init container to its end. Returns the exit of a failure."""
        output = self._context.output
        what = f"{'sidecar' if container['sidecar'] else 'init container'} {container['name']}"

        def on_exit(exit_: Exit) -> None:
            if container["sidecar"] and not self._stopping:
                output.log.note(output.round, f"{what} exited with code {exit_.code}")

        group = Group(self._context.children, on_exit)
        self._groups.append(group)
        with output.open(output.sink(f"@{container['name']}", progress=False)) as (streams, *both):
            try:
                child = self._context.children.spawn(
                    container["command"], container["env"], container["cwd"], streams
                )
            except OSError as error:
                return failed_to_start(error, None, what)
            group.add(child, both, None, what)
        if container["sidecar"]:
            return None
        await group.wait()
        return None if group.succeeded else group.exits[0]

    async def stop(self, grace: float) -> None:
        self._stopping = True
        for group in self._groups:
            group.stop(min(grace, _SIDECAR_GRACE_SECONDS))
        await asyncio.gather(*(group.wait() for group in self._groups))
