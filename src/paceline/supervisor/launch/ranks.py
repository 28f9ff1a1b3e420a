"""Starts this replica's ranks for a round, warm where possible."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence

from paceline.protocol.commands.launchers import launcher_called
from paceline.protocol.commands.python import parse_python
from paceline.protocol.environment import environment, fill_templates, rank_facts
from paceline.protocol.membership import IN_PLACE_VARIABLE, JOIN_VARIABLE
from paceline.protocol.messages import Exit, Order

from ..context import Context
from ..output.capture import Capture, RedirectedOutput
from ..output.error_tail import OutputTail
from ..process.children import Child
from ..process.group import EndState, Group, Round, failed_to_start, refusal
from ..tasks import background, unless
from ..warm.pool import WarmPool
from ..warm.slot import WarmSlot, why_cold
from .joiners import Joiners
from .loopback import keep_servers_on_loopback
from .program import Program, multi_node_error, resolve

IMPORTING = "it is importing the script's libraries"


class Ranks:
    def __init__(self, context: Context, program: Program, pool: WarmPool | None = None) -> None:
        """A shell gives its own `pool`, so that the warm parents outlive this call."""
        self.redirects: Mapping[str, int] = {}
        self.shell_output: Sequence[Capture] = ()
        self.umask = -1  # the calling shell's, or -1 for the supervisor's own
        self.group: Group | None = None
        self._context = context
        self.program = program
        self._in_shell = pool is not None
        self._pool = pool or WarmPool(context)
        self._python = parse_python(program.command)
        self._why_cold = why_cold(self._python, program.cwd)
        self._slots: list[WarmSlot] = []

    @property
    def replaceable(self) -> int:
        """See `Report`. Another program may change the files that the running ranks are reading."""
        return self.program.processes if self._python else 0

    async def prepare(self, order: Order) -> None:
        if self._python and order["wiring"]["wants_store"] and not self._in_shell:
            self._context.rendezvous.listen_early()
        if not self._why_cold and not self._slots and self._context.setup["warm"]:
            self._slots = self._pool.slots(self.program, order, self._env(order, 0))
        await asyncio.gather(*(self._warm(order, local) for local in range(len(self._slots))))

    async def run(self, round_: Round) -> EndState:
        return "finished" if await self.train(round_) else "stopped"

    async def train(
        self,
        round_: Round,
        may_start: Callable[[], Awaitable[bool]] | None = None,
        on_exit: Callable[[Exit], None] | None = None,
    ) -> bool:
        """Runs the ranks. Returns whether every rank succeeded without being asked to stop.

        `may_start` is awaited when all is ready, so that the ranks can then start at once.
        `on_exit` gets the exits in place of the round.
        """
        order, rendezvous = round_.order, self._context.rendezvous
        hosts_store = self._python and order["wiring"]["wants_store"]
        hosts_store = hosts_store and order["place"]["group_rank"] == 0 and not order.get("joiners")
        if not await unless(round_.stopped, self.prepare(order)):
            return False
        ranks = [self._facts(order, local)["rank"] for local in range(self.program.processes)]
        joiners = Joiners(self._context, order, ranks, on_exit or round_.record)
        group = self.group = joiners.group
        try:
            rendezvous.listen() if hosts_store else rendezvous.release()
        except OSError as error:
            error.filename = "the rendezvous"
            group.record(failed_to_start(error, None, "the rendezvous"))
            return False
        if may_start:
            pending_request = asyncio.ensure_future(may_start())
            if not await unless(round_.stopped, pending_request) or not pending_request.result():
                return False
        # Once for all ranks: the first may have failed by the time that the last one starts.
        for capture in self.shell_output if "stderr" in self.redirects else ():
            capture.drain()
            capture.tail = b""  # an earlier round's
        self._context.report(replaceable=self.replaceable, ranks=self._context.membership.reports())
        for local in range(self.program.processes):
            self._start(group, order, local)
        if hosts_store:
            rendezvous.serve(functools.partial(self._start_store, order))
        round_.include(group)
        round_.running()
        # An order for a joiner can come while every rank runs, if a rank hangs.
        replacing = background(joiners.serve(self._warm, self._start))
        await unless(group.stopping, group.ended(asyncio.FIRST_COMPLETED))
        if joiners.is_used:
            await replacing
        if group.stopping.done() and not round_.stopped.done():  # the shell's call is ending
            self._context.membership.end()
        may_restart = round_.stopped.done() or not group.succeeded
        if may_restart and not self._in_shell and not self._context.is_terminating():
            # The parents then work while the other ranks stop and the controller decides.
            for slot in self._slots:
                slot.check_ahead()
        await replacing
        await group.wait()
        return group.succeeded and not joiners.has_joiner

    async def close(self, grace: float) -> None:
        self._pool.close()

    def _facts(self, order: Order, local: int) -> dict[str, int]:
        return rank_facts(
            order["place"], self._context.setup["processes"], self.program.processes, local
        )

    def _env(self, order: Order, local: int) -> dict[str, str]:
        known = self._facts(order, local)
        env = environment(
            self.program.env | fill_templates(self.program.placed, known),
            order,
            known,
            self._context.setup,
            python=bool(self._python),
        )
        for name in (IN_PLACE_VARIABLE, JOIN_VARIABLE):
            env.pop(name, None)  # from a job that has submitted this job
        if self.replaceable and "in_place" in order:
            env[IN_PLACE_VARIABLE] = order["in_place"]
            if any(rank == known["rank"] for rank, _ in order["joiners"]):
                env[JOIN_VARIABLE] = "spare" if order.get("spare") else "1"
        return env

    def _command(self, order: Order, local: int, env: dict[str, str]) -> list[str]:
        return self.program.command_of(local, env, order["wiring"])

    async def _warm(self, order: Order, local: int) -> None:
        if not self._slots:
            return
        env = self._env(order, local)
        python = parse_python(self._command(order, local, env))
        assert python
        # A shell may have changed a library just before its call.
        await self._slots[local].prepare(python, env, reuse_check=not self._in_shell)

    def _start(self, group: Group, order: Order, local: int) -> None:
        output, env = self._context.output, self._env(order, local)
        rank = self._facts(order, local)["rank"]
        sink = self._spare_sink(rank) if order.get("spare") else output.sink(str(rank))
        with output.open(sink, reads_input=rank == 0) as (streams, out, err):
            own_input, streams = streams.stdin, streams._replace(**self.redirects)
            if local:
                streams = streams._replace(stdin=own_input)
            elif "stdin" in self.redirects:
                with contextlib.suppress(OSError):  # a pipe cannot be read again
                    os.lseek(streams.stdin, 0, os.SEEK_SET)
            child, errors = None, self._errors(rank, err)
            if self._slots:
                slot = self._slots[local]
                child = slot.launch(env, streams, lambda: group.stale.add(rank), umask=self.umask)
                for stream, data in slot.early_output if child else ():
                    sink(stream, data)
                slot.early_output.clear()
            elif self._context.setup["warm"] and order["round"] > 1:
                output.note_once(f"ranks start cold: {self._why_cold}")
            try:
                command, cwd = self._command(order, local, env), self.program.cwd
                child = child or self._context.children.spawn(
                    command, env, cwd, streams, umask=self.umask
                )
            except OSError as error:
                group.record(failed_to_start(error, rank))
            else:
                on_stdout = order["wiring"].get("errors_on_stdout")
                group.add(child, [err, out] if on_stdout else [out, errors], rank)

    def _spare_sink(self, placeholder: int) -> Callable[[str, bytes], None]:
        """Keeps a spare's output apart from a member's, until the spare has its true rank."""

        def write(stream: str, data: bytes) -> None:
            rank, output = (
                self._context.membership.true_ranks.get(placeholder),
                self._context.output,
            )
            source = "@spare" if rank is None else str(rank)
            output.sink(source, progress=rank is not None)(stream, data)

        return write

    def _errors(self, rank: int, own: Capture) -> OutputTail:
        fd = self.redirects.get("stderr")
        return own if fd is None else RedirectedOutput(rank, fd, self.shell_output)

    async def _start_store(self, order: Order, control: int, code: str) -> Child | None:
        assert self._python
        env = self._env(order, 0)
        slot = self._slots[0] if self._slots and self._slots[0].forks else None
        if slot:
            await slot.ready()
        output = self._context.output
        with output.open(output.sink("@store", progress=False)) as (streams, _, _):
            streams = streams._replace(stdin=control)
            child = slot.launch(env, streams, code=code) if slot and slot.forks else None
            command = [*self._python.interpreter, "-c", code]
            try:
                return child or self._context.children.spawn(
                    command, env, self.program.cwd, streams
                )
            except OSError as error:
                output.note_once(f"cannot start the rendezvous store: {error.strerror}")
                return None


async def startable_program(context: Context) -> Program:
    """Reads the replica's command, and waits until it can be started. Raises TorchrunError."""
    setup = context.setup
    await context.wait_while(lambda: resolve(setup["main"], setup).start_error())
    return resolve(setup["main"], setup)


async def prepare_ranks(context: Context, program: Program | None = None) -> Ranks | Exit:
    """Prepares ranks that need no shell. An Exit says why the replica cannot start."""
    # PyTorch's store is given a loopback socket from the start.
    if not context.setup["takes_over_torchrun"] and (why := keep_servers_on_loopback(context)):
        return refusal("the supervisor", why)
    main, program = context.setup["main"], program or await startable_program(context)
    if why := multi_node_error(context, program, main["env"]):
        return refusal(launcher_called(main["command"]), why)
    context.report(waiting_for=IMPORTING, max_restarts=program.max_restarts)
    ranks = Ranks(context, program)
    context.report(replaceable=ranks.replaceable)
    await ranks.prepare(context.order())
    return ranks
