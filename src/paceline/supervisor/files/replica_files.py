"""The files of a wiring, such as a hostfile, which are read while they change."""

import os

from paceline.protocol.environment import fill_templates, path_facts
from paceline.protocol.messages import FrameworkEnv, Setup


class LiveFiles:
    def __init__(self, setup: Setup) -> None:
        self._folders = path_facts(setup)
        self._written: dict[str, str] = {}

    def update(self, wiring: FrameworkEnv) -> None:
        """Raises OSError."""
        for path, text in fill_templates(wiring.get("files", {}), self._folders).items():
            if self._written.get(path) != text:
                _replace(self._folders["root"] + path, text)
                self._written[path] = text


def _replace(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".new", "w") as file:
        file.write(text)
        os.fchmod(file.fileno(), 0o755 if text.startswith("#!") else 0o644)
    os.replace(path + ".new", path)
