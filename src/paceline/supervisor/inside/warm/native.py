"""Guesses which variables compiled code reads, since those reads cannot be watched."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection

from . import libraries

# The interpreter, the dynamic linker and the C library read these when a process starts.
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "TZ", "HOME")
# The frameworks' compiled code puts such names together, so they stand in no file as a whole.
_BUILT_NAMES = ("OMP_", "KMP_", "MKL_", "OPENBLAS_", "FLAGS_", "GLOG_", "ONEDNN_", "DNNL_")
_CHUNK_BYTES = 1 << 22
_found: dict[tuple[str, str], bool] = {}


def mapped() -> set[str]:
    """Lists the shared libraries of this process, other than Python's own."""
    if sys.platform != "linux":
        return set()
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps if b" r-xp " in line and b"/" in line]
    files = {os.fsdecode(line[line.index(b"/") : -1]) for line in lines}
    return {file for file in files if not libraries.is_standard(file)}


def is_read_at_start(name: str) -> bool:
    return name.startswith(_READ_AT_START)


def may_read(files: Collection[str], name: str, *, is_framework: bool = True) -> bool:
    if files and (sys.platform != "linux" or (is_framework and name.startswith(_BUILT_NAMES))):
        return True
    for file in files:
        if (file, name) not in _found:
            _found[file, name] = _contains(file, os.fsencode(name) + b"\0")
        if _found[file, name]:
            return True
    return False


def _contains(file: str, needle: bytes) -> bool:
    try:
        with open(file, "rb") as content:
            overlap = b""
            while chunk := content.read(_CHUNK_BYTES):
                if needle in overlap + chunk:
                    return True
                overlap = chunk[-len(needle) :]
    except OSError:
        return True
    return False
