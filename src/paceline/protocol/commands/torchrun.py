"""Parses torchrun's command lines."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .python import parse_python

_SWITCHES = {"standalone", "module", "no-python", "run-path", "use-env", "virtual-local-rank"}
_SHORT = {"-m": "module", "-r": "redirects", "-t": "tee"}
_HONOURED = {"nnodes", "nproc-per-node", "max-restarts", "module", "no-python", "run-path"}
_HONOURED |= {"standalone", "use-env"}
_RENDEZVOUS = "Paceline runs the rendezvous itself"
_LOGS = "Paceline keeps each rank's output; see `paceline logs`"
_MEANINGLESS = {
    **dict.fromkeys(["rdzv-backend", "rdzv-endpoint", "rdzv-id", "rdzv-conf"], _RENDEZVOUS),
    **dict.fromkeys(["node-rank", "master-addr", "master-port", "local-addr"], _RENDEZVOUS),
    **dict.fromkeys(["log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs"], _LOGS),
    **dict.fromkeys(["duplicate-stdout-filters", "duplicate-stderr-filters"], _LOGS),
    "event-log-handler": "incidents are in the job's status",
    "monitor-interval": "an exit is noticed immediately",
    "start-method": "ranks start from a warm parent",
    "role": "the role is named by the job",
    "signals-to-handle": "ranks are stopped with SIGTERM",
    "shutdown-timeout": "the job's grace period applies",
    "numa-binding": "ranks are not bound to NUMA nodes",
    "virtual-local-rank": "each rank sees all of its replica's GPUs",
}
_MODULES = ("torch.distributed.run", "torch.distributed.launch")
SHELLS = {"sh", "bash", "dash", "zsh", "ash", "ksh"}


class TorchrunError(ValueError):
    """A command line that torchrun would refuse too."""


@dataclass(frozen=True)
class Torchrun:
    flags: Mapping[str, str]  # by long name with hyphens; a switch that is on has "1"
    target: tuple[str, ...]  # the script and its arguments
    python: tuple[str, ...] = ()  # the interpreter, where the command line names one
    legacy: bool = False  # torch.distributed.launch

    def program(self, python: str) -> list[str]:
        """Returns one rank's command. torchrun's `${local_rank}` is left for the caller to fill."""
        script, *arguments = self.target
        if self.legacy and "use-env" not in self.flags:
            arguments.insert(0, "--local-rank=${local_rank}")
        if "no-python" in self.flags:
            return [script, *arguments]
        return [python, "-u", *(["-m"] if "module" in self.flags else []), script, *arguments]

    def processes(self, gpus: int, cpus: int) -> int | None:
        value = self.flags.get("nproc-per-node")
        if value is None:
            return None
        if value == "gpu" and not gpus:
            raise TorchrunError("--nproc-per-node is gpu, but there is no GPU; give a number")
        counts = {"gpu": gpus, "cpu": cpus, "auto": gpus or cpus}
        return counts.get(value) or _number("nproc-per-node", value, 1, ", auto, cpu or gpu")

    def nodes(self) -> tuple[int, int]:
        low, colon, high = self.flags.get("nnodes", "1").partition(":")
        least = _number("nnodes", low, 1, ", or MIN:MAX")
        return least, _number("nnodes", high, least, " after the colon") if colon else least

    def max_restarts(self) -> int | None:
        value = self.flags.get("max-restarts")
        return None if value is None else _number("max-restarts", value, -1)

    def notes(self) -> list[str]:
        return [
            f"--{flag} has no effect here: {_MEANINGLESS[flag]}"
            for flag in self.flags
            if flag in _MEANINGLESS
        ]


def _number(flag: str, text: str, least: int, alternatives: str = "") -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text) or int(text) < least:
        raise TorchrunError(
            f"--{flag} must be a whole number of at least {least}{alternatives}, not {text!r}"
        )
    return int(text)


def scan_flags(
    arguments: Sequence[str], own: Mapping[str, bool] | None = None
) -> tuple[list[tuple[str, str]], list[str]]:
    """Splits off the flags before the script. Returns them by their long names, and the rest.

    `own` maps the spellings of the caller's flags to whether each is a switch; those keep their
    spelling. As under torchrun, its flags may have underscores, or be cut to a unique prefix.
    """
    own = own or {}
    flags, rest = [], list(arguments)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        spelled, equals, value = word.partition("=")
        if re.fullmatch(r"-[rt]\d.*", word):
            spelled, equals, value = word[:2], "=", word[2:]
        flag = spelled if spelled in own else _SHORT.get(spelled) or _long_flag(spelled, own)
        if flag in _SWITCHES or own.get(flag):
            if equals:
                raise TorchrunError(f"{spelled} takes no value")
            value = "1"
        elif not equals:
            if not rest:
                raise TorchrunError(f"{spelled} needs a value")
            value = rest.pop(0)
        flags.append((flag, value))
    return flags, rest


def build(given: Mapping[str, str], target: Sequence[str], env: Mapping[str, str]) -> Torchrun:
    """Makes a call from its flags. As under torchrun, `PET_*` variables give the defaults."""
    flags = {}
    for flag in sorted(_HONOURED):
        value = env.get("PET_" + flag.upper().replace("-", "_"), "")
        if value and not (flag in _SWITCHES and value == "0"):
            flags[flag] = value
    flags |= given
    if not target:
        raise TorchrunError("no script is named; put it after the flags")
    if "module" in flags and "no-python" in flags:
        raise TorchrunError("--module and --no-python cannot be used together; remove one of them")
    return Torchrun(flags, tuple(target))


def _parse_arguments(arguments: Sequence[str], env: Mapping[str, str]) -> Torchrun:
    flags, target = scan_flags(arguments)
    return build(dict(flags), target, env)


def _long_flag(spelled: str, own: Mapping[str, bool]) -> str:
    known = [*_HONOURED, *_MEANINGLESS]
    name = spelled.removeprefix("--").replace("_", "-")
    matches = [name] if name in known else sorted(flag for flag in known if flag.startswith(name))
    if len(matches) == 1:
        return matches[0]
    from difflib import get_close_matches  # only for a mistake, as every supervisor loads this file

    every = [*known, *(flag[2:] for flag in own if flag.startswith("--"))]
    close = matches or get_close_matches(name.lstrip("-"), every, 1)
    hint = "; did you mean " + " or ".join(f"--{flag}" for flag in close) + "?" if close else ""
    raise TorchrunError(f"unknown flag {spelled}{hint}")


def parse_command(command: Sequence[str], env: Mapping[str, str]) -> Torchrun | None:
    """Returns the torchrun call that `command` is, or None for another command."""
    if command[0].rpartition("/")[2] == "torchrun":
        return _parse_arguments(command[1:], env)
    python = parse_python(command)
    if python and python.mode == "-m" and python.target in _MODULES:
        call = _parse_arguments(python.arguments, env)
        return Torchrun(call.flags, call.target, python.interpreter, python.target == _MODULES[1])
    return None


def shell_line(command: Sequence[str]) -> int | None:
    """Returns the position of the text in a command like `sh -c TEXT`, or None."""
    if command and command[0].rpartition("/")[2] in SHELLS:
        for position, word in enumerate(command[1:-1], 1):
            if re.fullmatch(r"-[a-z]*c[a-z]*", word):
                return position + (
                    2 if command[position + 1] == "--" and command[position + 2 :] else 1
                )
    return None
