"""Reads a supervisor's report, and cuts it down to what a decision and a status can bear.

A job's own code can write one, and one decision-maker serves every job. Values are cut rather than
refused, because a supervisor whose report is refused would only send the same again.
"""

from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter

from paceline.protocol.messages import Exit, Frame, Report, Stack

LAST_TIME = 1e11  # later than any clock, and still a date
_MAX_NUMBER, _MAX_PORT = 2**31 - 1, 65535
_NAME, _SENTENCE, _TAIL = 256, 1024, 4096  # characters
# These are a little above what a supervisor holds itself to.
_MAX_RANKS, _EXITS_WITH_TAIL = 1100, 16
_FRAMES_IN_ALL, _MAX_FRAMES, _MAX_THREADS = 5000, 64, 8


def whole_text(text: str, limit: int) -> str:
    """No longer than `limit`, and without the halves of characters that JSON can spell."""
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
        signal=whole_text(exit_.signal, 32),
        what=whole_text(exit_.what, _NAME),
        tail=whole_text(exit_.tail[-room:], room),
        printed=whole_text(exit_.printed[-room // 4 :], room),
    )


def _exits(exits: tuple[Exit, ...]) -> tuple[Exit, ...]:
    if len(exits) > _MAX_RANKS:
        # The commands of a launcher may have ended well any number of times before one fails.
        exits = tuple(sorted(exits, key=lambda each: not each.code)[:_MAX_RANKS])
    return tuple(
        _exit(each, _TAIL if at < _EXITS_WITH_TAIL else _NAME) for at, each in enumerate(exits)
    )


def _frames(frames: tuple[Frame, ...], room: int) -> tuple[Frame, ...]:
    return tuple(
        Frame(
            whole_text(each.file, 2 * _NAME),
            _number(each.line),
            whole_text(each.function, _NAME),
            whole_text(each.code, _NAME),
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
            state=whole_text(each.state, 32),
            note=whole_text(each.note, _NAME),
            frames=_frames(each.frames, room),
            threads=tuple(_frames(thread, _MAX_THREADS) for thread in each.threads[:threads]),
        )
        for each in stacks
    )


def _bounded(report: Report) -> Report:
    errand = report.errand and replace(
        report.errand,
        id=whole_text(report.errand.id, _NAME),
        code=_number(report.errand.code),
        tail=whole_text(report.errand.tail[-_TAIL:], _TAIL),
    )
    return replace(
        report,
        waiting_for=whole_text(report.waiting_for, _SENTENCE),
        address=whole_text(report.address, _NAME),
        port=_port(report.port),
        own_port=_port(report.own_port),
        round=_number(report.round),
        turn=_number(report.turn),
        max_restarts=report.max_restarts and _number(report.max_restarts),
        key=whole_text(report.key, _NAME),
        still_since=_time(report.still_since),
        stacks_for=whole_text(report.stacks_for, _NAME),
        exits=report.exits and _exits(report.exits),
        broken=report.broken and _exit(report.broken),
        stacks=report.stacks and _stacks(report.stacks),
        errand=errand,
    )


REPORT: TypeAdapter[Report] = TypeAdapter(Annotated[Report, AfterValidator(_bounded)])
