"""Tells what ended one process, and whether it caused a round to fall or only fell with it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from paceline.api.monitor import Rule
from paceline.api.patterns import searcher
from paceline.diagnosis import causes
from paceline.diagnosis.words import Words, printable, signature
from paceline.protocol.messages import Exit

_MAX_DETAIL = 200
# How a shell tells of the signal that ended its command.
_SIGNALS = {132: "SIGILL", 135: "SIGBUS", 136: "SIGFPE", 137: "SIGKILL", 139: "SIGSEGV"}
_REFUSAL = "paceline.train.messages.DirectoryError: "  # every round would be refused alike
_NOT_STARTED = (126, 127)
_NOT_QUOTED = "its output may hold a Secret, so it is not quoted here; see `paceline logs`"


class Blame(IntEnum):
    """The lowest is the culprit; among equals, the earliest."""

    DISRUPTION = 0  # explains any exit around it
    OWN_ERROR = 1
    FALLOUT = 2


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    blame: Blame
    signature: str = ""
    advice: str = ""
    trace: str = ""
    detail: str = ""  # the error, in one line
    raised: bool = False  # its last words are a traceback
    retry: bool | None = None


class _UserRule(NamedTuple):
    pattern: str
    kind: str | None
    advice: str | None
    retry: bool | None


# Each decision about a falling round looks at all of its exits again, and they may be thousands.
# What is found lasts as long as the report that has the exit.
_FOUND: WeakKeyDictionary[Exit, tuple[Sequence[Rule], Diagnosis]] = WeakKeyDictionary()


def diagnose(exit_: Exit, rules: Sequence[Rule] = ()) -> Diagnosis:
    known = _FOUND.get(exit_)
    if known is None or known[0] != rules:
        own = tuple(_UserRule(r.pattern, r.kind, r.advice, r.retry) for r in rules)
        known = _FOUND[exit_] = rules, _diagnose(exit_, own)
    return known[1]


def describe(exit_: Exit, replica: str, rules: Sequence[Rule] = ()) -> str:
    who = f"{exit_.what} of {replica}" if exit_.what else f"rank {exit_.rank} ({replica})"
    if exit_.stale:
        return f"{who} must import a library afresh"
    if exit_.out_of_memory:
        return f"{who} ran out of memory (OOMKilled); raise its memory limit"
    how = f"was killed by {exit_.signal}" if exit_.signal else f"exited with code {exit_.code}"
    how = "failed, and was slow to exit" if exit_.asked else how
    detail = diagnose(exit_, rules).detail
    return f"{who} {how}" + (f": {detail}" if detail else "")


# A replica's next report brings its earlier exits anew.
@lru_cache(maxsize=2048)
def _diagnose(exit_: Exit, rules: tuple[_UserRule, ...]) -> Diagnosis:
    if exit_.stale:
        return Diagnosis("", Blame.DISRUPTION)
    words = Words(exit_.tail)
    found, text = _built_in(exit_, words), f"{printable(exit_.printed)}\n{words.text}"
    if rule := next((rule for rule in rules if searcher(rule.pattern)(text)), None):
        cause = rule.kind or found.cause
        advice = found.advice if cause == found.cause else causes.ADVICE.get(cause, "")
        found = replace(found, cause=cause, advice=rule.advice or advice, retry=rule.retry)
    if exit_.private:
        found = replace(found, trace="", detail="" if exit_.signal else _NOT_QUOTED)
    is_victim = found.cause in (causes.PEER_LOST, causes.HANG)
    return replace(found, blame=Blame.FALLOUT) if is_victim else found


def _built_in(exit_: Exit, words: Words) -> Diagnosis:
    signal = exit_.signal or _SIGNALS.get(exit_.code, "")
    # An error in native code aborts; any other signal came from outside or from a real crash.
    spoke = signal in ("", "SIGABRT", "SIGINT") and not exit_.out_of_memory
    crashed = bool(signal) or exit_.code == 134
    file, function, code = words.place(crashed=crashed)
    error = f"in {function}: {words.error}" if words.raised else words.error
    is_refused = spoke and _REFUSAL in error
    if is_refused:
        cause, advice = causes.EXCEPTION, "Do as the error says, and run the job again."
    elif spoke and (sign := _sign_in(error, words.origin)):
        cause, advice = sign.kind, sign.advice
    elif exit_.out_of_memory:
        cause, advice = causes.OUT_OF_MEMORY, ""
    elif signal:
        cause, advice = causes.SIGNAL, causes.SIGNAL_ADVICE.get(signal, "")
    elif exit_.code in _NOT_STARTED:
        cause, advice = causes.MISSING_COMMAND, ""
    else:
        cause, advice = causes.EXCEPTION if words.raised else causes.EXIT, ""
    line = words.line if spoke else ""
    return Diagnosis(
        cause,
        Blame.OWN_ERROR,
        signature(cause, signal, line, file, function, code),
        advice or causes.ADVICE[cause],
        words.trace(crashed=crashed) or printable(exit_.printed),
        line[:_MAX_DETAIL] if spoke or exit_.signal else words.line[:_MAX_DETAIL],
        raised=words.raised and not signal,
        retry=False if is_refused else None,
    )


def _sign_in(*errors: str) -> causes.Sign | None:
    said = [error for error in errors if error]
    return next((s for s in causes.SIGNS for e in said if _compiled(s.pattern).search(e)), None)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Late, because most controllers never see a failure."""
    return re.compile(pattern, re.IGNORECASE)
