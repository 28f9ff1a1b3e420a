"""Says why training cannot go on without some ranks. An empty string means that it can."""

from __future__ import annotations

from . import startup
from .setup_record import described
from .steps import Steps

LOST_WORK = "a rank was lost before it had finished its own work"
_NO_WEIGHT = "the script does not multiply its loss by sampler.weight"


def in_every_step(steps: Steps, differing: list[str], *, enough: bool) -> str:
    """`differing` are the objects in which an absent rank differs from the others."""
    if not enough:
        return "the job may not train with fewer replicas"
    if not steps.usage.reads_weight:
        return _NO_WEIGHT
    if differing:
        return f"the ranks do not have the same {min(differing)}"
    if calls := steps.usage.in_last_step:
        return f"the collective in {described(min(calls))} needs every rank"
    return ""


def in_coming_step(steps: Steps, absent: set[int]) -> str:
    if steps.ends_training:
        return "the code after the last step needs every rank"
    if steps.ends_epoch and (calls := steps.usage.at_epoch_end):
        return f"the collective in {described(min(calls))} needs every rank"
    return _rank_work(steps, absent, previous=False, ends_epoch=steps.ends_epoch)


def in_previous_step(steps: Steps, lost: set[int]) -> str:
    assert steps.mark
    work = _rank_work(steps, lost, previous=True, ends_epoch=not steps.mark.position.done)
    return work and f"{LOST_WORK}: {work}"


def for_resize(steps: Steps) -> str:
    if not steps.usage.reads_weight:
        return _NO_WEIGHT
    if steps.usage.sized is not None:
        return f"the collective in {described(steps.usage.sized)} depends on the number of ranks"
    if names := steps.state._saver.rank_specific:
        return f"each rank has its own {names[0]}"
    return startup.record.size_obstacle or steps.size_obstacle


def _rank_work(steps: Steps, ranks: set[int], *, previous: bool, ends_epoch: bool) -> str:
    assert steps.mark
    sizes = {"batches": steps.usage.batches, "commits": steps.usage.commits}
    loop = steps.mark.loop
    return steps.loop.rank_work(ranks, loop, previous=previous, ends_epoch=ends_epoch, **sizes)
