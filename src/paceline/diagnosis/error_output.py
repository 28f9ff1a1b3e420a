"""Finds the error in what a process or a launcher printed last, and recognizes equal errors."""

import hashlib
import re
from dataclasses import replace

from paceline.protocol.messages import Exit

_MAX_CHARACTERS, _PLAIN_LINES = 4096, 12
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ", re.M)  # PyTorch's, on each line of a traceback
_ERROR_LINE = re.compile(
    r"^(?:[\w.]+\.)?\w*(?:Error|Exception|Interrupt)\b.*|^ +what\(\): .*", re.M
)
_TRACEBACK = "Traceback (most recent call last):"
# The line that ends a traceback, whatever its exception is called.
_RAISED = re.compile(r'^  File ".*\n(?: .*\n)*([\w.]+(?::.*)?)$', re.M)
_CRASH_REPORT = re.compile(
    r"Fatal Python error: (?:Aborted|Segmentation|Bus error|Floating|Illegal).*\n"
    r"(?:(?:Current thread|Thread|Stack|Extension modules| ).*\n?|\n)*"
)
# These follow the real error and would hide it: what a destructor raises, as that of XGBoost's
# tracker does, and Paddle's report of an abort.
_AFTER_THE_ERROR = re.compile(
    r"^Exception ignored (?:in|while).*\nTraceback.*\n(?: .*\n)*.*"
    r"|^-+\nC\+\+ Traceback.*\n-+\n(?:\d.*\n|No stack.*\n)*\n-+\nError Message Summary:\n-+\n"
    r"FatalError: `Process abort signal`.*(?:\n  \[.*)*",
    re.M,
)
# Progress bars and the warnings of Python and PyTorch are not errors either.
_BAR = re.compile(r"^.{0,200}?\d%\|[^|\n]*\| *\S+ \[[^\]\n]*\] *", re.M)
_WARNING = re.compile(
    r"^\S+:\d+: \w*Warning: .*\n?(?:  .*\n?)?|^(?:\[rank\d+\]:)?\[W\d* .*\n?", re.M
)
_CAUSED = "\nThe above exception was the direct cause of the following exception:"
_FRAME = re.compile(r'^  File "(?:[^"\n]*/)?+([^"\n]*)", line \d+,? in (.*)(\n    .*)?', re.M)
_OUR_FRAME = re.compile(r'^  File ".*/supervisor/inside/[\w/]+\.py", line .*\n?', re.M)
_CHANGING = re.compile(
    r"\b0x[0-9a-f]+|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\btmp\w{6,}"
    r"|(?<![a-z0-9])(?:[0-9a-f]{8,}|(?=[a-z]*\d)[0-9a-f]{4,}|[a-z]*\d+[a-z]+\d[a-z0-9]*)(?![a-z0-9])"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b"
    r"|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?: ?[KMGT]i?B\b| bytes\b)?",
    re.I,
)
_WORKER = r"\S+-worker-(?P<index>\d{1,6})(?![\w-])\S*"
_LAUNCHER_REPORTS = (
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


def printable(text: str) -> str:
    """Returns the text without control codes, except for line breaks."""
    return _CONTROL.sub("", text.replace("\r\n", "\n").replace("\r", "\n").replace("\t", "    "))


class ErrorOutput:
    """The end of a process's output."""

    def __init__(self, tail: str) -> None:
        self.text = _RANK_PREFIX.sub("", _BAR.sub("", printable(tail[-_MAX_CHARACTERS:])))
        crash = _CRASH_REPORT.search(self.text)
        self._crash = _OUR_FRAME.sub("", crash[0]).strip() if crash else ""
        own = _WARNING.sub("", _CRASH_REPORT.sub("", self.text))
        self._own = _AFTER_THE_ERROR.sub("", own).strip("\n")
        starts = [found.start() for found in _ERROR_LINE.finditer(self._own)]
        raised = [found.start(1) for found in _RAISED.finditer(self._own)]
        self.raised = bool(raised)
        self._at = max(starts + raised, default=None)

    @property
    def error(self) -> str:
        """The last exception printed and all that follows it, or else everything."""
        return self._own[self._at or 0 :].strip()

    @property
    def origin(self) -> str:
        """The exception that the last one was raised `from`, if any."""
        before = self._own[: max(self._own.rfind(_TRACEBACK), 0)].rstrip()
        return ErrorOutput(before.removesuffix(_CAUSED)).error if before.endswith(_CAUSED) else ""

    @property
    def line(self) -> str:
        """The last exception printed, or else the last line."""
        if self._at is not None:
            return self.error.partition("\n")[0].strip()
        return _framed_message(self.error) or self.error.rpartition("\n")[2].strip()

    def trace(self, *, crashed: bool) -> str:
        """Returns the last traceback, or the stack of a crash."""
        start = self._own.rfind(_TRACEBACK, 0, self._at)
        if crashed and self._crash:
            explained = self._at is not None and "Aborted" in self._crash.partition("\n")[0]
            return f"{self.line}\n{self._crash}" if explained else self._crash
        # Without a traceback, the earlier lines are only the program's ordinary log.
        lines = self._own[max(start, 0) :].rstrip().split("\n")
        return "\n".join(lines if self._at is not None else lines[-_PLAIN_LINES:])

    def place(self, *, crashed: bool) -> tuple[str, str, str]:
        """Returns the innermost frame's file, function and code. A crash lists it first."""
        frames = _FRAME.findall(self._crash)[:1] if crashed else _FRAME.findall(self._own)[-1:]
        return frames[0] if frames else ("", "", "")


def signature(*parts: str) -> str:
    """Returns a hash that ignores addresses, ids, times and numbers."""
    text = re.sub(r"#(?:\W*#)+", "#", _CHANGING.sub("#", " ".join(" | ".join(parts).split())))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def dead_rank(exit_: Exit) -> tuple[int, Exit] | None:
    """Returns the worker's index and the rank's exit, if the launcher names a killed rank."""
    for report in _LAUNCHER_REPORTS:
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


def _framed_message(text: str) -> str:
    """If `text` ends in Open MPI's messages, returns our ssh shim's error or the first one."""
    _, *parts = _RULE.split(text)
    if not parts or parts[-1]:
        return ""
    if ours := re.search(r"^paceline: (.*)", text, re.MULTILINE):
        return ours[1]
    first = next(filter(None, map(str.strip, parts)), "")
    return " ".join(first.partition("\n\n")[0].split())
