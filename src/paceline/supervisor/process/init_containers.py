"""Init containers and sidecars: processes of the replica that are not ranks."""

import asyncio
import base64
import contextlib
import os
import resource

from paceline.protocol.messages import Container, Exit, Inherited, Setup

from ..context import Context
from .group import Group, failed_to_start

_SIDECAR_GRACE_SECONDS = 5.0


def inherit(inherited: Inherited) -> None:
    """Takes on the submitter's settings, as far as we may, for all that we start."""
    os.umask(inherited.get("umask", 0o022))
    if "cpus" in inherited and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, inherited["cpus"])
    with contextlib.suppress(OSError, KeyError):
        os.setpriority(os.PRIO_PROCESS, 0, inherited["nice"])
    for name, soft in inherited.get("limits", {}).items():
        with contextlib.suppress(OSError, ValueError, AttributeError):
            limit = getattr(resource, name)
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (hard if _exceeds(soft, hard) else soft, hard))


def beyond_reach(inherited: Inherited) -> list[str]:
    """The submitter's settings that no child of this process can have."""
    found = [
        name
        for name, soft in inherited.get("limits", {}).items()
        if _exceeds(soft, resource.getrlimit(getattr(resource, name))[1])
    ]
    nice = os.getpriority(os.PRIO_PROCESS, 0)
    return found + ["niceness"] * (inherited.get("nice", nice) < nice and os.geteuid() != 0)


def _exceeds(soft: int, hard: int) -> bool:
    return hard != resource.RLIM_INFINITY and (soft == resource.RLIM_INFINITY or soft > hard)


def write_files(setup: Setup) -> None:
    for folder in setup["folders"]:
        os.makedirs(folder, exist_ok=True)
    for path, content in setup["files"].items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as file:
            file.write(base64.b64decode(content))


class Helpers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._groups: list[Group] = []
        self._stopping = False

    async def start(self, container: Container) -> Exit | None:
        """Waits for an init container. Returns the exit of one that failed."""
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
