"""Writes the snapshots of `paceline.train` out as checkpoints, before their memory is freed.

`train/storage/write_out.py` does the work in its own process, so a slow disk blocks nothing.
"""

import asyncio
import contextlib
import glob
import os
import shutil
import sys
from collections.abc import Awaitable, Callable

from paceline.protocol.messages import MEMORY_VARIABLE, Setup

from ..paths import PACKAGE_DIR
from ..process.children import Children, Streams
from ..tasks import background

_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from train.storage.write_out import main; main(sys.argv[2])"
)
_TIMEOUT_SECONDS = 5.0


def _has_snapshots(memory: str) -> bool:
    return bool(memory and glob.glob(os.path.join(glob.escape(memory), "*", "*.[01]")))


def _command(interpreter: list[str], memory: str) -> list[str]:
    return [*interpreter, "-c", _PROGRAM, PACKAGE_DIR, memory]


class SnapshotWriter:
    """Writes out the snapshots of a replica that is exiting, before its memory is lost."""

    def __init__(
        self, setup: Setup, interpreter: list[str], children: Children, say: Callable[[str], None]
    ) -> None:
        self._memory = setup["main"]["env"].get(MEMORY_VARIABLE, "")
        self._interpreter, self._children, self._say = interpreter, children, say
        self._one_at_a_time = asyncio.Lock()

    def write_out_soon(self, grace: float) -> None:
        """Writes after a short wait, because slow ranks may use up the whole grace period."""

        async def wait_and_write() -> None:
            await asyncio.sleep(min(grace / 2, _TIMEOUT_SECONDS))
            await self.write_out()

        background(wait_and_write())

    async def write_out(self) -> None:
        async with self._one_at_a_time:
            if not _has_snapshots(self._memory):
                return
            try:
                reading, writing = os.pipe()  # it says a line for each State, which a pipe holds
                with open(reading, "rb") as output:
                    with open(os.devnull) as nothing, open(writing, "wb"):
                        streams = Streams(nothing.fileno(), writing, writing)
                        command = _command(self._interpreter, self._memory)
                        await self._children.spawn(command, {}, "/", streams).ended
                    said = output.read().decode(errors="replace")
            except OSError as error:
                said = f"cannot save the last snapshot as a checkpoint: {error}"
            for line in filter(None, said.splitlines()):
                self._say(line)


class SnapshotCleaner:
    """Frees a job's memory for the local controller, also after a supervisor was killed."""

    def __init__(self, run: Callable[[list[str]], Awaitable[int]]) -> None:
        """`run` gives a command's exit status."""
        self._run = run
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def free(
        self, memory: str, is_in_use: Callable[[], bool], *, even_if_unwritten: bool = False
    ) -> None:
        """Writes out and deletes the snapshots. It keeps a snapshot that it cannot write."""
        earlier = self._tasks.get(memory)

        async def write_and_free() -> None:
            if earlier:
                await asyncio.wait([earlier])
            is_written = False
            with contextlib.suppress(OSError):
                command = _command([sys.executable, "-I", "-S"], memory)
                is_written = not await self._run(command)
            if (is_written or even_if_unwritten) and not is_in_use():
                shutil.rmtree(memory, ignore_errors=True)
            if self._tasks[memory] is asyncio.current_task():
                del self._tasks[memory]

        if not _has_snapshots(memory):
            shutil.rmtree(memory, ignore_errors=True)
        elif even_if_unwritten or not earlier:
            self._tasks[memory] = asyncio.create_task(write_and_free())
