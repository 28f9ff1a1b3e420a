"""Compares the stacks of ranks to find the rank that the other ranks wait for."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paceline.api.status import Slot, slot_name
from paceline.diagnosis.error_output import printable
from paceline.diagnosis.excerpts import is_own
from paceline.protocol.messages import Frame, Stack

# A rank waits for its peers if its innermost frame is in such a file, or is or makes such a call.
_COLLECTIVE_FILE = re.compile(
    r"/torch/(?:distributed/(?!checkpoint|elastic)|nn/parallel/distributed|autograd/(?:graph|__init__))"
    r"|/horovod/|/paddle/distributed/|/deepspeed/comm/|/jax/_src/distributed|/multihost_utils"
    r"|/paceline/train/in_place/"
)
_COLLECTIVE_LINE = re.compile(
    r"\b(?:all_?(?:reduce|gather|to_?all)\w*|barrier|bcast|broadcast|reduce_scatter\w*)\("
    r"|_cuda_synchronize\(",
    re.IGNORECASE,
)
_MAX_NAMED = 4


class RankStack(NamedTuple):
    slot: Slot
    stack: Stack


class Finding(NamedTuple):
    outlier: RankStack | None
    text: str


def grouped(seen: Iterable[RankStack]) -> list[list[RankStack]]:
    """Groups ranks with equal stacks. The smallest group, the likeliest culprit, is first."""
    groups: dict[object, list[RankStack]] = {}
    for each in sorted(seen, key=lambda each: each.stack.rank):
        stack = each.stack
        state = stack.state if stack.state == "stopped" or not stack.frames else ""
        groups.setdefault((stack.frames, state, stack.note), []).append(each)
    return sorted(groups.values(), key=len)


def is_waiting(stack: Stack) -> bool:
    if not stack.frames:
        return False
    inner = stack.frames[-1]
    if _COLLECTIVE_FILE.search(inner.file) or _COLLECTIVE_LINE.search(inner.code):
        return True
    return bool(_COLLECTIVE_LINE.match(f"{inner.function}(")) and "sleep(" not in inner.code


def has_left_script(stack: Stack) -> bool:
    """Whether the rank is in an exit handler, or waits for its threads."""
    return bool(stack.frames) and stack.frames[0].function in ("_shutdown", "_exit_function")


def find_outlier(seen: Sequence[RankStack], *, awaited: bool = False) -> Finding:
    """Finds the rank whose stack differs, if the stacks clearly show one.

    `awaited` says that other ranks timed out waiting, and are not in `seen`.
    """
    if not seen:
        return Finding(None, "no stacks could be taken")
    waiting = [each for each in seen if is_waiting(each.stack)]
    absent = [each for each in seen if each.stack.frames and not is_waiting(each.stack)]
    asleep = [each for each in seen if _sleeps(each.stack)]
    if stopped := [each for each in seen if each.stack.state == "stopped"]:
        return _named(stopped, [each for each in waiting if each not in stopped])
    if absent and (awaited or waiting) and len(absent) <= max(len(waiting), 1):
        return _named(absent, waiting)
    is_unusual = awaited or len(asleep) < len(seen)
    if asleep and is_unusual and (waiting or 2 * len(asleep) <= len(seen) + awaited):
        return _named(asleep, waiting)
    if len(seen) == 1 and not (awaited and waiting):
        return _named(seen, [])
    *few, most = grouped(seen)
    if few and most[0].stack.frames and few[0][0].stack.frames and 2 * len(most) > len(seen):
        return _named(few[0], most)
    if few:
        return Finding(None, f"no clear culprit: the ranks are in {len(few) + 1} different places")
    who = "the only remaining rank" if len(most) == 1 else "each rank"
    return Finding(None, f"no clear culprit: {who} {describe_stack(most[0].stack)}")


def describe_stack(stack: Stack) -> str:
    """Says what a rank does, like `sleeps at train.py:12 in load`."""
    own = own_frame(stack)
    where = f" at {own.file.rpartition('/')[2]}:{own.line} in {own.function}" if own else ""
    if stack.state == "stopped":
        verb = "is stopped by a signal"
    elif is_waiting(stack):
        verb = f"waits in {_collective(stack)}"
    elif has_left_script(stack):
        verb = "has left its script but cannot exit, and waits"
    elif any(frame.function == "_try_get_data" for frame in stack.frames):
        verb = "waits for a DataLoader worker"
    elif _sleeps(stack):
        verb = "sleeps"
    else:
        verbs = {"running": "is busy", "blocked": "is blocked in I/O", "waiting": "waits"}
        verb = verbs.get(stack.state, "is" if own else "cannot be inspected")
    return " ".join(printable(verb + where).split())[:200]


def own_frame(stack: Stack) -> Frame | None:
    """Returns the innermost frame of the user's code, or else the innermost frame."""
    own = [frame for frame in stack.frames if is_own(frame.file)]
    return (own or stack.frames)[-1] if stack.frames else None


def _sleeps(stack: Stack) -> bool:
    on_sleep = bool(stack.frames and re.search(r"\bsleep\(", stack.frames[-1].code))
    return not is_waiting(stack) and (stack.state == "sleeping" or on_sleep)


def _collective(stack: Stack) -> str:
    """Returns the name under which the user's code called the collective."""
    calls = stack.frames[stack.frames.index(own_frame(stack)) + 1 :]
    names = (f.function for f in calls if not re.match(r"_|wrap|inner|decorate", f.function))
    return next(names, "a collective")


def _named(outlier: Sequence[RankStack], rest: Sequence[RankStack]) -> Finding:
    first, *others = sorted(outlier, key=lambda each: each.stack.rank)
    text = f"rank {first.stack.rank} ({slot_name(first.slot)}) {describe_stack(first.stack)}"
    if others:
        ranks = ", ".join(str(each.stack.rank) for each in others[:_MAX_NAMED])
        more = ", ..." if others[_MAX_NAMED:] else ""
        text += f" (also different: rank{'s' if others[1:] else ''} {ranks}{more})"
    if rest:
        most = grouped(rest)[-1]
        who = f"each of {len(most)} other ranks" if most[1:] else f"rank {most[0].stack.rank}"
        text += f", while {who} {describe_stack(most[0].stack)}"
    return Finding(first, text)
