"""Extracts the error from the end of a process's output, short enough for a report."""

import re
import time
from collections.abc import Sequence
from typing import Protocol

_KEPT, _KEPT_AFTER_ERROR, _MAX_LINE, _MAX_PRINTED = 3072, 512, 1000, 400
# A crash report lists every thread and module, and C++ every frame, all after the error itself.
_NOISE = re.compile(
    r"^Extension modules: .*\n?|^(?:\[rank\d+\]: ?)?(?:frame #\d+: .*| +[~^]+)$\n?"
    r"|^(?:Thread 0x|Current thread's C stack).*\n(?:  .*\n)*\n?",
    re.M,
)
_DEEP_CRASH = re.compile(r"(^(?:Current thread|Stack \().*\n(?:  .*\n){12})(?:  .*\n)+", re.M)
_TRACEBACK = re.compile(r"^(\[rank\d+\]: |)Traceback \(most.*\n(?:\1 .*\n)*.*\n?", re.M)
_IN_LIBRARY = r'(?:\[rank\d+\]: )?  File "[^"\n]*-packages/.*\n(?:(?:\[rank\d+\]: )?    .*\n)*'
_LIBRARY_CALLS = re.compile(rf"^(?:{_IN_LIBRARY}){{2,}}({_IN_LIBRARY})", re.M)
# A process that prints for longer than this after a traceback has handled the exception.
_OUTPUT_SECONDS, _ERRORS_SECONDS = 1.0, 10.0
_EXIT_SECONDS = 60.0  # output from longer before an exit does not explain the exit


class OutputTail(Protocol):
    """The end of one stream of a process, with the times of its last output and traceback."""

    tail: bytes
    output_at: float
    error_at: float

    def drain(self) -> None: ...


def error_tail(captures: Sequence[OutputTail]) -> str:
    """Returns the end of the error output. As a rule, that is the last of `captures`."""
    captures = _errors_last(captures)
    text = _DEEP_CRASH.sub(r"\1", _NOISE.sub("", _shown(captures[-1].tail)))
    if len(text) > _KEPT:  # or a trainer's many layers would push the user's own frames out
        text = _LIBRARY_CALLS.sub(r"  ...\n\1", text)
    ends = [m.end() for m in _TRACEBACK.finditer(text)] if unhandled_error_time(captures) else []
    if ends and len(text) - ends[-1] > _KEPT // 2:
        error, rest = text[: ends[-1] + _KEPT_AFTER_ERROR], text[-_KEPT_AFTER_ERROR:]
        return f"{error[_KEPT_AFTER_ERROR - _KEPT :]}\n...\n{rest}"
    return text[-_KEPT:]


def error_at_exit(captures: Sequence[OutputTail], code: int) -> str:
    """Like `error_tail`, but omits old output, unless that is a traceback and the code is 1."""
    *others, errors = _errors_last(captures)
    since = max([time.time() - _EXIT_SECONDS, *(o.output_at - _ERRORS_SECONDS for o in others)])
    is_old = errors.output_at < since and not (code == 1 and errors.error_at)
    return "" if is_old else error_tail(captures)


def stdout_tail(captures: Sequence[OutputTail]) -> str:
    """Returns the last lines of standard output, where a script often says why it exits."""
    is_recent = captures[1:] and captures[0].output_at > time.time() - _EXIT_SECONDS
    lines = _shown(captures[0].tail[-4 * _MAX_PRINTED :]).rstrip().split("\n") if is_recent else []
    return "\n".join(lines[-3:])[-_MAX_PRINTED:]


def unhandled_error_time(captures: Sequence[OutputTail]) -> float:
    """Returns when the process printed a traceback that it has not handled, or 0."""
    *others, errors = _errors_last(captures)
    if errors.output_at > errors.error_at + _ERRORS_SECONDS:
        return 0
    is_handled = any(other.output_at > errors.error_at + _OUTPUT_SECONDS for other in others)
    return 0 if is_handled else errors.error_at


def _errors_last(captures: Sequence[OutputTail]) -> Sequence[OutputTail]:
    """Puts the stream with the traceback last. After `2>&1`, that is standard output."""
    first, last = captures[0], captures[-1]
    is_final = first.error_at and first.output_at <= first.error_at + _OUTPUT_SECONDS
    is_alone = last.error_at < first.error_at - _ERRORS_SECONDS and last.output_at < first.error_at
    return captures[::-1] if is_final and is_alone else captures


def _shown(tail: bytes) -> str:
    lines = tail.decode(errors="replace").split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2][:_MAX_LINE] for line in lines)
