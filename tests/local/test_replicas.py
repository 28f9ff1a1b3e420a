"""What the local back end stores about a replica before it acts on it."""

import asyncio
import multiprocessing
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest

from paceline.api.status import Status
from paceline.backends.local.runtime import ProcessRuntime
from paceline.backends.standalone.database import Database
from paceline.home import Home
from paceline.lifecycle.replica_actions import Create, Dismiss, Kill

SLOT = "worker", 0


async def dismiss_and_kill(root):
    home, changed = Home(root), asyncio.Event()
    store = Database(home.database)
    store.save_job("uid", 1.0, {}, {}, {})
    replicas = ProcessRuntime(home, store, None, None, lambda _: changed.set())
    job = SimpleNamespace(uid="uid", job=SimpleNamespace(name="job"), status=Status(replicas=1))
    replicas.track(job)
    replicas.apply(job, [Create(SLOT, 1)], [])
    (record,) = replicas.living()
    try:
        store._db.execute("PRAGMA query_only=ON")  # writes fail, as on a full disk
        with pytest.raises(sqlite3.Error):
            replicas.apply(job, [Dismiss(SLOT, 60)], [])
        store._db.execute("PRAGMA query_only=OFF")
    finally:
        replicas.apply(job, [Kill(SLOT)], [])
    (stored,) = store.replicas("uid")
    while not record.gone:
        changed.clear()
        await changed.wait()
    return record.dismissed, stored["lost"], stored["gone"]


def alone(root):
    return asyncio.run(dismiss_and_kill(root))


def test_a_dismissal_that_is_not_stored_is_still_due_and_a_kill_is_stored_first(tmp_path):
    # In a process of its own, since the back end collects every child.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(alone, str(tmp_path)).result() == (False, True, None)
