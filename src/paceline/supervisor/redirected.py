"""Finds a rank's last words where a shell has sent them, as in `torchrun train.py 2>&1 | tee log`.

All of the replica's ranks write there. PyTorch marks each line of a traceback with its rank.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Sequence

from .masking.redaction import MARGIN_BYTES, masked_data
from .output.capture import TAIL_BYTES, Capture

_MARKED = re.compile(rb"\[rank(\d+)\]: .*\n")


class Redirected:
    def __init__(self, rank: int, fd: int, shell: Sequence[Capture]) -> None:
        """A file is read back. What goes into a pipe may come out in the `shell`'s own streams."""
        self.tail = b""
        self.heard = self.erred = 0.0
        self._rank, self._shell = rank, shell
        self._path, self._start = "", 0
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := os.fstat(fd)).st_mode):
                self._path, self._start = os.readlink(f"/proc/self/fd/{fd}"), status.st_size

    def drain(self) -> None:
        text = self._read()
        marked = list(_MARKED.finditer(text))
        own = b"".join(line[0] for line in marked if line[1] == b"%d" % self._rank)
        self.tail, self.heard = own if marked else text, time.time()
        self.erred = self.erred or (self.heard if b"Traceback (most" in own else 0)

    def _read(self) -> bytes:
        if not self._path:
            for capture in self._shell:
                capture.drain()
            return b"".join(each.tail for each in sorted(self._shell, key=lambda each: each.heard))
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            size = 2 * TAIL_BYTES + MARGIN_BYTES
            file.seek(max(self._start, file.seek(0, os.SEEK_END) - size))
            return masked_data(file.read(size))[-2 * TAIL_BYTES :]
        return b""
