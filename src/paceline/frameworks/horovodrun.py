"""Adjusts a call of an elastic `horovodrun` to the workers that its round begins with.

It starts no rank until it sees -np slots, whatever --min-np is, and two hosts unless it is told
which interface to use.
"""

import re
from dataclasses import dataclass

from paceline.protocol.messages import CommandEdit

_GAP = r"(?:[\0\s]|\\\n)+"  # between the words of a command, or of a shell line in it
_LETTER = r"[^\0\s\\;&|]"
_CALL = re.compile(rf"\bhorovodrun((?:{_GAP}-{_LETTER}+(?:{_GAP}(?!-){_LETTER}+)?)*)({_GAP}\"?\$)?")
_RANKS, _LEAST = "-np|--num-proc", "--min-np|--min-num-proc"
# Looser than `_CALL`, since paths and variables will have been filled in.
_AT_RANKS = rf"(\bhorovodrun\b[^;&|]*?)({_GAP})((?:{_RANKS})(?:=|{_GAP}))([0-9]*)"


@dataclass(frozen=True)
class Call:
    """Values are as written, so they may be a shell's expressions; "" if the flag is not given."""

    ranks: str
    least: str
    names_interface: bool
    is_whole: bool  # no variable may hold further flags

    @property
    def can_be_lowered(self) -> bool:
        return None not in (number(self.ranks), number(self.least))

    @property
    def takes_interface(self) -> bool:
        return bool(self.ranks) and self.is_whole and not self.names_interface


def number(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def read(command: list[str]) -> Call | None:
    def value(names: str, flags: str) -> str:
        found = re.search(rf"[\0\s](?:{names})(?:=|{_GAP})({_LETTER}+)", flags)
        return found[1] if found else ""

    line = "\0".join(command)
    if "--host-discovery-script" not in line:
        return None
    names_interface = "--network-interface" in line
    calls = [
        Call(value(_RANKS, flags), value(_LEAST, flags), names_interface, not variable)
        for flags, variable in _CALL.findall(line)
    ]
    return max(calls, key=lambda call: bool(call.ranks), default=None)


def fit(call: Call, hosts: int, slots: int, interface: str) -> CommandEdit | None:
    """Returns the edit that the call needs. `slots` is the total; `interface` may be empty."""
    added, ranks, changes = "", r"\g<4>", []
    if call.can_be_lowered and (lower := max(slots, int(call.least))) < int(call.ranks):
        ranks = str(lower)
        changes.append(f"-np {lower}")
    if hosts < 2 and interface and call.takes_interface:
        added = rf"--network-interface={interface}\g<2>"
        changes.append(f"--network-interface {interface}")
    if not changes:
        return None
    note = f"horovodrun gets {' and '.join(changes)}, or it would wait for more workers"
    return CommandEdit(pattern=_AT_RANKS, replacement=rf"\g<1>\g<2>{added}\g<3>{ranks}", note=note)
