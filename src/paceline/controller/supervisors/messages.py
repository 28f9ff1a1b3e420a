"""Parses the lines that supervisors send, and checks the types of their contents.

Unknown fields and kinds of message are accepted, because a newer supervisor may send them.
"""

import json
from typing import Any, TypeVar, cast

from paceline.api.reports import REPORT, truncated
from paceline.protocol.messages import (
    MAX_MESSAGE_BYTES,
    VERSION,
    Excerpt,
    Hello,
    PreloadedCommand,
    PreloadedImport,
    Preloads,
    RankRequest,
)

Message = dict[str, Any]
MALFORMED = ValueError, LookupError, TypeError, RecursionError
_HEARTBEAT = b"{}\n"
_HELLO = {"job": str, "role": str, "index": int, "incarnation": int, "token": str}
_MAX_QUESTION_BYTES = 32 << 10
_T = TypeVar("_T")


class Refusal(Exception):
    """Refuses a supervisor. The supervisor is told the reason, and kills its ranks."""


def read_hello(line: bytes) -> Hello:
    """Parses the first line of a connection. Raises Refusal, or an error in MALFORMED."""
    hello = _expect(dict, json.loads(line)["hello"])
    if hello["version"] != VERSION:
        raise Refusal(f"this controller speaks protocol version {VERSION}")
    for name, kind in _HELLO.items():
        _expect(kind, hello[name])
    return cast(Hello, hello)


def read_message(line: bytes) -> Message:
    """Parses a line. The value of "report" becomes a Report. Raises an error in MALFORMED."""
    if line == _HEARTBEAT:
        return {}
    message = _expect(dict, json.loads(line))
    if "report" in message:
        message["report"] = REPORT.validate_python(message["report"])
    if "lease" in message:
        _expect(float, message["lease"])
    if "lessons" in message:
        message["lessons"] = _preload_list(message["lessons"])
    if "output" in message:
        message["output"] = _excerpt(message["output"])
    if "question" in message:
        message["question"] = _question(message["question"], len(line))
    return message


def _expect(kind: type[_T], value: object) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"not a {kind.__name__}")
    return value


def _preload_list(given: Any) -> Preloads:
    """Checks a preload list, because the job's other supervisors get it and do not check it."""
    imports = [
        [_step(step) for step in _expect(list, rank)] for rank in _expect(list, given["imports"])
    ]
    lessons = Preloads(launcher=_expect(bool, given["launcher"]), imports=imports)
    if "call" in given:
        lessons["call"] = _called(given["call"])
    return lessons


def _called(given: Any) -> PreloadedCommand:
    command = [_expect(str, word) for word in _expect(list, given["command"])]
    env = {name: _expect(str, value) for name, value in _expect(dict, given["env"]).items()}
    processes = _expect(int, given["processes"])
    if not command or not 0 < processes <= 1024:
        raise TypeError("not a call")
    return PreloadedCommand(
        command=command, cwd=_expect(str, given["cwd"]), env=env, processes=processes
    )


def _step(given: Any) -> PreloadedImport:
    changes = _expect(dict, given["given"])
    if not all(value is None or isinstance(value, str) for value in changes.values()):
        raise TypeError("not a variable")
    return PreloadedImport(module=_expect(str, given["module"]), given=changes)


def _excerpt(given: Any) -> Excerpt:
    text = truncated(_expect(str, given["text"]), MAX_MESSAGE_BYTES)
    return Excerpt(
        text=text, whole=_expect(bool, given["whole"]), last=_expect(bool, given["last"])
    )


def _question(given: Any, size: int) -> RankRequest:
    """Checks a question. A body that is too large is dropped, so the script gets an error."""
    return RankRequest(
        id=_expect(int, given["id"]),
        topic=_expect(str, given["topic"])[:64],
        rank=_expect(int, given["rank"]),
        round=_expect(int, given["round"]),
        turn=_expect(int, given.get("turn", 0)),
        body=given["body"] if size <= _MAX_QUESTION_BYTES else None,
    )
