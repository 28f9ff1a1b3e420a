"""Tells the next fold or trial of a script from its first, also in a later round.

A round that only restores a finished run saves nothing, so the saved description does not show that
this process has already used the directory.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from . import experiment
from .messages import DirectoryError

_used: dict[tuple[Path, str], dict[str, Any]] = {}  # by this process


class Checked(NamedTuple):
    changed: list[str]
    # To raise if no step is left. A run that may be another trial would report this one's result.
    if_finished: DirectoryError | None


def check(
    saved: dict[str, Any] | None,
    now: dict[str, Any],
    folder: Path,
    part: str,
    accept: bool,
    *,
    is_same_data: bool = False,
) -> Checked:
    """As `experiment.check`. `part` names the description, where a run has several."""
    key = folder.resolve(), part
    earlier = _used.get(key) if saved else None
    is_repeated = bool(earlier and experiment.is_same_process(earlier, now))
    changed = experiment.check(saved, now, folder, accept)
    if is_repeated:
        experiment.check(earlier, now, folder, accept)
    _used[key] = dict(now)
    if not saved or experiment.is_accepted(accept):
        return Checked(changed, None)
    if arguments := experiment.other_arguments(saved, now):
        return Checked(changed, experiment.refusal(arguments, folder))
    return Checked(changed, _next_fold(folder) if is_repeated and not is_same_data else None)


def _next_fold(folder: Path) -> DirectoryError:
    return DirectoryError(
        f"this script has already trained to the end in {folder}, so the next fold or trial would "
        "get that result and make no step. Give each one a directory of its own. To go on from "
        f"that state, set {experiment.ACCEPT_VARIABLE}=1"
    )
