"""Replaces single ranks of a replica when the controller orders it, while the other ranks go on."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from paceline.protocol.messages import Exit, Order

from ..context import Context
from ..process.group import Group
from ..tasks import unless

# The surviving ranks need the processors first, to form their new group.
_DELAY_SECONDS = 0.05
_STOPPED = 128 + signal.SIGTERM


class Joiners:
    """Starts the joiners of one round in `group`, which must have all of the replica's ranks."""

    def __init__(
        self, context: Context, order: Order, ranks: list[int], on_exit: Callable[[Exit], None]
    ) -> None:
        self.group = Group(context.children, self._on_exit)
        self._context, self._relay, self._record = context, context.membership, on_exit
        self._locals = {rank: local for local, rank in enumerate(ranks)}
        self._killed: set[int | None] = set()
        self._changed = asyncio.Event()
        self._relay.begin(order, context.setup["processes"], ranks)
        for rank, attempt in order.get("joiners", ()):
            self._relay.on_start(rank, attempt)

    @property
    def is_used(self) -> bool:
        """Whether the ranks may recover in place, so that an exit need not end the round."""
        states = self._relay.ranks.values()
        return any(each.attempt or each.stage == "training" for each in states)

    @property
    def has_joiner(self) -> bool:
        return any(map(self._relay.is_joining, self._locals))

    async def serve(
        self,
        prepare: Callable[[Order, int], Awaitable[None]],
        start: Callable[[Group, Order, int], None],
    ) -> None:
        """Returns when the group is told to stop, or has ended and no rank can be replaced."""

        async def follow_orders() -> None:
            while True:
                order = self._context.order()
                if self._relay.is_spare and not (order.get("spare") or self.group.stopping.done()):
                    self._promote(order)
                wanted, ranks = dict(order.get("joiners", ())), self._relay.ranks
                due = [(r, wanted[r]) for r, own in ranks.items() if wanted.get(r, 0) > own.attempt]
                for rank, _ in due:
                    self._kill(rank)
                if ready := [(rank, number) for rank, number in due if ranks[rank].exited]:
                    await asyncio.sleep(_DELAY_SECONDS)
                    await asyncio.gather(*(prepare(order, self._locals[r]) for r, _ in ready))
                    for rank, number in ready if not self.group.stopping.done() else ():
                        self._forget(rank, number)
                        start(self.group, order, self._locals[rank])
                elif all(each.exited for each in ranks.values()) and not self._awaits_order():
                    return
                else:
                    await self._wait_for_change()

        await unless(self.group.stopping, follow_orders())
        for rank in filter(self._relay.is_joining, self._locals):
            self._kill(rank)  # a joiner has nothing to save

    def _promote(self, order: Order) -> None:
        self._relay.promote(order)
        true, output, started = self._relay.true_ranks, self._context.output, self._context.children
        self._locals = {true[rank]: local for rank, local in self._locals.items()}
        started.ranks.update({pid: true[rank] for pid, rank in started.ranks.items()})
        output.last_activity = time.monotonic()
        output.log.note(output.round, f"this spare takes rank {', '.join(map(str, self._locals))}")

    def _awaits_order(self) -> bool:
        return self.is_used and (self.has_joiner or not self.group.succeeded)

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await unless(asyncio.ensure_future(self._context.next_order()), self._changed.wait())

    def _kill(self, rank: int) -> None:
        if not self._relay.ranks[rank].exited:
            self._killed.add(rank)
            self.group.kill_rank(rank)

    def _forget(self, rank: int, attempt: int) -> None:
        self._killed.discard(rank)
        self.group.forget_rank(rank)
        self._relay.on_start(rank, attempt)
        self._context.output.log.note(self._context.output.round, f"rank {rank} starts again")
        self._context.report(ranks=self._relay.reports(), without_exit_of=rank)

    def _on_exit(self, exit_: Exit) -> None:
        if state := self._relay.ranks.get(-1 if exit_.rank is None else exit_.rank):
            self._relay.on_exit(state.rank)
            # A rank that has asked for a restart saves, and then exits by itself.
            if exit_.rank in self._killed or (state.fallback and exit_.code == _STOPPED):
                exit_ = replace(exit_, asked=True)
            if state.rerun:
                exit_, output = replace(exit_, asked=True), self._context.output
                output.log.note(
                    output.round, f"a spare cannot take rank {state.rank}: {state.rerun}"
                )
        if self._relay.is_spare:
            self.group.stop(0)  # only a spare with all of its ranks can be promoted
        self._record(exit_)
        self._changed.set()
