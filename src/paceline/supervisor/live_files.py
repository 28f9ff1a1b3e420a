"""The files of a wiring, such as a hostfile, which are read while they change."""

import os

from .environment import filled
from .protocol import Setup, Wiring


class LiveFiles:
    def __init__(self, setup: Setup) -> None:
        self._root, self._scratch = setup.get("root", ""), setup["scratch"]
        self._written: dict[str, str] = {}

    def update(self, wiring: Wiring) -> None:
        """Raises OSError."""
        values = {"root": self._root, "scratch": self._scratch}
        for path, text in filled(wiring.get("files", {}), values).items():
            if self._written.get(path) != text:
                _replace(self._root + path, text)
                self._written[path] = text


def _replace(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".new", "w") as file:
        file.write(text)
        os.fchmod(file.fileno(), 0o755 if text.startswith("#!") else 0o644)
    os.replace(path + ".new", path)
