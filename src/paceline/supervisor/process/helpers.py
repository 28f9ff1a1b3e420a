"""Runs what is not a rank: init containers, sidecars, hooks and the faults of `paceline drill`."""

import asyncio
import contextlib
import os
import signal

from paceline.protocol.environment import replica_environment
from paceline.protocol.messages import Container, Exit, Hook, HookResult, Order

from ..context import Context
from ..hangs import stacks
from ..masking.redaction import learn_credentials
from ..tasks import background
from .group import Group, failed_to_start

_TAIL_CHARACTERS = 1000
_SIGNALS = {"KILL": signal.SIGKILL, "STOP": signal.SIGSTOP, "CONT": signal.SIGCONT}


class HookRunner:
    """Runs hooks beside the ranks. A hook is the script of a scale request."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._latest = ""
        self._task: asyncio.Task[None] | None = None

    def on_order(self, order: Order) -> None:
        """Starts a new hook, or kills a withdrawn hook, which runs again if it is ordered again."""
        hook = order.get("errand")
        if hook and hook["id"] == self._latest:
            return
        if self._task and self._task.cancel():
            self._latest = ""
        if hook:
            self._latest, self._task = hook["id"], background(self._run(hook, order))

    async def _run(self, hook: Hook, order: Order) -> None:
        context, setup = self._context, self._context.setup
        env = replica_environment(setup, order) | hook["env"]
        command, output = ["/bin/sh", "-c", hook["line"]], context.output
        learn_credentials(hook["env"], command)
        with output.open(output.sink("@script", progress=False)) as (streams, out, err):
            try:
                child = context.children.spawn(command, env, setup["main"]["cwd"], streams)
            except OSError as error:
                failure = failed_to_start(error, None)
                context.report(errand=HookResult(hook["id"], failure.code, tail=failure.tail))
                return
        try:
            _, late = await asyncio.wait([child.ended], timeout=hook["timeout"])
        finally:
            child.kill_group()
        status = await asyncio.shield(child.ended)
        out.drain()
        err.drain()
        tail = (err.tail or out.tail).decode(errors="replace")[-_TAIL_CHARACTERS:]
        code = status if status >= 0 else 128 - status
        context.report(errand=HookResult(hook["id"], code, bool(late), tail))


class FaultInjector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._done = ""

    def on_order(self, order: Order) -> None:
        if (fault := order.get("fault")) and fault["id"] != self._done:
            self._done = fault["id"]
            for rank in stacks.find_ranks(self._context)[:1]:
                with contextlib.suppress(OSError, KeyError):
                    os.kill(rank.pid, _SIGNALS[fault["signal"]])
                    note = f"the drill sends SIG{fault['signal']} to rank {rank.rank}"
                    self._context.output.log.note(order["round"], note)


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
            group.stop(grace)
        await asyncio.gather(*(group.wait() for group in self._groups))
