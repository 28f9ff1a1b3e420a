"""The local state: one SQLite database, with the controller as its only user."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from paceline.errors import PacelineError
from paceline.json_types import Json

INCIDENTS_KEPT = 1000

# The script that leads to each `user_version`. Never edit a script that has been released.
MIGRATIONS = {
    4: """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE jobs (
        uid TEXT PRIMARY KEY,
        created REAL NOT NULL,
        manifest TEXT NOT NULL,
        submission TEXT NOT NULL,
        requests TEXT NOT NULL
    );
    CREATE TABLE statuses (
        uid TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        body TEXT NOT NULL
    );
    CREATE TABLE replicas (
        uid TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
        name TEXT NOT NULL,
        body TEXT NOT NULL,
        PRIMARY KEY (uid, name)
    );
    CREATE TABLE incidents (
        uid TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
        number INTEGER NOT NULL,
        body TEXT NOT NULL,
        PRIMARY KEY (uid, number)
    );
    -- Not tied to `jobs`, because a request may name a missing job. `number` is their order.
    CREATE TABLE scale_requests (
        number INTEGER PRIMARY KEY,
        uid TEXT NOT NULL UNIQUE,
        created REAL NOT NULL,
        manifest TEXT NOT NULL,
        status TEXT NOT NULL
    );
    CREATE TABLE records (
        uid TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
        name TEXT NOT NULL,
        body TEXT NOT NULL,
        PRIMARY KEY (uid, name)
    );
    -- Objects that belong to no job, such as queues.
    CREATE TABLE objects (
        kind TEXT NOT NULL,
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        body TEXT NOT NULL,
        PRIMARY KEY (kind, namespace, name)
    );
    -- Finished jobs. A controller fills it from the other tables, so a migration may empty it.
    CREATE TABLE archive (
        uid TEXT PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        namespace TEXT NOT NULL,
        name TEXT NOT NULL,
        created REAL NOT NULL,
        ended REAL NOT NULL,
        expires REAL,
        phase TEXT NOT NULL,
        log_bytes INTEGER NOT NULL,
        brief TEXT NOT NULL,
        view TEXT NOT NULL
    );
    CREATE INDEX archive_by_name ON archive (namespace, name, created, uid);
    CREATE INDEX archive_by_end ON archive (ended, created, log_bytes, phase, uid);
    CREATE INDEX archive_by_expiry ON archive (expires) WHERE expires IS NOT NULL;
    """,
}

# The uid, the time of creation, the manifest, the submission, the requests and the status.
JobRow = tuple[str, float, Json, Json, Json, Json]
_JOBS = "SELECT jobs.*, IFNULL(body, '{}') FROM jobs LEFT JOIN statuses USING (uid)"


class Database:
    def __init__(self, path: str, *, file_locks: bool = True) -> None:
        """Without `file_locks`, the caller's own lock is all that keeps a second writer out."""
        try:
            os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            uri = f"file:{quote(os.fsencode(path))}" + ("" if file_locks else "?vfs=unix-none")
            self._db = sqlite3.connect(uri, uri=True, isolation_level=None)
            # In exclusive mode the write-ahead log needs no shared memory, which NFS cannot give.
            self._db.execute("PRAGMA locking_mode=EXCLUSIVE")
            if not os.path.getsize(path):
                self._db.execute("PRAGMA auto_vacuum=FULL")  # which can be chosen only now
            for pragma in ("journal_mode=WAL", f"journal_size_limit={4 << 20}", "foreign_keys=ON"):
                self._db.execute(f"PRAGMA {pragma}")
            # A commit survives our crash at once, and a power cut after the next `sync`.
            self._db.execute("PRAGMA synchronous=NORMAL")
            try:
                self._migrate(path)
            except Exception:
                self.close()
                raise
        except (sqlite3.Error, OSError) as error:
            raise PacelineError(f"cannot open the local state {path}: {error}") from None

    def _migrate(self, path: str) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > max(MIGRATIONS):
            raise PacelineError(
                f"{path} has format version {version}, from a newer Paceline than this one "
                f"(version {max(MIGRATIONS)}); upgrade Paceline"
            )
        if 0 < version < min(MIGRATIONS):
            raise PacelineError(
                f"{path} has format version {version}, from before the first release, and cannot "
                "be read; move it away, or set PACELINE_HOME to another directory"
            )
        for number in range(max(version + 1, min(MIGRATIONS)), max(MIGRATIONS) + 1):
            script = MIGRATIONS[number]
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT")

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        with self._db:
            yield

    def sync(self) -> None:
        self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        self._db.close()

    def query(self, statement: str, *values: object) -> list[Any]:
        """Runs one SQL statement, and returns its rows."""
        return self._db.execute(statement, values).fetchall()

    def value(self, statement: str, *values: object) -> Any:
        """Returns the first column of the first row, or None if there is no row."""
        return next((row[0] for row in self.query(statement, *values)), None)

    def setting(self, name: str) -> str:
        return str(self.value("SELECT value FROM settings WHERE name = ?", name) or "")

    def set_setting(self, name: str, value: str) -> None:
        self.query("REPLACE INTO settings VALUES (?, ?)", name, value)

    def jobs(self) -> Iterator[JobRow]:
        """Returns the jobs that are not archived, oldest first."""
        rest = "SELECT uid FROM jobs EXCEPT SELECT uid FROM archive"  # which reads only indexes
        query = f"{_JOBS} WHERE uid IN ({rest}) ORDER BY created"
        return map(_job, self._db.execute(query).fetchall())

    def job(self, uid: str) -> JobRow:
        return _job(self._db.execute(f"{_JOBS} WHERE uid = ?", [uid]).fetchone())

    def save_job(
        self, uid: str, created: float, manifest: Json, submission: Json, requests: Json
    ) -> None:
        """Stores a job. The job leaves the archive, because it may need a reconcile again."""
        self._db.execute("DELETE FROM archive WHERE uid = ?", [uid])
        self._db.execute(
            "INSERT INTO jobs VALUES (?, ?, ?, ?, ?) ON CONFLICT (uid) DO UPDATE"
            " SET manifest = excluded.manifest, requests = excluded.requests",
            [uid, created, *map(json.dumps, (manifest, submission, requests))],
        )

    def save_status(self, uid: str, status: Json, *, new_incident: bool) -> None:
        with self.transaction():
            self._db.execute("REPLACE INTO statuses VALUES (?, ?)", [uid, json.dumps(status)])
            if new_incident:
                number = sum(status["counts"].values())
                body = json.dumps(status["incident"] | {"counts": status["counts"]})
                self._db.execute("REPLACE INTO incidents VALUES (?, ?, ?)", [uid, number, body])
                self._db.execute(
                    "DELETE FROM incidents WHERE uid = ? AND number <= ?",
                    [uid, number - INCIDENTS_KEPT],
                )

    def incidents(self, uid: str, after: int) -> list[Json]:
        query = "SELECT number, body FROM incidents WHERE uid = ? AND number > ? ORDER BY number"
        rows = self._db.execute(query, [uid, after])
        return [json.loads(body) | {"number": number} for number, body in rows]

    def record(self, uid: str, name: str) -> Json | None:
        body = self.value("SELECT body FROM records WHERE uid = ? AND name = ?", uid, name)
        return dict(json.loads(body)) if body else None

    def save_record(self, uid: str, name: str, body: Json) -> None:
        """Does nothing for a job that has been deleted in the meantime."""
        statement = "REPLACE INTO records SELECT uid, ?, ? FROM jobs WHERE uid = ?"
        self.query(statement, name, json.dumps(body), uid)

    def delete_job(self, uid: str) -> None:
        self._db.execute("DELETE FROM jobs WHERE uid = ?", [uid])

    def scale_requests(self) -> Iterator[tuple[str, float, Json, Json]]:
        """Yields each request's uid, time of creation, manifest and status, oldest first."""
        query = "SELECT uid, created, manifest, status FROM scale_requests ORDER BY number"
        for uid, created, manifest, status in self._db.execute(query).fetchall():
            yield uid, created, json.loads(manifest), json.loads(status)

    def save_scale_request(self, uid: str, created: float, manifest: Json, status: Json) -> None:
        self._db.execute(
            "INSERT INTO scale_requests VALUES (NULL, ?, ?, ?, ?)"
            " ON CONFLICT (uid) DO UPDATE SET status = excluded.status",
            [uid, created, json.dumps(manifest), json.dumps(status)],
        )

    def delete_scale_requests(self, uids: list[str]) -> None:
        self._db.executemany("DELETE FROM scale_requests WHERE uid = ?", [[uid] for uid in uids])

    def replicas(self, uid: str) -> list[Json]:
        rows = self._db.execute("SELECT body FROM replicas WHERE uid = ?", [uid])
        return [json.loads(body) for (body,) in rows]

    def save_replica(self, uid: str, name: str, body: Json) -> None:
        self._db.execute("REPLACE INTO replicas VALUES (?, ?, ?)", [uid, name, json.dumps(body)])

    def delete_replica(self, uid: str, name: str) -> None:
        self._db.execute("DELETE FROM replicas WHERE uid = ? AND name = ?", [uid, name])


def _job(row: Sequence[Any]) -> JobRow:
    uid, created, *texts = row
    manifest, submission, requests, status = map(json.loads, texts)
    return uid, created, manifest, submission, requests, status
