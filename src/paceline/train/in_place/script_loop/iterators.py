"""Reads and sets the positions of the iterators that running `for` loops hold.

Python has no interface for either, so this module uses CPython's memory. It first tests its method
on objects with known contents, and `is_supported` is false if that test fails.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import gc
import itertools
import math
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

PROGRESS_BARS = ("tqdm", "rich")
_WORD, _HEADER = ctypes.sizeof(ctypes.c_void_p), object.__basicsize__
_RANGE: Any = type(iter(range(0)))
_RANGE_WORDS = (_RANGE.__basicsize__ - _HEADER) // _WORD  # an index comes first before Python 3.12
_FIELDS = {_RANGE: _RANGE_WORDS, enumerate: 1, itertools.count: 1, itertools.islice: 5}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_slots: dict[tuple[int, int], tuple[CodeType, list[int]]] = {}


class Position(NamedTuple):
    kind: str
    value: int  # the next number
    stride: int = 1
    left: float = math.inf


def of_frame(frame: FrameType) -> list[Any]:
    """Returns the iterators of the loops that the frame is in, outermost first."""
    return [ctypes.cast(each, ctypes.py_object).value for each in _addresses(frame)]


def parts(iterator: Any) -> Iterator[Any]:
    """Yields the iterators that count, and the innermost iterators, of a nest of iterators."""
    kind = type(iterator)
    if kind is enumerate or kind is itertools.islice:
        yield iterator
        inner = _iterators_in(iterator)
    elif kind is zip or kind is map:
        inner = list(gc.get_referents(iterator)[0])
        # What comes before the last source of data is taken before the batch is fetched.
        taken = max((at for at, each in enumerate(inner) if not _is_numbers(each)), default=0)
        if taken:
            is_reachable = kind is zip and taken == 1 and _is_numbers(inner[0])
            yield iterator if is_reachable else iter(inner)
    elif kind is itertools.chain:
        inner = _iterators_in(iterator)[1:]
    elif kind is GeneratorType and _is_progress_bar(iterator):
        inner = of_frame(iterator.gi_frame)
    else:
        inner = []
        yield iterator
    for each in inner:
        yield from parts(each)


def is_counter(iterator: Any) -> bool:
    if (kind := type(iterator)) is itertools.islice:
        _, upcoming, _, stride, count = _fields(iterator)
        return bool(upcoming == count and stride == 1)
    if kind is itertools.count:
        return bool(_fields(iterator)[0] != sys.maxsize)  # that marks a stride other than 1
    return kind in _FIELDS or kind is zip


def position(counter: Any) -> Position:
    if (kind := type(counter)) is zip:  # it took this number before it asked for the batch
        inner = position(gc.get_referents(counter)[0][0])
        return Position("zip", inner.value - inner.stride, inner.stride)
    fields = _fields(counter)
    if kind is _RANGE:
        index, start, stride, length = [0, *fields][-4:]
        return Position("range", start + index * stride, stride, length - index)
    if kind is itertools.islice:
        left = fields[2] - fields[4] - 1 if fields[2] >= 0 else math.inf
        return Position("islice", fields[4], 1, left)
    return Position(kind.__name__, fields[0])


def can_move(counter: Any) -> bool:
    """Returns False for a `zip` that is filling a new tuple, which nothing refers to yet."""
    return type(counter) is not zip or gc.get_referents(counter)[1][0] == position(counter).value


def move(counter: Any, to: Position) -> None:
    if (kind := type(counter)) is zip:
        items = gc.get_referents(counter)[1]
        earlier = items[0]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(to.value))
        ctypes.c_void_p.from_address(id(items) + tuple.__basicsize__).value = id(to.value)
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(earlier))
    elif kind is _RANGE:
        _fields(counter)[:] = [0, to.value, to.stride, int(to.left)][-_RANGE_WORDS:]
    elif kind is itertools.islice:
        stop = -1 if to.left == math.inf else to.value + int(to.left) + 1
        _fields(counter)[1:] = [to.value, stop, 1, to.value]
    else:
        _fields(counter)[0] = to.value


@functools.cache
def is_supported() -> bool:
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_long) != _WORD:
        return False
    numbers = iter(range(3, 40, 5))
    known = [numbers, enumerate("a", 7), itertools.count(9), itertools.islice("abc", 2)]
    expected = [("range", 8, 5, 7), ("enumerate", 7, 1, math.inf), ("count", 9, 1, math.inf)]
    with contextlib.suppress(LookupError, ValueError):
        for _ in numbers:
            is_found = _addresses(sys._getframe()) == [id(numbers)]
            return is_found and list(map(position, known)) == [*expected, ("islice", 0, 1, 1)]
    return False


def _fields(counter: Any) -> Any:
    return (ctypes.c_ssize_t * _FIELDS[type(counter)]).from_address(id(counter) + _HEADER)


def _iterators_in(iterator: Any) -> list[Any]:
    return [each for each in gc.get_referents(iterator) if hasattr(type(each), "__next__")]


def _is_numbers(iterator: Any) -> bool:
    return type(iterator) in (_RANGE, itertools.count) and is_counter(iterator)


def _is_progress_bar(generator: Any) -> bool:
    name = generator.gi_frame.f_globals.get("__name__", "") if generator.gi_frame else ""
    return name.partition(".")[0] in PROGRESS_BARS


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value & ~3  # Python 3.14 has flags in those bits


def _data_of(frame: FrameType) -> int:
    return _word(id(frame) + _HEADER + _WORD) if sys.version_info >= (3, 11) else id(frame)


@functools.cache
def _variables_offset() -> int:
    """Returns where a frame's variables begin. The stack of values follows the variables."""
    first = object()
    data = _data_of(sys._getframe())
    for offset in range(0, 64 * _WORD, _WORD):
        if _word(data + offset) == id(first):
            return offset
    raise LookupError("the frame has an unknown layout")


def _addresses(frame: FrameType) -> list[int]:
    code = frame.f_code
    if (key := (id(code), frame.f_lasti)) not in _slots:
        own = [*code.co_varnames, *code.co_cellvars]
        count = len(set(own) if sys.version_info >= (3, 11) else own) + len(code.co_freevars)
        slots = _iterator_slots(code, frame.f_lasti)
        _slots[key] = code, [_variables_offset() + (count + each) * _WORD for each in slots]
    data = _data_of(frame)
    return [_word(data + each) for each in _slots[key][1]]


def _iterator_slots(code: CodeType, offset: int) -> tuple[int, ...]:
    """Follows the bytecode, and returns where the stack holds iterators at the given offset."""
    listing = dis.Bytecode(code)
    steps = list(listing)
    index = {each.offset: at for at, each in enumerate(steps)}
    wanted = max((at for each, at in index.items() if each <= offset), default=-1)
    first = next((at + 1 for at, e in enumerate(steps) if e.opname in ("RESUME", "GEN_START")), 0)
    pending: list[tuple[int, int, tuple[int, ...]]] = [(first, 0, ())]
    seen, jumps = set(), {*dis.hasjrel, *dis.hasjabs}
    while pending:
        at, depth, slots = pending.pop()
        if at in seen or at == len(steps):
            continue
        seen.add(at)
        step, slots = steps[at], tuple(each for each in slots if each < depth)
        if step.opname in ("FOR_ITER", "GET_YIELD_FROM_ITER") and depth - 1 not in slots:
            slots += (depth - 1,)
        if at == wanted:
            return slots
        for entry in getattr(listing, "exception_entries", ()):
            if entry.start <= step.offset < entry.end:
                kept = tuple(each for each in slots if each < entry.depth)
                pending.append((index[entry.target], entry.depth + 1 + entry.lasti, kept))
        if step.opcode in jumps:
            effect = dis.stack_effect(step.opcode, step.arg, jump=True)
            pending.append((index[step.argval], depth + effect, slots))
        if step.opname not in _ENDS + _ALWAYS_JUMP:
            effect = dis.stack_effect(step.opcode, step.arg, jump=False)
            pending.append((at + 1, depth + effect, slots))
    return ()
