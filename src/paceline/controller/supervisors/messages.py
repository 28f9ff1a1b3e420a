"""Parses the lines that supervisors send, and checks the types of their contents.

Unknown fields and kinds of message are accepted, because a newer supervisor may send them.
"""

import json
from typing import Any, cast

from paceline.api.reports import REPORT, truncated
from paceline.protocol import caches
from paceline.protocol.messages import MAX_MESSAGE_BYTES, VERSION, Hello

Message = dict[str, Any]
MALFORMED = ValueError, LookupError, TypeError, RecursionError
_HEARTBEAT = b"{}\n"
_MAX_QUESTION_BYTES = 32 << 10
# The shapes that `_checked` accepts. `{str: shape}` has any keys, and `[shape]` any length.
_HELLO = {"version": int, "job": str, "role": str, "index": int, "incarnation": int, "token": str}
_PRELOADS = {"launcher": bool, "imports": [[{"module": str, "given": {str: str | None}}]]}
_COMMAND = {"command": [str], "cwd": str, "env": {str: str}, "processes": int}
_EXCERPT = {"text": str, "whole": bool, "last": bool}
_QUESTION = {"id": int, "topic": str, "rank": int, "round": int, "turn": int}


class Refusal(Exception):
    """Refuses a supervisor. The supervisor is told the reason, and kills its ranks."""


def read_hello(line: bytes) -> Hello:
    """Parses the first line of a connection. Raises Refusal, or an error in MALFORMED."""
    hello = _checked(json.loads(line)["hello"], dict)
    if hello["version"] != VERSION:
        raise Refusal(f"this controller speaks protocol version {VERSION}")
    return cast(Hello, _checked(hello, _HELLO))


def read_message(line: bytes) -> Message:
    """Parses a line. The value of "report" becomes a Report. Raises an error in MALFORMED."""
    if line == _HEARTBEAT:
        return {}
    message: Message = _checked(json.loads(line), dict)
    if "report" in message:
        message["report"] = REPORT.validate_python(message["report"])
    if "lease" in message:
        _checked(message["lease"], float)
    if "lessons" in message:  # the job's other supervisors get this, and do not check it
        given = message["lessons"]
        message["lessons"] = _checked(given, _PRELOADS)
        if "call" in given:
            call = message["lessons"]["call"] = _checked(given["call"], _COMMAND)
            if not call["command"] or not 0 < call["processes"] <= 1024:
                raise TypeError("not a command")
    if "output" in message:
        output = message["output"] = _checked(message["output"], _EXCERPT)
        output["text"] = truncated(output["text"], MAX_MESSAGE_BYTES)
    if "question" in message:
        given = message["question"]
        question = message["question"] = _checked({"turn": 0} | given, _QUESTION)
        question["topic"] = question["topic"][:64]
        # A body that is too large to keep is dropped, so the script gets an error.
        limit = 2 * caches.PART_BYTES if question["topic"] == caches.TOPIC else _MAX_QUESTION_BYTES
        question["body"] = given["body"] if len(line) <= limit else None
    return message


def _checked(value: Any, shape: Any) -> Any:
    """Returns the value without the keys that its shape lacks. Raises an error in MALFORMED."""
    if isinstance(shape, list):
        return [_checked(item, shape[0]) for item in _checked(value, list)]
    if isinstance(shape, dict):
        shapes = dict.fromkeys(_checked(value, dict), shape[str]) if str in shape else shape
        return {key: _checked(value[key], inner) for key, inner in shapes.items()}
    if not isinstance(value, shape):
        raise TypeError(f"not a {shape}")
    return value
