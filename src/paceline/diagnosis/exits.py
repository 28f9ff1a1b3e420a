"""Tells the exit that caused a round to fall from those that fell with it."""

import re
from enum import IntEnum

from paceline.diagnosis.launchers import framed_message
from paceline.supervisor.protocol import Exit

# What a rank says when it is a peer, not itself, that has gone wrong.
_FALLOUT = re.compile(
    r"Connection (?:reset|closed) by (?:remote )?peer|Broken pipe|Connection was likely closed"
    r"|Socket closed|connectFullMesh failed|remote process exit|ncclRemoteError"
    r"|gloo/transport/\S+\] (?:Read error|writev?|connect)"
    r"|errors_impl\.UnavailableError|PSUnavailableError|Error reported from /job:"
    r"|JAX distributed service detected fatal errors"
    r"|HorovodInternalError|Horovod detected that one or more processes exited"
    r"|Poll error condition|Ring Allreduce failed|Pull dense failed"
    r"|Failed to recv, got 0 bytes|DistNetworkError",
    re.IGNORECASE,
)
_ERROR_LINE = re.compile(
    r"^(?:\[rank\d+\]: )?((?:[\w.]+\.)?\w*(?:Error|Exception|Interrupt)\b.*)", re.M
)
# These follow the real error and would hide it: what a destructor raises, as that of XGBoost's
# tracker does, and Paddle's report of an abort.
_AFTERMATH = re.compile(
    r"^Exception ignored in.*\nTraceback.*\n(?: .*\n)*.*"
    r"|^-+\nC\+\+ Traceback.*\n-+\n(?:\d.*\n|No stack.*\n)*\n-+\nError Message Summary:\n-+\n"
    r"FatalError: `Process abort signal`.*(?:\n  \[.*)*",
    re.M,
)
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_MAX_DETAIL = 200


class Blame(IntEnum):
    """The lowest is the culprit; among equals, the earliest."""

    DISRUPTION = 0  # explains any exit around it
    OWN_ERROR = 1
    FALLOUT = 2


def blame(exit_: Exit) -> Blame:
    if exit_.stale:
        return Blame.DISRUPTION
    # An error in native code aborts; any other signal came from outside or from a real crash.
    if exit_.signal in ("", "SIGABRT") and _FALLOUT.search(_last_error(exit_, whole=True)):
        return Blame.FALLOUT
    return Blame.OWN_ERROR


def describe(exit_: Exit, replica: str) -> str:
    who = f"{exit_.what} of {replica}" if exit_.what else f"rank {exit_.rank} ({replica})"
    if exit_.stale:
        return f"{who} must import a library afresh"
    if exit_.out_of_memory:
        return f"{who} ran out of memory (OOMKilled); raise its memory limit"
    how = f"was killed by {exit_.signal}" if exit_.signal else f"exited with code {exit_.code}"
    detail = _last_error(exit_) if exit_.signal in ("", "SIGABRT", "SIGINT") else ""
    return f"{who} {how}" + (f": {detail[:_MAX_DETAIL]}" if detail else "")


def _last_error(exit_: Exit, *, whole: bool = False) -> str:
    """The last exception printed, or else the last line. `whole` adds what follows it."""
    text = _AFTERMATH.sub("", _CONTROL.sub("", exit_.tail.replace("\r", "\n"))).strip()
    if matches := list(_ERROR_LINE.finditer(text)):
        return text[matches[-1].start(1) :] if whole else matches[-1][1].strip()
    return text if whole else framed_message(text) or text.rpartition("\n")[2].strip()
