"""Reads YAML and JSON the way that kubectl does, and remembers the line of every field."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import yaml

from paceline.api.model import MAX_DEPTH, TOO_DEEP
from paceline.errors import InputError, spell

MAX_BYTES = 4 << 20
MAX_VALUES = 200_000  # counted with aliases expanded, and text at one for each 64 characters
OVERRIDDEN = -1  # in place of a line, for what `--set` has put there

Path = tuple[str | int, ...]

_WORDS: dict[str, bool | None] = {
    spelling: value
    for words, value in [("y yes on true", True), ("n no off false", False), ("null ~", None)]
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|0[0-7]*|[1-9][0-9]{0,18})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SURROGATES = re.compile(r"\\\\|(\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)")
_TAG = "tag:yaml.org,2002:"
_TAGS = ("!", "str", "int", "float", "bool", "null", "map", "seq")


@dataclass(frozen=True)
class Document:
    source: str
    value: Any
    lines: dict[Path, int] = field(default_factory=dict)
    # Where `value` is a translation: for each step back to the file, where its parts came from.
    origins: tuple[Mapping[Path, Path], ...] = ()

    def locate(self, path: Path, problem: str) -> str:
        """Returns `problem` after the line of `path`, or of the nearest enclosing field."""
        path = self.written(path)
        lines = (self.lines.get(p) or self._in_any_case.get(_folded(p)) for p in _enclosing(path))
        line = next(filter(None, lines))
        where = "--set" if line == OVERRIDDEN else f"{self.source}:{line}"
        return f"{where}: " + ": ".join(filter(None, [spell(path), problem]))

    @property
    def position(self) -> str:
        """The file and the line at which the document begins."""
        return self.locate((), "").removesuffix(": ")

    def written(self, path: Path) -> Path:
        """Returns the path in the file for a field of a translation."""
        for step in self.origins:
            if known := next((each for each in _enclosing(path) if each in step), None):
                path = (*step[known], *path[len(known) :])
        return path

    def translated(self, value: Any, origins: Mapping[Path, Path]) -> "Document":
        return replace(self, value=value, origins=(origins, *self.origins))

    @cached_property
    def _in_any_case(self) -> dict[Path, int]:
        return {_folded(path): line for path, line in self.lines.items()}

    def part(self, path: Path) -> "Document":
        value = self.value
        for key in path:
            value = value[key]
        within = [path]
        for each in within:
            within += self._children.get(each, ())
        lines = {each[len(path) :]: self.lines[each] for each in within if each in self.lines}
        # What an alias stands for has no lines of its own.
        nearest = next(self.lines[each] for each in _enclosing(path) if each in self.lines)
        return Document(self.source, value, {(): nearest} | lines)

    @cached_property
    def _children(self) -> dict[Path, list[Path]]:
        children: dict[Path, list[Path]] = {}
        for path in filter(None, self.lines):
            children.setdefault(path[:-1], []).append(path)
        return children


def flatten(documents: Iterable[Document]) -> Iterator[Document]:
    """Yields the documents, with each List replaced by its items."""
    for document in documents:
        value = document.value
        listed = isinstance(value, dict) and str(value.get("kind", "List")).endswith("List")
        if listed and isinstance(value.get("items"), list):
            yield from flatten(document.part(("items", at)) for at in range(len(value["items"])))
        else:
            yield document


def _enclosing(path: Path) -> Iterator[Path]:
    return (path[:length] for length in range(len(path), -1, -1))


def _folded(path: Path) -> Path:
    return tuple(key.lower() if isinstance(key, str) else key for key in path)


def read_documents(source: str, data: bytes) -> list[Document]:
    """Returns the documents in a file's data, without empty documents. Raises InputError."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES >> 20} MiB; split it")
    text = _json_as_yaml(_decode(source, data))
    loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
    try:
        return list(_Reader(source, yaml.parse(text, loader)).documents())
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_error(source, text, error)) from None
    except yaml.YAMLError:
        stray = re.search(r"[^\t\n\r -~\x85\xa0-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, stray.start() if stray else 0) + 1
        raise InputError(f"{source}:{line}: contains a control character; remove it") from None


def _syntax_error(source: str, text: str, error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    if "nesting depth" in str(error.problem):  # the parser looks ahead, and has a limit of its own
        return f"{source}:{line + 1}: {TOO_DEEP}"
    fix = "check the indentation, and quote text that contains a colon, a bracket or a brace"
    before = "\n".join(text.split("\n")[: line + 1])
    if re.match(r" *\t", written := before.rpartition("\n")[2]):
        fix = "indent with spaces, not tabs"
    elif written.startswith("```"):
        fix = "remove the lines with ```, which are Markdown"
    elif comment := re.search(r"(?m)^[ \t]*(//|/\*)", before):
        line = text.count("\n", 0, comment.start())
        fix = f"remove the comment that begins with {comment[1]}, because JSON has no comments"
    elif odd := re.search(r"(?m)^ *+-? *+(?:[\w./-]++:)?([^\S\x00-\x7f])", before):
        line = text.count("\n", 0, odd.start())
        fix = (
            f"replace the unusual space {odd[1]!a}, which web pages often have, with a plain space"
        )
    elif error.context_mark and error.context_mark.line != line:
        fix = f"see what begins on line {error.context_mark.line + 1}; {fix}"
    return f"{source}:{line + 1}: not valid YAML or JSON: {error.problem}; {fix}"


def _decode(source: str, data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: not UTF-8 or UTF-16 text; save it as UTF-8") from None
    # Joining files leaves their byte order marks in the middle.
    return re.sub(r"\r\n?", "\n", text).replace("\n\ufeff", "\n")


def _json_as_yaml(text: str) -> str:
    """Rewrites what YAML lacks of JSON: tabs, surrogate pairs, and consecutive objects."""
    pieces: list[str] = []
    at = 0
    try:
        while opening := re.compile(r"\s*(?=[{\[])").match(text, at):
            _, at = json.JSONDecoder().raw_decode(text, opening.end())
            lines = "\n" * max(opening[0].count("\n"), bool(pieces))
            pieces.append(f"{lines}--- {text[opening.end() : at]}")
    except (ValueError, RecursionError):
        return text
    if not pieces or text[at:].strip():
        return text
    joined = "".join(pieces).replace("\t", " ")
    return _SURROGATES.sub(lambda pair: json.loads(f'"{pair[1]}"') if pair[1] else pair[0], joined)


def _unquoted_value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    if _INTEGER.fullmatch(digits):
        whole = int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
        if whole.bit_length() <= 64:
            return whole
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        # kubectl goes through JSON, where 2.0 and 2 are the same.
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text


class _Reader:
    """Builds values straight from parser events, so that limits apply before any work is done."""

    def __init__(self, source: str, events: Iterator[yaml.Event]) -> None:
        self._source = source
        self._events = events
        self._values = 0
        self._deepest = 0
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, weight, height
        self._lines: dict[Path, int] = {}

    def documents(self) -> Iterator[Document]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                self._anchors, self._lines = {}, {}
                if (value := self._node(event, ())) is not None:
                    yield Document(self._source, value, self._lines)

    def _refuse(self, event: yaml.Event, path: Path, problem: str) -> InputError:
        return InputError(Document(self._source, None, {(): _line(event)}).locate(path, problem))

    def _check_limits(self, event: yaml.Event, weight: int, depth: int) -> None:
        self._values += weight
        self._deepest = max(self._deepest, depth)
        if self._values > MAX_VALUES:
            limit = f"more than the limit of {MAX_VALUES:,} values once aliases are expanded"
            raise self._refuse(event, (), f"{limit}; split the file or use fewer aliases")
        if depth > MAX_DEPTH:
            raise self._refuse(event, (), TOO_DEEP)

    def _node(self, event: yaml.Event, path: Path) -> Any:
        assert isinstance(event, yaml.NodeEvent)
        self._lines.setdefault(path, _line(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"*{event.anchor} names no anchor above it; quote it if it is text"
                raise self._refuse(event, path, problem)
            value, weight, height = self._anchors[event.anchor]
            self._check_limits(event, weight, len(path) + height)
            return value
        values, deepest, self._deepest = self._values, self._deepest, 0
        self._check_limits(event, 1 + len(getattr(event, "value", "")) // 64, len(path))
        if (tag := getattr(event, "tag", None)) and tag.removeprefix(_TAG) not in _TAGS:
            problem = f"the tag {tag} is not supported; remove it, or quote the text"
            raise self._refuse(event, path, problem)
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(item, (*path, at)) for at, item in enumerate(self._children())]
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values, self._deepest - len(path)
        self._deepest = max(deepest, self._deepest)
        return value

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _scalar(self, event: yaml.ScalarEvent, path: Path) -> Any:
        if event.tag in ("!", _TAG + "str") or (event.style and not event.tag):
            return event.value
        if re.fullmatch(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", event.value):
            raise self._refuse(event, path, f"{event.value} is not a finite number; quote it")
        return _unquoted_value(event.value)

    def _mapping(self, path: Path) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._refuse(
                    event, path, "a key must be text; is a {{placeholder}} unfilled?"
                )
            key, here = event.value, (*path, event.value)
            if key == "<<" and not event.style:
                value = self._node(next(self._events), here)
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise self._refuse(event, here, "only mappings can be merged")
                    merged = part | merged
                continue
            if not isinstance(read := self._scalar(event, here), str) and json.dumps(read) != key:
                problem = f'YAML reads this key as {json.dumps(read)}; quote it: "{key}"'
                raise self._refuse(event, here, problem)
            first = self._lines[here] if key in own else None
            self._lines[here] = first or _line(event)
            value = self._node(next(self._events), here)
            # A key that is repeated with the same value is not ambiguous.
            if first and repr(value) != repr(own[key]):
                raise self._refuse(event, here, f"given twice, first on line {first}; remove one")
            own[key] = value
        return merged | own


def _line(event: yaml.Event) -> int:
    return int(event.start_mark.line) + 1 if event.start_mark else 1


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave bare some text, such as `n` and `1e-4`, that kubectl reads otherwise.
        # It would also fold a line break that is not a newline into a space.
        bare = isinstance(_unquoted_value(text), str) and not re.search("[\x85\u2028\u2029]", text)
        style = None if bare else '"'
        return self.represent_scalar(_TAG + "str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
