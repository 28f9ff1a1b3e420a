"""Keeps a failed JAX rank from waiting, as it exits, for peers that are waiting for it."""

from __future__ import annotations

import _thread
import os
import sys

from ..channel import flush_output
from .libraries import namespace

_TIMEOUT_SECONDS = 1.0


def limit_wait(error: BaseException) -> None:
    """Limits JAX's exit handler, which waits five minutes for every rank and then aborts."""
    state = namespace(sys.modules.get("jax._src.distributed")).get("global_state")
    if not (code := _exit_code(error)) or state is None or not getattr(state, "client", None):
        return
    shut_down = state.shutdown
    begun, ended = _thread.allocate_lock(), _thread.allocate_lock()

    def watch() -> None:
        begun.acquire()
        if not ended.acquire(timeout=_TIMEOUT_SECONDS):
            flush_output()
            os._exit(code)

    def watched() -> None:
        state.shutdown = shut_down
        begun.release()
        try:
            shut_down()
        finally:
            ended.release()

    begun.acquire()
    ended.acquire()
    # Now, because newer Pythons start no thread in an exit handler.
    _thread.start_new_thread(watch, ())
    state.shutdown = watched


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
        return (error.code or 0) & 0xFF
    return 130 if isinstance(error, KeyboardInterrupt) else 1
