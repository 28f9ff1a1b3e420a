"""Decides which version of a Python file a process of the job gets."""

from __future__ import annotations

import os

from .pinned_journal import Journal
from .pinned_snapshot import (
    ABSENT,
    CURRENT,
    DIRECTORY,
    LINK,
    Snapshot,
    is_cache,
    is_file,
    is_library,
    read,
    read_object,
    write,
)

_STANDARD = os.path.dirname(os.__file__) + "/"
RESTART = "Run `paceline restart` to use the new code"
_SOCKET_TIMEOUT_SECONDS = 5


class Source:
    """One version of a file. `copy` is where it is kept, and `name` its object, if it is one."""

    def __init__(self, data: bytes, copy: str, *, differs: bool, name: str = "") -> None:
        self.data, self.copy, self.differs, self.name = data, copy, differs, name


class Sources:
    def __init__(self, directory: str) -> None:
        self.snapshot, self.journal = Snapshot(directory), Journal(directory)
        self._elsewhere: dict[tuple[str, bytes | None], bool] = {}

    def covers(self, path: str) -> bool:
        is_ours = path.startswith((_STANDARD, *self.snapshot.exempt)) or "/pinned-code/" in path
        return path.startswith(self.snapshot.volumes or "/") and not (is_ours or is_library(path))

    def find(self, path: str) -> tuple[str, str]:
        return self.snapshot.find(path, self._has_moved)

    def get(self, path: str, *, to_run: bool) -> Source | None:
        """Returns None for the file on disk. Raises SystemExit if the right version is lost."""
        real, entry = self.find(path)
        if not self.covers(real) or (not is_file(entry) and (not to_run or is_cache(real))):
            return None
        on_disk, own = _content(real), self.snapshot.own_copy(real)
        copy, name, data = own, "", _content(own)
        if data is None and is_file(entry):
            copy, name = f"{self.snapshot.objects}/{entry}", entry
            data = read_object(self.snapshot.objects, entry)
        if data is not None and data == on_disk:
            return Source(data, copy, differs=False, name=name)
        if self.journal.has_written(real):
            return None
        if on_disk is not None and self.journal.explains(real, is_new=not is_file(entry)):
            if data is not None:
                self.warn(f"{real} was changed while the job's own command ran, so the job uses it")
            return self._keep(own, on_disk, replace=True)
        if data is not None:
            if self._was_written_elsewhere(real, on_disk):
                return None
            how = "has been removed" if on_disk is None else "has changed on disk"
            self.warn(f"{real} {how}; the job runs the code that it was submitted with. {RESTART}")
            return Source(data, copy, differs=True, name=name)
        if on_disk is None or self._was_written_elsewhere(real, on_disk):
            return None
        if os.stat(real).st_ctime > self.snapshot.time:
            # Another job or a download may have put it there, so it is no reason to stop.
            self.warn(f"{real} is newer than the job, which uses it as it is now and keeps a copy")
        return self._keep(own, on_disk, replace=False)

    def exists(self, path: str, *, may_be_new: bool) -> bool:
        """Says whether the job has this file. `may_be_new` includes files that others added."""
        real, entry = self.find(path)
        is_there = os.path.isfile(real)
        if not self.covers(real) or (is_there and is_file(entry)):
            return is_there
        if is_file(entry) or os.path.exists(self.snapshot.own_copy(real)):
            return is_there or not self.journal.has_written(real)
        if not is_there or entry != ABSENT or may_be_new or is_cache(real):
            return is_there
        if self.snapshot.volumes or self.journal.has_written(real):
            return True
        return self.journal.explains(real, is_new=True)

    def may_keep(self, directory: str, module: str) -> bool:
        """Says quickly whether the job may have a module that is not in the directory on disk."""
        real, entry = self.find(directory)
        tree, copies = (
            self.snapshot.tree(entry),
            os.path.dirname(self.snapshot.own_copy(f"{real}/")),
        )
        is_kept = module in tree or f"{module}.py" in tree or os.access(copies, os.F_OK)
        return is_kept or real != directory

    def had_dir(self, path: str) -> bool:
        return self.find(path)[1].startswith(DIRECTORY)

    def note_write(self, path: str) -> None:
        directory, name = os.path.split(path)
        for real in {f"{self.find(directory)[0]}/{name}", self.find(path)[0]}:
            if not self.covers(real) or not self.journal.note_write(real):
                continue
            if self.snapshot.volumes and not is_cache(real):
                self._ask({"wrote": real})

    def warn(self, text: str) -> None:
        """Prints a warning once in a round, however many processes have the same warning."""
        said = int.from_bytes(os.fsencode(text), "big") % (2**61 - 1)
        mark = f"{self.snapshot.directory}/said-{setting('round')}-{said}"
        try:
            os.close(os.open(mark, os.O_CREAT | os.O_EXCL, 0o600))
            os.write(2, os.fsencode(f"paceline: {text}.\n"))
        except OSError:
            return

    def _keep(self, own: str, data: bytes, *, replace: bool) -> Source | None:
        try:
            write(own, data, replace=replace)
        except OSError:  # no job fails for a full state directory
            return None
        kept = read(own)
        return Source(kept, own, differs=kept != data)

    def _has_moved(self, link: str) -> bool:
        """Says whether the job itself has pointed a link elsewhere."""
        directory, name = os.path.split(link)
        was = self.snapshot.tree(self.snapshot.find(directory)[1]).get(name)
        if os.path.islink(link) and was == LINK + os.readlink(link):
            return False
        return self.journal.has_written(link) or self.journal.explains(link, is_new=True)

    def _was_written_elsewhere(self, path: str, on_disk: bytes | None) -> bool:
        if not self.snapshot.volumes:
            return False
        if (path, on_disk) not in self._elsewhere:
            self._elsewhere[path, on_disk] = self._ask({"has_written": path})
        return self._elsewhere[path, on_disk]

    def _ask(self, body: dict[str, str]) -> bool:
        """Asks the controller, which knows what all replicas have written. The wait is short."""
        import _socket
        import json

        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(_SOCKET_TIMEOUT_SECONDS)
            connection.connect(setting("desk"))
            question = {"ask": "code", "rank": -1, "round": 0, "body": body}
            connection.sendall(json.dumps(question).encode() + b"\n")
            return json.loads(connection.recv(4096)).get("body") is True
        except (OSError, ValueError):
            return False
        finally:
            connection.close()


class Current:
    """Gives the job's snapshot, which `restart` replaces under warm parents and other processes."""

    def __init__(self, code: str) -> None:
        self._code, self._name = code, ""
        self._sources: Sources | None = None

    def __call__(self) -> Sources | None:
        try:
            name = os.readlink(f"{self._code}/{CURRENT}")
        except OSError:  # the job is from a release that took no snapshots
            return None
        if name != self._name:
            self._sources, self._name = Sources(f"{self._code}/{name}"), name
        return self._sources


def setting(name: str) -> str:
    """Reads a setting from a link. An environment variable would count as read by an import."""
    try:
        return os.readlink(f"{os.path.dirname(__file__)}/{name}")
    except OSError:
        return ""


def _content(path: str) -> bytes | None:
    try:
        return read(path) if os.path.isfile(path) else None
    except (FileNotFoundError, PermissionError):
        return None
