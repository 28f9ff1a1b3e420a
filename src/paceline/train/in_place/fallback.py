"""Saves the last commit when the group is broken, so that the next round repeats no step.

It uses no collective. Each survivor tries, and the first survivor writes the whole checkpoint.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..messages import log
from ..objects import rng
from ..saving.early_exit import save_for_all
from ..saving.saver import Content
from . import needs
from .own_parts import Record
from .steps import Steps


def save_for_restart(
    steps: Steps,
    others: dict[int, list[Record]],
    *,
    must_be_exact: bool,
    has_lost_work: bool,
    kept: bool,
) -> None:
    """`others` has what is known of each other rank's own parts.

    With `has_lost_work`, the next round must run the code after the last commit again.
    """
    state, own = steps.state, steps.own
    state._is_unsaved = False
    if steps.mark is None or own.obstacle:
        return
    for content in _candidates(steps, has_lost_work):
        random = content.record["random"]
        now = own.of(content.states, random)
        found = {r: own.differences(e, content.step, now, matter=True) for r, e in others.items()}
        if must_be_exact and not all(each.is_exact for each in found.values()):
            continue
        records = []
        for rank in range(len(others) + 1):
            record = dict(content.record)
            if theirs := found.get(rank):
                record.update(random=theirs.random(random), own=theirs.of_objects)
            if plan := record.get("replay"):
                needed = plan["needed"] or has_lost_work
                record["replay"] = {**plan, "random": record["random"], "needed": needed}
            records.append(record)
        if path := save_for_all(state._saver, content, records, kept=kept):
            log(f"the round must end; step {content.step} is saved in {path}")
        return
    log("this rank cannot restore the last commit exactly, so the last save is used")


def keep_commit_at_mark(steps: Steps) -> None:
    """Call it before a void step or a further commit makes the State forget that commit.

    Rank 0 may still be evaluating, and only a save of that commit makes a new round do so again.
    """
    if steps.mark and steps.mark.step == steps.state.step and needs.in_previous_step(steps, {0}):
        steps.commit_at_mark = steps.commit_at_mark or _last_commit(steps)


def _last_commit(steps: Steps) -> Content | None:
    state, last = steps.state, steps.state._last
    # A lost rank has taken the gradients that it had accumulated along.
    if not steps.has_commit or last.gradients or (states := last.states()) is None:
        return None
    record = state._record(rng.made_portable(last.random), is_exiting=True)
    return Content(state.step, states, record)


def _candidates(steps: Steps, has_lost_work: bool) -> Iterator[Content]:
    if content := _last_commit(steps):
        yield content
    elif steps.commit_at_mark and steps.at_top():
        yield steps.commit_at_mark
    if steps.mark and not has_lost_work and (top := steps.at_top()):
        yield Content(steps.mark.step, top[0], {"random": top[1], "states": {}, "metrics": {}})
