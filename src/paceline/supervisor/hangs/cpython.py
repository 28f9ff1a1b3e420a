"""Reads the Python stacks of another process from its memory, as py-spy does.

The process is sent nothing and is not held up, so it may be stopped, deadlocked or hard at work,
and needs no preparation. Linux lets us, with no privilege, because it is our descendant.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_MAX_THREADS, _MAX_DEPTH, _MAX_TEXT, _MAX_TABLE = 256, 2000, 512, 1 << 20
_ATTEMPTS = 5  # a process that runs may change a stack while we read it
_BYTES_AT = 32  # where the content of a bytes object begins
_IN_C = 3  # the lowest `owner` of a frame that only marks a call from C
Location = tuple[str, int, str]  # file, line, function


class UnreadableError(Exception):
    """The stacks cannot be read. The text gives the user the reason."""


class _Layout(NamedTuple):
    """Offsets within CPython's structures, on a 64-bit machine."""

    interpreter: int  # in the runtime: the main one
    threads: int  # in an interpreter
    next: int  # in a thread
    frame: tuple[int, ...]  # from a thread to its current frame
    back: int  # in a frame, as are the next three
    code: int
    instruction: int
    owner: int | None
    file: int  # in a code object, as are the rest
    name: int
    lines: int
    first_line: int
    bytecode: int = 0


_LAYOUTS = {
    9: _Layout(40, 8, 8, (24,), 24, 32, 104, None, 104, 112, 120, 40),
    10: _Layout(40, 8, 8, (24,), 24, 32, 96, None, 104, 112, 120, 40),
    11: _Layout(48, 16, 8, (56, 8), 48, 32, 56, 69, 112, 120, 136, 72, 184),
    12: _Layout(48, 72, 8, (56, 0), 8, 0, 56, 70, 112, 120, 136, 68, 192),
}
# Later versions begin their runtime with a table of offsets. These are indexes into that table.
_PUBLISHED = {
    13: (5, 9, 21, 23, 29, 30, 31, 33, 35, 36, 38, 39, 43),
    14: (5, 9, 24, 26, 32, 33, 34, 36, 40, 41, 43, 44, 48),
}


def read_stacks(pid: int) -> list[list[Location]]:
    """Returns each thread's stack, the main thread's first. The innermost frame comes last."""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for runtime, minor in _runtimes(pid):
                reader = _Reader(memory.fileno(), runtime, minor)
                if reader.interpreter:
                    return reader.stacks()
    except PermissionError:
        raise UnreadableError("the supervisor has no permission to read its memory") from None
    except (OSError, ValueError, OverflowError, struct.error):
        raise UnreadableError("its memory could not be read") from None
    raise UnreadableError("no running CPython was found in it")


def _runtimes(pid: int) -> Iterator[tuple[int, int]]:
    """Yields the address of each `_PyRuntime` in the process, with its minor version."""
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as maps:
        mapped = [line.rstrip("\n").split(None, 5) for line in maps if "python3." in line]
    for span, _, offset, _, _, path in mapped:
        named = re.match(r"(lib)?python3\.(\d+)", os.path.basename(path))
        if named and not int(offset, 16):
            file = f"/proc/{pid}/root{path}" if named[1] else f"/proc/{pid}/exe"
            if symbol := _symbol(file):
                address, moves = symbol
                yield address + moves * int(span.partition("-")[0], 16), int(named[2])


def _symbol(file: str) -> tuple[int, bool] | None:
    """Returns the address of `_PyRuntime` in an ELF file, and whether the address is relative."""
    with open(file, "rb") as elf:
        head = elf.read(64)
        if head[:6] != b"\x7fELF\x02\x01":
            return None
        kind, sections_at, size, count = struct.unpack_from("<H22xQ10xHH", head, 16)
        table = os.pread(elf.fileno(), size * count, sections_at)
        sections = [struct.unpack_from("<4xI16xQQI", table, n * size) for n in range(count)]
        for section_kind, at, length, link in sections:
            if section_kind == 11:  # the dynamic symbols, which stripping leaves
                names = os.pread(elf.fileno(), sections[link][2], sections[link][1])
                name = names.find(b"_PyRuntime\0")
                symbols = struct.iter_unpack("<I4xQ8x", os.pread(elf.fileno(), length, at))
                if address := next((value for key, value in symbols if key == name), 0):
                    return address, kind == 3
    return None


class _Reader:
    def __init__(self, memory: int, runtime: int, minor: int) -> None:
        self._memory, self._minor = memory, minor
        self._at = self._layout(runtime)
        self.interpreter = self._word(runtime + self._at.interpreter)

    def stacks(self) -> list[list[Location]]:
        threads: list[int] = []
        thread = self._word(self.interpreter + self._at.threads)
        while thread and len(threads) < _MAX_THREADS:
            threads.append(thread)
            thread = self._word(thread + self._at.next)
        return [self._stack_with_retries(thread) for thread in reversed(threads)]

    def _layout(self, runtime: int) -> _Layout:
        if self._minor in _LAYOUTS:
            return _LAYOUTS[self._minor]
        table = struct.unpack("<64Q", self._read(runtime, 512))
        if self._minor not in _PUBLISHED or table[2]:
            kind = "a free-threaded " if self._minor in _PUBLISHED else ""
            raise UnreadableError(f"Paceline cannot read {kind}Python 3.{self._minor}")
        head, threads, next_, frame, *rest = (table[at] for at in _PUBLISHED[self._minor])
        return _Layout(head + 8, threads, next_, (frame,), *rest)

    def _stack_with_retries(self, thread: int) -> list[Location]:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(OSError, ValueError, OverflowError, IndexError):
                return self._stack(thread)
        return []

    def _stack(self, thread: int) -> list[Location]:
        at, frame, locations = self._at, thread, []
        for offset in at.frame:
            frame = self._word(frame + offset)
        for _ in range(_MAX_DEPTH):
            if not frame:
                break
            if at.owner is None or self._read(frame + at.owner, 1)[0] < _IN_C:
                locations.append(self._location(frame))
            frame = self._word(frame + at.back)
        return locations[::-1]

    def _location(self, frame: int) -> Location:
        at = self._at
        code = self._word(frame + at.code) & ~3  # the low bits are flags
        if at.bytecode:
            offset = self._word(frame + at.instruction) - code - at.bytecode
        else:
            offset = self._integer(frame + at.instruction) * (2 if self._minor == 10 else 1)
        table = self._word(code + at.lines)
        table_bytes = self._read(table + _BYTES_AT, self._word(table + 16))
        line = self._integer(code + at.first_line) + _line_offset(table_bytes, offset, self._minor)
        return self._text(self._word(code + at.file)), line, self._text(self._word(code + at.name))

    def _text(self, address: int) -> str:
        length, _, state = struct.unpack("<QQB", self._read(address + 16, 17))
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        if width not in (1, 2, 4) or not 0 < length < _MAX_TABLE:
            raise ValueError("not a string")
        start = ((72, 48), (56, 40))[self._minor >= 12][is_ascii]
        data = self._read(address + start, min(length, _MAX_TEXT) * width)
        return data.decode({1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width], "replace")

    def _word(self, address: int) -> int:
        return int.from_bytes(self._read(address, 8), "little")

    def _integer(self, address: int) -> int:
        return int.from_bytes(self._read(address, 4), "little", signed=True)

    def _read(self, address: int, size: int) -> bytes:
        if size > _MAX_TABLE or len(data := os.pread(self._memory, size, address)) != size:
            raise ValueError("not what was expected")
        return data


@lru_cache(maxsize=256)
def _line_offset(table: bytes, offset: int, minor: int) -> int:
    """Counts the lines from a function's first line to the instruction at `offset`."""
    line = end = 0
    if minor <= 10:
        for size, step in struct.iter_unpack("Bb", table):
            end += size
            if minor == 9 and end > offset:
                break
            line += 0 if minor == 10 and step == -128 else step
            if end > offset:
                break
        return line
    for entry in re.findall(rb"[\x80-\xff][\x00-\x7f]*", table):
        form = entry[0] >> 3 & 15
        if form in (13, 14):
            value = 0
            for shift, byte in enumerate(entry[1:]):
                value |= (byte & 63) << 6 * shift
                if byte < 64:
                    break
            line += -(value >> 1) if value & 1 else value >> 1
        elif form in (11, 12):
            line += form - 10
        end += 2 * ((entry[0] & 7) + 1)
        if end > offset:
            break
    return line
