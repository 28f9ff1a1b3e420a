"""Keeps the code on a cluster job's volumes as it was when the job's first replica started.

Code in an image or from `--workdir` cannot change, and is left alone. One replica takes a snapshot,
and the operator hands that snapshot to the others; see `controller/recorders/code.py`.
"""

import asyncio
import base64
import json
import os
import re
import zlib
from collections.abc import Iterable
from typing import Any

from paceline.protocol.messages import Order

from ..context import Context
from ..controller_client import ControllerClient
from ..inside.startup.pinned_commands import text_of
from ..inside.startup.pinned_snapshot import DIRECTORY, Snapshot, read, read_object
from .changes import changed_files, used_files
from .search_paths import search_paths_of
from .snapshot import ObjectStore, SnapshotRef, attach, generation, make_current, take

_MAX_PACK_BYTES = 3 << 20
_MAX_SOURCE_BYTES = 8 << 20
_MAX_USED_FILES = 1000
_KEEPERS = 2  # so many replicas give the snapshot to an operator that has restarted
_RECHECK_SECONDS = 2.0
_SKEW_SECONDS = 5.0  # between the clocks of the storage and the API server
_NOT_VOLUMES = ("/proc/", "/sys/", "/dev/", "/.paceline", "/etc/", "/workdir/")


def volumes_in(mountinfo: str) -> tuple[str, ...]:
    """Lists the mount points that can be changed from outside the pod, each with a final /."""
    found = []
    for line in mountinfo.splitlines():
        fields = line.split()
        root, kind = fields[3], fields[fields.index("-") + 1]
        point = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), fields[4]) + "/"
        is_own = "kubernetes.io~empty-dir" in root or (kind, root) == ("tmpfs", "/")
        is_system = point.startswith(_NOT_VOLUMES) and "kubernetes.io~configmap" not in root
        if point != "//" and not is_own and not is_system:
            found.append(point)
    return tuple(found)


def _edited_between(paths: Iterable[str], start: float, end: float) -> list[str]:
    """Lists the edits of a queued job's code. Later writes may be the job's own."""
    start, end = start + _SKEW_SECONDS, end - _SKEW_SECONDS
    return [path for path in paths if start < end and start < os.path.getmtime(path) < end]


class SharedCode:
    def __init__(self, context: Context, client: ControllerClient, directory: str) -> None:
        self._context, self._client, self._directory = context, client, directory
        self._objects = ObjectStore(f"{directory}/objects")
        self._volumes = volumes_in(os.fsdecode(read("/proc/self/mountinfo")))
        self._token: str | None = None

    async def on_order(self, order: Order) -> None:
        """Returns once the snapshot that the order names is in place."""
        while self._volumes and (token := order.get("code")) != self._token and token is not None:
            try:
                if not await self._obtain(token, order):
                    await asyncio.sleep(_RECHECK_SECONDS)
            except OSError as error:
                self._context.report(waiting_for=f"it cannot keep a copy of its code: {error}")
                await asyncio.sleep(_RECHECK_SECONDS)
            order = self._context.order()

    async def _obtain(self, token: str, order: Order) -> bool:
        main = self._context.setup["main"]
        found = await asyncio.to_thread(search_paths_of, main["command"], main["env"], main["cwd"])
        paths = (*found.files, *found.roots, *found.directories)
        if not any(self._is_on_volume(f"{os.path.realpath(path)}/") for path in paths):
            self._token = token
            return True
        answer = await self._ask({"token": token})
        if took := "pack" not in answer:
            if changed := await asyncio.to_thread(changed_files, answer.get("used", {})):
                self._context.report(
                    waiting_for=f"{changed[0]} has changed since the job began, and no replica "
                    "has the earlier code any more; run `paceline restart` to use the new code"
                )
                return False
            offer = await asyncio.to_thread(self._take, token)
            if edited := _edited_between(offer["used"], *answer.get("queued") or (0, 0)):
                self._context.report(
                    waiting_for=f"{edited[0]} was edited while the job waited to start; run "
                    "`paceline restart` to use the new code"
                )
                return False
            self._client.publish("code", offer)
            # Another replica may have been quicker.
            if "pack" not in (answer := await self._ask({"token": token})):
                return False
        await asyncio.to_thread(self._unpack, token, answer["pack"])
        if took or order["place"]["group_rank"] < _KEEPERS:
            self._client.publish("code", answer)
        self._context.report(waiting_for="")
        self._token = token
        return True

    def _is_on_volume(self, path: str) -> bool:
        return path.startswith(self._volumes)

    def _take(self, token: str) -> dict[str, Any]:
        main, limit = self._context.setup["main"], _MAX_SOURCE_BYTES
        found = search_paths_of(main["command"], main["env"], main["cwd"])
        while True:
            taken = take(found, self._objects, max_bytes=limit, wanted=self._is_on_volume)
            if len(pack := self._pack(taken)) <= _MAX_PACK_BYTES:
                break
            limit //= 2
        attach(draft := f"{self._directory}/draft", taken, self._objects)
        used = used_files(Snapshot(draft), text_of(main["command"], main["cwd"]))
        return {"token": token, "pack": pack, "used": dict([*used.items()][:_MAX_USED_FILES])}

    def _pack(self, taken: SnapshotRef) -> str:
        entries = [DIRECTORY + taken.root]
        for entry in entries:
            entries += self._objects.inside(entry)
        names = dict.fromkeys(entry.removeprefix(DIRECTORY) for entry in entries)
        objects = [read_object(self._objects.directory, name).decode("latin-1") for name in names]
        body = json.dumps({"root": taken.root, "time": taken.time, "objects": objects})
        return base64.b64encode(zlib.compress(body.encode())).decode()

    def _unpack(self, token: str, pack: str) -> None:
        body = json.loads(zlib.decompress(base64.b64decode(pack)))
        for content in body["objects"]:
            self._objects.add(content.encode("latin-1"))
        name, taken = generation(token), SnapshotRef(body["root"], body["time"])
        attach(f"{self._directory}/{name}", taken, self._objects, volumes=self._volumes)
        make_current(self._directory, name)

    async def _ask(self, body: dict[str, str]) -> dict[str, Any]:
        answer = await self._client.ask("code", -1, 0, body)
        if "body" not in answer:
            raise OSError(answer.get("error", "the operator did not answer"))
        return dict(answer["body"])
