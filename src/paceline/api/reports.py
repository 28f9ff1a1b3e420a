"""Reads a supervisor's report, and limits the size of its values.

A job's own code can write a report, and one controller serves every job. Values are truncated and
not refused, because a supervisor would send a refused report again.
"""

from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter

from paceline.protocol.messages import Exit, Frame, Report, Stack

LAST_TIME = 1e11  # later than any clock, and still a date
_MAX_NUMBER, _MAX_PORT = 2**31 - 1, 65535
_NAME, _SENTENCE, _TAIL = 256, 1024, 4096  # characters
# These limits are a little above the supervisor's own limits.
_MAX_RANKS, _EXITS_WITH_TAIL = 1100, 16
_FRAMES_IN_ALL, _MAX_FRAMES, _MAX_THREADS = 5000, 64, 8


def truncated(text: str, limit: int) -> str:
    """Returns at most `limit` characters, without the lone surrogates that JSON allows."""
    text = text[:limit]
    return text if text.isascii() else text.encode(errors="replace").decode()


def _number(value: int) -> int:
    return max(min(value, _MAX_NUMBER), -_MAX_NUMBER)


def _time(value: float) -> float:
    return value if 0 <= value < LAST_TIME else 0.0


def _port(value: int) -> int:
    return value if 0 <= value <= _MAX_PORT else 0


def _exit(exit_: Exit, room: int = _TAIL) -> Exit:
    return replace(
        exit_,
        rank=exit_.rank and _number(exit_.rank),
        code=_number(exit_.code),
        time=_time(exit_.time),
        erred=_time(exit_.erred),
        signal=truncated(exit_.signal, 32),
        what=truncated(exit_.what, _NAME),
        tail=truncated(exit_.tail[-room:], room),
        printed=truncated(exit_.printed[-room // 4 :], room),
    )


def _exits(exits: tuple[Exit, ...]) -> tuple[Exit, ...]:
    if len(exits) > _MAX_RANKS:
        # The commands of a launcher may succeed any number of times before one fails.
        exits = tuple(sorted(exits, key=lambda each: not each.code)[:_MAX_RANKS])
    return tuple(
        _exit(each, _TAIL if at < _EXITS_WITH_TAIL else _NAME) for at, each in enumerate(exits)
    )


def _frames(frames: tuple[Frame, ...], room: int) -> tuple[Frame, ...]:
    return tuple(
        Frame(
            truncated(each.file, 2 * _NAME),
            _number(each.line),
            truncated(each.function, _NAME),
            truncated(each.code, _NAME),
        )
        for each in frames[-min(room, _MAX_FRAMES) :]
    )


def _stacks(stacks: tuple[Stack, ...]) -> tuple[Stack, ...]:
    stacks = stacks[:_MAX_RANKS]
    room = _FRAMES_IN_ALL // max(len(stacks), 1)
    threads = min(room // _MAX_THREADS, _MAX_THREADS)
    return tuple(
        replace(
            each,
            rank=_number(each.rank),
            pid=_number(each.pid),
            state=truncated(each.state, 32),
            note=truncated(each.note, _NAME),
            frames=_frames(each.frames, room),
            threads=tuple(_frames(thread, _MAX_THREADS) for thread in each.threads[:threads]),
        )
        for each in stacks
    )


def _bounded(report: Report) -> Report:
    errand = report.errand and replace(
        report.errand,
        id=truncated(report.errand.id, _NAME),
        code=_number(report.errand.code),
        tail=truncated(report.errand.tail[-_TAIL:], _TAIL),
    )
    return replace(
        report,
        waiting_for=truncated(report.waiting_for, _SENTENCE),
        address=truncated(report.address, _NAME),
        port=_port(report.port),
        own_port=_port(report.own_port),
        round=_number(report.round),
        turn=_number(report.turn),
        max_restarts=report.max_restarts and _number(report.max_restarts),
        key=truncated(report.key, _NAME),
        still_since=_time(report.still_since),
        stacks_for=truncated(report.stacks_for, _NAME),
        exits=report.exits and _exits(report.exits),
        broken=report.broken and _exit(report.broken),
        stacks=report.stacks and _stacks(report.stacks),
        errand=errand,
    )


REPORT: TypeAdapter[Report] = TypeAdapter(Annotated[Report, AfterValidator(_bounded)])
