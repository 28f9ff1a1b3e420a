"""A silent node with no witness. No real kubelet can be made late by an exact amount."""

import asyncio
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from paceline.backends.kubernetes.node_health import monitor

NOW = 1_800_000_000.0


async def verdict(lease_age):
    """Whether the node is lost by the time its Lease has been read ten times."""
    decided, reads = asyncio.Event(), []

    async def get(*_, **__):
        reads.append(None)
        if len(reads) == 10:
            decided.set()
        return {"spec": {"renewTime": datetime.fromtimestamp(NOW - lease_age, UTC).isoformat()}}

    watch = monitor.Nodes(SimpleNamespace(get=get), "ours", lambda _: False, decided.set)
    task = asyncio.create_task(watch.run(lambda: [("theirs", "127.0.0.1")]))
    await asyncio.wait_for(decided.wait(), 60)
    task.cancel()
    return "theirs" in watch.lost


@pytest.mark.parametrize(("lease_age", "is_lost"), [(10.4, False), (12.5, False), (13.5, True)])
def test_a_late_renewal_is_not_a_missed_one(monkeypatch, lease_age, is_lost):
    async def answered_once_long_ago(node):
        node.port = 10256
        await asyncio.sleep(0)
        return False

    monkeypatch.setattr(monitor, "_answers", answered_once_long_ago)
    monkeypatch.setattr(
        monitor, "time", SimpleNamespace(time=lambda: NOW, monotonic=time.monotonic)
    )
    assert asyncio.run(verdict(lease_age)) == is_lost
