"""Finds the files of a command that have changed on disk since the job was submitted."""

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from paceline.protocol.commands.torchrun import shell_line
from paceline.protocol.messages import Setup

from ..inside.startup.pinned_commands import (
    scripts_of,
    shell_script,
    without_comments,
    write_targets,
)
from ..inside.startup.pinned_journal import Journal
from ..inside.startup.pinned_snapshot import (
    CURRENT,
    Damaged,
    Snapshot,
    is_file,
    name_of,
    read,
    read_object,
    write,
)

_SHELLS = ("sh", "bash", "dash", "ash")
# In the script that the shell was started with, these equal $0. `eval` would leave them empty.
_OWN_NAME = re.compile(r"(?<=\$\{)BASH_SOURCE(?:\[0\]|(?![\w\[]))|(?<=\$)BASH_SOURCE\b")
_NAMES_MODULES = re.compile(r"from\s+\S+\s+import\s+\([^)]*|(?:from|import)\s.*|[\w/-]+\.py\b")


def code_dir(setup: Setup) -> str:
    return setup.get("code") or f"{setup['scratch']}/code"


class ShellScripts:
    """The scripts that a command names, even indirectly, as they were submitted."""

    def __init__(self, setup: Setup, command: Sequence[str], cwd: str) -> None:
        """Raises OSError if the job's copy is damaged."""
        self._command, self._cwd = list(command), cwd
        self._current, self._scratch = f"{code_dir(setup)}/{CURRENT}", setup["scratch"]
        self.changed: dict[str, str] = {}  # the submitted text, by the real path
        try:
            self._snapshot = Snapshot(self._current) if os.path.exists(self._current) else None
            texts = scripts_of(self._command, cwd, self._read).values()
        except Damaged as damage:
            raise OSError(0, str(damage), command[0]) from None
        self.text = "\n".join([" ".join(command), *map(without_comments, texts)])
        written = write_targets(self.text) if self.changed else set()
        for path in [path for path in self.changed if os.path.basename(path) in written]:
            del self.changed[path]  # the command makes it anew, as another job of a sweep has

    def start_error(self) -> str:
        """Says why the command cannot run as it was submitted, or returns an empty string."""
        own = self._own_script()
        for path in self.changed:
            if not own or path != own[0]:
                return (
                    f"{path} has changed since the job was submitted, and Paceline cannot give "
                    "the earlier script to the shell. Undo the change, or run "
                    "`paceline restart` to use the new script"
                )
        return ""

    def command(self) -> list[str]:
        """Returns a command that runs the submitted script under its own name. Raises OSError."""
        if why := self.start_error():
            raise OSError(0, why, self._command[0])
        if not (own := self._own_script()):
            return self._command
        path, shell, arguments = own
        # Not on the command line, where other users could read what the script holds.
        copy = f"{self._scratch}/submitted{path}.copy"
        write(copy, os.fsencode(_OWN_NAME.sub("0", self.changed[path])))
        return [*shell, "-c", f'eval "$(cat {shlex.quote(copy)})"', *arguments]

    def _own_script(self) -> tuple[str, list[str], list[str]] | None:
        """If the command is a changed script, returns its path, its shell, and $0 onwards."""
        command = self._command
        if not self._snapshot or not self.changed or shell_line(command) is not None:
            return None
        for at, word in enumerate(command):
            path = self._snapshot.find(os.path.join(self._cwd, word))[0]
            if text := self.changed.get(path):
                first = text.partition("\n")[0]
                shell = command[:at] or (first[2:].split() if first.startswith("#!") else [])
                names = [each.rpartition("/")[2] for each in shell if not each.endswith("/env")]
                is_plain = names and names[0] in _SHELLS and not {"-", "--"} & set(shell)
                is_first = not any(shell_script(os.path.join(self._cwd, w)) for w in command[1:at])
                if is_plain and is_first and "BASH_SOURCE" not in _OWN_NAME.sub("0", text):
                    return path, shell, command[at:]
        return None

    def _read(self, path: str) -> str:
        on_disk = shell_script(path)
        if not self._snapshot or path.endswith(".py"):
            return on_disk
        real, entry = "", ""
        with contextlib.suppress(ValueError):  # a word that cannot be a path
            real, entry = self._snapshot.find(path)
        if not is_file(entry):
            return on_disk
        kept = shell_script(path, read_object(self._snapshot.objects, entry))
        journal = Journal(self._current)
        if kept in ("", on_disk) or journal.has_written(real):
            return on_disk
        if journal.explains(real, is_new=False):
            return on_disk
        self.changed[real] = kept
        return kept


def used_files(snapshot: Snapshot, command: str) -> dict[str, str]:
    """Finds the objects of the files that the command names, and that those files name in turn."""
    by_name: dict[str, dict[str, str]] = {}
    for path, name in snapshot.files().items():
        module = path.removesuffix(".py").removesuffix("/__init__").removesuffix("/__main__")
        by_name.setdefault(re.split(r"\W", module)[-1], {})[path] = name
    used: dict[str, str] = {}
    texts = [command]
    for text in texts:
        for word in re.findall(r"\w+", text):
            for path, name in by_name.pop(word, {}).items():
                used[path] = name
                source = os.fsdecode(read_object(snapshot.objects, name))
                texts.append(" ".join(_NAMES_MODULES.findall(source)))
    return used


def changed_files(files: Mapping[str, str]) -> list[str]:
    """Lists the files whose content on disk differs from their object."""

    def is_same(path: str) -> bool:
        with contextlib.suppress(OSError):
            return name_of(read(path)) == files[path]
        return False

    return [path for path in files if not is_same(path)]
