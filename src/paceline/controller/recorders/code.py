"""Passes the snapshot of the code on a job's volumes from the replica that took it to the others.

The code is private, so it is held only in memory, and the replicas give it to the next operator.
The record has only the digests of the files in use. If no copy is left, they show whether the files
on the volume are still the job's code.
"""

import asyncio
import contextlib
from typing import Any

from paceline.controller.backend import Records
from paceline.controller.recorders.base import Recorder, Sender, StatusChange
from paceline.json_types import Json
from paceline.protocol.messages import RankRequest

VERSION = 1
_RECORD = "code"
TAKING_SECONDS = 30.0  # for one replica to take the snapshot, before the next is asked
RETURN_SECONDS = 5.0  # for the replicas to connect to a new operator
_MAX_WRITTEN = 500
_MAX_USED = 1000


class CodeRecorder(Recorder):
    def __init__(self, records: Records) -> None:
        self._records = records
        self._offers: dict[str, Json] = {}  # by the token of a restart
        self._offered = asyncio.Event()
        self._lock = asyncio.Lock()
        self._taker: tuple[str, Sender] | None = None
        self._stored: Json | None = None
        self._queued: list[float] = []  # from when to when the job waited for its first round

    def after_store(self, change: StatusChange) -> None:
        status = change.status
        admitted = not (status.round or status.internal.restart) and status.start_time
        self._queued = [change.created, admitted] if admitted and admitted > change.created else []
        for token in [*self._offers]:
            if status.final or token != status.internal.restart:
                del self._offers[token]

    def on_message(self, sender: Sender, message: Json) -> None:
        offer = message.get("code")
        if not isinstance(offer, dict) or len(self._offers) > 1:
            return
        token, pack, used = (offer.get(name) for name in ("token", "pack", "used"))
        if isinstance(token, str) and isinstance(pack, str) and isinstance(used, dict):
            used = {path[:500]: str(name)[:64] for path, name in [*used.items()][:_MAX_USED]}
            self._offers.setdefault(token, {"token": token, "pack": pack, "used": used})
            self._offered.set()

    async def answer(self, sender: Sender, question: RankRequest) -> Any:
        body = question["body"]
        if "token" in body:
            async with self._lock:
                return await self._snapshot_for(sender, str(body["token"]))
        stored = await self._load()
        written = stored.get("written", [])
        if "wrote" not in body:
            return body["has_written"] in written
        if (path := str(body["wrote"])[:500]) not in written and len(written) < _MAX_WRITTEN:
            await self._save(stored | {"written": [*written, path]})
        return True

    async def _snapshot_for(self, sender: Sender, token: str) -> Json:
        """Returns the snapshot. An answer without a "pack" tells the replica to take it."""
        stored = await self._load()
        is_known = stored.get("token") == token
        if self._taker and self._taker[0] == token:
            await self._await_offer(token, 0 if self._taker[1] == sender else TAKING_SECONDS)
        elif is_known:
            await self._await_offer(token, RETURN_SECONDS)
        if (offer := self._offers.get(token)) is None:
            self._taker = token, sender
            return {"used": stored["used"]} if is_known else {"queued": self._queued}
        if not is_known:
            await self._save({"version": VERSION, "token": token, "used": offer["used"]})
        return offer

    async def _await_offer(self, token: str, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while token not in self._offers:
                    self._offered.clear()
                    await self._offered.wait()

    async def _load(self) -> Json:
        if self._stored is None:
            found = await self._records.load(_RECORD) or {}
            self._stored = self._stored or (found if found.get("version") == VERSION else {})
        return self._stored

    async def _save(self, body: Json) -> None:
        self._stored = body
        await self._records.save(_RECORD, body)
