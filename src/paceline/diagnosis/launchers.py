"""Reads from the end of a launcher's output what went wrong, and in which worker."""

import re
from dataclasses import replace

from paceline.protocol.messages import Exit

_WORKER = r"\S+-worker-(?P<index>\d{1,6})(?![\w-])\S*"
_REPORTS = (
    # Open MPI. It names no host for a rank that only exits with an error.
    re.compile(
        rf"noticed that process rank (?P<rank>\d{{1,9}}) with PID \d+ on node\s+{_WORKER}"
        r"\s+exited\s+on\s+signal\s+(?P<signal>\d\d?)\b"
    ),
    # Hydra: MPICH and Intel.
    re.compile(
        rf"=\s+(?:RANK (?P<rank>\d{{1,9}}) )?PID \d+ RUNNING AT {_WORKER}"
        r"\s+=\s+(?:EXIT CODE|KILLED BY SIGNAL): (?P<signal>9|11|6|7|8|15)\b"
    ),
)
_RULE = re.compile(r"^-{60,}$", re.MULTILINE)  # above and below each message of Open MPI
# By their numbers on Linux. The same numbers are too rare as exit codes to matter.
_SIGNALS = {6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV", 15: "SIGTERM"}


def dead_rank(exit_: Exit) -> tuple[int, Exit] | None:
    """Returns the worker's index and the rank's exit, if the launcher names a killed rank."""
    for report in _REPORTS:
        if found := report.search(exit_.tail):
            number = int(found["signal"])
            rank = int(found["rank"]) if found["rank"] else None
            return int(found["index"]), replace(
                exit_,
                rank=rank,
                what="a rank" if rank is None else "",
                code=128 + number,
                signal=_SIGNALS.get(number, f"signal {number}"),
                tail="",
            )
    return None


def framed_message(text: str) -> str:
    """If `text` ends in Open MPI's messages, returns our ssh shim's error or the first one."""
    _, *parts = _RULE.split(text)
    if not parts or parts[-1]:
        return ""
    if ours := re.search(r"^paceline: (.*)", text, re.MULTILINE):
        return ours[1]
    first = next(filter(None, map(str.strip, parts)), "")
    return " ".join(first.partition("\n\n")[0].split())
