"""Replaces command-line flags in messages by the arguments of `paceline.Client`.

Only Paceline's own phrases are matched, as a message may also quote the flags of a job's command.
"""

import contextlib
import re
from collections.abc import Iterator

from paceline.errors import InputError

_PHRASES = [
    (r"^--set:", "overrides:"),
    (r"^--set changes", "overrides change"),
    (r"(^|had code from )--workdir\b", r"\1workdir"),
    (r"^--mount is", "mounts are"),
    (
        r"^--mount (.*): write PATH=DIR with .*",
        r"mounts: \1: write it like {'/data': './data'}",
    ),
    (r"^--mount ", "mounts: "),
    (r"\(--mount (\S+)=DIR ", r"(mounts={'\1': DIR} "),
    (r"(^|pass )--ignore-resources\b", r"\1ignore_resources=True"),
    (r"pass --image$", "pass image=IMAGE"),
    (r"pass --command$", "pass command=[WORDS]"),
    (r"as in --command 'mpirun python a.py'", "as in command=['mpirun', 'python', 'a.py']"),
    (r"pass --placeholder (\S+)=VALUE", r"pass placeholders={'\1': VALUE}"),
    (r"or remove -n$", "or the client's namespace"),
    (r"choose another with -n,", "give the client another namespace,"),
    (r"pass it with (another )?-f\b", "pass it in a list"),
    (r"^name a manifest with -f FILE", "the list of manifests is empty"),
]


def reworded(text: str) -> str:
    for phrase, instead in _PHRASES:
        text = re.sub(phrase, instead, text, flags=re.MULTILINE)
    return text


@contextlib.contextmanager
def rewording() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (reworded(str(error)),)
        raise
