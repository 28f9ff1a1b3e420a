"""Finds the calls of PyTorch's launchers in a command, a shell line or a script."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .python import parse_python
from .torchrun import shell_line

ACCELERATE, DEEPSPEED = "accelerate launch", "deepspeed"
# By the words that begin a call.
_PROGRAMS = {
    "accelerate launch": ACCELERATE,
    "accelerate-launch": ACCELERATE,
    "deepspeed": DEEPSPEED,
    "deepspeed.pt": DEEPSPEED,
}
_MODULES = {
    "accelerate.commands.launch": ACCELERATE,
    "accelerate.commands.accelerate_cli launch": ACCELERATE,
    "deepspeed.launcher.runner": DEEPSPEED,
}
ON_PATH = ("torchrun", *_PROGRAMS)


def _any_of(*spellings: str) -> str:
    return "(?:" + "|".join(r"\s+".join(map(re.escape, s.split())) for s in spellings) + ")"


_QUOTED = re.compile(
    r"""(?<!<)<<-?\s*['"]?(\w+)['"]?.*?\n\s*\1(?=\n|$)"""  # a here-document
    r"""|=\([^)]*\)"""  # an array
    r"""|\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*""",
    re.DOTALL,
)
_CALL = re.compile(
    r"(?:^|[;&|({\n])\s*(?:(?:exec|then|else|do|time|env|nohup|\w+=\S*)\s+)*"
    rf"(?P<call>(?:[^\s;&|]*/)?{_any_of(*ON_PATH)}|[^\s;&|]*python[\d.]*(?:\s+-\w)*\s+-m\s+"
    rf"{_any_of('torch.distributed.run', 'torch.distributed.launch', *_MODULES)})(?=\s)"
)
_BRANCH = re.compile(r"\|\||(?:^|[\s;&|({])(?:if|case)\s")
_HELP = re.compile(r"\s+(?:-h|--help)\b")
# These spellings do not search PATH, so they do not reach the shim.
_OFF_PATH = re.compile(
    rf"(?:\w\s+run(?:\s+-\S+(?:\s+[^\s-]\S*)??)*\s+|/bin/)(?P<call>{_any_of(*_PROGRAMS)})['\"]?\s"
    r"|/bin/(?P<quoted>accelerate)['\"]\s+launch\s"
    rf"|\s-m\s+(?P<module>{_any_of(*_MODULES, 'deepspeed.launcher.launch')})\s"
)
_REPLACES_PYTHONPATH = re.compile(r"(?m)^[^#\n]*\bPYTHONPATH=(?![^\n]*\$\{?PYTHONPATH)")


@dataclass(frozen=True)
class LauncherCall:
    """A call of Accelerate or DeepSpeed. The launcher itself parses the flags."""

    launcher: str
    arguments: tuple[str, ...]
    python: tuple[str, ...] = ()  # the interpreter, where the command line names one

    def flags(self) -> list[str]:
        """Returns the words before the script, as far as is possible without knowing each flag."""
        found, takes_value = [], False
        for word in self.arguments:
            if not word.startswith("-") and (not takes_value or word.endswith((".py", ".sh"))):
                break
            found.append(word)
            is_switch = word.replace("_", "-") in ("-m", "--module", "--no-python")
            takes_value = word.startswith("-") and "=" not in word and not is_switch
        return found


def parse_launch(command: Sequence[str]) -> LauncherCall | None:
    python = parse_python(command)
    if python and python.mode == "-m":
        words, known, interpreter = [python.target, *python.arguments], _MODULES, python.interpreter
    else:
        words, known, interpreter = [command[0].rpartition("/")[2], *command[1:]], _PROGRAMS, ()
    for spelling, launcher in known.items():
        if words[: len(head := spelling.split())] == head:
            return LauncherCall(launcher, tuple(words[len(head) :]), interpreter)
    return None


def shell_calls(command: Sequence[str]) -> list[int]:
    """Returns the offsets at which the command's shell line calls a launcher."""
    position = shell_line(command)
    return [] if position is None else [call.start("call") for call in _calls(command[position])]


def always_calls_launcher(command: Sequence[str]) -> bool:
    """Says whether a shell line is certain to call a launcher, and so is not a rank itself."""
    position = shell_line(command)
    if position is None or not _calls(command[position]):
        return False
    branches = _BRANCH.search(_QUOTED.sub("_", command[position]))
    return launcher_called(command) == "torchrun" or not branches


def launcher_called(command: Sequence[str]) -> str:
    """Names the launcher that the command or its shell line calls first. Defaults to torchrun."""
    position = shell_line(command)
    calls = [] if position is None else _calls(command[position])
    launch = parse_launch(calls[0]["call"].split() if calls else command)
    return launch.launcher if launch else "torchrun"


def escaping_call(script: str) -> str:
    """Finds a call in a script that does not search PATH for its launcher, and misses the shim."""
    calls = (" ".join(call["call"].split()) for call in _calls(script))
    off_path = _OFF_PATH.search(re.sub(r"(?m)^\s*#.*", "", script))
    return next((call for call in calls if call not in ON_PATH), _spelling(off_path))


def hidden_launch(command: Sequence[str]) -> str:
    """Finds a call of Accelerate or DeepSpeed in the command that the shim cannot intercept."""
    if parse_launch(command):
        return ""
    words = list(command)
    if (position := shell_line(command)) is not None:
        for call in reversed(_calls(text := command[position])):
            text = text[: call.start("call")] + "_" + text[call.end("call") :]
        words[position] = text
    return _spelling(_OFF_PATH.search(" ".join(words)))


def is_caught_in_python(call: str, text: str) -> bool:
    """Says whether our `sitecustomize` intercepts a call that does not search PATH."""
    return "deepspeed.launcher.launch" not in call and not _REPLACES_PYTHONPATH.search(text)


def _spelling(found: re.Match[str] | None) -> str:
    return " ".join(found[found.lastgroup or 0].split()) if found else ""


def _calls(text: str) -> list[re.Match[str]]:
    def mask(match: re.Match[str]) -> str:
        blank = match[0] == "\\\n" or match[0].startswith("#")
        return (" " if blank else "_") * len(match[0])

    masked = _QUOTED.sub(mask, text)
    # A line that only asks whether a launcher is there may well go on to train without it.
    return [
        call
        for call in _CALL.finditer(masked)
        if not (parse_launch(call["call"].split()) and _HELP.match(masked, call.end()))
    ]
