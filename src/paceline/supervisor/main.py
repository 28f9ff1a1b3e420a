"""Runs the supervisor's main loop, which carries out the controller's orders and reports back."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Any

from paceline.protocol.commands.launchers import parse_launch
from paceline.protocol.commands.python import parse_python
from paceline.protocol.commands.torchrun import TorchrunError
from paceline.protocol.messages import (
    IDENTITY_VARIABLE,
    KEEP_STATE_VARIABLE,
    LIBRARY_SIGTERM_VARIABLE,
    Exit,
    Identity,
    Order,
    Preloads,
    Report,
    Setup,
)

from .context import Context
from .controller_client import ControllerClient
from .fencing.fence import Fencing
from .files.exec_env import ExecEnvFile
from .files.replica_files import (
    FrameworkFiles,
    link_train_package,
    write_setup_files,
    write_when_possible,
)
from .files.state_snapshots import SnapshotWriter
from .hangs.watchdog import Watchdog
from .launch.ports import Rendezvous, ReservedPort
from .launch.ranks import prepare_ranks
from .masking.redaction import add_secrets, learn_secrets, masked_fields
from .membership import MembershipRelay
from .output.capture import Output
from .pinning.installer import CodePinning
from .platform.base import Platform
from .platform.local import LocalPlatform
from .process.children import Children, apply_inherited
from .process.group import Round, Work, refusal
from .process.helpers import FaultInjector, HookRunner, InitContainers
from .rank_server import RankServer
from .tasks import background, unless

_RECHECK_SECONDS = 0.25
_MAX_EXITS_WITH_TAIL = 16


class Supervisor:
    """Carries out the orders for one replica, from its first order until it exits."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._client = ControllerClient(platform, self._receive)
        self._membership = MembershipRelay(platform.address, self._update)
        self._rank_server = RankServer(self._client, self._membership)
        self._report = Report(address=platform.address)
        self._client.publish("report", asdict(self._report))
        self._signal = 0
        self._setup: Setup | None = None
        self._order: Order | None = None
        self._preloads: Preloads = {"launcher": False, "imports": []}
        self._round: Round | None = None
        self._next_order: asyncio.Future[None] = asyncio.Future()
        self._order_handlers: list[Callable[[Order], None]] = []
        self._terminating: asyncio.Future[None] = asyncio.Future()
        self._grace = self._sidecar_grace = 0.0
        self._is_resumable = False
        self._children = Children(platform.out_of_memory_kills)
        self._children.on_saving = lambda: self._update(saving=True)
        self._fencing = Fencing(
            self._children,
            platform.interpreter,
            platform.first_witnesses,
            on_change=self._on_lease_change,
            on_failure=self._terminate,
        )

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        # A handler also keeps the ranks from inheriting a signal that our parent has ignored.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            loop.add_signal_handler(number, self._terminate, number)
        background(self._client.stay_connected())
        background(self._client.send_heartbeats())
        if await unless(self._terminating, self._wait_for_order()) and self._setup:
            await self._serve(self._platform.complete(self._setup))
        self._fencing.close()
        await self._children.kill_all()
        self._save_result()
        code = self._platform.finish(self._report, self._signal)
        await self._client.flush()
        return code

    async def _serve(self, setup: Setup) -> None:
        def on_progress(rank: int, round_: int, body: Any) -> None:
            if not self._membership.is_joining(rank):  # it has not got the job's state yet
                output.on_rank_progress(rank, round_, body)

        learn_secrets(setup)
        apply_inherited(setup["inherited"])
        env = setup["main"]["env"]
        if directory := env.get(KEEP_STATE_VARIABLE):  # the script may change its directory
            env[KEEP_STATE_VARIABLE] = os.path.join(setup["main"]["cwd"], directory)
        output = Output(self._platform.open_log(setup), setup, self._client)
        snapshots = SnapshotWriter(
            setup, self._platform.interpreter, self._children, output.note_once
        )
        self._terminating.add_done_callback(lambda _: snapshots.write_out_soon(self._grace))
        output.on_order(self._latest_order())
        self._order_handlers.append(output.on_order)
        self._rank_server.listeners["progress"] = on_progress
        handlers, wiring = self._children.handlers, self._latest_order()["wiring"]
        handlers.framework_catches = LIBRARY_SIGTERM_VARIABLE in wiring["variables"]
        self._rank_server.listeners["sigterm"] = handlers.on_report
        self._rank_server.listeners["resumes"] = self._on_resumes
        output.round = self._latest_order()["round"]
        context = Context(
            setup,
            self._children,
            output,
            Rendezvous(self._platform.address),
            self._client,
            preloads=lambda: self._preloads,
            interpreter=self._platform.interpreter,
            address=self._platform.address,
            report=self._update,
            order=self._latest_order,
            next_order=self._wait_for_order,
            own_port=ReservedPort(self._platform.address, setup.get("own_port")),
            is_terminating=self._terminating.done,
            membership=self._membership,
        )
        self._code = CodePinning(context)
        self._update(own_port=context.own_port.number)
        init_containers = InitContainers(context)
        preparing = asyncio.create_task(self._prepare(context, init_containers))
        if await unless(self._terminating, preparing):
            if isinstance(work := preparing.result(), Exit):
                self._update(broken=work)
            else:
                self._update(ready=True, waiting_for="", port=context.rendezvous.offer)
                self._order_handlers.append(HookRunner(context).on_order)
                self._order_handlers.append(FaultInjector(context).on_order)
                await self._run_rounds(context, work)
                await work.close(self._grace)
        await snapshots.write_out()
        await init_containers.stop(self._grace and self._sidecar_grace)
        await output.mirror.close()
        self._rank_server.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(setup["launcher_socket"])

    async def _prepare(self, context: Context, init_containers: InitContainers) -> Work | Exit:
        setup, prepare = context.setup, _preparer_of(context.setup)

        def say(why: str) -> None:
            self._update(waiting_for=why)

        try:
            await write_when_possible(lambda: write_setup_files(setup), say)
            await self._rank_server.open(setup)
            await write_when_possible(lambda: self._maintain_files(context), say)
            await write_when_possible(self._code.install, say)
            link_train_package(setup)
            self._order_handlers.append(ExecEnvFile(setup, self._latest_order()).on_order)
            await self._code.prepare(self._latest_order())
            for container in setup["helpers"]:
                self._update(waiting_for=f"its container {container['name']} is running")
                if failure := await init_containers.start(container):
                    return failure
            # The download overlaps with the imports of the warm parents.
            work, _ = await asyncio.gather(prepare(context), self._platform.share_caches(context))
        except (OSError, TorchrunError) as error:
            return refusal("the supervisor", error)
        if not isinstance(work, Exit) and (name := setup.get("own_name")):
            await self._wait_for_dns(name)
        return work

    def _maintain_files(self, context: Context) -> None:
        def handler(order: Order) -> None:
            try:
                files.update(order["wiring"])
            except OSError as error:
                context.output.note_once(f"cannot update {error.filename}: {error.strerror}")

        files = FrameworkFiles(context.setup)
        files.update(self._latest_order()["wiring"])
        self._order_handlers.append(handler)

    async def _wait_for_dns(self, name: str) -> None:
        """Waits until the name resolves. Call it late, because DNS caches a negative answer."""
        self._update(waiting_for=f"its name {name} is not in the cluster's DNS yet")
        while True:
            with contextlib.suppress(OSError):
                found = await asyncio.to_thread(socket.getaddrinfo, name, None)
                if any(each[4][0] == self._platform.address for each in found):
                    return
            await asyncio.sleep(_RECHECK_SECONDS)

    async def _run_rounds(self, context: Context, work: Work) -> None:
        while not self._terminating.done():
            order = self._latest_order()
            if self._fencing.is_paused:  # so the order may be old, delayed by the partition
                await unless(self._terminating, asyncio.sleep(_RECHECK_SECONDS))
            elif order["verb"] == "prepare" or not self._is_new(order):
                await unless(self._terminating, self._wait_for_order())
            elif order["verb"] == "stop":
                self._begin(order, state="stopped")
            else:
                await self._run_round(context, work, order)

    async def _run_round(self, context: Context, work: Work, order: Order) -> None:
        def running() -> None:
            context.output.last_activity = time.monotonic()
            self._update(state="running")
            watchdog.start()

        context.output.round = order["round"]
        context.output.steps.begin(order["round"])
        context.rendezvous.begin_round(hosting=order["place"]["group_rank"] == 0)
        context.own_port.move_to(order.get("own_port", 0))
        self._begin(
            order, state="starting", port=context.rendezvous.offer, own_port=context.own_port.number
        )
        self._round = Round(order, running, self._record)
        await unless(self._round.stopped, self._code.prepare(order))
        watchdog = Watchdog(context, lambda: self._client.delays_a_rank or self._fencing.is_paused)
        self._order_handlers.append(watchdog.on_order)
        state = await work.run(self._round)
        self._order_handlers.remove(watchdog.on_order)
        watchdog.close()
        context.output.steps.end()
        is_first = order["place"]["group_rank"] == 0 and state != "between"
        if (
            is_first
            and KEEP_STATE_VARIABLE in context.setup["main"]["env"]
            and not self._is_resumable
        ):
            context.output.note_once(
                "keepState has saved nothing, because no Lightning or Hugging Face Trainer has "
                "started to train. Any other training starts again at a restart, unless the "
                "script resumes by itself"
            )
        self._round = None
        self._update(state=state, silent=False, saving=False, motion="moving")
        if state == "finished":
            self._save_result()

    def _on_resumes(self, *_: object) -> None:
        self._is_resumable = True
        self._update(resumes=True)

    def _is_new(self, order: Order) -> bool:
        return (order["round"], order.get("turn", 0)) > (self._report.round, self._report.turn)

    def _begin(self, order: Order, **changes: Any) -> None:
        changes |= {"stacks": (), "stacks_for": "", "resumes": False, "ranks": ()}
        changes["spare_rank"] = min(order["joiners"])[0] if order.get("spare") else 0
        self._update(round=order["round"], turn=order.get("turn", 0), exits=(), key="", **changes)
        self._client.turn = self._report.turn

    def _record(self, exit_: Exit) -> None:
        if len(self._report.exits) >= _MAX_EXITS_WITH_TAIL:
            exit_ = replace(exit_, tail=exit_.tail[-256:], printed="")
        ranks = self._membership.reports() if self._report.ranks else ()
        self._update(exits=(*self._report.exits, exit_), ranks=ranks)

    def _update(self, *, without_exit_of: int | None = None, **changes: Any) -> None:
        if without_exit_of is not None:
            changes["exits"] = tuple(e for e in self._report.exits if e.rank != without_exit_of)
        if (report := replace(self._report, **masked_fields(changes))) != self._report:
            self._report = report
            self._client.publish("report", asdict(report))

    def _save_result(self) -> None:
        if self._setup:
            self._platform.save_result(self._setup, self._report.kept())

    def _latest_order(self) -> Order:
        assert self._order
        return self._order

    def _wait_for_order(self) -> asyncio.Future[None]:
        return asyncio.shield(self._next_order)

    def _receive(self, message: dict[str, Any]) -> None:
        if "refused" in message:
            self._platform.note(f"stopping at the operator's request: {message['refused']}")
        if "refused" in message or "dismissed" in message:
            self._terminate(is_replaced="refused" in message)
        self._fencing.on_message(message)
        if "answer" in message:
            self._client.on_response(message["answer"])
        if "membership" in message:
            self._membership.on_membership(message["membership"])
        self._setup = self._setup or message.get("setup")
        self._preloads = message.get("lessons", self._preloads)
        order: Order | None = message.get("order")
        if order is None or (self._order and order["leader"] < self._order["leader"]):
            return
        self._order, self._grace = order, order["grace"]
        if not 0 < self._grace < 1:  # the short grace period after a failure is for the ranks
            self._sidecar_grace = self._grace
        for handler in self._order_handlers:
            handler(order)
        self._membership.on_order(order)
        self._next_order.set_result(None)
        self._next_order = asyncio.Future()
        if self._round and (order["verb"] != "run" or self._is_new(order)):
            self._round.stop(order["grace"])

    def _on_lease_change(self) -> None:
        if not self._fencing.is_paused:
            self._platform.note("the operator has not replaced this replica, so its ranks continue")
            return
        self._platform.note(
            "pausing the ranks, because this replica seems to be cut off and may be replaced; "
            "only the operator can resume them"
        )
        if self._terminating.done():
            self._terminate()

    def _terminate(self, signal_number: int = 0, *, is_replaced: bool = False) -> None:
        if is_replaced or self._fencing.is_paused:
            # A successor may be writing, so no rank may run again, not even to save its work.
            self._grace = 0
            self._fencing.kill()
        self._signal = self._signal or signal_number
        self._update(leaving=True)
        if self._round:
            self._round.stop(self._grace)
        if not self._terminating.done():
            self._terminating.set_result(None)


def _preparer_of(setup: Setup) -> Callable[[Context], Awaitable[Work | Exit]]:
    """Imports only the code that this replica needs. Call it early, before any upgrade."""
    command = setup["main"]["command"]
    if setup.get("duty", "ranks") != "ranks":
        from .relay.launcher import prepare_relay

        return prepare_relay
    is_plain = command[0].rpartition("/")[2] == "torchrun" or parse_python(command)
    if setup["takes_over_torchrun"] and (parse_launch(command) or not is_plain):
        from .launch.shell import prepare_launch

        return prepare_launch
    return prepare_ranks


def _platform_of(identity: Identity) -> Platform:
    if "pod" not in identity:
        return LocalPlatform(identity)
    from .platform.pod import PodPlatform  # a local supervisor starts sooner without it

    return PodPlatform(identity)


def main() -> None:
    identity: Identity = json.loads(os.environ.pop(IDENTITY_VARIABLE))
    add_secrets([identity["hello"]["token"]])

    async def run() -> None:
        code = await Supervisor(_platform_of(identity)).run()
        os._exit(code)  # nothing is left to clean up, and the controller is waiting for our exit

    asyncio.run(run())
