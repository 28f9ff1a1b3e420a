"""Packs a directory of code for a Secret. The same files always give the same bytes."""

import gzip
import hashlib
import io
import os
import stat
import tarfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.errors import InputError

MAX_BYTES = 768 << 10
# These make the refusal of a directory of data quick.
_MAX_UNPACKED_BYTES = 32 << 20
_MAX_ENTRIES = 10_000
_MODIFIED = 946684800  # the year 2000; tools that make zip files refuse a time before 1980
_VIRTUAL_ENVIRONMENT_FILES = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Archive:
    data: bytes  # a .tar.gz
    digest: str  # of what is in it, since versions of zlib compress differently
    files: tuple[str, ...]


def pack(directory: str) -> Archive:
    """Packs all but hidden files, __pycache__ and virtual environments. It follows links."""
    try:
        return _pack(directory)
    except OSError as error:
        raise InputError(f"--workdir: cannot read {error.filename}: {error.strerror}") from None


def _pack(directory: str) -> Archive:
    entries: dict[str, os.stat_result] = {}
    for name, status in _walk(directory, "", (os.path.realpath(directory),)):
        entries[name] = status
        if len(entries) > _MAX_ENTRIES:
            top, count = Counter(each.split("/")[0] for each in entries).most_common(1)[0]
            where = f", most of them in {top}" if count > _MAX_ENTRIES / 2 else ""
            raise _refusal(directory, f"has over {_MAX_ENTRIES:,} files{where}")
    sizes = {name: each.st_size for name, each in entries.items() if stat.S_ISREG(each.st_mode)}
    if not sizes:
        raise InputError(f"--workdir {directory}: there is no file in it, other than hidden files")
    if sum(sizes.values()) > _MAX_UNPACKED_BYTES:
        raise _too_large(directory, f"{_MAX_UNPACKED_BYTES >> 20} MiB before compression", sizes)
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as tar:
        for name, status in entries.items():
            _add(tar, os.path.join(directory, name), name, status.st_mode)
    packed, whole = io.BytesIO(), plain.getbuffer()
    with gzip.GzipFile(fileobj=packed, mode="wb", mtime=0) as compressor:
        for at in range(0, len(whole), MAX_BYTES):
            if packed.tell() <= MAX_BYTES:
                compressor.write(whole[at : at + MAX_BYTES])
    if packed.tell() > MAX_BYTES:
        raise _too_large(directory, f"{MAX_BYTES >> 10} KiB compressed", sizes)
    return Archive(packed.getvalue(), hashlib.sha256(whole).hexdigest(), tuple(sizes))


def _walk(
    directory: str, prefix: str, above: tuple[str, ...]
) -> Iterator[tuple[str, os.stat_result]]:
    for name in sorted(os.listdir(directory)):
        path = os.path.join(directory, name)
        if name.startswith(".") or name == "__pycache__":
            continue
        if os.path.isfile(path):
            yield prefix + name, os.stat(path)
        elif os.path.isdir(path):
            real = os.path.realpath(path)
            marks = (os.path.join(path, mark) for mark in _VIRTUAL_ENVIRONMENT_FILES)
            if real not in above and not any(map(os.path.exists, marks)):
                yield prefix + name, os.stat(path)
                yield from _walk(path, f"{prefix}{name}/", (*above, real))


def _add(tar: tarfile.TarFile, path: str, name: str, mode: int) -> None:
    member = tarfile.TarInfo(name)
    member.mtime, member.mode = _MODIFIED, 0o755 if mode & stat.S_IXUSR else 0o644
    if stat.S_ISDIR(mode):
        member.type = tarfile.DIRTYPE
        return tar.addfile(member)
    with open(path, "rb") as file:
        content = file.read(_MAX_UNPACKED_BYTES)
    member.size = len(content)
    return tar.addfile(member, io.BytesIO(content))


def _too_large(directory: str, limit: str, sizes: dict[str, int]) -> InputError:
    largest = (f"{name} ({_amount(size)})" for name, size in Counter(sizes).most_common(3))
    return _refusal(directory, f"is over the limit of {limit}; the largest: {', '.join(largest)}")


def _refusal(directory: str, problem: str) -> InputError:
    return InputError(
        f"--workdir {directory} {problem}; "
        "it is meant for code, so put data in the image or a volume"
    )


def _amount(size: int) -> str:
    return f"{size / (1 << 20):.1f} MiB" if size >= 1 << 20 else f"{-(-size >> 10)} KiB"
