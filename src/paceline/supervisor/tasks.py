"""Runs background tasks, and never lets one fail silently."""

import asyncio
import os
import traceback
from collections.abc import Awaitable, Coroutine
from typing import Any

OWN_FAULT_EXIT_CODE = 70
_running: set[asyncio.Task[Any]] = set()


def background(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        # A half-working supervisor would leave its job hanging; a dead supervisor is replaced.
        traceback.print_exception(error)
        os._exit(OWN_FAULT_EXIT_CODE)


async def unless(interruption: asyncio.Future[Any], work: Awaitable[object]) -> bool:
    """Awaits `work`, or cancels it when `interruption` is done. Returns whether it completed."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, interruption], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
    if interruption.done():
        return False
    task.result()
    return True
