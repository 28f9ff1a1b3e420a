"""Reads a supervisor's report, and limits the size of its values.

A job's own code can write a report, and one controller serves every job. Values are truncated and
not refused, because a supervisor would send a refused report again.
"""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, TypeAdapter

from paceline.protocol.messages import Exit, Frame, Report, Stack

T = TypeVar("T")
LAST_TIME = 1e11  # later than any clock, and still a date
_MAX_NUMBER, _MAX_PORT = 2**31 - 1, 65535
_NAME, _TAIL = 256, 4096  # characters
_TEXT_LIMITS = {"signal": 32, "state": 32, "file": 512, "waiting_for": 1024}  # or else _NAME
_TEXT_LIMITS |= dict.fromkeys(("obstacle", "fixed", "fallback", "rerun"), 1024)
# These limits are a little above the supervisor's own limits.
_MAX_RANKS, _EXITS_WITH_TAIL = 1100, 16
_FRAMES_IN_ALL, _MAX_FRAMES, _MAX_THREADS = 5000, 64, 8


def truncated(text: str, limit: int) -> str:
    """Returns at most `limit` characters, without the lone surrogates that JSON allows."""
    text = text[:limit]
    return text if text.isascii() else text.encode(errors="replace").decode()


def _bounded(message: T, **changes: Any) -> T:
    """Returns a copy of a dataclass with the changes, and with its numbers and texts limited."""
    fields = dict(vars(message))
    for name, value in fields.items():
        if not value:
            continue
        if isinstance(value, str):
            fields[name] = truncated(value, _TEXT_LIMITS.get(name, _NAME))
        elif isinstance(value, float):  # a time
            fields[name] = value if 0 <= value < LAST_TIME else 0.0
        elif name in ("port", "own_port"):
            fields[name] = value if 0 <= value <= _MAX_PORT else 0
        elif isinstance(value, int):
            fields[name] = max(min(value, _MAX_NUMBER), -_MAX_NUMBER)
    return type(message)(**fields | changes)


def _end_of(text: str, limit: int) -> str:
    return truncated(text[-limit:], limit)


def _exit(exit_: Exit, room: int = _TAIL) -> Exit:
    return _bounded(
        exit_, tail=_end_of(exit_.tail, room), printed=_end_of(exit_.printed, room // 4)
    )


def _exits(exits: tuple[Exit, ...]) -> tuple[Exit, ...]:
    if len(exits) > _MAX_RANKS:
        # The commands of a launcher may succeed any number of times before one fails.
        exits = tuple(sorted(exits, key=lambda each: not each.code)[:_MAX_RANKS])
    return tuple(
        _exit(each, _TAIL if at < _EXITS_WITH_TAIL else _NAME) for at, each in enumerate(exits)
    )


def _frames(frames: tuple[Frame, ...], room: int) -> tuple[Frame, ...]:
    return tuple(map(_bounded, frames[-min(room, _MAX_FRAMES) :]))


def _stacks(stacks: tuple[Stack, ...]) -> tuple[Stack, ...]:
    stacks = stacks[:_MAX_RANKS]
    room = _FRAMES_IN_ALL // max(len(stacks), 1)
    threads = min(room // _MAX_THREADS, _MAX_THREADS)
    return tuple(
        _bounded(
            each,
            frames=_frames(each.frames, room),
            threads=tuple(_frames(thread, _MAX_THREADS) for thread in each.threads[:threads]),
        )
        for each in stacks
    )


def _report(report: Report) -> Report:
    hook = report.errand
    return _bounded(
        report,
        exits=report.exits and _exits(report.exits),
        broken=report.broken and _exit(report.broken),
        stacks=report.stacks and _stacks(report.stacks),
        ranks=report.ranks and tuple(map(_bounded, report.ranks[:_MAX_RANKS])),
        errand=hook and _bounded(hook, tail=_end_of(hook.tail, _TAIL)),
    )


REPORT: TypeAdapter[Report] = TypeAdapter(Annotated[Report, AfterValidator(_report)])
