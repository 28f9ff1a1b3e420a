"""Recognizes credentials, and replaces them and the values of Secrets in a text with `***`.

A value is also found as programs tend to quote it: escaped, encoded, line by line, or in part.
"""

import base64
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import quote, quote_plus, unquote

MASKED = "***"
_LEAST, _LEAST_DISTINCT = 3, 8  # characters of a value; of a value that cannot occur by chance
_FRAGMENT = 12  # characters of a generated value, which are masked without the rest
_MAX_ENCODED, _MAX_LINES = 16 << 10, 2000  # of one value, which bounds the work
# Secrets hold settings too. To mask these would hide nothing, and would spoil the diagnosis.
_ORDINARY = re.compile(
    r"true|false|yes|off|none|null|auto|info|debug|error|warning|default|enabled|disabled|offline"
    r"|online|localhost|127\.0\.0\.1|0\.0\.0\.0|https?|cpu|cuda(:\d+)?|nccl|gloo|b?float\d+|torch"
    r"|python[\d.]*|training|validation|distributed|checkpoints?|connection|traceback"
    r"|\d{1,5}\.\d{1,3}|[\W_]*|-----[A-Z ]+-----",
    re.IGNORECASE,
)
# Error messages need these words, so they are masked only where they stand as a value.
_COMMON = re.compile(
    r"password|memory|out|main|module|file|line|rank|round|step|epoch|code|loss|nan|inf|timeout",
    re.IGNORECASE,
)
# After these, a number is a count. The prefix of a log line and a traceback are read by them.
_NO_COUNT = "".join(
    rf"(?<!\b{word} )" for word in ("rank", "round", "step", "epoch", "line", "code", "errno")
)
_RUN = re.compile(rf"[A-Za-z0-9+/_-]{{{_FRAGMENT},}}")
# Words joined by separators change between letters, digits and cases far less often than this.
_CHANGE = re.compile(r"[a-z](?=[A-Z0-9])|[A-Z](?=[0-9])|[0-9](?=[A-Za-z])")
_CHARACTERS_PER_CHANGE = 7
# Credentials that show by their shape, wherever the job got them. Each has one group to mask.
_SHAPES = re.compile(
    r"://[^\s/:@]{0,256}:([^\s/]{1,1024})@"
    r"|[?&](?i:[\w-]{0,32}(?:token|secret|password|signature|credential|api[_-]?key)|sig)"
    r"""=([^\s&"'<>)]+)"""
    r"""|(?i:authorization)["']?[:=] ?b?["']?(?i:bearer|basic|token) ([\w.~+/=-]{8,})"""
    r"|\b((?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?:AKIA|ASIA)[A-Z0-9]{16}\b)"
    r"|(?<![\w-])(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
)
_CREDENTIAL = re.compile(
    r"(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|APIKEY|WEBHOOK)(?:_|\d|$)"
    r"|(?:API|ACCESS|ACCOUNT|PRIVATE|SECRET|AUTH|SIGNING|ENCRYPTION|LICENSE)_?KEY"
    r"|(?:^|_)(?:PASS|AUTH|AUTHORIZATION|PAT|DSN|COOKIE|CONNECTION_STRING)$|_PWD$"
)
# These say something about a credential, as in HF_TOKEN_PATH, or about a tokenizer's tokens.
_ABOUT = re.compile(
    r"_(?:NAME|TYPE|DIR|SOCK|LENGTH|LIMIT|COUNT|TTL|TOKEN_ID)$|(?:^|_)(?:PAD|EOS|BOS|UNK|MASK)_TOKEN"
)
_NAMES_FILE = re.compile(r"_(?:FILE|PATH)$")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,64})(?:["']?[ \t]*[=:][ \t]*|(?<=password)[ \t]+)"""
    r"""(?=(?:"(?P<double>[^"\n]*)|'(?P<single>[^'\n]*)|(?P<bare>[^\s;&,"']{1,4096})))"""
)
_OPTION = re.compile(r"""(?<!\S)--([\w-]{1,64}) +["']?([^\s;&"'-][^\s;&"']*)""")
_URL_USER = re.compile(r"://([^\s/:@]*)(?::([^\s/]*))?@")
_LEAST_KEY = 16


class Mask:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values: set[str] = set()
        # Each form, with the pattern that it must match if it could be part of an ordinary text.
        self._forms: dict[str, re.Pattern[str] | None] = {}
        self._fragments: set[str] = set()
        self.add(values)

    def add(self, values: Iterable[str]) -> None:
        for value in set(values) - self.values:
            self.values.add(value)
            lines = [line.strip() for line in value.splitlines()[:_MAX_LINES]]
            for whole in {value, value.strip(), *credentials_in(value[:_MAX_ENCODED])}:
                self._add(whole, encoded=len(whole) <= _MAX_ENCODED)
            for line in (line for line in lines if len(line) >= _LEAST_DISTINCT):
                self._add(line, encoded=False)

    def text(self, text: str) -> str:
        pieces: list[str] = []
        done = 0
        for start, end in sorted(self._spans(text)):
            if start > done or not pieces:
                pieces += [text[done:start], MASKED]
            done = max(done, end)
        return "".join(pieces) + text[done:]

    def _add(self, value: str, *, encoded: bool) -> None:
        if len(value.strip()) < _LEAST or _ORDINARY.fullmatch(value.strip()):
            return
        forms = set(_encodings(value) if encoded else ())
        if value == value.strip():  # only an encoded form shows a newline from `echo`
            forms |= {value, *_escapes(value)}
        for form in forms:
            self._forms[form] = _pattern(form)
            if len(form) <= 2 * _MAX_ENCODED:
                self._fragments.update(_fragments(form))

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for form, pattern in self._forms.items():
            at = text.find(form)
            while at >= 0:
                if pattern is None or pattern.match(text, at):
                    yield at, at + len(form)
                at = text.find(form, at + 1)
        for run in _RUN.finditer(text) if self._fragments else ():
            for at in range(run.start(), run.end() - _FRAGMENT + 1):
                if text[at : at + _FRAGMENT] in self._fragments:
                    yield at, at + _FRAGMENT
        for found in _SHAPES.finditer(text):
            yield found.span(found.lastindex or 0)


def _pattern(form: str) -> re.Pattern[str] | None:
    """Returns where a short form counts: as a whole token, and not inside a path or a number."""
    whole = rf"(?<![\w./-]){re.escape(form)}(?![\w/-]|\.\w)"
    if _COMMON.fullmatch(form):
        return re.compile(rf"""(?<=[=:"']){whole}""")
    if len(form) >= _LEAST_DISTINCT:
        return None
    if form.isdecimal():
        return re.compile(_NO_COUNT + whole, re.IGNORECASE)
    if form.isalpha():
        return re.compile(whole)
    return re.compile(rf"(?<![A-Za-z0-9]){re.escape(form)}(?![A-Za-z0-9])")


def _escapes(value: str) -> Iterator[str]:
    as_json, raw = json.dumps(value)[1:-1], _raw(value)
    yield from (as_json, as_json.replace("/", "\\/"), json.dumps(as_json)[1:-1])
    yield from (json.dumps(value, ensure_ascii=False)[1:-1], repr(value)[1:-1], repr(raw)[2:-1])
    yield repr(value + '"')[1:-2]  # inside a text that has both kinds of quotes
    if "'" in value:
        yield shlex.quote(value)[1:-1]
    # The last is how requests quotes a whole URL.
    for url in (quote(raw, ""), quote(raw), quote_plus(raw), quote(raw, "!#$%&'()*+,/:;=?@[]~")):
        yield from (url, re.sub(r"%\w\w", lambda escape: escape[0].lower(), url))


def _encodings(value: str) -> Iterator[str]:
    raw = _raw(value)
    forms = [base64.b64encode(raw).decode()]
    # Inside a longer text, as in `user:password`, it may begin at any of three offsets.
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + raw).decode()
        forms.append(encoded[(offset * 4 + 2) // 3 : (offset + len(raw)) * 4 // 3])
    for form in forms:
        if len(form) >= _LEAST_DISTINCT:
            yield from (form, form.replace("+", "-").replace("/", "_"))


def _fragments(form: str) -> Iterator[str]:
    """Yields parts of a key, to find the key where it is cut short or wrapped over lines."""
    for run in _RUN.findall(form):
        if len(_CHANGE.findall(run)) * _CHARACTERS_PER_CHANGE >= len(run):
            yield from (run[at : at + _FRAGMENT] for at in range(len(run) - _FRAGMENT + 1))


def _raw(value: str) -> bytes:
    try:
        return value.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # half of a character, which JSON can spell
        return value.encode(errors="replace")


def is_credential(name: str, value: str) -> bool:
    name = _spelled(name)
    if _ABOUT.search(name) or _NAMES_FILE.search(name):
        return False
    # SORT_KEY=loss is no credential, so a bare KEY counts only with a value that looks generated.
    return bool(_CREDENTIAL.search(name)) or (name.endswith("KEY") and _looks_generated(value))


def names_credential_file(name: str) -> bool:
    """Recognizes names such as AWS_WEB_IDENTITY_TOKEN_FILE and GOOGLE_APPLICATION_CREDENTIALS."""
    return is_credential(_NAMES_FILE.sub("", _spelled(name)), "")


def credentials_of(env: Mapping[str, str], command: Sequence[str] = ()) -> Iterator[str]:
    for name, value in env.items():
        if is_credential(name, value):
            yield value
        elif "://" in value or "--" in value or "{" in value:
            yield from credentials_in(value)
    yield from credentials_in(" ".join(command))


def credentials_in(text: str) -> Iterator[str]:
    """Finds the credentials in a URL, a command line, or a file such as JSON, INI or netrc."""
    for user, password in _URL_USER.findall(text):
        if found := password or (user if _looks_generated(user) else ""):
            yield from (found, unquote(found))
    pairs = [(m["name"], m[m.lastgroup or 0]) for m in _ASSIGNMENT.finditer(text)]
    for name, value in pairs + _OPTION.findall(text):
        # A shell line's `--token $TOKEN` only refers to a credential.
        if is_credential(name, value) and not value.startswith("$"):
            yield value


def _spelled(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).upper()


def _looks_generated(value: str) -> bool:
    return len(value) >= _LEAST_KEY and any(map(str.isdigit, value))
