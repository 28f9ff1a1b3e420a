"""The store's table of finished jobs, from which they are found and listed without being read."""

import sqlite3
from collections.abc import Sequence
from typing import Any, NamedTuple


class Archived(NamedTuple):
    uid: str
    namespace: str
    name: str
    created: float
    ended: float
    expires: float | None
    phase: str
    log_bytes: int
    brief: str
    view: str


class Finished:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, row: Archived) -> None:
        self._db.execute(f"INSERT INTO archive VALUES ({','.join('?' * len(row))})", row)

    def uid_of(self, key: tuple[str, str]) -> str | None:
        uids = self._column("SELECT uid FROM archive WHERE namespace = ? AND name = ?", *key)
        return next(iter(uids), None)

    def key_of(self, uid: str) -> tuple[str, str] | None:
        query = "SELECT namespace, name FROM archive WHERE uid = ?"
        return next(iter(self._db.execute(query, [uid]).fetchall()), None)

    def within(self, namespace: str | None) -> list[tuple[float, str]]:
        """When each was created, and its uid."""
        query = "SELECT created, uid FROM archive WHERE ? IS NULL OR namespace = ?"
        return self._db.execute(query, [namespace, namespace]).fetchall()

    def views(self, uids: Sequence[str], *, brief: bool) -> dict[str, str]:
        column, marks = "brief" if brief else "view", ",".join("?" * len(uids))
        query = f"SELECT uid, {column} FROM archive WHERE uid IN ({marks})"
        return dict(self._db.execute(query, uids))

    def phases(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT phase, COUNT(*) FROM archive GROUP BY phase"))

    def expired(self, now: float) -> list[str]:
        return self._column("SELECT uid FROM archive WHERE expires <= ?", now)

    def next_expiry(self) -> float | None:
        query = "SELECT expires FROM archive WHERE expires IS NOT NULL ORDER BY expires LIMIT 1"
        return next(iter(self._column(query)), None)

    def beyond_count(self, count: int) -> list[str]:
        """Returns all archived jobs except the `count` that ended last."""
        query = "SELECT uid FROM archive ORDER BY ended DESC LIMIT -1 OFFSET ?"
        return self._column(query, count)[::-1]

    def beyond_bytes(self, limit: int) -> list[str]:
        """Returns the jobs whose logs must go for the rest to fit; never the last job to end."""
        of_logs = "FROM archive WHERE log_bytes > 0"
        (total,) = self._column(f"SELECT TOTAL(log_bytes) {of_logs}")
        uids, query = [], f"SELECT uid, log_bytes {of_logs} ORDER BY ended"
        for uid, size in self._db.execute(query):
            if total <= max(limit, size):
                break
            uids.append(uid)
            total -= size
        return uids

    def note_logs_gone(self, uid: str) -> None:
        self._db.execute("UPDATE archive SET log_bytes = 0 WHERE uid = ?", [uid])

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._db.execute(query, values)]
