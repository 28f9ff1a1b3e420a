import sqlite3
from contextlib import closing

import pytest

from paceline.backends.standalone import database
from paceline.errors import PacelineError

NEXT = max(database.MIGRATIONS) + 1


@pytest.fixture
def path(tmp_path):
    with closing(database.Database(str(tmp_path / "state.db"))) as state:
        state.save_job("uid", 1.0, {"a": 1}, {}, {})
    return str(tmp_path / "state.db")


def test_a_migration_runs_once_and_keeps_what_was_stored(path, monkeypatch):
    added = "INSERT INTO settings VALUES ('migrated', 'yes')"
    monkeypatch.setattr(database, "MIGRATIONS", database.MIGRATIONS | {NEXT: added})
    for _ in range(2):
        with closing(database.Database(path)) as state:
            assert state.setting("migrated") == "yes"
            assert [row[2] for row in state.jobs()] == [{"a": 1}]


def test_a_migration_that_fails_changes_nothing(path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(PacelineError, match="cannot open"):
        patch.setattr(
            database, "MIGRATIONS", database.MIGRATIONS | {NEXT: "DELETE FROM jobs; oops"}
        )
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


def test_scale_requests_keep_their_order_when_they_change(path):
    with closing(database.Database(path)) as state:
        for uid in ("b", "a", "b"):
            state.save_scale_request(uid, 1.0, {}, {})
        assert [row[0] for row in state.scale_requests()] == ["b", "a"]


def test_a_record_is_deleted_with_its_job(path):
    with closing(database.Database(path)) as state:
        state.save_record("uid", "history", {"version": 1})
        assert state.record("uid", "history") == {"version": 1}
        state.delete_job("uid")
        assert state.record("uid", "history") is None


def test_a_database_from_before_the_first_release_is_refused_and_left_alone(path):
    with closing(sqlite3.connect(path)) as old:
        old.executescript("DROP TABLE archive; PRAGMA user_version=3")
        before = list(old.iterdump())
    with pytest.raises(PacelineError, match="version 3, from before the first release"):
        database.Database(path)
    with closing(sqlite3.connect(path)) as old:
        assert list(old.iterdump()) == before
