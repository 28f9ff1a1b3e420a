"""Controls `inside/sitecustomize.py`, which wraps the controller or the operator."""

import contextlib
import json
import mmap
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from chaos import processes

INSIDE = Path(__file__).with_name("inside")
FAILPOINTS = ("before-storing", "before-acting", "between-actions")


class ControllerWrapper:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir()
        directory.chmod(0o777)  # the operator is not root
        shutil.copy(INSIDE / "sitecustomize.py", directory)
        with self._write("clock", "\0" * 16).open("r+b") as file:
            self._clock = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def controller(self) -> psutil.Process | None:
        """Returns the latest controller that has sent orders, if it is alive."""
        with contextlib.suppress(FileNotFoundError):
            return processes.noted(json.loads((self.directory / "leader").read_text()))
        return None

    @contextlib.contextmanager
    def restart_blocked(self) -> Iterator[None]:
        marker = self._write("blocked", "")
        try:
            yield
        finally:
            marker.unlink()

    def set_failpoint(self, point: str, passes: int) -> None:
        self._write("draft", str(passes)).rename(self.directory / f"failpoint-{point}")

    def clear_failpoint(self, point: str) -> bool:
        """Removes the failpoint, and returns whether it has killed the controller."""
        try:
            (self.directory / f"failpoint-{point}").unlink()
        except FileNotFoundError:
            (self.directory / "triggered").unlink()
            return True
        return False

    def step_clock(self, seconds: float) -> None:
        self._clock[0] += seconds

    def has_read_clock(self) -> bool:
        return self._clock[0] == self._clock[1]

    def _write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text)
        path.chmod(0o666)
        return path
