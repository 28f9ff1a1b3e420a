"""Gives a spare's variables the values that they would have in a process of the lost rank.

A spare has run the script's set-up under a placeholder rank. What differs between the spare and the
member of that rank is specific to a process, such as a time. What otherwise differs between that
member and the lost rank depends on the rank, and the spare must set it or refuse.

Large data is compared by a sample, and the inside of a library is not compared. For these values,
the spare refuses if a statement of the set-up changes them and also uses the rank.
"""

from __future__ import annotations

import builtins
import logging
import os
import pickle
import re
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from . import setup_source
from .reachable import (
    CLOSED_FILE,
    FIXED,
    LOG,
    PLAIN,
    STATE,
    Reader,
    child_setter,
    is_plain,
    log_setter,
    state_setter,
)

_BUDGET = 8000  # in values, and not in time, so that all ranks describe the same values
_MAX_BYTES = 1 << 20
_SEPARATOR = "\0"
_RANK_WORDS = {"rank", "get_rank", "RANK", "GROUP_RANK", "NODE_RANK", "global_rank"}
_RANK_FUNCTION = re.compile(r"is_(\w+_)?(main|master|primary|zero)(_\w+)?|process_index")
_NOT_DESCRIBED = {"environ", "atexit", "signal", "warnings", "Thread", setup_source.STATE_CALL}
_DESCRIPTOR = re.compile(r"(\b|_)(fds?|fileno|descriptor)(\b|_)")
_ABSENT = (FIXED, "", None)


class Description(NamedTuple):
    values: dict[str, tuple[int, str, Any]]  # the mode, the type and the contents, by path
    partial: list[str]  # the paths of the values that were not read whole
    calls: tuple[tuple[str, int], ...] = ()
    files: tuple[str, ...] = ()
    obstacle: str = ""


def describe(skip: Iterable[object]) -> Description:
    """Describes what the callers' variables reach, except the state of the objects in `skip`."""
    try:
        found = _describe(*_roots(skip))
        if os.environ.get("PACELINE_JOIN") == "spare":  # so that `adopt` finds them in the cache
            setup_source.statements(found.calls, found.files)
        return found
    except Exception as error:
        return Description({}, [], obstacle=f"the script's variables cannot be read: {error!r}")


def adopt(
    mine: Description, placeholder: Description, wanted: Description, skip: Iterable[object]
) -> str:
    """Sets the variables that depend on the rank, or changes nothing and returns the reason."""
    if obstacle := mine.obstacle or placeholder.obstacle or wanted.obstacle:
        return obstacle
    reader, roots = _roots(skip)
    changes, partial = [], [*mine.partial, *wanted.partial]
    words = set(_RANK_WORDS)
    children: dict[str, Any] = {"": roots}

    def find(path: str) -> Any:
        parent, _, label = path.rpartition(_SEPARATOR)
        if parent not in children:
            children[parent] = reader.read(find(parent)).children
        return children[parent][label]

    for path in {**wanted.values, **placeholder.values}:
        old, new = placeholder.values.get(path, _ABSENT), wanted.values.get(path, _ABSENT)
        if old == new or (own := mine.values.get(path, _ABSENT)) == new:
            continue
        if CLOSED_FILE in (new[2], old[2] if new is _ABSENT else None):  # left by a `with`
            continue
        if own != old and own[1] == old[1] == new[1]:
            partial.append(path)  # it differs in every process, which may hide the rank's part
            continue
        try:
            change = _change(path, own, new, find) if own == old else None
        except LookupError:  # the value no longer exists
            change = None
        if change is None:
            return f"{_shown(path)} depends on the rank, and a spare cannot change it"
        changes.append(change)
        words.update(_names(path)[-1:])
    if reason := _unsure(mine, partial, words):
        return reason
    for change in changes:
        change()
    return ""


def _roots(skip: Iterable[object]) -> tuple[Reader, dict[str, Any]]:
    """Returns a reader, and the script's frames with the settings of the process."""
    frames: list[FrameType] = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = str(frame.f_globals.get("__name__"))
        if name.split(".")[0] != "paceline":
            frames.insert(0, frame)
        if name == "__main__" and frame.f_code.co_name == "<module>":
            break  # the frames of a launcher follow
    # The script may be installed as a package.
    names = [frames[-1].f_globals.get("__name__"), frames[0].f_globals.get("__package__")]
    registered = list(skip)
    reader = Reader(
        registered.copy(), {"__main__", *(name.split(".")[0] for name in names if name)}
    )
    frames = [each for each in frames if reader.origin(each.f_globals) == "script"]
    loggers = {
        f"<the logger {name}>": each
        for name, each in [("root", logging.root), *logging.root.manager.loggerDict.items()]
        if isinstance(each, logging.Logger)
        and (each.level or each.handlers or each.disabled or each.filters)
        and not name.startswith("torch")
    }
    return reader, {
        **{f"{at} {each.f_code.co_name}": each for at, each in enumerate(frames)},
        # No variable may refer to them. They are nested so that a variable's path is found first.
        "(a registered object)": [[[registered]]],
        **loggers,
        "<logging.disable>": logging.root.manager.disable,
        "<print>": builtins.print,
        "<sys.stdout>": sys.stdout,
        "<sys.stderr>": sys.stderr,
        "<the working directory>": os.getcwd(),
        "<the device>": (
            torch.cuda.current_device() if torch.cuda.is_initialized() else None,
            *sorted(map(str, reader.devices)),
        ),
    }


def _describe(reader: Reader, roots: dict[str, Any]) -> Description:
    values: dict[str, tuple[int, str, Any]] = {}
    partial, files, host = [], [], os.uname().nodename
    seen: dict[int, tuple[str, Any]] = {}  # it keeps each value, so that no id is used again
    queue = deque((_SEPARATOR + label, each) for label, each in roots.items())
    cost = size = 0
    while queue:
        path, value = queue.popleft()
        kind = type(value).__name__
        cost, size = cost + 1, size + len(path)
        if cost > _BUDGET or size > _MAX_BYTES:
            return Description({}, [], obstacle="the script has too many variables to compare")
        if is_plain(value):
            if type(value) is str and value == host:  # it belongs to the machine, not to the rank
                values[path] = (FIXED, kind, None)
                continue
            values[path] = (PLAIN, kind, data := pickle.dumps(value))
            size += len(data)
        elif issubclass(type(value), torch.distributed.ProcessGroup):
            values[path] = (FIXED, "ProcessGroup", None)  # a rank that has joined has a wrapper
        elif id(value) in seen:
            values[path] = (FIXED, "reference", seen[id(value)][0])
        else:
            seen[id(value)] = path, value
            contents, children, mode, is_whole, more = reader.read(value)
            values[path], cost = (mode, kind, contents), cost + more
            if mode == STATE:
                size += len(contents if type(contents) is bytes else contents[1])
            if not is_whole and kind != "_tuplegetter":  # a field of a class, which has no value
                partial.append(path)
            if path.endswith(_SEPARATOR + "/") and contents:
                files.append(contents)
            if children:
                queue.extend([(path + _SEPARATOR + k, each) for k, each in children.items()])
    frames = [each for each in roots.values() if type(each) is FrameType]
    calls = tuple((each.f_code.co_filename, each.f_lineno) for each in frames)
    return Description(values, partial, calls, tuple(files))


def _change(path: str, old: Any, new: Any, find: Callable[[str], Any]) -> Callable[[], Any] | None:
    """Returns a function that makes the change, if the change can be made."""
    parent, _, label = path.rpartition(_SEPARATOR)
    if _SEPARATOR + "<" in path or _DESCRIPTOR.search(label):
        return None
    if old[:2] == new[:2] and new[0] == STATE:
        return state_setter(find(path), old[2], new[2])
    if new[0] == LOG and (old[0] in (LOG, PLAIN) or old is _ABSENT):
        return log_setter(find(parent), label, find(path) if old[0] == LOG else None, new[2])
    if new[0] == PLAIN and (old[0] == PLAIN or old is _ABSENT):
        return child_setter(find(parent), label, pickle.loads(new[2]))
    return None


def _unsure(mine: Description, partial: list[str], rank_words: set[str]) -> str:
    """Returns why a value that was not compared whole may depend on the rank."""
    found = setup_source.statements(mine.calls, mine.files)
    if not any(setup_source.STATE_CALL in each.changes for each in found):
        return "the script's source cannot be read"
    names = _NOT_DESCRIBED.union(*map(_names, set(partial)))
    for place, changes, uses in found:
        changed = changes & names
        if changed and (uses & rank_words or any(map(_RANK_FUNCTION.fullmatch, uses))):
            return f"{min(changed)} may depend on the rank ({place}), and a spare cannot check it"
    return ""


def _labels(path: str) -> list[str]:
    """Returns the labels of a path from its last variable on."""
    labels = path.rpartition(_SEPARATOR + "/")[2].split(_SEPARATOR)[1:]
    return labels[1:] if len(labels) > 1 and labels[0][0].isdigit() else labels


def _names(path: str) -> list[str]:
    names = (label.strip(".[]()'") for label in _labels(path))
    return [name for name in names if name.isidentifier()]


def _shown(path: str) -> str:
    first, *rest = _labels(path) or ["a module"]
    shown = "." if first[0] == "(" else ".["
    return first.strip(".<>()") + "".join(each for each in rest if each[0] in shown)
