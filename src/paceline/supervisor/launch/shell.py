"""Runs a command that is not Python, and so may call a launcher, once in the replica.

Until it makes such a call it is an ordinary rank. Then it waits in our shim while the real
ranks run. A restart ends it, and runs it again from its top, because it may be the one that decides
whether to resume. It never starts ahead of its round, when that decision could go stale. Only the
call's own --max-restarts keeps it waiting while just the ranks restart. A failure that the job
would not retry is the shell's to handle, as under torchrun.
"""

import asyncio
import contextlib
from dataclasses import replace

from paceline.protocol.commands.launchers import always_calls_launcher, launcher_called
from paceline.protocol.commands.torchrun import TorchrunError
from paceline.protocol.messages import Exit, Order, ShellReport, ShellStage

from ..context import Context
from ..masking.redaction import learn_credentials
from ..pinning.changes import ShellScripts
from ..process.group import EndState, Round, refusal
from ..tasks import background, unless
from ..warm.pool import WarmPool
from ..warm.slot import why_cold
from .interception import Call, accept_calls, intercept, interception_warnings
from .program import Program, multi_node_error, resolve
from .ranks import IMPORTING, Ranks, prepare_ranks, startable_program
from .shell_run import ShellRun
from .translation import Translator

_OVERLAP = "two calls of a launcher cannot run at once in a replica; make them two jobs"
# The controller replaces a replica that is much later than this. Traps that need longer go on,
# and the next round waits for them.
_TRAPS_SECONDS = 5.0
# What the other shells are awaited for, and for how long. The last two limits are torchrun's.
_WAITS: dict[ShellStage, tuple[str, float | None]] = {
    "ended": ("the shells of the last round are running their traps", None),
    "called": ("another replica's command has not called its launcher yet", 600),
    "trained": ("another replica's ranks have not finished", 300),
}


class Shell:
    def __init__(self, context: Context, program: Program, *, calls_torchrun: bool) -> None:
        self._context = context
        self._program = program
        self._calls_torchrun = calls_torchrun
        self._pool = WarmPool(context, in_shell=True)
        self._translator = Translator(context)
        self._run: ShellRun | None = None
        self._last: Order | None = None  # of the last round that the shell ran in
        self._restarts = 0  # of the pending call's ranks alone
        self._failed_here = False
        self._unreported: list[Exit] = []  # of the last call's ranks, if the shell got its failure
        self._report = ShellReport()
        self._update()
        accept_calls(context.setup, self._on_call)

    async def prepare(self, order: Order) -> None:
        """Preloads for the call that other replicas have made, without running the shell."""
        if program := self._pool.expected():
            await Ranks(self._context, program, self._pool).prepare(order)

    async def run(self, round_: Round) -> EndState:
        order, context = round_.order, self._context
        self._calls_torchrun |= context.preloads()["launcher"]
        if self._continues(order):
            assert self._last
            self._restarts = self._restarts + 1 if order["launch"] == self._last["launch"] else 0
            went_on_in = order["round"] if "shells" in order else 0
            self._update(alive_in=order["round"], went_on_in=went_on_in)
        elif not await unless(round_.stopped, self._start(order)):
            return "stopped"
        assert self._run
        self._last, self._failed_here = order, False
        if not self._calls_torchrun:
            round_.running()
        state = await self._serve_calls(round_, self._run)
        context.report(waiting_for="")
        if state != "stopped":  # other replicas may have a further call to make
            self._keep_for_next_round(order, order["launch"] + 1)
        return state

    async def close(self, grace: float) -> None:
        self._pool.close()
        await self._terminate(grace)

    async def _terminate(self, grace: float) -> None:
        """Stops a shell that waits in the shim. Its traps still run, and may save results."""
        if self._run:
            self._run.stop(grace)
            await self._run.wait()

    def _continues(self, order: Order) -> bool:
        run, last = self._run, self._last
        if not run or not last or run.ending or order["place"] != last["place"]:
            return False
        if "shells" in order:
            return order["shells"]["goes_on"]
        # This replica restarts alone, so it has nobody to agree with.
        is_kept = self._report.kept_for == last["round"] + 1
        is_kept &= self._report.kept_launch == order["launch"]
        return is_kept and (self._failed_here or order["launch"] != last["launch"])

    async def _start(self, order: Order) -> None:
        context = self._context
        if self._run:
            context.report(waiting_for="the shell of the last round is running its traps")
            await self._terminate(order["grace"])
            self._run = None
        self._update(alive_in=0)
        # A changed script must not fail the round, which would spend the job's retries.
        command, cwd = self._program.command, self._program.cwd
        with contextlib.suppress(OSError):  # which starting the shell then reports
            await context.wait_while(
                lambda: ShellScripts(context.setup, command, cwd).start_error()
            )
        await self._wait_for_peers("ended")
        context.rendezvous.release()
        if self._calls_torchrun:
            launcher = launcher_called(context.setup["main"]["command"])
            context.report(waiting_for=f"its command has not called {launcher} yet")
        elif context.setup["warm"] and order["round"] > 1:
            context.output.note_once(f"ranks start cold: {why_cold(None, self._program.cwd)}")
        self._restarts, self._unreported = 0, []
        self._run = ShellRun(context, self._program, order, is_rank=not self._calls_torchrun)
        self._update(alive_in=order["round"])

    async def _serve_calls(self, round_: Round, run: ShellRun) -> EndState:
        answered = False
        while await unless(round_.stopped, run.call_or_exit()):
            if run.fatal_error:
                round_.record(run.fatal_error)
                return await self._end(round_, run)
            if not run.pending:
                return await self._wait_for_exit(round_, run)
            if answered:
                return "between"
            call, ranks = run.pending
            has_trained = await self._train(round_, call, ranks)
            if self._unreported and not round_.stopped.done():
                self._return_failure(run)
                answered = True
                continue
            self._report_exits(round_)
            if not has_trained and not call.hung_up.done():
                limit = ranks.program.max_restarts or 0
                if limit >= 0 and self._restarts >= limit:
                    return await self._end(round_, run)
                self._keep_for_next_round(round_.order, round_.order["launch"])
                return "stopped"
            self._pool.finish()
            run.answer(0)
            answered = True
        round_.include(run)
        return await self._wait_for_exit(round_, run)

    async def _train(self, round_: Round, call: Call, ranks: Ranks) -> bool:
        """Runs a call's ranks. Returns whether they succeeded, here and in the other replicas."""
        number, context = round_.order["round"], self._context

        async def all_have_called() -> bool:
            self._update(called_in=number)
            return await unless(call.hung_up, self._wait_for_peers("called"))

        def on_exit(exit_: Exit) -> None:
            is_failure = exit_.code and not exit_.asked and not exit_.stale
            if self._unreported or (is_failure and self._is_last_try(round_, ranks)):
                assert ranks.group
                self._unreported.append(exit_)
                ranks.group.stop(round_.order["grace"])
            else:
                round_.record(exit_)

        self._unreported = []
        context.output.redirects = call.streams
        context.report(max_restarts=ranks.program.max_restarts)
        if not await ranks.train(round_, all_have_called, on_exit):
            exits = ranks.group.exits if ranks.group else []
            self._failed_here = any(each.code and not each.asked for each in exits)
            if call.hung_up.done():
                self._update(trained_in=number)
            return False
        self._update(trained_in=number)
        if not self._is_pending("trained"):
            return True
        return await unless(round_.stopped, unless(call.hung_up, self._wait_for_peers("trained")))

    def _is_last_try(self, round_: Round, ranks: Ranks) -> bool:
        """Says whether no retry is left. The order may not know the call's own limit yet."""
        order, own = self._context.order(), ranks.program.max_restarts or 0
        if round_.stopped.done() or not 0 <= own <= self._restarts:
            return False
        return "shells" in order and order["shells"].get("sees_failure", False)

    def _return_failure(self, run: ShellRun) -> None:
        first = self._unreported[0]
        self._context.output.note_once(
            f"rank {first.rank} failed with code {first.code} in round {self._context.output.round}"
            "; the job will not retry this failure, so the call returns this code to the shell"
        )
        self._update(failed_calls=self._report.failed_calls + 1)
        run.answer(first.code)

    def _report_exits(self, round_: Round) -> None:
        while self._unreported:
            round_.record(self._unreported.pop(0))

    async def _end(self, round_: Round, run: ShellRun) -> EndState:
        """Stops the shell after its ranks. Its traps always get the whole grace period."""
        is_forced = not self._context.order()["grace"]
        run.stop(0 if is_forced else round_.order["grace"])
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(run.wait(), _TRAPS_SECONDS)
            self._update(alive_in=0)
        return "stopped"

    async def _wait_for_exit(self, round_: Round, run: ShellRun) -> EndState:
        await run.wait()
        self._update(alive_in=0)
        assert run.exit
        succeeded = run.exit.code == 0 and not run.exit.asked
        # Whatever the shell's exit code is, no later call has succeeded.
        if self._unreported and not run.exit.asked:
            self._report_exits(round_)
            return "stopped"
        if run.overlapped and succeeded:  # a bare `wait` hides that a call was refused
            round_.record(refusal("the shell", _OVERLAP))
            return "stopped"
        round_.record(run.exit)
        return "finished" if succeeded else "stopped"

    def _keep_for_next_round(self, order: Order, launch: int) -> None:
        self._update(kept_for=order["round"] + 1, kept_launch=launch)

    def _update(self, **changes: int) -> None:
        self._report = replace(self._report, **changes)
        self._context.report(shell=self._report)

    def _is_pending(self, stage: ShellStage) -> bool:
        order = self._context.order()
        has_peers = order["place"]["group_size"] > 1
        return has_peers and "shells" in order and stage in order["shells"]["pending"]

    async def _wait_for_peers(self, stage: ShellStage) -> None:
        context, (why, limit) = self._context, _WAITS[stage]
        try:
            async with asyncio.timeout(limit):
                while self._is_pending(stage):
                    context.report(waiting_for=why)
                    await context.next_order()
        except TimeoutError:
            context.output.note_once(f"continuing after {limit} s, although {why}")
        context.report(waiting_for="")

    def _on_call(self, call: Call) -> None:
        learn_credentials(call.container["env"], call.container["command"])
        run = self._run
        if run is None:
            return call.answer(2, "the shell that made this call has ended")
        if run.ending:
            return run.reject_late_call(call)
        if run.latest and not run.latest.over():
            run.overlapped = True
            return call.answer(2, _OVERLAP)
        try:
            program = resolve(call.container, self._context.setup)
        except TorchrunError as error:
            return call.answer(2, str(error))
        if error_text := program.start_error():
            return call.answer(127, error_text)
        run.latest = call
        background(self._accept(run, call, program))
        return None

    async def _accept(self, run: ShellRun, call: Call, program: Program) -> None:
        if program.launch:
            work = asyncio.ensure_future(self._translator.translate(program, call.streams))
            if not await unless(call.hung_up, work):
                return None
            if isinstance(result := work.result(), Exit):
                return call.answer(result.code, result.tail)
            program = result
        if run.ending or call.over():
            return None
        if why := multi_node_error(self._context, program, run.own_variables(program.env)):
            return run.refuse(launcher_called(call.container["command"]), why)
        for note in program.notes:
            self._context.output.note_once(f"torchrun's {note}")
        self._calls_torchrun = True
        run.take(call, ranks := Ranks(self._context, program, self._pool))
        # As under `timeout 1h torchrun`: the ranks go when their launcher is killed.
        await call.hung_up
        if ranks.group and self._last:
            ranks.group.stop(self._last["grace"])
        return None


async def prepare_launch(context: Context) -> Ranks | Shell | Exit:
    """Prepares a command that is, or may call, a launcher. Raises TorchrunError."""
    program = await startable_program(context)
    if program.launch:
        context.report(waiting_for=f"{program.launch.launcher} is reading its options")
        if isinstance(ended := await Translator(context).translate(program), Exit):
            return ended if ended.code else replace(ended, code=2, tail="it started no ranks")
        return await prepare_ranks(context, ended)
    calls_torchrun = always_calls_launcher(program.command)
    runs_once = calls_torchrun or program.processes == 1
    for warning in interception_warnings(program, in_python=runs_once):
        context.output.note_once(warning)
    program = intercept(program, context.setup, context.interpreter, in_python=runs_once)
    if not runs_once:
        return await prepare_ranks(context, program)
    shell = Shell(context, program, calls_torchrun=calls_torchrun)
    context.report(waiting_for=IMPORTING, replaceable=1)  # its call will give the real number
    await shell.prepare(context.order())
    return shell
