"""Runs the standalone controller until it is idle, or is asked to stop."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from paceline.backends.local.limits import missing_installation
from paceline.backends.standalone.api import MAX_REQUEST_BYTES, Api
from paceline.backends.standalone.controller import Controller
from paceline.backends.standalone.database import Database
from paceline.backends.standalone.unix_listener import UnixListener
from paceline.home import Home

log = logging.getLogger(__name__)
IDLE_SECONDS = 30.0
_CHECK_SECONDS = 1.0
_SPARE_DESCRIPTORS = 4  # so that `get`, `delete` and `stop` are always served
MAX_LOG_BYTES = 4 << 20
_P = ParamSpec("_P")
_T = TypeVar("_T")


class _ThreadsIfPossible(ThreadPoolExecutor):
    """Does the work itself if it gets no thread. A pool would fail the caller instead."""

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        outcome: Future[_T] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    outcome.set_exception(error)

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:
            run()
        return outcome


def serve(home: Home, file_locks: bool, on_ready: Callable[[], object]) -> None:
    with contextlib.suppress(ValueError, OSError):
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536) if hard > 0 else 10240, hard))
    gc.freeze()
    gc.enable()
    with contextlib.closing(Database(home.database, file_locks=file_locks)) as database:
        runner = asyncio.Runner()
        try:
            needed = runner.run(_serve(home, database, on_ready))
        finally:
            with contextlib.suppress(RuntimeError):  # it wants a thread, and may get none
                runner.close()
    if needed and (why := missing_installation()):
        log.warning("no successor can be started: %s", why)
    elif needed:
        os.execv(sys.executable, sys.orig_argv)  # a successor, with new sockets


async def _serve(home: Home, database: Database, on_ready: Callable[[], object]) -> bool:
    """Returns whether jobs still need a controller, and nobody has asked it to stop."""
    asyncio.get_running_loop().set_default_executor(_ThreadsIfPossible())
    controller = Controller(home, database)
    api = Api(controller)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, api.stopping.set)
    await controller.start()
    server = UnixListener(home.api_socket, limit=MAX_REQUEST_BYTES, spares=_SPARE_DESCRIPTORS)
    server.open(api.serve)
    sockets = {path: os.stat(path) for path in (home.api_socket, home.supervisor_socket)}
    on_ready()
    log.info("serving as process %d", os.getpid())
    await controller.observer.open()
    while not (why := _reason_to_stop(home, controller, api, sockets)):
        _rotate(home.controller_log)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(api.stopping.wait(), _CHECK_SECONDS)
    log.info("leaving: %s", why, exc_info=controller.failure)
    server.close()
    controller.stop()
    if not controller.runtime.living():
        shutil.rmtree(home.runtime, ignore_errors=True)
    return controller.busy and not api.stopping.is_set() and os.path.exists(home.database)


def _rotate(path: str) -> None:
    """Rotates the log by copying, because supervisors write to this file too, and keep it open."""
    with contextlib.suppress(OSError):
        if os.path.getsize(path) > MAX_LOG_BYTES:
            try:
                shutil.copyfile(path, f"{path}.1")
            finally:
                os.truncate(path, 0)


def _reason_to_stop(
    home: Home, controller: Controller, api: Api, sockets: dict[str, os.stat_result]
) -> str:
    if controller.failure:
        return "an internal error has stopped the work on jobs"
    if api.stopping.is_set():
        return "asked to"
    if api.idle_seconds > IDLE_SECONDS and (not api.stays or not os.path.exists(home.database)):
        return "idle"
    for path, ours in sockets.items():
        if not os.path.exists(path) or not os.path.samestat(os.stat(path), ours):
            return f"{path} was removed, so no client can reach the controller"
    return ""
