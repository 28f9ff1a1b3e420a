"""Records what the processes of a job have done that may have changed a Python file.

They all append to one file, whose fields are separated by NUL:

    wrote TIME PATH             Python has written, renamed or removed it
    began TIME KEY TARGET...    a command began; see `pinned_commands.write_targets`
    paused TIME KEY             the command waits for Python, whose writes are seen
    resumed TIME KEY
"""

from __future__ import annotations

import os
import time

from .pinned_commands import may_have_written
from .pinned_snapshot import read

_TICK_SECONDS = 0.02  # files are dated by a coarser clock than ours
_END = b"\0\n"
_FOREVER = float("inf")


class _Command:
    def __init__(self, began: float, targets: set[str]) -> None:
        self.targets, self.periods = targets, [[began, _FOREVER]]

    def pause(self, now: float) -> None:
        self.periods[-1][1] = min(self.periods[-1][1], now)

    def resume(self, now: float) -> None:
        if self.periods[-1][1] != _FOREVER:
            self.periods.append([now, _FOREVER])


class Journal:
    def __init__(self, directory: str) -> None:
        self._path = f"{directory}/journal"
        self._offset = 0
        self._written: set[str] = set()
        self._commands: list[_Command] = []
        self._latest: dict[str, _Command] = {}

    def add(self, kind: str, *fields: str) -> None:
        line = os.fsencode("\0".join([kind, repr(time.time()), *fields])) + _END
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(fd, line)
        finally:
            os.close(fd)

    def note_write(self, path: str) -> bool:
        """Records a write. Returns whether this process knew of no earlier write to the file."""
        if is_first := path not in self._written:
            self.add("wrote", path)
            self._written.add(path)
        return is_first

    def has_written(self, path: str) -> bool:
        """Says whether Python has written the file, or moved a directory above it into place."""
        self._catch_up()
        while path and path not in self._written:
            path = path.rpartition("/")[0]
        return bool(path)

    def explains(self, path: str, *, is_new: bool) -> bool:
        """Says whether a command of the job may have made the file's latest change."""
        self._catch_up()
        try:
            status = os.lstat(path)
        except OSError:
            return False
        changed, kept_date = status.st_ctime, status.st_ctime - status.st_mtime > 1
        return any(
            began - _TICK_SECONDS <= changed <= ended
            for command in self._commands
            if may_have_written(command.targets, path, is_new=is_new, kept_date=kept_date)
            for began, ended in command.periods
        )

    def _catch_up(self) -> None:
        offset = self._offset
        try:
            *lines, _ = read(self._path, offset).split(_END)
        except FileNotFoundError:
            return
        for line in lines:
            offset += len(line) + len(_END)
            try:
                kind, when, key, *targets = os.fsdecode(line).split("\0")
                self._take(kind, float(when), key, set(targets))
            except ValueError:  # a full disk has cut it short
                continue
        self._offset = offset

    def _take(self, kind: str, when: float, key: str, targets: set[str]) -> None:
        command = self._latest.get(key)
        if kind == "wrote":
            self._written.add(key)
        elif command and kind == "resumed":
            command.resume(when)
        elif command:
            command.pause(when)
        if kind == "began":
            self._commands.append(_Command(when, targets))
            self._latest[key] = self._commands[-1]
