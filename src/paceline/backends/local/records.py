"""A local job's named records, which are rows of the store."""

import sqlite3

from paceline.backends.standalone.database import Json, Store
from paceline.errors import PacelineError


class LocalRecords:
    seconds_between_writes = 2.0

    def __init__(self, store: Store, uid: str) -> None:
        self._store, self._uid = store, uid

    async def load(self, name: str) -> Json | None:
        return self._store.record(self._uid, name)

    async def save(self, name: str, body: Json) -> None:
        try:
            self._store.save_record(self._uid, name, body)
        except sqlite3.Error as error:
            raise PacelineError(f"cannot store the job's {name}: {error}") from None
