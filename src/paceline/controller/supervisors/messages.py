"""Reads the lines of the supervisors' protocol. Whatever comes out has the types that it should.

Fields and kinds that are not known are let by, as they may be those of a newer supervisor.
"""

import json
from typing import Any, TypeVar

from paceline.api.reports import REPORT, whole_text
from paceline.supervisor.protocol import (
    MAX_MESSAGE_BYTES,
    VERSION,
    Called,
    Excerpt,
    Lessons,
    Question,
    Step,
)

Message = dict[str, Any]
MALFORMED = ValueError, LookupError, TypeError, RecursionError
_HEARTBEAT = b"{}\n"
_HELLO = {"job": str, "role": str, "index": int, "incarnation": int, "token": str}
_MAX_QUESTION_BYTES = 32 << 10
_T = TypeVar("_T")


class Refusal(Exception):
    """The supervisor is told why, and stops."""


def read_hello(line: bytes) -> Message:
    """Raises Refusal, or one of MALFORMED."""
    hello = _a(dict, json.loads(line)["hello"])
    if hello["version"] != VERSION:
        raise Refusal(f"this controller speaks protocol version {VERSION}")
    return {name: _a(kind, hello[name]) for name, kind in _HELLO.items()}


def read_message(line: bytes) -> Message:
    """Its "report" is a Report. Raises one of MALFORMED."""
    if line == _HEARTBEAT:
        return {}
    message = _a(dict, json.loads(line))
    if "report" in message:
        message["report"] = REPORT.validate_python(message["report"])
    if "lease" in message:
        _a(float, message["lease"])
    if "lessons" in message:
        message["lessons"] = _lessons(message["lessons"])
    if "output" in message:
        message["output"] = _excerpt(message["output"])
    if "question" in message:
        message["question"] = _question(message["question"], len(line))
    return message


def _a(kind: type[_T], value: object) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"not a {kind.__name__}")
    return value


def _lessons(given: Any) -> Lessons:
    """They are passed on to the job's other supervisors, which take them on trust."""
    imports = [[_step(step) for step in _a(list, rank)] for rank in _a(list, given["imports"])]
    lessons = Lessons(launcher=_a(bool, given["launcher"]), imports=imports)
    if "call" in given:
        lessons["call"] = _called(given["call"])
    return lessons


def _called(given: Any) -> Called:
    command = [_a(str, word) for word in _a(list, given["command"])]
    env = {name: _a(str, value) for name, value in _a(dict, given["env"]).items()}
    processes = _a(int, given["processes"])
    if not command or not 0 < processes <= 1024:
        raise TypeError("not a call")
    return Called(command=command, cwd=_a(str, given["cwd"]), env=env, processes=processes)


def _step(given: Any) -> Step:
    changes = _a(dict, given["given"])
    if not all(value is None or isinstance(value, str) for value in changes.values()):
        raise TypeError("not a variable")
    return Step(module=_a(str, given["module"]), given=changes)


def _excerpt(given: Any) -> Excerpt:
    text = whole_text(_a(str, given["text"]), MAX_MESSAGE_BYTES)
    return Excerpt(text=text, whole=_a(bool, given["whole"]), last=_a(bool, given["last"]))


def _question(given: Any, size: int) -> Question:
    """It is held until it is answered. Without its body it gets an error, which the script sees."""
    return Question(
        id=_a(int, given["id"]),
        topic=_a(str, given["topic"])[:64],
        rank=_a(int, given["rank"]),
        round=_a(int, given["round"]),
        turn=_a(int, given.get("turn", 0)),
        body=given["body"] if size <= _MAX_QUESTION_BYTES else None,
    )
