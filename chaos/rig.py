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
POINTS = ("before-storing", "before-acting", "amid-actions")


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir()
        folder.chmod(0o777)  # the operator is not root
        shutil.copy(INSIDE / "sitecustomize.py", folder)
        with self._write("clock", "\0" * 16).open("r+b") as file:
            self._clock = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def controller(self) -> psutil.Process | None:
        """Returns the latest controller that has sent orders, if it is alive."""
        with contextlib.suppress(FileNotFoundError):
            return processes.noted(json.loads((self.folder / "leader").read_text()))
        return None

    @contextlib.contextmanager
    def no_successor(self) -> Iterator[None]:
        away = self._write("away", "")
        try:
            yield
        finally:
            away.unlink()

    def set_trap(self, point: str, passes: int) -> None:
        self._write("draft", str(passes)).rename(self.folder / f"trap-{point}")

    def clear_trap(self, point: str) -> bool:
        """Removes the trap, and returns whether it has killed the controller."""
        try:
            (self.folder / f"trap-{point}").unlink()
        except FileNotFoundError:
            (self.folder / "sprung").unlink()
            return True
        return False

    def step_clock(self, seconds: float) -> None:
        self._clock[0] += seconds

    def has_read_clock(self) -> bool:
        return self._clock[0] == self._clock[1]

    def _write(self, name: str, text: str) -> Path:
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o666)
        return path
