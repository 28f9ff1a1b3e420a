"""Handles SIGTERM by setting a flag. The ranks act on that flag together, between two steps."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from typing import Any, NoReturn

from . import supervisor_client

# Not 0: ranks that stop for another pod's sake must not look as if they had finished.
EXIT_CODE = 128 + signal.SIGTERM

_received = False
_earlier: Any = signal.SIG_DFL
_is_installed = False


def is_received() -> bool:
    return _received


def install_handler() -> None:
    global _earlier, _is_installed
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is not _note:
        replaced = signal.signal(signal.SIGTERM, _note) or signal.SIG_DFL
        # A handler that was installed later, such as Lightning's, is of no use after training.
        _earlier, _is_installed = _earlier if _is_installed else replaced, True
        _report(is_own=False)


def restore_handler() -> None:
    if _is_installed:
        _report(is_own=True)
    _restore()


def _report(*, is_own: bool) -> None:
    """After a failure the supervisor waits for a script's own handler, but not for this handler."""
    supervisor_client.tell("sigterm", pid=os.getpid(), own=is_own)


def _restore() -> None:
    global _is_installed
    _is_installed = False
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is _note:
        signal.signal(signal.SIGTERM, _earlier)


def exit_stopped() -> NoReturn:
    raise SystemExit(EXIT_CODE)


def has_crashed() -> bool:
    """Returns whether an exception is ending the script. It is for exit handlers."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _note(*_: object) -> None:
    global _received
    _received = True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _at_exit() -> None:
    """Ends a crashed rank that has got SIGTERM, because the next round is waiting for it."""
    if has_crashed():
        _restore()
        if _received and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGTERM)


atexit.register(_at_exit)
# A pool of processes ends its workers with SIGTERM, and would wait forever.
os.register_at_fork(after_in_child=_restore)
