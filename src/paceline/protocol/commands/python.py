"""Recognizes a command that runs Python, which is what a warm start needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_PLAIN_FLAGS = re.compile(r"-[bBEIOPqsSuv]+|-[WX].+")


@dataclass(frozen=True)
class PythonCommand:
    interpreter: tuple[str, ...]  # with its flags
    mode: str  # "-m", "-c" or "script"
    target: str
    arguments: tuple[str, ...]


def parse_python(command: Sequence[str]) -> PythonCommand | None:
    """Returns None for another program, and for a flag that is not known to be harmless."""
    if not re.fullmatch(r"python[\d.]*", command[0].rpartition("/")[2]):
        return None
    at = 1
    while at < len(command):
        word, interpreter = command[at], tuple(command[:at])
        if not word.startswith("-"):
            return PythonCommand(interpreter, "script", word, tuple(command[at + 1 :]))
        if (joined := re.fullmatch(r"-([bBEIOPqsSu]*)([mc])", word)) and command[at + 1 :]:
            interpreter += (f"-{joined[1]}",) if joined[1] else ()
            arguments = tuple(command[at + 2 :])
            return PythonCommand(interpreter, f"-{joined[2]}", command[at + 1], arguments)
        if word in ("-W", "-X"):
            at += 1
        elif not _PLAIN_FLAGS.fullmatch(word):
            return None
        at += 1
    return None
