"""Tells the next fold or trial of a script from its first, also in a later round.

A round that only restores a finished run saves nothing, so the saved description does not show that
this process has already used the directory.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from . import experiment

_used: dict[tuple[Path, str], dict[str, Any]] = {}  # by this process


class Checked(NamedTuple):
    changed: list[str]
    is_repeated: bool  # this process has used the directory before


def check(
    saved: dict[str, Any] | None, now: dict[str, Any], folder: Path, part: str, accept: bool
) -> Checked:
    """As `experiment.check`. `part` names the description, where a run has several."""
    key = folder.resolve(), part
    earlier = _used.get(key) if saved else None
    is_repeated = bool(earlier and experiment.is_same_process(earlier, now))
    changed = experiment.check(saved, now, folder, accept)
    if is_repeated:
        experiment.check(earlier, now, folder, accept)
    _used[key] = dict(now)
    return Checked(changed, is_repeated and not experiment.is_accepted(accept))


def refuse(folder: Path) -> NoReturn:
    raise RuntimeError(
        f"this script has already trained to the end in {folder}, so the next fold or trial would "
        "get that result and make no step. Give each one a directory of its own. To go on from "
        f"that state, set {experiment.ACCEPT_VARIABLE}=1"
    )
