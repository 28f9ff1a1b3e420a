"""The guard of a lease, with real processes. Times in the past stand in for waiting."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time

import psutil
import pytest

from paceline.protocol.messages import LEASE_SECONDS
from paceline.supervisor.fencing.fence import Fencing
from paceline.supervisor.process.children import Children, Streams

SCRIPT = """
trap 'echo saved >> log' TERM HUP
setsid sh -c 'sleep 999 & kill -STOP $!; while :; do echo step >> log; sleep 0.01; done' &
wait
"""


async def until(condition):
    async with asyncio.timeout(50):
        while not condition():
            await asyncio.sleep(0.01)


def below(mark):
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if mark in " ".join(process.cmdline()) else []
    return found


async def supervise(folder):
    children, log = Children(lambda: 0), folder / "log"
    rank = children.spawn(["sh", "-c", SCRIPT], os.environ, folder, Streams(0, 1, 2))
    await until(log.exists)
    with socket.create_server(("127.0.0.1", 0)) as api:
        api.setblocking(False)
        addresses = {"api": api.getsockname(), "operator": ("no-address", 0)}
        defeats = []
        fencing = Fencing(
            children, [sys.executable], lambda: addresses, lambda: None, lambda: defeats.append(1)
        )
        fencing.on_message({"lease": time.monotonic() - LEASE_SECONDS})
        await until(lambda: fencing.is_paused)
        await until(lambda: {p.status() for p in below("echo step")} == {psutil.STATUS_STOPPED})
        paused = log.read_text()
        await asyncio.get_running_loop().sock_accept(api)  # a witness, which comes too late
        assert fencing.is_paused and log.read_text() == paused

        fencing.on_message({"lease": time.monotonic()})
        await until(lambda: not fencing.is_paused and log.read_text() != paused)
        (sleeper,) = (p for p in below("sleep 999") if p.status() == psutil.STATUS_STOPPED)
        (guard,) = below("guard import")
        guard.kill()
    # The witness has gone, so the next guard pauses them again.
    await until(lambda: fencing.is_paused)
    rank.signal(signal.SIGTERM)
    fencing.kill()
    with pytest.raises(OSError, match="may have been replaced"):
        children.spawn(["true"], os.environ, folder, Streams(0, 1, 2))
    await children.kill_all()
    assert set(log.read_text().split()) == {"step"}
    assert not (defeats or sleeper.is_running() or psutil.Process().children())


def run(folder):
    asyncio.run(supervise(folder))


def test_the_whole_tree_is_paused_continued_and_killed_without_saving(tmp_path):
    # In a process of its own, since all of that process's children are paused.
    supervisor = multiprocessing.get_context("fork").Process(target=run, args=(tmp_path,))
    supervisor.start()
    supervisor.join()
    assert supervisor.exitcode == 0
