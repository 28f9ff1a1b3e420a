"""Tells the supervisor when a script installs a handler for SIGTERM.

TensorFlow and JAX catch SIGTERM in compiled code. So in their jobs, a rank that outlives the signal
may have no handler of its own. This file is loaded by its path, so it imports nothing of ours.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os


def install() -> None:
    real = _signal.signal

    def signal(number: int, handler: object) -> object:
        earlier = real(number, handler)
        if number == _signal.SIGTERM:
            _report(is_own=handler != _signal.SIG_DFL)
        return earlier

    signal.__doc__ = real.__doc__
    _signal.signal = signal


def _report(*, is_own: bool) -> None:
    import contextlib
    import json
    import socket

    body = {"pid": os.getpid(), "own": is_own}
    line = json.dumps({"tell": "sigterm", "rank": -1, "round": 0, "body": body}) + "\n"
    with contextlib.suppress(OSError, KeyError), socket.socket(socket.AF_UNIX) as supervisor:
        supervisor.settimeout(1)
        supervisor.connect(os.environ["PACELINE_SOCKET"])
        supervisor.sendall(line.encode())
