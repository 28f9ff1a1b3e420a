"""Decides by their names which environment variables and arguments of a job are credentials."""

import re
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import unquote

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
