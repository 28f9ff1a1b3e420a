"""Finds why a process ended, and whether its exit is a cause or a result of a failure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from weakref import WeakKeyDictionary

from paceline.api.monitor import Rule
from paceline.api.patterns import searcher
from paceline.diagnosis import causes
from paceline.diagnosis.error_output import ErrorOutput, printable, signature
from paceline.protocol.messages import Exit

_MAX_DETAIL = 200
# The exit codes with which a shell reports that a signal ended its command.
_SIGNALS = {132: "SIGILL", 135: "SIGBUS", 136: "SIGFPE", 137: "SIGKILL", 139: "SIGSEGV"}
_REFUSAL = "paceline.train.messages.DirectoryError: "  # every retry would be refused too
_NOT_STARTED = (126, 127)
_NOT_QUOTED = "its output may hold a Secret, so it is not quoted here; see `paceline logs`"


class Blame(IntEnum):
    """Ranks faults as causes. The lowest value is the culprit; among equals, the earliest."""

    DISRUPTION = 0  # explains any exit around it
    OWN_ERROR = 1
    SECONDARY = 2  # a result of another rank's fault


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    blame: Blame
    signature: str = ""
    advice: str = ""
    trace: str = ""
    detail: str = ""  # the error, in one line
    raised: bool = False  # its output ends with a traceback
    retry: bool | None = None


# Each decision about a failing round reads all of its exits again, and there may be thousands.
# An entry lives as long as the report that has the exit.
_FOUND: WeakKeyDictionary[Exit, tuple[Sequence[Rule], Diagnosis]] = WeakKeyDictionary()


def diagnose(exit_: Exit, rules: Sequence[Rule] = ()) -> Diagnosis:
    known = _FOUND.get(exit_)
    if known is None or known[0] != rules:
        known = _FOUND[exit_] = rules, _diagnose(exit_, tuple(rules))
    return known[1]


def describe(exit_: Exit, replica: str, rules: Sequence[Rule] = ()) -> str:
    who = f"{exit_.what} of {replica}" if exit_.what else f"rank {exit_.rank} ({replica})"
    if exit_.stale:
        return f"{who} must restart to import a library again"
    if exit_.out_of_memory:
        return f"{who} ran out of memory (OOMKilled); raise its memory limit"
    how = f"was killed by {exit_.signal}" if exit_.signal else f"exited with code {exit_.code}"
    how = "failed, and was slow to exit" if exit_.asked else how
    detail = diagnose(exit_, rules).detail
    return f"{who} {how}" + (f": {detail}" if detail else "")


# A replica's next report repeats its earlier exits as new objects.
@lru_cache(maxsize=2048)
def _diagnose(exit_: Exit, rules: tuple[Rule, ...]) -> Diagnosis:
    if exit_.stale:
        return Diagnosis("", Blame.DISRUPTION)
    output = ErrorOutput(exit_.tail)
    found, text = _built_in(exit_, output), f"{printable(exit_.printed)}\n{output.text}"
    if rule := next((rule for rule in rules if searcher(rule.pattern)(text)), None):
        cause = rule.kind or found.cause
        advice = found.advice if cause == found.cause else causes.ADVICE.get(cause, "")
        found = replace(found, cause=cause, advice=rule.advice or advice, retry=rule.retry)
    if exit_.private:
        found = replace(found, trace="", detail="" if exit_.signal else _NOT_QUOTED)
    is_victim = found.cause in (causes.PEER_LOST, causes.HANG)
    return replace(found, blame=Blame.SECONDARY) if is_victim else found


def _built_in(exit_: Exit, output: ErrorOutput) -> Diagnosis:
    signal = exit_.signal or _SIGNALS.get(exit_.code, "")
    # An error in native code aborts; any other signal came from outside or from a real crash.
    output_explains = signal in ("", "SIGABRT", "SIGINT") and not exit_.out_of_memory
    crashed = bool(signal) or exit_.code == 134
    file, function, code = output.place(crashed=crashed)
    error = f"in {function}: {output.error}" if output.raised else output.error
    is_refused = output_explains and _REFUSAL in error
    if is_refused:
        cause, advice = causes.EXCEPTION, "Follow the error's instructions, and run the job again."
    elif output_explains and (pattern := _first_match(error, output.origin)):
        cause, advice = pattern.kind, pattern.advice
    elif exit_.out_of_memory:
        cause, advice = causes.OUT_OF_MEMORY, ""
    elif signal:
        cause, advice = causes.SIGNAL, causes.SIGNAL_ADVICE.get(signal, "")
    elif exit_.code in _NOT_STARTED:
        cause, advice = causes.MISSING_COMMAND, ""
    else:
        cause, advice = causes.EXCEPTION if output.raised else causes.EXIT, ""
    line = output.line if output_explains else ""
    return Diagnosis(
        cause,
        Blame.OWN_ERROR,
        signature(cause, signal, line, file, function, code),
        advice or causes.ADVICE[cause],
        output.trace(crashed=crashed) or printable(exit_.printed),
        line[:_MAX_DETAIL] if output_explains or exit_.signal else output.line[:_MAX_DETAIL],
        raised=output.raised and not signal,
        retry=False if is_refused else None,
    )


def _first_match(*errors: str) -> causes.CausePattern | None:
    patterns, texts = causes.ERROR_PATTERNS, [error for error in errors if error]
    return next((p for p in patterns for e in texts if re.search(p.pattern, e, re.I)), None)
