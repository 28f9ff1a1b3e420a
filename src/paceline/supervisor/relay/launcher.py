"""Runs a command that starts the ranks in other replicas, once those replicas can be reached."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from paceline.protocol.messages import Exit, IdleLauncher, RelayHost

from ..context import Context
from ..files.replica_files import write_atomically, write_shell_script
from ..hangs import stacks
from ..masking.redaction import known_secrets
from ..paths import SSH_SHIM
from ..process import procfs
from ..process.group import EndState, Group, Round, Work
from ..tasks import background, unless
from .channel import BROKEN, Channel
from .command import Command
from .host import Host
from .wire import HANDSHAKE_SECONDS, HostEntry, HostInfo, HostTable, Kind

_RETRY_SECONDS = 0.25
_RECHECK_SECONDS = 0.05
_SAMPLE_SECONDS, _IDLE_SAMPLES = 2.0, 2
_IDLE_SHARE = 0.1  # of a core; one that takes more is still importing
_REPLACED = "its command starts sshd, so it is not run here: the supervisor replaces sshd"


async def prepare_relay(context: Context) -> Work:
    setup = context.setup
    if setup.get("duty") == "host":
        if context.order()["wiring"]["relay"]["sshd"] and "ssh_key" not in setup:
            context.output.note_once(_REPLACED)
            return Host(context, None)
        if not setup["main"]["command"]:
            return Host(context, None)
    command = Command(context)
    work = (Host if setup.get("duty") == "host" else Launcher)(context, command)
    await command.wait_until_startable()
    return work


class Launcher(Work):
    def __init__(self, context: Context, command: Command) -> None:
        self._context, self._command = context, command
        self._table_file = os.path.join(context.setup["scratch"], "hosts.json")
        self._install_ssh_shim()

    async def run(self, round_: Round) -> EndState:
        context, relay = self._context, round_.order["wiring"]["relay"]
        hosts = _Hosts(context, self._table_file)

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
                    reporting = _report_idle_launcher(context, idling, self._starts_rank)
                    cleanup.callback(background(reporting).cancel)
                if not await unless(round_.stopped, group.ended()):
                    await self._stop(round_, group, hosts)
                await group.wait()
        context.report(waiting_for="")
        return "finished" if exits and not exits[0].code and not exits[0].asked else "stopped"

    def _starts_rank(self, pid: int) -> bool:
        mark = self._context.order()["wiring"]["relay"]["rank_mark"]
        return _is_remote_shell(pid) or any(mark in word for word in procfs.command_of(pid))

    async def _stop(self, round_: Round, group: Group, hosts: "_Hosts") -> None:
        """Stops the ranks first, because a launcher that must stop gives them no time to save."""
        children, order = self._context.children, self._context.order()
        starters = order["wiring"]["relay"].get("starters", [])
        ranks = [pid for pid in procfs.ranks_below(starters) if not _is_remote_shell(pid)]

        async def stop_ranks() -> None:
            procfs.send_signal(ranks, signal.SIGTERM)
            while ranks and procfs.running(starters):
                await asyncio.sleep(_RECHECK_SECONDS)
            await hosts.all_stopped()

        def is_busy() -> bool:
            return hosts.any_stopping() or children.handlers.may_be_saving(ranks)

        await round_.stop_after(stop_ranks(), [group], order["grace"], children, is_busy)

    def _install_ssh_shim(self) -> None:
        setup = self._context.setup
        directory = os.path.join(setup["scratch"], "bin")
        shim = shlex.join([*self._context.interpreter, SSH_SHIM, self._table_file])
        write_shell_script(f"{directory}/ssh", f'exec {shim} "$@"\n')
        # In the setup itself, so that the scripts of scale requests find it too.
        env = setup["main"]["env"]
        env["PATH"] = os.pathsep.join([directory, *os.get_exec_path(env)])


def _is_remote_shell(pid: int) -> bool:
    """Recognizes ssh or its shim, whose end would disconnect the ranks of a host."""
    words = procfs.command_of(pid)
    return not words or SSH_SHIM in words or os.path.basename(words[0]) == "ssh"


@dataclass(eq=False)
class _Watched:
    contact: RelayHost
    facts: HostInfo | None = None
    error: str = ""
    is_stopping: bool = False
    task: asyncio.Task[None] | None = None
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class _Hosts:
    """Keeps a connection to each host of a round, and the shims' directory of them."""

    def __init__(self, context: Context, table_file: str) -> None:
        self.one_stopped = False
        self._context, self._table_file = context, table_file
        self._known: dict[str, _Watched] = {}
        self._changed = asyncio.Event()
        self._round = context.order()["round"]
        self._sync_hosts()
        self._syncing = background(self._sync_on_orders())

    async def reach_all(self) -> None:
        while missing := [each for each in self._known.values() if not each.facts]:
            # A host that has not given us a key says by itself what it waits for.
            self._context.report(waiting_for=next((m.error for m in missing if m.error), ""))
            self._changed.clear()
            await self._changed.wait()
        self._context.report(waiting_for="")

    async def all_stopped(self) -> None:
        for host in [each for each in self._known.values() if each.facts]:
            await host.gone.wait()

    def any_stopping(self) -> bool:
        """A lost host does not count, because it has not said that it stops its ranks."""
        return any(host.is_stopping and not host.gone.is_set() for host in self._known.values())

    def close(self) -> None:
        self._syncing.cancel()
        for name in list(self._known):
            self._forget(name)
        self._publish()

    async def _sync_on_orders(self) -> None:
        while True:
            self._sync_hosts()
            await self._context.next_order()

    def _sync_hosts(self) -> None:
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
                await self._connect(host)
            except BROKEN as error:
                number = getattr(error, "errno", None)
                why = os.strerror(number) if number else "no answer"
                why = f"TLS failed: {error.reason}" if isinstance(error, ssl.SSLError) else why
                where = f"{contact['address']}, port {contact['port']}"
                host.error = f"it cannot reach {contact['replica']} at {where} ({why})"
                self._changed.set()
            if not host.facts:
                await asyncio.sleep(_RETRY_SECONDS)
        host.gone.set()

    async def _connect(self, host: _Watched) -> None:
        contact = host.contact
        with contextlib.ExitStack() as cleanup:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                streams = await asyncio.open_connection(contact["address"], contact["port"])
                channel = cleanup.enter_context(contextlib.closing(Channel(*streams)))
                await channel.authenticate_as_launcher(contact["key"])
                # Launchers copy their variables to the ranks, but not their files.
                channel.send_secrets(known_secrets(only_variables=True))
                channel.send(Kind.WATCH)
                host.facts = json.loads((await channel.receive_after_secrets())[1])
            self._publish()
            while True:
                if (await channel.receive())[0] == Kind.STOPPING:
                    self.one_stopped = host.is_stopping = True

    def _publish(self) -> None:
        self._changed.set()
        hosts = {
            name: HostEntry(address=c["address"], port=c["port"], key=c["key"], facts=host.facts)
            for name, host in self._known.items()
            for c in [host.contact]
        }
        # A resize must know when a host's ranks have gone, which its own sshd would not tell.
        elastic = self._context.order()["wiring"]["relay"]["elastic"]
        ssh_key = "" if elastic else self._context.setup.get("ssh_key", "")
        try:
            write_atomically(self._table_file, json.dumps(HostTable(hosts=hosts, ssh_key=ssh_key)))
        except OSError as error:
            self._context.output.note_once(f"cannot update {self._table_file}: {error.strerror}")


async def _report_idle_launcher(
    context: Context, idling: IdleLauncher, starts_rank: Callable[[int], bool]
) -> None:
    """Reports a launcher whose command runs, but only waits and has started no rank."""
    before: dict[int, float] = {}
    samples, sampled_at = 0, time.monotonic()
    while True:
        await asyncio.sleep(_SAMPLE_SECONDS)
        below = list(procfs.descendants())
        launchers = [pid for pid in below if _is_launcher(pid, idling)]
        busy, now = {pid: stacks.activity_of(pid).busy for pid in launchers}, time.monotonic()
        is_idle = busy.keys() == before.keys() and all(
            busy[pid] - before[pid] < _IDLE_SHARE * (now - sampled_at) for pid in busy
        )
        samples = samples + 1 if launchers and is_idle and not any(map(starts_rank, below)) else 0
        before, sampled_at = busy, now
        context.report(waiting_for=idling["note"] if samples >= _IDLE_SAMPLES else "")


def _is_launcher(pid: int, idling: IdleLauncher) -> bool:
    """Looks at two words, because an interpreter comes before the name of a script."""
    return idling["program"] in map(os.path.basename, procfs.command_of(pid)[:2])
