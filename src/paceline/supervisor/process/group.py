"""Groups the processes that start and stop together, and represents their round."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, Protocol

from paceline.protocol.commands.torchrun import SHELLS
from paceline.protocol.messages import Exit, Order

from ..output.error_tail import (
    OutputTail,
    error_at_exit,
    error_tail,
    stdout_tail,
    unhandled_error_time,
)
from ..tasks import background, unless
from . import procfs
from .children import Child, Children
from .deadline import Deadline

_DRAIN_SECONDS = 0.25
EndState = Literal["stopped", "finished", "between"]  # see `Report.state`


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def failed_to_start(error: OSError, rank: int | None, what: str = "") -> Exit:
    """Describes a failed start with the exit code that a shell would give."""
    code = 127 if isinstance(error, FileNotFoundError) else 126
    tail = f"cannot start {error.filename}: {error.strerror}"
    return Exit(rank, code, time.time(), what=what, tail=tail)


def refusal(what: str, why: object) -> Exit:
    """Describes an error that no process has caused, with the exit code of a usage error."""
    return Exit(None, 2, time.time(), what=what, tail=str(why))


class Group:
    """Processes that are stopped together. It records an `Exit` for each of them."""

    def __init__(self, children: Children, on_exit: Callable[[Exit], None] | None = None) -> None:
        self.exits: list[Exit] = []
        self.stale: set[int | None] = set()
        # The caller has sent these shells SIGTERM. A second would run or interrupt a trap again.
        self.signalled: set[int] = set()
        self.stopping: asyncio.Future[None] = asyncio.Future()
        self._children = children
        self._on_exit = on_exit
        self._members: dict[Child, Sequence[OutputTail]] = {}
        self._earlier_errors: dict[Child, tuple[float, str]] = {}  # from before the stop
        self._shells: set[Child] = set()  # that have been told to stop
        self._orphans: list[Child] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._earlier_strays = frozenset(children.strays())  # left by earlier groups
        self._earlier_kills = children.out_of_memory_kills()
        self._sent: set[int] = set()
        self._terminated: list[Child] = []
        self._deadline = Deadline(children, self.may_be_saving, self._kill)

    @property
    def succeeded(self) -> bool:
        return all(exit_.code == 0 and not exit_.asked for exit_ in self.exits)

    def add(
        self, child: Child, captures: Sequence[OutputTail], rank: int | None, what: str = ""
    ) -> None:
        """Watches a process. The last of `captures` is the stream that takes its errors."""
        self._members[child] = captures
        if rank is not None:
            self._children.ranks[child.pid] = rank
        self._watchers.append(background(self._watch(child, captures, rank, what)))

    def record(self, exit_: Exit) -> None:
        self.exits.append(exit_)
        if self._on_exit:
            self._on_exit(exit_)

    def stop(self, grace: float) -> None:
        """Sends SIGTERM, and SIGKILL after `grace`. A further call can shorten the grace period."""
        _set_done(self.stopping)
        if signal.SIGTERM not in self._sent:
            self._sent.add(signal.SIGTERM)
            for child, captures in self._members.items():
                self._terminate(child)
                captures[-1].drain()
                if not child.ended.done() and (when := unhandled_error_time(captures)):
                    self._earlier_errors[child] = when, error_tail(captures)
        self._deadline.shorten(grace)

    def kill_rank(self, rank: int) -> None:
        for child in self._members:
            if self._children.ranks.get(child.pid) == rank:
                child.kill_group()

    def forget_rank(self, rank: int) -> None:
        """Forgets the exit of a rank, because another process replaces it."""
        self.exits = [exit_ for exit_ in self.exits if exit_.rank != rank]
        self.stale.discard(rank)
        self._members = {c: tails for c, tails in self._members.items() if c.kill_pipe >= 0}
        self._watchers = [watcher for watcher in self._watchers if not watcher.done()]
        self._earlier_kills = self._children.out_of_memory_kills()

    def may_be_saving(self) -> bool:
        alive = (child.pid for child in self._terminated if not child.ended.done())
        return self._children.handlers.may_be_saving(alive)

    async def ended(self, when: str = asyncio.ALL_COMPLETED) -> None:
        if self._watchers:
            await asyncio.wait(self._watchers, return_when=when)

    async def wait(self) -> None:
        """Waits until every member has ended, and kills what the members have left running."""
        await self.ended()
        await self._children.kill_strays(self._earlier_strays)

    def _terminate(self, child: Child) -> None:
        self._terminated.append(child)
        if child.pid in self.signalled:
            self._shells.add(child)
            return
        if not child.ended.done() and procfs.is_shell(child.pid):
            self._shells.add(child)
        child.signal(signal.SIGTERM)

    async def _forward_stop(self, leader: Child, ended: Child) -> None:
        """Stops the children of a shell, which dies of SIGTERM without forwarding the signal."""
        if ended in self._shells:
            orphans = self._children.adopt_orphans(leader)
            self._orphans += orphans
            # In `python train.py | tee log`, tee must live to receive the trainer's last output.
            programs = {orphan: procfs.program_of(orphan.pid) for orphan in orphans}
            trainers = [h for h, p in programs.items() if p.startswith("python") or p in SHELLS]
            for orphan in trainers or orphans:
                self._terminate(orphan)
            for orphan in trainers or orphans:
                await orphan.ended
                await self._forward_stop(leader, orphan)
            if orphans:
                await asyncio.wait([orphan.ended for orphan in orphans], timeout=_DRAIN_SECONDS)

    def _kill(self) -> None:
        self._sent.add(signal.SIGKILL)
        for child in self._members:
            child.kill_group()
        for orphan in self._orphans:
            orphan.signal(signal.SIGKILL)

    async def _watch(
        self, child: Child, captures: Sequence[OutputTail], rank: int | None, what: str
    ) -> None:
        status = await child.ended
        rank = self._children.ranks.pop(child.pid, rank)  # a spare's rank may have changed
        await self._forward_stop(child, child)
        child.kill_group()
        for capture in captures:
            capture.drain()
        # A signal that we never sent was on its way before we asked for anything.
        asked = bool(self._sent) and (status >= 0 or -status in self._sent)
        # A shell reports the signal that ended its command in its own exit code.
        killed = status in (-signal.SIGKILL, 128 + signal.SIGKILL) and not asked
        when, tail = self._earlier_errors.get(child, (0.0, "")) if asked else (0.0, "")
        if status and not asked:
            when, tail = unhandled_error_time(captures), error_at_exit(captures, status)
        self.record(
            Exit(
                rank=rank,
                code=status if status >= 0 else 128 - status,
                time=time.time(),
                signal=signal_name(-status) if status < 0 else "",
                asked=asked,
                stale=rank in self.stale,
                what=what,
                tail=tail,
                erred=when,
                printed=stdout_tail(captures) if status > 0 and not asked else "",
                out_of_memory=killed and self._children.out_of_memory_kills() > self._earlier_kills,
            )
        )


class Stoppable(Protocol):
    def stop(self, grace: float) -> None: ...


class Round:
    """One round, as this replica sees it. Stopping the round stops all of its groups."""

    def __init__(
        self, order: Order, on_running: Callable[[], None], on_exit: Callable[[Exit], None]
    ) -> None:
        self.order = order
        self.running = on_running
        self.record = on_exit
        self.stopped: asyncio.Future[None] = asyncio.Future()
        self._grace = float("inf")
        self._deadline: Deadline | None = None
        self._groups: list[Stoppable] = []

    def include(self, group: Stoppable) -> None:
        self._groups.append(group)
        if self.stopped.done():
            group.stop(self._grace)

    def stop(self, grace: float) -> None:
        """Stops the round. A further call can shorten the grace period."""
        self._grace = min(grace, self._grace)
        _set_done(self.stopped)
        for group in self._groups:
            group.stop(self._grace)
        if self._deadline:
            self._deadline.shorten(self._grace)

    async def stop_after(
        self,
        first: Awaitable[None],
        groups: list[Group],
        grace: float,
        children: Children,
        is_busy: Callable[[], bool],
    ) -> None:
        """Awaits `first`, and then stops the groups. The two steps share one `Deadline`."""
        grace_over: asyncio.Future[None] = asyncio.Future()
        self._deadline = Deadline(children, is_busy, lambda: _set_done(grace_over))
        self._deadline.shorten(min(grace, self._grace))
        await unless(grace_over, first)
        for group in groups:
            group.stop(grace)
        await unless(grace_over, asyncio.gather(*(group.ended() for group in groups)))
        for group in groups:
            group.stop(0)


class Work(Protocol):
    """What a replica does in each round: its ranks, a shell, or a launcher or host of MPI."""

    async def run(self, round_: Round) -> EndState: ...

    async def close(self, grace: float) -> None:
        """Ends what it keeps between rounds."""
        return


def _set_done(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
