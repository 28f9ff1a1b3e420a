"""Takes a snapshot of Python files, in the format of `inside/startup/pinned_snapshot.py`.

A directory may be a home or hold a data set, so the search has limits. It looks first where
imports come from, and marks what it has not looked at.
"""

import contextlib
import hashlib
import heapq
import itertools
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..inside.startup import pinned_snapshot as stored
from ..inside.startup.pinned_snapshot import DIRECTORY, LINK, PARTIAL, UNKNOWN
from ..paths import PACKAGE_DIR

OURS = os.path.realpath(PACKAGE_DIR)
_MAX_FILE_BYTES = 16 << 20
_MAX_ENTRIES = 20_000  # of one directory
_MAX_ENTRIES_WITHOUT_CODE = 300
_MARKS_OF_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_SKIPPED = {"site-packages", "dist-packages", "node_modules"}
# A file that changes twice within one tick of its clock keeps its dates.
_SETTLED_SECONDS = 2.0
_MAX_REMEMBERED = 50_000
# What can be imported as it is; what lies beside code; the rest.
_IMPORTABLE, _NEAR_CODE, _OTHER = range(3)


@dataclass(frozen=True)
class SearchPaths:
    files: tuple[str, ...]
    roots: tuple[str, ...]  # directories that are on a search path
    directories: tuple[str, ...]  # others that may hold code


@dataclass
class _Budget:
    entries: int
    files: int
    size: int
    deadline: float

    @property
    def is_spent(self) -> bool:
        return min(self.entries, self.files, self.size) <= 0 or time.monotonic() > self.deadline


@dataclass
class _Directory:
    entries: dict[str, str] = field(default_factory=lambda: {PARTIAL: UNKNOWN})
    directories: dict[str, "_Directory"] = field(default_factory=dict)
    is_listed: bool = False


class ObjectStore:
    """A directory of files that are named by their content."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._known: dict[tuple[int, ...], str] = {}

    def add(self, data: bytes) -> str:
        name = stored.name_of(data)
        if not self._has(name):
            stored.write(f"{self.directory}/{name}", data)
        return name

    def add_file(self, path: str) -> str:
        """Returns UNKNOWN for an unreadable file. Raises OSError if the file cannot be stored."""
        try:
            status = os.stat(path)
            key = status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            if (name := self._known.get(key)) and self._has(name):
                return name
            if status.st_size > _MAX_FILE_BYTES:
                return UNKNOWN
            data = stored.read(path)
        except (FileNotFoundError, PermissionError):
            return UNKNOWN
        name = self.add(data)
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        if time.time() - status.st_ctime > _SETTLED_SECONDS:
            self._known[key] = name
        return name

    def inside(self, entry: str) -> list[str]:
        """Lists the entries of a directory's object that are objects themselves."""
        if not entry.startswith(DIRECTORY):
            return []
        tree = stored.decode(stored.read_object(self.directory, entry[1:]))
        return [e for e in tree.values() if e.startswith(DIRECTORY) or stored.is_file(e)]

    def _has(self, name: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return str(os.path.getsize(f"{self.directory}/{name}")) == name.rpartition("-")[2]
        return False


@dataclass(frozen=True)
class SnapshotRef:
    root: str
    time: float


def take(
    paths: SearchPaths,
    objects: ObjectStore,
    *,
    max_bytes: int = 256 << 20,
    wanted: Callable[[str], bool] = lambda _: True,
) -> SnapshotRef:
    """Stores the Python files that are found below `paths`. Raises OSError."""
    began = time.time()
    return SnapshotRef(_Search(objects, max_bytes, wanted).run(paths), began)


def attach(
    directory: str,
    taken: SnapshotRef,
    objects: ObjectStore,
    *,
    exempt: str = "",
    volumes: Iterable[str] = (),
) -> None:
    """Creates the directory in which one job's processes find the snapshot and their journal."""
    header = {
        "version": stored.VERSION,
        "objects": objects.directory,
        "root": taken.root,
        "time": repr(taken.time),
        "exempt": os.pathsep.join([f"{OURS}/", exempt]),
        "volumes": os.pathsep.join(volumes),
    }
    stored.write(f"{directory}/{stored.HEADER}", stored.encode(header))


def generation(token: str) -> str:
    """Names the directory of `attach`, from the token of the job's latest `restart`."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()[:16]


def make_current(code: str, name: str) -> None:
    stored.replace_symlink(f"{code}/{stored.CURRENT}", name)


class _Search:
    def __init__(self, objects: ObjectStore, max_bytes: int, wanted: Callable[[str], bool]) -> None:
        self._objects, self._wanted = objects, wanted
        self._top = _Directory()
        self._queue: list[tuple[int, int, int, str]] = []
        self._order = itertools.count()
        self._budget = _Budget(200_000, 30_000, max_bytes, time.monotonic() + 20)

    def run(self, paths: SearchPaths) -> str:
        for path in paths.files:
            self._add_file(self._resolve(path))
        for kind, directories in ((_IMPORTABLE, paths.roots), (_NEAR_CODE, paths.directories)):
            for directory in directories:
                self._push(kind, 0, self._resolve(directory))
        self._drain_queue(_IMPORTABLE)
        size = min(self._budget.size, 32 << 20)
        self._budget = _Budget(20_000, 2_000, size, time.monotonic() + 2)
        self._drain_queue(_OTHER)
        entry = self._store(self._top)
        return entry[1:] if entry.startswith(DIRECTORY) else self._store_tree(self._top.entries)

    def _drain_queue(self, last_kind: int) -> None:
        while self._queue and self._queue[0][0] <= last_kind and not self._budget.is_spent:
            kind, depth, _, path = heapq.heappop(self._queue)
            if not self._directory(path).is_listed:
                self._list(path, kind, depth)

    def _push(self, kind: int, depth: int, path: str) -> None:
        if self._is_users(f"{path}/"):
            heapq.heappush(self._queue, (kind, depth, next(self._order), path))

    def _is_users(self, path: str) -> bool:
        is_system = path.startswith((f"{OURS}/", "/proc/", "/sys/", "/dev/"))
        return not (is_system or stored.is_library(path)) and self._wanted(path)

    def _directory(self, path: str) -> _Directory:
        directory = self._top
        for name in filter(None, path.split("/")):
            directory = directory.directories.setdefault(name, _Directory())
        return directory

    def _resolve(self, path: str, links: int = 0) -> str:
        """Returns the real path. Records each link on the way, since links may change later."""
        real = ""
        for name in filter(None, path.split("/")):
            step = os.path.normpath(f"{real}/{name}").rstrip("/")
            if links < 40 and os.path.islink(step):
                target = os.readlink(step)
                if self._is_users(step):
                    self._directory(real).entries[name] = LINK + target
                step = self._resolve(os.path.join(f"{real}/", target), links := links + 8)
            real = step
        return real

    def _add_file(self, path: str) -> None:
        parent, name = os.path.split(path)
        if not self._is_users(path) or not os.path.isfile(path):
            return
        if name not in (entries := self._directory(parent).entries):
            entry = UNKNOWN if self._budget.is_spent else self._objects.add_file(path)
            entries[name] = entry
            self._budget.files -= 1
            self._budget.size -= int(entry.rpartition("-")[2]) if entry != UNKNOWN else 0

    def _list(self, path: str, kind: int, depth: int) -> None:
        directory = self._directory(path)
        directory.is_listed = True
        try:
            entries, is_whole = self._entries(path, is_root=kind == _IMPORTABLE)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return
        if depth and not _MARKS_OF_ENVIRONMENT.isdisjoint(each.name for each in entries):
            return
        has_code = any(each.name.endswith(".py") for each in entries)
        for each in sorted(entries, key=lambda each: each.name):
            inner = f"{path}/{each.name}"
            if each.name == "__pycache__" or not (each.name.endswith(".py") or _is_dir(each)):
                continue
            if each.name in _SKIPPED or (_is_dir(each) and stored.is_hidden(each.name)):
                directory.entries.setdefault(each.name, UNKNOWN)
            elif not _is_dir(each):
                self._add_file(self._resolve(inner) if each.is_symlink() else inner)
            else:
                is_package = kind == _IMPORTABLE and os.path.exists(f"{inner}/__init__.py")
                rank = _IMPORTABLE if is_package else _NEAR_CODE if has_code else _OTHER
                real = self._resolve(inner) if each.is_symlink() else inner
                self._directory(real)
                self._push(rank, depth + 1, real)
        if is_whole:
            del directory.entries[PARTIAL]

    def _entries(self, path: str, *, is_root: bool) -> tuple[list[os.DirEntry[str]], bool]:
        found: list[os.DirEntry[str]] = []
        limit = _MAX_ENTRIES if is_root else _MAX_ENTRIES_WITHOUT_CODE
        with os.scandir(path or "/") as entries:
            for each in entries:
                self._budget.entries -= 1
                limit = _MAX_ENTRIES if each.name.endswith(".py") else limit
                if len(found) >= limit:
                    return found if limit == _MAX_ENTRIES else [], False
                found.append(each)
        return found, True

    def _store(self, directory: _Directory) -> str:
        """Stores a tree without the directories that hold no code, so results change no object."""
        inner = {name: self._store(each) for name, each in directory.directories.items()}
        default = UNKNOWN if PARTIAL in directory.entries else stored.ABSENT
        entries = {name: entry for name, entry in inner.items() if entry != default}
        entries |= directory.entries
        return DIRECTORY + self._store_tree(entries) if entries.keys() - {PARTIAL} else default

    def _store_tree(self, entries: dict[str, str]) -> str:
        return self._objects.add(stored.encode(entries))


def _is_dir(entry: os.DirEntry[str]) -> bool:
    with contextlib.suppress(OSError):
        return entry.is_dir()
    return False


def merged(paths: Iterable[SearchPaths]) -> SearchPaths:
    parts = zip(*((each.files, each.roots, each.directories) for each in paths), strict=True)
    files, roots, directories = (tuple(dict.fromkeys(itertools.chain(*part))) for part in parts)
    return SearchPaths(files, roots, directories)
