"""Handles SIGTERM by setting a flag. The ranks act on that flag together, between two steps."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from . import supervisor_client

# Not 0: ranks that stop for another pod's sake must not look as if they had finished.
EXIT_CODE = 128 + signal.SIGTERM

_received = False
_earlier: Any = signal.SIG_DFL
_is_installed = False
_pause = threading.RLock()  # the handler waits for it
_watcher: Callable[[], None] | None = None
_wakeup = -1  # the pipe to the thread that calls `_watcher`


def is_received() -> bool:
    return _received


def install_handler() -> None:
    global _earlier, _is_installed
    if _is_main_thread() and not _is_handled_here():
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
    if _is_main_thread() and _is_handled_here():
        signal.signal(signal.SIGTERM, _earlier)


def watch(work: Callable[[], None] | None) -> None:
    """Makes a thread call `work` at SIGTERM, even if the main thread is blocked. None ends that.

    After a failure, the supervisor waits until `work` has returned.
    """
    global _watcher, _wakeup
    if not _is_main_thread() or work is _watcher:
        return
    if work and _wakeup < 0:
        signals, _wakeup = os.pipe()
        os.set_blocking(_wakeup, False)
        threading.Thread(target=_call_watcher, args=[signals], daemon=True).start()
    earlier = signal.set_wakeup_fd(_wakeup if work else -1, warn_on_full_buffer=False)
    if earlier not in (-1, _wakeup):  # an event loop of the script needs the signals
        signal.set_wakeup_fd(earlier)
        work = None
    _watcher = work
    if _is_installed:
        _report(is_own=bool(work))


def _call_watcher(signals: int) -> None:
    while numbers := os.read(signals, 64):
        if signal.SIGTERM in numbers and (work := _watcher) and _is_handled_here():
            work()
            _report(is_own=False)
            with contextlib.suppress(BlockingIOError):  # `work` has raised the signal again
                os.set_blocking(signals, False)
                os.read(signals, 64)
            os.set_blocking(signals, True)


@contextlib.contextmanager
def main_thread_paused() -> Iterator[None]:
    """Keeps the main thread from running Python code, unless it is the caller. For `watch`."""
    with _pause:
        if not _is_main_thread() and _is_handled_here():
            signal.raise_signal(signal.SIGTERM)
        yield


def _is_handled_here() -> bool:
    return signal.getsignal(signal.SIGTERM) is _note


def exit_stopped() -> NoReturn:
    raise SystemExit(EXIT_CODE)


def has_crashed() -> bool:
    """Returns whether an exception is ending the script. It is for exit handlers."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _note(*_: object) -> None:
    global _received
    with _pause:
        _received = True


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _at_exit() -> None:
    """Ends a crashed rank that has got SIGTERM, because the next round is waiting for it."""
    if has_crashed():
        _restore()
        if _received and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGTERM)


def _forget_in_child() -> None:
    global _pause, _watcher, _wakeup
    _restore()
    if _watcher:  # or a worker's signal would wake the parent's thread
        signal.set_wakeup_fd(-1)
    _pause, _watcher, _wakeup = threading.RLock(), None, -1


atexit.register(_at_exit)
# A pool of processes ends its workers with SIGTERM, and would wait forever.
os.register_at_fork(after_in_child=_forget_in_child)
