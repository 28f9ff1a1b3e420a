"""Passes the input of `run` to rank 0, through a named pipe that its supervisor holds open."""

import contextlib
import errno
import os
import signal
import threading
import time

from paceline.home import Home

_BACKGROUND_RETRY_SECONDS = 0.2


class StdinForwarder:
    def __init__(self, home: Home) -> None:
        home.make_runtime()
        self.path = os.path.join(home.runtime, f"input-{os.urandom(8).hex()}")
        self.typed_line = threading.Event()
        self._started = False
        os.mkfifo(self.path, 0o600)
        # Open for reading too, so that this does not block and what is written waits for rank 0.
        self._pipe = os.open(self.path, os.O_RDWR)

    def start(self) -> None:
        """Starts forwarding. Rank 0 must run by now, or it could miss the end of a short input."""
        if not self._started:
            self._started = True
            # In the background, reading the terminal then fails instead of stopping us.
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)
            threading.Thread(target=self._forward, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def _forward(self) -> None:
        with open(self._pipe, "wb") as pipe:
            while data := _read():
                if data.endswith(b"\n") and os.isatty(0):
                    self.typed_line.set()
                pipe.write(data)
                pipe.flush()


def _read() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 16)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EAGAIN):
                return b""
            time.sleep(_BACKGROUND_RETRY_SECONDS)
