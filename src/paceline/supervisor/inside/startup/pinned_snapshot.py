"""Reads a snapshot of a job's Python code.

A snapshot is a tree of objects, as in git. An object is a file that is named by its content, so
that jobs share whatever is the same. A directory's object maps each name in it to one of these:

    OBJECT      a file of source code
    /OBJECT     a directory
    @TARGET     a symbolic link
    ?           something that was not looked at

A name that is missing held no Python code, unless the directory has the name `PARTIAL`.
"""

from __future__ import annotations

import os

VERSION = "1"
HEADER, CURRENT = "snapshot", "current"
DIRECTORY, LINK, UNKNOWN, ABSENT = "/", "@", "?", ""
PARTIAL = "."
_MAX_LINKS = 40
# Libraries generate code into these directories, and jobs share it.
_CACHES = ("torchinductor", "torch_extensions", "transformers_modules", "datasets_modules")

TYPE_CHECKING = False  # importing typing would slow the start of every Python process
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping


class Damaged(SystemExit):
    """Ends a process of the job. A script that catches errors must not continue with other code."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"paceline: the job's copy of its code is missing or damaged ({path}). "
            "Run `paceline restart` to use the code that is on disk now"
        )


def encode(table: Mapping[str, str]) -> bytes:
    return os.fsencode("".join(f"{name}\0{table[name]}\0" for name in sorted(table)))


def decode(data: bytes) -> dict[str, str]:
    fields = os.fsdecode(data).split("\0")
    return {fields[at]: fields[at + 1] for at in range(0, len(fields) - 1, 2)}


def read(path: str, offset: int = 0) -> bytes:
    """Reads what is really on disk. Inside a job, `open` may give the snapshot's copy."""
    fd, chunks = os.open(path, os.O_RDONLY | os.O_NONBLOCK), []
    try:
        while chunk := os.pread(fd, 1 << 20, offset):
            chunks.append(chunk)
            offset += len(chunk)
    finally:
        os.close(fd)
    return b"".join(chunks)


def write(path: str, data: bytes, *, replace: bool = True) -> None:
    """Writes a file atomically. Without `replace`, the first writer wins."""
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(6).hex()}.new"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.replace(draft, path) if replace else os.link(draft, path)
    except FileExistsError:
        return
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def replace_symlink(link: str, target: str) -> None:
    draft = f"{link}.new"
    if os.path.lexists(draft):
        os.unlink(draft)
    os.symlink(target, draft)
    os.replace(draft, link)


def name_of(data: bytes) -> str:
    import hashlib  # here, because every Python process of a job loads this file

    return f"{hashlib.sha256(data).hexdigest()[:40]}-{len(data)}"


def read_object(objects: str, name: str) -> bytes:
    """Reads an object, and checks the size in its name, since a power cut may truncate a file."""
    try:
        data = read(f"{objects}/{name}")
    except FileNotFoundError:
        raise Damaged(f"{objects}/{name}") from None
    if str(len(data)) != name.rpartition("-")[2]:
        raise Damaged(f"{objects}/{name}")
    return data


def is_library(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_cache(path: str) -> bool:
    return any(is_hidden(name) or name.endswith("cache") for name in path.split("/"))


def is_hidden(directory: str) -> bool:
    """Says whether a directory of this name is left out of the search for code."""
    return directory.startswith((".", *_CACHES))


class Snapshot:
    def __init__(self, directory: str) -> None:
        path = f"{directory}/{HEADER}"
        header = decode(read(path)) if os.path.exists(path) else {}
        if header.get("version") != VERSION:
            raise Damaged(path)
        self.directory, self.objects, self.root = directory, header["objects"], header["root"]
        self.time = float(header["time"])
        self.exempt = tuple(filter(None, header["exempt"].split(os.pathsep)))
        # On a cluster only these matter. The job's other pods write to them too.
        self.volumes = tuple(filter(None, header["volumes"].split(os.pathsep)))
        self._trees: dict[str, dict[str, str]] = {}

    def tree(self, entry: str) -> dict[str, str]:
        if not entry.startswith(DIRECTORY):
            return {} if entry == ABSENT else {PARTIAL: UNKNOWN}
        if entry not in self._trees:
            self._trees[entry] = decode(read_object(self.objects, entry[1:]))
        return self._trees[entry]

    def find(self, path: str, is_moved: Callable[[str], bool] | None = None) -> tuple[str, str]:
        """Returns the real path and its entry. Links count as they were, unless `is_moved`."""
        whole = path if path.startswith("/") else os.path.join(os.getcwd(), path)
        left, trail, links = whole.split("/")[::-1], [("", DIRECTORY + self.root)], 0
        while left:
            name, (directory, entry) = left.pop(), trail[-1]
            if name in ("", ".", ".."):
                del trail[max(len(trail) - (name == ".."), 1) :]
                continue
            here, tree = f"{directory}/{name}", self.tree(entry)
            entry = tree.get(name, UNKNOWN if PARTIAL in tree else ABSENT)
            if entry.startswith(LINK) and is_moved and is_moved(here):
                entry = UNKNOWN
            if entry in (UNKNOWN, ABSENT) and os.path.islink(here):
                entry = LINK + os.readlink(here)
            if not entry.startswith(LINK):
                trail.append((here, entry))
            elif (links := links + 1) > _MAX_LINKS:
                return here, UNKNOWN
            else:
                left += entry[1:].split("/")[::-1]
                del trail[1 if entry[1:].startswith("/") else len(trail) :]
        return trail[-1]

    def own_copy(self, path: str) -> str:
        """Returns where the job keeps a file that it found later, or that its command changed."""
        return f"{self.directory}/files{path}.copy"

    def files(self, directory: str = "", entry: str = "") -> dict[str, str]:
        """Maps the path of each source file to its object."""
        found = {}
        for name, inner in self.tree(entry or DIRECTORY + self.root).items():
            if inner.startswith(DIRECTORY):
                found.update(self.files(f"{directory}/{name}", inner))
            elif is_file(inner):
                found[f"{directory}/{name}"] = inner
        return found


def is_file(entry: str) -> bool:
    return entry[:1].isalnum()
