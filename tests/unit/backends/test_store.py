import sqlite3
from contextlib import closing

import pytest

from paceline.api.submission import Requests
from paceline.backends.standalone import database
from paceline.errors import PacelineError


@pytest.fixture
def path(tmp_path):
    with closing(database.Database(str(tmp_path / "state.db"))) as state:
        state.save_job("uid", 1.0, {"a": 1}, {}, {})
    return str(tmp_path / "state.db")


def test_a_migration_runs_once_and_keeps_what_was_stored(path, monkeypatch):
    added = "INSERT INTO settings VALUES ('migrated', 'yes')"
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, added])
    for _ in range(2):
        with closing(database.Database(path)) as state:
            assert state.setting("migrated") == "yes"
            assert [row[2] for row in state.jobs()] == [{"a": 1}]


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(PacelineError, match="cannot open"):
        patch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, "DELETE FROM jobs; nonsense"])
        database.Database(path)
    with closing(database.Database(path)) as state:
        assert len(list(state.jobs())) == 1


def test_it_works_on_a_file_system_without_locks(path):
    with closing(sqlite3.connect(path)) as holder:
        holder.execute("PRAGMA locking_mode=EXCLUSIVE")
        holder.execute("SELECT * FROM jobs")  # so that any attempt to lock would fail
        with closing(database.Database(path, file_locks=False)) as state:
            state.set_setting("a", "b")
            assert state.setting("a") == "b"


def test_only_the_latest_incidents_are_kept(path):
    with closing(database.Database(path)) as state:
        for count in range(1, database.INCIDENTS_KEPT + 6):
            state.save_status(
                "uid", {"counts": {"failures": count}, "incident": {}}, new_incident=True
            )
        assert [each["number"] for each in state.incidents("uid", 0)] == list(range(6, count + 1))


def test_what_the_first_release_stored_still_opens(tmp_path):
    path = str(tmp_path / "state.db")
    requests = '{"sizes": {"worker": 3}, "restart": "", "cancel": false, "delete": false, '
    requests += '"force": false, "rebooted": true}'
    with closing(sqlite3.connect(path)) as old, old:
        old.executescript(f"{database.MIGRATIONS[0]}; PRAGMA user_version=1")
        old.execute("INSERT INTO jobs VALUES ('uid', 1.0, '{}', '{}', ?)", [requests])
    with closing(database.Database(path)) as state:
        ((*_, stored, _),) = state.jobs()
        assert Requests.load(stored) == Requests(sizes={"worker": 3}, rebooted=True)
        for uid in ("b", "a", "b"):
            state.save_scale_request(uid, 1.0, {}, {})
        assert [row[0] for row in state.scale_requests()] == ["b", "a"]


def test_what_was_stored_before_records_and_queues_still_opens(tmp_path):
    path = str(tmp_path / "state.db")
    with closing(sqlite3.connect(path)) as old, old:
        old.executescript(f"{';'.join(database.MIGRATIONS[:2])}; PRAGMA user_version=2")
        old.execute("""INSERT INTO jobs VALUES ('uid', 1.0, '{"a": 1}', '{}', '{}')""")
        old.execute("INSERT INTO scale_requests VALUES (1, 'request', 1.0, '{}', '{}')")
    with closing(database.Database(path)) as state:
        assert [row[2] for row in state.jobs()] == [{"a": 1}]
        assert [row[0] for row in state.scale_requests()] == ["request"]
        assert (state.objects(), state.record("uid", "history")) == ([], None)
        state.save_record("uid", "history", {"version": 1})
        assert state.record("uid", "history") == {"version": 1}
        state.delete_job("uid")
        assert state.record("uid", "history") is None
