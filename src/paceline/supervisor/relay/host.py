"""Runs the commands that a launcher sends to this replica, beside any command of its own."""

import asyncio
import contextlib
import json
import os
import re
import signal
import ssl
import time
from dataclasses import replace
from typing import NamedTuple

from paceline.protocol.environment import replica_environment
from paceline.protocol.messages import Exit

from ..context import Context
from ..masking.redaction import known_secrets
from ..process import procfs
from ..process.group import EndState, Group, Round, Work, refusal
from ..process.procfs import all_pids, running
from ..tasks import unless
from . import tls
from .channel import BROKEN, Channel
from .command import Command
from .session import Session
from .wire import HostInfo, Kind

_RECHECK_SECONDS = 0.05
_MAX_UNAUTHENTICATED = 256  # callers; the oldest is disconnected first
# A launcher that goes on for longer after a rank has died did not fail because of it.
_SUSPICION_SECONDS = 60.0
_NOT_STARTED = (126, 127)
_LISTENING = "0A"
_SSH_PORTS = (22, 2222)


class Host(Work):
    def __init__(self, context: Context, command: Command | None) -> None:
        self._context, self._command = context, command

    async def run(self, round_: Round) -> EndState:
        await _Attempt(self._context, round_).run(self._command)
        return "stopped"  # only the launcher decides about success


class _Attempt:
    def __init__(self, context: Context, round_: Round) -> None:
        self._context, self._round = context, round_
        self._relay = round_.order["wiring"]["relay"]
        self._certificate = context.setup.get("certificate", "")
        self._key = tls.new_key(self._certificate)
        self._tls: ssl.SSLContext | None = None
        self._env = replica_environment(context.setup, round_.order)
        self._facts = HostInfo(devices=self._env.get("CUDA_VISIBLE_DEVICES"), sshd_port=0)
        self._own = Group(context.children, self._on_own_exit)
        self._sessions: set[Session] = set()
        self._watchers: set[Channel] = set()
        self._unauthenticated: list[Channel] = []
        self._suspect: Exit | None = None
        self._stopping = False

    async def run(self, command: Command | None) -> None:
        context, round_ = self._context, self._round
        server = None
        if command:
            command.start(self._own, round_.order)
        if await unless(round_.stopped, self._find_sshd()) and (server := await self._listen()):
            # In this order, so that a launcher which has the key also has us in its hostfile.
            round_.running()
            context.report(key=self._key)
            await asyncio.shield(round_.stopped)
            await self._drain()
        context.report(waiting_for="")
        if server:
            server.close()
        await self._stop()

    async def _find_sshd(self) -> None:
        # An elastic launcher's commands come through us in any case.
        if self._relay["sshd"] and not self._relay["elastic"] and "ssh_key" in self._context.setup:
            self._context.report(waiting_for="its sshd is not listening yet")
            while not (port := sshd_port(self._context.own_port.number)):
                await asyncio.sleep(4 * _RECHECK_SECONDS)
            self._facts["sshd_port"] = port
            self._context.report(waiting_for="")

    async def _listen(self) -> asyncio.Server | None:
        address, port = self._context.address, self._context.own_port.number
        try:
            if self._certificate:
                self._tls = tls.server_context(self._certificate, self._context.setup["scratch"])
            return await asyncio.start_server(self._serve, address, port, reuse_port=True)
        except OSError as error:
            self._round.record(refusal("the relay", error))
            return None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        with contextlib.closing(channel), contextlib.suppress(*BROKEN, ValueError):
            await self._authenticate(channel)
            kind, body = await channel.receive_after_secrets()
            if self._stopping:
                return
            if kind == Kind.RUN:
                await self._run(Session(self._context, channel, json.loads(body), self._on_exit))
            elif kind == Kind.WATCH:
                self._watchers.add(channel)
                # A launcher could read them in any case, with a remote command.
                channel.send_secrets(known_secrets())
                channel.send(Kind.FACTS, json.dumps(self._facts).encode())
                await channel.receive()

    async def _authenticate(self, channel: Channel) -> None:
        self._unauthenticated.append(channel)
        if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
            self._unauthenticated[-_MAX_UNAUTHENTICATED - 1].close()
        try:
            await channel.authenticate_as_host(self._key, self._tls)
        finally:
            self._unauthenticated.remove(channel)

    async def _run(self, session: Session) -> None:
        self._sessions.add(session)
        try:
            session.start(self._env)
        except ValueError:  # a NUL, which no command can be given
            self._sessions.remove(session)
            raise
        await session.serve()

    def _on_own_exit(self, exit_: Exit) -> None:
        if exit_.code and not exit_.asked:
            self._fail(exit_)

    def _on_exit(self, session: Session, exit_: Exit) -> None:
        relay, line = self._relay, session.request.get("line", "")
        is_rank = self._is_rank(session)
        self._sessions.remove(session)
        # An elastic launcher takes any rank's exit with 0 for the success of the job.
        if is_rank and relay["elastic"] and (self._stopping or exit_.asked) and not exit_.code:
            exit_ = replace(exit_, code=128 + signal.SIGTERM)
        session.channel.send(Kind.EXIT, bytes([exit_.code]))
        if not exit_.code or self._round.stopped.done():
            return
        if is_rank:
            self._on_lost_rank(replace(exit_, what="a rank" if exit_.rank is None else ""))
        elif not exit_.asked and (exit_.signal or exit_.code in _NOT_STARTED):
            daemons = (name for name in relay["daemons"] if name in re.findall(r"\w+", line))
            if daemon := next(daemons, ""):
                self._note_suspect(replace(exit_, what=daemon))

    def _is_rank(self, session: Session) -> bool:
        request = session.request
        return "rank" in request or self._relay["rank_mark"] in request.get("line", "")

    def _on_lost_rank(self, exit_: Exit) -> None:
        if not self._relay["elastic"]:
            if not exit_.asked:
                self._note_suspect(exit_)
        elif exit_.asked:
            # The launcher has blacklisted this name, and only a new turn brings another name.
            self._round.stop(self._context.order()["grace"])
        elif self._relay["dropped_mark"] not in exit_.tail:
            self._fail(exit_)

    def _note_suspect(self, exit_: Exit) -> None:
        """Keeps an exit to report if the round ends, which depends on the launcher's own exit."""
        if not self._suspect or exit_.time > self._suspect.time + _SUSPICION_SECONDS:
            self._suspect = exit_

    def _fail(self, exit_: Exit) -> None:
        self._round.record(exit_)
        self._round.stop(self._context.order()["grace"])

    async def _drain(self) -> None:
        """Waits until the launcher has ended the ranks of a host that is no longer listed."""
        loop, context = asyncio.get_running_loop(), self._context
        began = loop.time()
        while any(self._relay["rank_mark"] in s.request.get("line", "") for s in self._sessions):
            if context.is_terminating() or loop.time() >= began + context.order().get("drain", 0):
                return
            await asyncio.sleep(_RECHECK_SECONDS)

    async def _stop(self) -> None:
        self._stopping, context = True, self._context
        if self._suspect and time.time() < self._suspect.time + _SUSPICION_SECONDS:
            self._round.record(self._suspect)
        for watcher in self._watchers:
            watcher.send(Kind.STOPPING)
        groups = [self._own, *(session.group for session in self._sessions)]
        ranks = procfs.ranks_below(self._relay["daemons"])
        direct = [self._own, *(each.group for each in self._sessions if self._is_rank(each))]

        def is_busy() -> bool:
            is_saving = context.children.handlers.may_be_saving(ranks)
            return is_saving or any(group.may_be_saving() for group in direct)

        first, grace = self._stop_ranks_of_daemons(ranks), context.order()["grace"]
        await self._round.stop_after(first, groups, grace, context.children, is_busy)
        for group in groups:
            await group.wait()
        for channel in (*self._watchers, *self._unauthenticated):
            channel.close()

    async def _stop_ranks_of_daemons(self, ranks: set[int]) -> None:
        """Signals the ranks first, because a daemon that must stop gives them a second at most."""
        procfs.send_signal(ranks, signal.SIGTERM)
        # Not only for our own ranks: the loss of a daemon would be fatal to those of other hosts.
        while ranks and procfs.running(self._relay["daemons"]):
            await asyncio.sleep(_RECHECK_SECONDS)


class _Listener(NamedTuple):
    port: int
    uid: int


def sshd_port(own_port: int) -> int:
    """Returns the port on which an sshd among our descendants listens, or 0."""
    listeners, is_hidden = _listeners(), False
    for pid in running(["sshd"]):
        held = _held_by(pid)
        is_hidden |= held is None
        for link in held or ():
            if link in listeners:
                return listeners[link].port
    if not is_hidden:
        return 0
    # A file capability, which lets it bind port 22 without root, hides its descriptors even from
    # its own user. So it has that user's listener which nobody else is seen to have.
    taken = {link for pid in all_pids() for link in _held_by(pid) or ()}
    ports = {
        port for link, (port, uid) in listeners.items() if uid == os.getuid() and link not in taken
    }
    return min(ports - {own_port}, key=lambda port: (port not in _SSH_PORTS, port), default=0)


def _held_by(pid: int) -> list[str] | None:
    """Lists the targets of a process's descriptors, or returns None if they are hidden."""
    links = []
    try:
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    except PermissionError:
        return None
    except OSError:
        return []
    return links


def _listeners() -> dict[str, _Listener]:
    found = {}
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as lines:
            for fields in map(str.split, lines):
                if fields[3] == _LISTENING:
                    port = int(fields[1].rpartition(":")[2], 16)
                    found[f"socket:[{fields[9]}]"] = _Listener(port, int(fields[7]))
    return found
