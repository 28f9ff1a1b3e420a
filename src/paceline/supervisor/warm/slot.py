"""Keeps one local rank's warm parent, and a standby forked from it, ready and up to date."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from paceline.protocol.commands.python import PythonCommand

from ..output.capture import Output
from ..paths import BOOT
from ..process.child_channel import ChildChannel
from ..process.children import Child, Children, Streams
from ..tasks import background
from .plan import PreloadPlan

_PARENT_VERSION = 2  # as in `inside/warm/parent.py`
# The parent catches up only once the rank has stopped importing, so as not to slow its start.
_QUIET_SECONDS = 0.3
_MAX_REJECTIONS = 8
_MAX_CRASHES = 2
# No rank starts later than this after the files that its parent has loaded were checked.
_CHECK_LASTS_SECONDS = 0.1
# Ours, which differ from round to round. No framework's compiled code reads them while it loads.
_WIRING = re.compile(
    r"(.*_)?(RANK|WORLD_SIZE)|(PACELINE|MASTER|TORCHELASTIC|PET|PADDLE|DMLC|COORDINATOR)_.*"
    r"|NUM_PROCESSES|PROCESS_ID"
)
_EARLY_OUTPUT_BYTES = 1 << 16


def why_cold(python: PythonCommand | None, cwd: str) -> str:
    if python is None:
        return "only a Python command can start warm"
    if python.mode == "script":
        path = os.path.join(cwd, python.target)
        if os.path.isdir(path) or path.endswith((".pyc", ".pyz", ".zip", ".pex", ".egg")):
            return f"{python.target} is not a file of source code"
    return ""


@dataclass
class _Parent:
    child: Child
    channel: ChildChannel
    python: PythonCommand
    env: Mapping[str, str]
    scanned: bool = False
    loaded: int = 0
    forks: bool = False
    standby: tuple[int, ChildChannel] | None = None
    needs_check: bool = False
    files_checked_at: float = 0.0

    @property
    def needs_file_check(self) -> bool:
        return time.monotonic() > self.files_checked_at + _CHECK_LASTS_SECONDS

    def runs(self, python: PythonCommand) -> bool:
        same_program = replace(python, arguments=()) == replace(self.python, arguments=())
        return same_program and not self.child.ended.done()

    def changes(self, env: Mapping[str, str]) -> dict[str, str | None]:
        names = {*env, *self.env}
        return {name: env.get(name) for name in names if env.get(name) != self.env.get(name)}

    def drop_standby(self) -> None:
        if self.standby:
            self.standby[1].close()  # the standby exits when it sees that
            self.standby = None


class WarmSlot:
    def __init__(
        self,
        children: Children,
        output: Output,
        cwd: str,
        volatile: list[str],
        on_plan_change: Callable[[], None],
    ) -> None:
        self.plan = PreloadPlan()
        self.early_output: list[tuple[str, bytes]] = []
        self._children, self._output, self._cwd = children, output, cwd
        self._volatile = volatile
        self._on_plan_change = on_plan_change
        self._python = PythonCommand((), "", "", ())
        self._env: Mapping[str, str] = {}
        self._parent: _Parent | None = None
        self._work: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reasons: set[str] = set()  # for imports that are not preloaded
        self._rejections = self._crashes = 0
        self._cold = False
        self._launched = False

    @property
    def forks(self) -> bool:
        return bool(self._parent and self._parent.forks)

    async def prepare(
        self, python: PythonCommand, env: Mapping[str, str], *, reuse_check: bool = False
    ) -> None:
        """Brings the parent up to date, so that `launch` takes no time. It is safe to cancel.

        `reuse_check` accepts a recent check of the parent's files, such as that of `check_ahead`.
        """
        self._python, self._env = python, env
        self._cancel_timer()
        if self._work and not self._work.done():
            await asyncio.shield(self._work)
        if self._parent and reuse_check:
            self._parent.needs_check = True
        else:
            self.check_ahead()
        await self.ready()

    def check_ahead(self) -> None:
        """Starts to check the parent's files, which takes a system call for each module."""
        if self._parent:
            self._parent.needs_check, self._parent.files_checked_at = True, 0.0
            self._start_update()

    async def ready(self) -> None:
        """Waits until `launch` has a process to use. It is safe to cancel."""
        await asyncio.shield(self._start_update())

    def launch(
        self,
        env: Mapping[str, str],
        streams: Streams,
        on_stale: Callable[[], None] = lambda: None,
        code: str = "",
        umask: int = -1,
    ) -> Child | None:
        """Runs the program, or else `code`. None means that the caller must start it cold."""
        parent = self._parent
        if parent is None or (parent.forks and not parent.standby):
            return None
        go = {
            "go": {
                "changes": parent.changes(env),
                "arguments": self._python.arguments,
                "code": code,
                "umask": umask,
                "recheck": not code and parent.needs_file_check,
            }
        }
        try:
            with contextlib.ExitStack() as cleanup:
                if parent.standby:
                    (pid, channel), parent.standby = parent.standby, None
                    child, kill_pipe = self._children.adopt(pid)
                    cleanup.callback(os.close, kill_pipe)
                    channel.send(go, [*streams, kill_pipe])
                else:
                    self._parent, child, channel = None, parent.child, parent.channel
                    channel.send(go, streams)
        except OSError:
            channel.close()
            return None
        self._launched = True
        if not code:
            self.plan.begin_rank()
        self._update_when_quiet()
        background(self._listen(channel, on_stale))
        return child

    def close(self) -> None:
        self._cold = True
        self._cancel_timer()
        self._discard()

    def _start_update(self) -> asyncio.Task[None]:
        if self._work is None or self._work.done():
            self._work = background(self._bring_up_to_date())
        return self._work

    def _update_when_quiet(self) -> None:
        self._cancel_timer()
        self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._start_update)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _discard(self) -> None:
        if parent := self._parent:
            self._parent = None
            parent.drop_standby()
            parent.child.kill_group()
            if self._work is None or self._work.done() or self._work is asyncio.current_task():
                parent.channel.close()

    def _go_cold(self, why: str) -> None:
        self._output.note_once(f"ranks start cold: {why}")
        self.close()

    async def _bring_up_to_date(self) -> None:
        while not self._cold:
            if self._parent and not self._parent.runs(self._python):
                self._discard()
            try:
                parent = self._parent = self._parent or self._spawn()
            except OSError as error:
                return self._go_cold(f"the warm parent could not start ({error.strerror})")
            try:
                if parent.scanned and parent.needs_check:
                    await self._check(parent)
                elif not parent.scanned or parent.loaded < len(self.plan.steps):
                    await self._load(parent)
                elif parent.forks and (not parent.standby or parent.standby[1].hung_up()):
                    await self._fork(parent)
                else:
                    self._crashes = 0
                    return None
            except ConnectionError:
                if parent is self._parent:
                    self._discard()
                    self._crashes += 1
                parent.channel.close()
                if self._crashes >= _MAX_CRASHES:
                    output = b"".join(data for _, data in self.early_output).strip()
                    last = output.rpartition(b"\n")[2].decode(errors="replace")
                    self._go_cold(
                        "the warm parent has crashed repeatedly" + (f" ({last})" if last else "")
                    )
        return None

    def _spawn(self) -> _Parent:
        python = self._python
        channel, theirs = ChildChannel.pair()
        ours = {
            "PACELINE_WARM_FD": str(theirs.fileno()),
            "PACELINE_WARM_INTERPRETER": "\n".join(python.interpreter),
        }
        command = [*python.interpreter, BOOT, python.mode, python.target, *python.arguments]
        self.early_output.clear()
        with theirs, self._output.open(self._keep_early_output) as (streams, _, _):
            env = {**self._env, **ours}
            child = self._children.spawn(command, env, self._cwd, streams, [theirs.fileno()])
        return _Parent(child, channel, python, self._env)

    def _keep_early_output(self, stream: str, data: bytes) -> None:
        """Keeps what the first imports print. A rank has printed the output of later imports."""
        room = _EARLY_OUTPUT_BYTES - sum(len(kept) for _, kept in self.early_output)
        if not self._launched and room > 0:
            self.early_output.append((stream, data[:room]))

    async def _check(self, parent: _Parent) -> None:
        """Renews a parent whose imports would now see other files, variables or arguments."""
        changed, files = sorted(parent.changes(self._env)), parent.needs_file_check
        unwatched = [n for n in changed if n not in self._volatile and not _WIRING.fullmatch(n)]
        request = {"changed": changed, "unwatched": unwatched, "arguments": self._python.arguments}
        parent.needs_check = False
        if files:
            parent.files_checked_at = time.monotonic()
        parent.channel.send({"check": request | {"files": files}})
        if (await parent.channel.receive())["outdated"]:
            self._discard()

    async def _load(self, parent: _Parent) -> None:
        steps = self.plan.steps[parent.loaded :] if parent.scanned else []
        request = {
            "version": _PARENT_VERSION,
            "scan": self.plan.scan and not parent.scanned,
            "steps": steps,
            "banned": sorted(self.plan.banned),
            "volatile": self._volatile,
            "fork": self._children.adopts_orphans,
        }
        parent.channel.send({"load": request})
        answer = await parent.channel.receive()
        if "rejected" in answer:
            self._discard()
            self.plan.reject(answer["rejected"], parent.loaded + answer["step"] if steps else 0)
            self._note_not_preloaded(answer["rejected"], answer["why"])
            self._on_plan_change()
            self._rejections += 1
            if self._rejections > _MAX_REJECTIONS:
                self._go_cold("too many of the script's imports cannot be preloaded")
        elif answer["pid"] != parent.child.pid:
            self._go_cold(f"{self._python.interpreter[0]} runs Python as a child process")
        else:
            parent.drop_standby()
            parent.scanned, parent.loaded = True, parent.loaded + len(steps)
            parent.forks = self._children.adopts_orphans and not answer["unforkable"]
            if answer["unforkable"]:
                self._output.note_once(
                    f"ranks restart from a standby process, not a fork: {answer['unforkable']}"
                )

    async def _fork(self, parent: _Parent) -> None:
        parent.drop_standby()
        channel, theirs = ChildChannel.pair()
        with contextlib.ExitStack() as on_error:
            on_error.callback(channel.close)
            with theirs:
                parent.channel.send({"fork": True}, [theirs.fileno()])
            await parent.channel.receive()
            parent.standby = (await channel.receive())["pid"], channel
            on_error.pop_all()

    def _note_not_preloaded(self, module: str, why: str) -> None:
        """Logs each reason once, because a reason may hold for hundreds of modules."""
        if why and why not in self._reasons:
            self._reasons.add(why)
            self._output.note_once(f"{module} is imported again in every round: {why}")

    async def _listen(self, channel: ChildChannel, on_stale: Callable[[], None]) -> None:
        with contextlib.suppress(ConnectionError), contextlib.closing(channel):
            while True:
                self._on_message(await channel.receive(), on_stale)

    def _on_message(self, message: dict[str, Any], on_stale: Callable[[], None]) -> None:
        if "importing" in message:
            self._cancel_timer()
            return
        if "stale" in message:
            module, why = message["stale"], message["why"]
            what = f"{module} preloaded" if module else "preloaded libraries"
            self._output.note_once(f"starting again without {what}: {why}")
            self._discard()
            if module and self.plan.discard(module):
                self._note_not_preloaded(module, why)
            self._on_plan_change()
            if not message["alone"]:
                on_stale()
        elif module := message.get("unfit"):
            self.plan.banned.add(module)
            self._note_not_preloaded(module, message["why"])
        elif (step := message.get("imported")) and self.plan.learn(step, message["doubtful"]):
            self._on_plan_change()
        self._update_when_quiet()
