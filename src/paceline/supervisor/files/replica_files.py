"""The files of a wiring, such as a hostfile, which are read while they change."""

import os

from paceline.protocol.environment import filled, folders
from paceline.protocol.messages import Setup, Wiring


class LiveFiles:
    def __init__(self, setup: Setup) -> None:
        self._folders = folders(setup)
        self._written: dict[str, str] = {}

    def update(self, wiring: Wiring) -> None:
        """Raises OSError."""
        for path, text in filled(wiring.get("files", {}), self._folders).items():
            if self._written.get(path) != text:
                _replace(self._folders["root"] + path, text)
                self._written[path] = text


def _replace(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".new", "w") as file:
        file.write(text)
        os.fchmod(file.fileno(), 0o755 if text.startswith("#!") else 0o644)
    os.replace(path + ".new", path)
