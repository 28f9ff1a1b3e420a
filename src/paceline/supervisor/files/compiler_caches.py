"""Finds the compiler caches in a pod's own file system, and packs and unpacks them."""

import contextlib
import fnmatch
import glob
import hashlib
import os
import pwd
import re
import shutil
import stat
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import IO

from paceline.protocol.messages import Setup

MAX_DIRECTORY_BYTES = 1 << 30
# A copied lock would never be released. A precompiled header is larger than all the rest.
_LEFT_OUT = re.compile(r"(.*[._])?locks?|precompiled_headers|__pycache__")
Listing = dict[str, tuple[int, int]]  # each file's size and time of change, by its relative path


def machine() -> str:
    """Names the kind of CPU. TorchInductor compiles with `-march=native`, which its keys omit."""
    lines: list[str] = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        lines = re.findall(r"^(?:flags|[Ff]eatures|isa|cpu)\s*:.*", file.read(), re.MULTILINE)
    return hashlib.sha256(repr((os.uname().machine, sorted({*lines}))).encode()).hexdigest()


class CacheDirectories:
    """The default places of the caches. A place that the user has chosen may hold anything."""

    def __init__(self, setup: Setup, volumes: Sequence[str]) -> None:
        """`volumes` are the mount points that others can see, each with a final /."""
        self._patterns = _patterns(setup["main"]["env"], setup["scratch"])
        self._volumes = (*volumes, "/dev/")

    def existing(self) -> list[str]:
        return [path for each in self._patterns for path in glob.glob(each) if self.includes(path)]

    def includes(self, path: str) -> bool:
        real = f"{os.path.realpath(path)}/"
        is_shared = any(real.startswith(each) or each.startswith(real) for each in self._volumes)
        return not is_shared and any(
            fnmatch.fnmatchcase(path, each) and path.count("/") == each.count("/")
            for each in self._patterns
        )


def _patterns(env: Mapping[str, str], scratch: str) -> list[str]:
    home = env.get("HOME", "/")
    with contextlib.suppress(KeyError):
        home = env.get("HOME") or pwd.getpwuid(os.getuid()).pw_dir
    temporary = env.get("TMPDIR") or env.get("TEMP") or env.get("TMP") or "/tmp"
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": (temporary, "torchinductor_*"),
        "TRITON_CACHE_DIR": (env.get("TRITON_HOME") or home, ".triton/cache"),
        "TORCH_EXTENSIONS_DIR": (env.get("XDG_CACHE_HOME") or f"{home}/.cache", "torch_extensions"),
        "CUDA_CACHE_PATH": (home, ".nv/ComputeCache"),
        "JAX_COMPILATION_CACHE_DIR": (scratch, "jax-cache"),  # see `frameworks/jax.py`
    }
    return [
        os.path.normpath(os.path.join(glob.escape(parent), name))
        for variable, (parent, name) in defaults.items()
        if variable not in env and os.path.isabs(parent)
    ]


def list_files(directory: str, since_ns: int) -> Listing:
    """Lists the files that were written since the pod started. Each pod has the image's files."""
    found = {}
    for parent, directories, names in os.walk(directory):
        directories[:] = [name for name in directories if not _LEFT_OUT.fullmatch(name)]
        for name in names:
            with contextlib.suppress(OSError):
                status = os.lstat(path := os.path.join(parent, name))
                is_new = stat.S_ISREG(status.st_mode) and status.st_ctime_ns >= since_ns
                if is_new and not _LEFT_OUT.fullmatch(name):
                    found[path[len(directory) + 1 :]] = status.st_size, status.st_ctime_ns
    return found


def pack(directory: str, listing: Listing, archive: IO[bytes], limit: int) -> bool:
    """Writes the listed files to an archive. Returns False if the archive exceeds `limit`."""
    with zipfile.ZipFile(archive, "w") as packed:
        for name in listing:
            with open(os.path.join(directory, name), "rb") as file:
                status, entry = os.fstat(file.fileno()), zipfile.ZipInfo(name)
                entry.compress_type, entry.external_attr = (
                    zipfile.ZIP_DEFLATED,
                    status.st_mode << 16,
                )
                # Ninja rebuilds an extension unless each date is right to the nanosecond.
                entry.comment = b"%d" % status.st_mtime_ns
                with packed.open(entry, "w") as target:
                    shutil.copyfileobj(file, target)
            if archive.tell() > limit:
                return False
    return archive.tell() <= limit


def unpack(archive: IO[bytes], directory: str) -> None:
    """Adds an archive's files, each whole or not at all. Raises OSError or ValueError."""
    try:
        with zipfile.ZipFile(archive) as packed:
            if sum(entry.file_size for entry in packed.infolist()) > MAX_DIRECTORY_BYTES:
                raise ValueError("the archive is too large")
            for entry in packed.infolist():
                _unpack_file(packed, entry, os.path.realpath(directory))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError("the archive is damaged") from error


def _unpack_file(packed: zipfile.ZipFile, entry: zipfile.ZipInfo, directory: str) -> None:
    path = os.path.realpath(os.path.join(directory, entry.filename))
    if not path.startswith(f"{directory}/"):
        raise ValueError("the archive names a file outside its directory")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.paceline"
    try:
        with packed.open(entry) as source, open(draft, "wb") as file:
            shutil.copyfileobj(source, file)
        os.chmod(draft, entry.external_attr >> 16 & 0o777)
        os.utime(draft, ns=(int(entry.comment), int(entry.comment)))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
