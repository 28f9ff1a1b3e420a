"""Gives a pod's compiler caches to the operator, and gets them from there for a new pod.

A cache only saves time. So no error here stops a replica, and a pod waits only briefly for a cache.
"""

import asyncio
import base64
import contextlib
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import IO, Any

from paceline.protocol.caches import MAX_JOB_BYTES, PART_BYTES, TOPIC
from paceline.protocol.messages import RankResponse, Setup

from .compiler_caches import (
    MAX_DIRECTORY_BYTES,
    CacheDirectories,
    Listing,
    list_files,
    machine,
    pack,
    unpack,
)

DOWNLOAD_SECONDS = 15.0
_ANSWER_SECONDS, _IDLE_SECONDS = 10.0, 20.0
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 3.0, 60.0
_RETRY_SECONDS = 600.0  # after an upload for which there was no room
_CLOCK_TICK_NS = 20_000_000  # a file's date comes from a coarser clock than `time.time_ns`
Ask = Callable[[str, int, int, Any], Awaitable[RankResponse]]


class CacheTransfer:
    def __init__(
        self, setup: Setup, volumes: Sequence[str], ask: Ask, say: Callable[[str], None]
    ) -> None:
        self._directories, self._scratch = CacheDirectories(setup, volumes), setup["scratch"]
        self._ask_operator, self._say = ask, say
        self._machine, self._since_ns = machine(), time.time_ns() - _CLOCK_TICK_NS
        self._listings: dict[str, Listing] = {}
        self._ids: dict[str, int] = {}  # of the latest archive of each directory
        self._not_before: dict[str, float] = {}

    async def download(self) -> None:
        """Gets each archive that this pod does not have yet."""
        deadline = asyncio.get_running_loop().time() + DOWNLOAD_SECONDS
        offered = []
        with contextlib.suppress(OSError):  # an operator of the last release keeps no caches
            offered = await self._ask(has=[*self._ids.values()])
        for directory, id_, length in offered:
            self._ids[directory] = id_
            if not self._directories.includes(directory):
                continue
            try:
                with tempfile.TemporaryFile(dir=self._scratch) as archive:
                    async with asyncio.timeout_at(deadline):
                        await self._receive(directory, id_, length, archive)
                    await asyncio.to_thread(unpack, archive, directory)
            except (OSError, ValueError) as error:
                why = str(error) or "the operator is too slow"
                self._say(f"cannot get the compiler cache {directory} of an earlier pod: {why}")

    async def keep_downloading(self, is_idle: Callable[[], bool]) -> None:
        """Gives a spare the caches that the members have filled since the spare started."""
        while True:
            await asyncio.sleep(_IDLE_SECONDS)
            if is_idle():
                await self.download()

    async def keep_uploading(self) -> None:
        pause = _SHORTEST_PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            is_busy = await self.upload()
            pause = _SHORTEST_PAUSE_SECONDS if is_busy else min(1.2 * pause, _LONGEST_PAUSE_SECONDS)

    async def upload(self) -> bool:
        """Offers each cache that is as it was at the last call. Says whether any has changed."""
        before, self._listings = self._listings, await asyncio.to_thread(self._list)
        for directory, listing in self._listings.items():
            is_due = time.monotonic() >= self._not_before.get(directory, 0)
            if listing and listing == before.get(directory) and is_due:
                with contextlib.suppress(OSError, ValueError):  # the next call tries again
                    await self._offer(directory, listing)
        return before != self._listings

    def _list(self) -> dict[str, Listing]:
        return {path: list_files(path, self._since_ns) for path in self._directories.existing()}

    async def _offer(self, directory: str, listing: Listing) -> None:
        size = sum(length for length, _ in listing.values())
        if size > MAX_DIRECTORY_BYTES:
            return self._postpone(directory)
        if (id_ := await self._ask(directory=directory, size=size)) is None:
            return None
        with tempfile.TemporaryFile(dir=self._scratch) as archive:
            if not await asyncio.to_thread(pack, directory, listing, archive, MAX_JOB_BYTES):
                return self._postpone(directory)
            # A compiler may have been writing a file while it was packed.
            if listing != await asyncio.to_thread(list_files, directory, self._since_ns):
                return None
            length = archive.tell()
            archive.seek(0)
            while part := archive.read(PART_BYTES):
                data, is_last = base64.b64encode(part).decode(), archive.tell() == length
                if not await self._ask(directory=directory, id=id_, data=data, last=is_last):
                    return self._postpone(directory)
        self._ids[directory] = id_
        return self._say(f"the operator keeps the compiler cache {directory} for new pods")

    def _postpone(self, directory: str) -> None:
        self._not_before[directory] = time.monotonic() + _RETRY_SECONDS
        self._say(
            f"the operator has no room for the compiler cache {directory}, so a new pod may have "
            "to compile again; put the cache on a volume that the pods share"
        )

    async def _receive(self, directory: str, id_: int, length: int, archive: IO[bytes]) -> None:
        while archive.tell() < length:
            if not (part := await self._ask(directory=directory, id=id_, offset=archive.tell())):
                raise OSError("the operator no longer has it")
            archive.write(base64.b64decode(part))

    async def _ask(self, **body: object) -> Any:
        async with asyncio.timeout(_ANSWER_SECONDS):
            answer = await self._ask_operator(TOPIC, -1, 0, {"machine": self._machine, **body})
        if "body" not in answer:
            raise OSError(answer.get("error"))
        return answer["body"]
