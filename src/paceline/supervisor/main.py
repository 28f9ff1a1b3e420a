"""The supervisor proper: it follows the controller's orders and reports what came of them."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from paceline.protocol.messages import (
    IDENTITY_VARIABLE,
    Exit,
    Identity,
    Order,
    Preloads,
    Report,
    Setup,
)

from .context import Context
from .controller_client import Link
from .fencing.fence import Fencing
from .files.exec_env import Entrance
from .files.replica_files import LiveFiles
from .files.state_snapshots import Snapshots
from .hangs.watchdog import Watchdog
from .launch.ports import Rendezvous
from .launch.prepare import prepare_ranks
from .launch.ranks import Ranks
from .launch.shell import Shell
from .library import lend_library
from .masking.redaction import add_secrets, learn_secrets, masked_fields
from .output.capture import Output
from .own_port import OwnPort
from .pinning.installer import Code
from .platform.base import Habitat
from .platform.pod import Pod
from .process.children import Children
from .process.faults import Faults
from .process.group import Round
from .process.hooks import Errands
from .process.init_containers import Helpers, inherit, write_files
from .rank_server import Desk
from .relay.choice import prepare_relay
from .relay.host import Host
from .relay.launcher import Launcher
from .tasks import background, unless

_RECHECK_SECONDS = 0.25
_MAX_EXITS_WITH_TAIL = 16
Work = Ranks | Shell | Launcher | Host


class Replica:
    def __init__(self, habitat: Habitat) -> None:
        self._habitat = habitat
        self._link = Link(habitat, self._receive)
        self._desk = Desk(self._link)
        self._report = Report(address=habitat.address)
        self._link.publish("report", asdict(self._report))
        self._signal = 0
        self._setup: Setup | None = None
        self._order: Order | None = None
        self._lessons: Preloads = {"launcher": False, "imports": []}
        self._round: Round | None = None
        self._next_order: asyncio.Future[None] = asyncio.Future()
        self._followers: list[Callable[[Order], None]] = []
        self._leaving: asyncio.Future[None] = asyncio.Future()
        self._grace = 0.0
        self._children = Children(habitat.out_of_memory_kills)
        self._fencing = Fencing(
            self._children,
            habitat.interpreter,
            habitat.first_witnesses,
            on_change=self._follow_lease,
            on_defeat=self._leave,
        )

    async def live(self) -> int:
        loop = asyncio.get_running_loop()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        # Handling a signal also undoes, for the ranks, its having been ignored by whoever ran us.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            loop.add_signal_handler(number, self._leave, number)
        background(self._link.keep_up())
        background(self._link.beat())
        if await unless(self._leaving, self._order_comes()) and self._setup:
            await self._serve(self._habitat.complete(self._setup), self._children)
        self._fencing.close()
        await self._children.kill_all()
        self._keep_result()
        code = self._habitat.farewell(self._report, self._signal)
        await self._link.flush()
        return code

    async def _serve(self, setup: Setup, children: Children) -> None:
        learn_secrets(setup)
        inherit(setup["inherited"])
        output = Output(self._habitat.open_log(setup), setup, self._link)
        snapshots = Snapshots(setup, self._habitat.interpreter, children, output.say_once)
        self._leaving.add_done_callback(lambda _: snapshots.write_out_soon(self._grace))
        output.follow(self._latest_order())
        self._followers.append(output.follow)
        self._desk.listeners["progress"] = output.told
        self._desk.listeners["resumes"] = lambda *_: self._update(resumes=True)
        output.round = self._latest_order()["round"]
        context = Context(
            setup,
            children,
            output,
            Rendezvous(self._habitat.address),
            teach=lambda lessons: self._link.publish("lessons", lessons),
            taught=lambda: self._lessons,
            interpreter=self._habitat.interpreter,
            address=self._habitat.address,
            report=self._update,
            order=self._latest_order,
            next_order=self._order_comes,
            own_port=OwnPort(self._habitat.address, setup.get("own_port")),
            is_leaving=self._leaving.done,
        )
        self._code = Code(context, self._link, self._desk)
        self._update(own_port=context.own_port.number)
        helpers = Helpers(context)
        preparing = asyncio.create_task(self._prepare(context, helpers))
        if await unless(self._leaving, preparing):
            if isinstance(work := preparing.result(), Exit):
                self._update(broken=work)
            else:
                self._update(ready=True, waiting_for="", port=context.rendezvous.offer)
                self._followers += [Errands(context).follow, Faults(context).follow]
                await self._play_rounds(context, work)
                work.close()
                if isinstance(work, Shell):
                    await work.leave(self._grace)
        await snapshots.write_out()
        await helpers.stop(self._grace)
        await output.mirror.close()
        self._desk.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(setup["launcher_socket"])

    async def _prepare(self, context: Context, helpers: Helpers) -> Work | Exit:
        setup = context.setup
        try:
            write_files(setup)
            lend_library(setup)
            await self._desk.open(setup)
            self._keep_files(context)
            self._followers.append(Entrance(setup, self._latest_order()).follow)
            await self._code.prepare(self._latest_order())
            for container in setup["helpers"]:
                self._update(waiting_for=f"its container {container['name']} is running")
                if failure := await helpers.start(container):
                    return failure
            relays = setup.get("duty", "ranks") != "ranks"
            work = await (prepare_relay if relays else prepare_ranks)(context)
        except OSError as error:
            return Exit(None, 2, time.time(), what="the supervisor", tail=str(error))
        if not isinstance(work, Exit) and (name := setup.get("own_name")):
            await self._become_known(name)
        return work

    def _keep_files(self, context: Context) -> None:
        def follow(order: Order) -> None:
            try:
                files.update(order["wiring"])
            except OSError as error:
                context.output.say_once(f"cannot update {error.filename}: {error.strerror}")

        files = LiveFiles(context.setup)
        files.update(self._latest_order()["wiring"])
        self._followers.append(follow)

    async def _become_known(self, name: str) -> None:
        """Asked as late as can be, since DNS remembers for a while that it knew no such name."""
        self._update(waiting_for=f"its name {name} is not in the cluster's DNS yet")
        while True:
            with contextlib.suppress(OSError):
                found = await asyncio.to_thread(socket.getaddrinfo, name, None)
                if any(each[4][0] == self._habitat.address for each in found):
                    return
            await asyncio.sleep(_RECHECK_SECONDS)

    async def _play_rounds(self, context: Context, work: Work) -> None:
        while not self._leaving.done():
            order = self._latest_order()
            if self._fencing.is_paused:  # so the order may be one that a cut has held up
                await unless(self._leaving, asyncio.sleep(_RECHECK_SECONDS))
            elif order["verb"] == "prepare" or not self._is_new(order):
                await unless(self._leaving, self._order_comes())
            elif order["verb"] == "stop":
                self._begin(order, state="stopped")
            else:
                await self._play(context, work, order)

    async def _play(self, context: Context, work: Work, order: Order) -> None:
        def running() -> None:
            context.output.last_heard = time.monotonic()
            self._update(state="running")
            watchdog.start()

        context.output.round = order["round"]
        context.output.steps.begin(order["round"])
        context.rendezvous.begin_round(hosting=order["place"]["group_rank"] == 0)
        context.own_port.follow(order.get("own_port", 0))
        self._begin(
            order, state="starting", port=context.rendezvous.offer, own_port=context.own_port.number
        )
        self._round = Round(order, running, self._record)
        await unless(self._round.stopped, self._code.prepare(order))
        watchdog = Watchdog(context, lambda: self._desk.keeps_waiting or self._fencing.is_paused)
        self._followers.append(watchdog.follow)
        if isinstance(work, Shell):
            state = await work.run(self._round)
        else:
            state = "finished" if await work.run(self._round) else "stopped"
        self._followers.remove(watchdog.follow)
        watchdog.close()
        context.output.steps.end()
        self._round = None
        self._update(state=state, silent=False, motion="moving")
        if state == "finished":
            self._keep_result()

    def _is_new(self, order: Order) -> bool:
        return (order["round"], order.get("turn", 0)) > (self._report.round, self._report.turn)

    def _begin(self, order: Order, **changes: Any) -> None:
        changes |= {"stacks": (), "stacks_for": "", "resumes": False}
        self._update(round=order["round"], turn=order.get("turn", 0), exits=(), key="", **changes)
        self._desk.turn = self._report.turn

    def _record(self, exit_: Exit) -> None:
        if len(self._report.exits) >= _MAX_EXITS_WITH_TAIL:
            exit_ = replace(exit_, tail=exit_.tail[-256:], printed="")
        self._update(exits=(*self._report.exits, exit_))

    def _update(self, **changes: Any) -> None:
        if (report := replace(self._report, **masked_fields(changes))) != self._report:
            self._report = report
            self._link.publish("report", asdict(report))

    def _keep_result(self) -> None:
        if self._setup:
            self._habitat.keep_result(self._setup, self._report.kept())

    def _latest_order(self) -> Order:
        assert self._order
        return self._order

    def _order_comes(self) -> asyncio.Future[None]:
        return asyncio.shield(self._next_order)

    def _receive(self, message: dict[str, Any]) -> None:
        if "refused" in message:
            self._habitat.refused(message["refused"])
        if "refused" in message or "dismissed" in message:
            self._leave(is_replaced="refused" in message)
        self._fencing.follow(message)
        if "answer" in message:
            self._desk.answered(message["answer"])
        self._setup = self._setup or message.get("setup")
        self._lessons = message.get("lessons", self._lessons)
        order: Order | None = message.get("order")
        if order is None or (self._order and order["leader"] < self._order["leader"]):
            return
        self._order, self._grace = order, order["grace"]
        for follow in self._followers:
            follow(order)
        self._next_order.set_result(None)
        self._next_order = asyncio.Future()
        if self._round and (order["verb"] != "run" or self._is_new(order)):
            self._round.stop(order["grace"])

    def _follow_lease(self) -> None:
        if not self._fencing.is_paused:
            self._habitat.note("the operator has not replaced this replica, so its ranks go on")
            return
        self._habitat.note(
            "pausing the ranks, because this replica seems to be cut off and may be replaced; "
            "only the operator can let them go on"
        )
        if self._leaving.done():
            self._leave()

    def _leave(self, signal_number: int = 0, *, is_replaced: bool = False) -> None:
        if is_replaced or self._fencing.is_paused:
            # A successor may be writing, so no rank may run again, not even to save its work.
            self._grace = 0
            self._fencing.kill()
        self._signal = self._signal or signal_number
        self._update(leaving=True)
        if self._round:
            self._round.stop(self._grace)
        if not self._leaving.done():
            self._leaving.set_result(None)


def main() -> None:
    identity: Identity = json.loads(os.environ.pop(IDENTITY_VARIABLE))
    add_secrets([identity["hello"]["token"]])

    async def live() -> None:
        code = await Replica(Pod(identity) if "pod" in identity else Habitat(identity)).live()
        os._exit(code)  # nothing is left to tidy, and the controller is waiting to see us go

    asyncio.run(live())
