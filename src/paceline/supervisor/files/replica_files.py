"""Writes the files that a replica's processes read: the setup's, the framework's and the shims."""

import asyncio
import base64
import contextlib
import errno
import os
from collections.abc import Callable

from paceline.protocol.environment import fill_templates, library_dir, path_facts
from paceline.protocol.messages import FrameworkEnv, Setup

from ..paths import PACKAGE_DIR

_RETRY_SECONDS = 0.5


class FrameworkFiles:
    def __init__(self, setup: Setup) -> None:
        self._directories = path_facts(setup)
        self._written: dict[str, str] = {}

    def update(self, wiring: FrameworkEnv) -> None:
        """Rewrites the files that have changed, such as a hostfile. Raises OSError."""
        for path, text in fill_templates(wiring.get("files", {}), self._directories).items():
            if self._written.get(path) != text:
                whole_path = self._directories["root"] + path
                os.makedirs(os.path.dirname(whole_path), exist_ok=True)
                write_atomically(whole_path, text, 0o755 if text.startswith("#!") else 0o644)
                self._written[path] = text


def link_train_package(setup: Setup) -> None:
    """Makes `paceline.train`, and nothing else, importable in interpreters without Paceline.

    The directory on their path holds `paceline/` without an `__init__.py`. Python takes such a
    directory only if no real package has that name, so the user's own Paceline wins.
    """
    package = os.path.join(library_dir(setup), "paceline")
    # Most jobs never import it, so none fails to start for the lack of it.
    with contextlib.suppress(OSError):
        os.makedirs(package, exist_ok=True)
        os.symlink(f"{PACKAGE_DIR}/train", os.path.join(package, "train"))


def write_setup_files(setup: Setup) -> None:
    for directory in setup["folders"]:
        os.makedirs(directory, exist_ok=True)
    for path, content in setup["files"].items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as file:
            file.write(base64.b64decode(content))


async def write_when_possible(write: Callable[[], None], say: Callable[[str], None]) -> None:
    """Waits while the disk is full. That is not the job's fault, so it must not spend a retry."""
    while True:
        try:
            return write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            say(f"it cannot write its files: {error.strerror}")
        await asyncio.sleep(_RETRY_SECONDS)


def write_atomically(path: str, text: str, mode: int = 0o600) -> None:
    """Replaces a file so that no reader sees a part of it. Raises OSError."""
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        os.fchmod(file.fileno(), mode)
    os.replace(f"{path}.new", path)


def write_shell_script(path: str, body: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_atomically(path, f"#!/bin/sh\n{body}", 0o700)


def exec_next_on_path(assignment: str = "") -> str:
    """Returns shell code that runs the next program on PATH that has the script's own name."""
    return f"""set -f; IFS=:
for directory in $PATH; do
  real=$directory/${{0##*/}}
  [ -f "$real" ] && [ -x "$real" ] && ! [ "$real" -ef "$0" ] && {assignment} exec "$real" "$@"
done
echo "${{0##*/}}: not found" >&2; exit 127
"""
