"""Stores each of a job's named records in a ConfigMap that the job owns."""

import asyncio
import json
from collections import defaultdict

from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.job_object import Owner
from paceline.json_types import Json
from paceline.kube.api import Api
from paceline.kube.resources import CONFIG_MAPS


class ClusterRecords:
    seconds_between_writes = 10.0

    def __init__(self, api: Api, owner: Owner) -> None:
        self._api, self._owner = api, owner
        self._unsaved: dict[str, Json] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # Empty for a record that does not exist. A version makes a former leader's write fail.
        self._versions: dict[str, str] = {}

    async def load(self, name: str) -> Json | None:
        found = await self._api.find(CONFIG_MAPS, self._owner.namespace, self._name(name))
        self._versions[name] = found["metadata"]["resourceVersion"] if found else ""
        return found and conventions.record_in(found)

    async def save(self, name: str, body: Json) -> None:
        """Stores the body. Of the bodies that arrive during one write, only the last is stored."""
        self._unsaved[name] = body
        async with self._locks[name]:
            if (latest := self._unsaved.get(name)) is not None:
                await self._write(name, latest)
                if self._unsaved[name] is latest:
                    del self._unsaved[name]

    async def _write(self, name: str, body: Json) -> None:
        if name not in self._versions:
            await self.load(name)
        metadata = self._owner.metadata(self._name(name))
        if version := self._versions.pop(name):
            metadata["resourceVersion"] = version
        data = {conventions.RECORD_KEY: json.dumps(body, separators=(",", ":"))}
        write = self._api.replace if version else self._api.create
        stored = await write(CONFIG_MAPS, {"metadata": metadata, "data": data})
        self._versions[name] = stored["metadata"]["resourceVersion"]

    def _name(self, name: str) -> str:
        return conventions.record_name(self._owner.name, self._owner.uid, name)
