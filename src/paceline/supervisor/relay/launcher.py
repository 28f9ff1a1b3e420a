"""A replica whose command starts the ranks in other replicas, once it can reach them."""

import asyncio
import contextlib
import json
import os
import shlex
import ssl
from dataclasses import dataclass, field, replace

from paceline.protocol.messages import Exit, RelayHost

from ..context import Context
from ..masking.redaction import known_secrets
from ..paths import SSH_SHIM
from ..process import procfs
from ..process.group import Group, Round
from ..tasks import background, unless
from .channel import BROKEN, Channel
from .command import Command
from .countdown import Countdown
from .idling import tell_of_idling
from .wire import HANDSHAKE_SECONDS, Directory, Entry, Facts, Kind

_RETRY_SECONDS = 0.25
_RECHECK_SECONDS = 0.05


class Launcher:
    def __init__(self, context: Context, command: Command) -> None:
        self._context, self._command = context, command
        self._directory = os.path.join(context.setup["scratch"], "hosts.json")
        self._install_stand_in()

    async def run(self, round_: Round) -> bool:
        context, relay = self._context, round_.order["wiring"]["relay"]
        hosts, countdown = _Hosts(context, self._directory), Countdown()
        round_.include(countdown)

        def record(exit_: Exit) -> None:
            # Ranks that are told to stop may all exit with 0, and then so does their launcher.
            told = round_.stopped.done() or (hosts.one_stopped and not relay["elastic"])
            asked = exit_.asked or (told and not exit_.signal)
            tail = "" if asked or not exit_.code else self._command.tail.decode(errors="replace")
            exits.append(replace(exit_, asked=asked, tail=tail or exit_.tail))
            round_.record(exits[-1])

        exits: list[Exit] = []
        group = Group(context.children, record)
        with contextlib.closing(hosts), contextlib.ExitStack() as cleanup:
            if await unless(round_.stopped, hosts.reach_all()):
                self._command.start(group, context.order(), relay["withheld"])
                round_.running()
                if idling := relay.get("idling"):
                    telling = tell_of_idling(context, idling, self._starts_rank)
                    cleanup.callback(background(telling).cancel)
                if not await unless(round_.stopped, group.ended()):
                    await self._stop(group, hosts, countdown)
                await group.wait()
        context.report(waiting_for="")
        return bool(exits) and not exits[0].code and not exits[0].asked

    def close(self) -> None:
        """Nothing outlives a round."""

    def _starts_rank(self, pid: int) -> bool:
        mark = self._context.order()["wiring"]["relay"]["rank_mark"]
        return _is_remote_shell(pid) or any(mark in word for word in procfs.command_of(pid))

    async def _stop(self, group: Group, hosts: "_Hosts", countdown: Countdown) -> None:
        """The ranks go first: a launcher that is told to stop gives them no time to save."""
        grace = self._context.order()["grace"]
        countdown.start(grace)
        await unless(countdown.over, self._stop_own_ranks())
        await unless(countdown.over, hosts.all_stopped())
        group.stop(grace)
        await unless(countdown.over, group.ended())
        group.stop(0)

    async def _stop_own_ranks(self) -> None:
        starters = self._context.order()["wiring"]["relay"].get("starters", [])
        ranks = [pid for pid in procfs.ranks_below(starters) if not _is_remote_shell(pid)]
        procfs.terminate(ranks)
        while ranks and procfs.running(starters):
            await asyncio.sleep(_RECHECK_SECONDS)

    def _install_stand_in(self) -> None:
        setup = self._context.setup
        folder = os.path.join(setup["scratch"], "bin")
        os.makedirs(folder, exist_ok=True)
        stand_in = shlex.join([*self._context.interpreter, SSH_SHIM, self._directory])
        with open(os.path.join(folder, "ssh"), "w") as script:
            script.write(f'#!/bin/sh\nexec {stand_in} "$@"\n')
            os.fchmod(script.fileno(), 0o700)
        # In the setup itself, so that the scripts of scale requests find it too.
        env = setup["main"]["env"]
        env["PATH"] = os.pathsep.join([folder, *os.get_exec_path(env)])


def _is_remote_shell(pid: int) -> bool:
    """It runs beside the launcher's own ranks, and its end would cut off those of a host."""
    words = procfs.command_of(pid)
    return not words or SSH_SHIM in words or os.path.basename(words[0]) == "ssh"


@dataclass(eq=False)
class _Watched:
    contact: RelayHost
    facts: Facts | None = None
    trouble: str = ""
    task: asyncio.Task[None] | None = None
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class _Hosts:
    """Keeps a connection to each host of a round, and the stand-ins' directory of them."""

    def __init__(self, context: Context, directory: str) -> None:
        self.one_stopped = False
        self._context, self._directory = context, directory
        self._known: dict[str, _Watched] = {}
        self._changed = asyncio.Event()
        self._round = context.order()["round"]
        self._follow()
        self._following = background(self._follow_orders())

    async def reach_all(self) -> None:
        while missing := [each for each in self._known.values() if not each.facts]:
            # A host that has not given us a key says by itself what it waits for.
            self._context.report(waiting_for=next((m.trouble for m in missing if m.trouble), ""))
            self._changed.clear()
            await self._changed.wait()
        self._context.report(waiting_for="")

    async def all_stopped(self) -> None:
        for host in [each for each in self._known.values() if each.facts]:
            await host.gone.wait()

    def close(self) -> None:
        self._following.cancel()
        for name in list(self._known):
            self._forget(name)
        self._publish()

    async def _follow_orders(self) -> None:
        while True:
            self._follow()
            await self._context.next_order()

    def _follow(self) -> None:
        order = self._context.order()
        if order["round"] != self._round or "hosts" not in order:
            return
        contacts = {contact["name"]: contact for contact in order["hosts"]}
        for name in self._known.keys() - contacts.keys():
            self._forget(name)
        for name, contact in contacts.items():
            known = self._known.get(name)
            # A controller that has just started knows no keys, but they are still good.
            if known is None or (contact["key"] and contact != known.contact):
                self._forget(name)
                host = self._known[name] = _Watched(contact)
                host.task = background(self._watch(host)) if contact["key"] else None
        self._known = {name: self._known[name] for name in contacts}
        self._publish()

    def _forget(self, name: str) -> None:
        if host := self._known.pop(name, None):
            host.gone.set()
            if host.task:
                host.task.cancel()

    async def _watch(self, host: _Watched) -> None:
        contact = host.contact
        while not host.facts:
            try:
                await self._attend(host)
            except BROKEN as error:
                number = getattr(error, "errno", None)
                why = os.strerror(number) if number else "no answer"
                why = f"TLS failed: {error.reason}" if isinstance(error, ssl.SSLError) else why
                where = f"{contact['address']}, port {contact['port']}"
                host.trouble = f"it cannot reach {contact['replica']} at {where} ({why})"
                self._changed.set()
            if not host.facts:
                await asyncio.sleep(_RETRY_SECONDS)
        host.gone.set()

    async def _attend(self, host: _Watched) -> None:
        contact = host.contact
        with contextlib.ExitStack() as cleanup:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                streams = await asyncio.open_connection(contact["address"], contact["port"])
                channel = cleanup.enter_context(contextlib.closing(Channel(*streams)))
                await channel.introduce(contact["key"])
                # Launchers copy their variables to the ranks, but not their files.
                channel.send_secrets(known_secrets(only_variables=True))
                channel.send(Kind.WATCH)
                host.facts = json.loads((await channel.receive_after_secrets())[1])
            self._publish()
            while True:
                if (await channel.receive())[0] == Kind.STOPPING:
                    self.one_stopped = True

    def _publish(self) -> None:
        self._changed.set()
        hosts = {
            name: Entry(address=c["address"], port=c["port"], key=c["key"], facts=host.facts)
            for name, host in self._known.items()
            for c in [host.contact]
        }
        # A resize must know when a host's ranks have gone, which its own sshd would not tell.
        elastic = self._context.order()["wiring"]["relay"]["elastic"]
        ssh_key = "" if elastic else self._context.setup.get("ssh_key", "")
        draft = self._directory + ".new"
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
                json.dump(Directory(hosts=hosts, ssh_key=ssh_key), file)
            os.replace(draft, self._directory)
        except OSError as error:
            self._context.output.say_once(f"cannot update {self._directory}: {error.strerror}")
