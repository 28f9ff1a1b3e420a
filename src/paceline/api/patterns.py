"""Checks users' regular expressions, so that no pattern can stall the controller.

Python's engine can take exponential time, so rules use Rust's engine, which pydantic brings. Its
time is linear in the text and in the pattern's size, and pydantic exposes no limit on that size.
RE2 has such a limit, but it refuses counts above 1,000 and its classes match only ASCII, so stored
rules would change their meaning. A progress pattern is only compiled here: supervisors run it.
"""

import re
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol, TypeVar

from pydantic_core import SchemaError, SchemaValidator, core_schema

# Time is also linear in the size of the patterns, which counted repetitions multiply.
_MAX_SIZE = 10_000
_WIDE_SIZE = 20  # of a class like \w, which spans much of Unicode
# Either engine takes milliseconds to compile each of these, above all without regard to case.
_WIDE_RANGE = r"-(?:\\?[^\0-\u0fff]|\\[uUN]|\\x\{)"
_MAX_WIDE_RANGES, _FOLDED_SIZE = 8, 100
_UNUSABLE = "is not a regular expression that rules can use"
_TOKEN = re.compile(
    r"\\.|\[\^?+\]?+(?:\\.|\[:\^?\w+:\]|[^\[\]\\])*+\]|\{[\d,\s]+\}|\(\?[a-zA-Z-]*x|.", re.S
)


class _HasPattern(Protocol):
    @property
    def pattern(self) -> str: ...


_Rules = TypeVar("_Rules", bound=Sequence[_HasPattern])


@lru_cache(maxsize=1024)
def searcher(pattern: str) -> Callable[[str], bool]:
    """Tells whether a text has a match. `^` and `$` match at each line."""
    schema = core_schema.str_schema(pattern=f"(?m){pattern}", regex_engine="rust-regex")
    return SchemaValidator(schema).isinstance_python


def check(pattern: str) -> str:
    if _size(pattern) > _MAX_SIZE:
        raise ValueError("repeats too much; write * or + in place of a large {count}")
    try:
        matches = searcher(pattern)
    except SchemaError as error:
        problem = str(error).rpartition("rror: ")[2].strip()
        raise ValueError(f"{_UNUSABLE}: {problem}") from None
    if matches(""):
        raise ValueError("matches even an empty line, so it would match every error")
    return pattern


def check_together(rules: _Rules) -> _Rules:
    if sum(_size(rule.pattern) for rule in rules) > _MAX_SIZE:
        raise ValueError("are too large together; use fewer or shorter patterns")
    return rules


def check_progress(text: str) -> str:
    if len(re.findall(_WIDE_RANGE, text)) > _MAX_WIDE_RANGES:
        raise ValueError(rf"has more than {_MAX_WIDE_RANGES} ranges of Unicode; use \w or \S")
    try:
        with warnings.catch_warnings(action="ignore"):  # about what later Pythons might mean
            pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    if "step" not in pattern.groupindex and pattern.groups == len(pattern.groupindex):
        raise ValueError(r"has no group for the step; write it like step (?P<step>\d+)")
    return text


def _size(pattern: str) -> int:
    """Estimates the pattern's length with every counted repetition written out.

    Raises ValueError for the two forms in which the operand of a count is unclear.
    """
    groups, last = [0], 0
    for token in _TOKEN.findall(pattern):
        if token == "[":
            raise ValueError(rf"{_UNUSABLE}: a [ is left open, or is within another; write \[")
        if token.startswith("(?"):
            raise ValueError(f"{_UNUSABLE}: it has the flag x; write it without spacing")
        if token == "(":
            groups.append(0)
        elif token == ")" and len(groups) > 1:
            last = groups.pop() + 1
            groups[-1] += last
        elif token[0] == "{" and (counts := re.findall(r"\d+", token)):
            more = last * max(int(count[:9]) for count in counts)
            groups[-1], last = groups[-1] + more, last + more
        elif token not in ("*", "+", "?"):
            last = _WIDE_SIZE if re.search(r"\\[wWpP]", token) else 1
            groups[-1] += last
    is_folded = re.search(r"\(\?[a-zA-Z]*i", pattern)
    folded = re.findall(rf"\\[pPDSW]|\[:\^|{_WIDE_RANGE}", pattern) if is_folded else ()
    return sum(groups) + _FOLDED_SIZE * len(folded)
