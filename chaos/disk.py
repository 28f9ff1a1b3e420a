"""A small private disk in memory, which a fault can fill."""

import contextlib
import errno
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

_MEGABYTES = 64


@contextlib.contextmanager
def mounted(directory: Path) -> Iterator[None]:
    """Mounts the disk. The caller must be in a private mount namespace."""
    directory.mkdir(exist_ok=True)
    subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={_MEGABYTES}m", "chaos", directory], check=True
    )
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


class DiskFiller:
    def __init__(self, disk: Path) -> None:
        room = os.statvfs(disk)
        if not disk.is_mount() or room.f_blocks * room.f_frsize != _MEGABYTES << 20:
            raise RuntimeError(f"{disk} is not the run's own disk, so it will not be filled")
        self._path = disk / "filler"

    def fill(self) -> None:
        """Fills the disk until a write fails for lack of space."""
        with self._path.open("ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
