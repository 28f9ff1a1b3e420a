"""Gives the registered objects the state that a `Search` has chosen, or refuses to."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from . import by_rank, experiment, folds, randomness
from .holdings import DESCRIPTION, GRADIENTS, Holdings
from .resizing import mean_gradients
from .restoring import Search
from .saving import Saver
from .stamps import UNSHARDED


class Restored(NamedTuple):
    source: str
    random: dict[str, Any] | None  # None for a rank that a larger size has added
    metrics: dict[str, Any]
    gradients: dict[str, Any]
    # For `repeating.EpochStart`. They may lie in a snapshot, which the next save reuses.
    modules: dict[str, Any]
    if_finished: Exception | None  # as in `folds.Checked`
    others: dict[str, Any]  # the states of `Holdings.others`, which may lie in a snapshot too
    replay: dict[str, Any] | None  # as `replay.Planner` gives it


def restore(
    search: Search, holdings: Holdings, saver: Saver, now: dict[str, Any], *, accept: bool
) -> Restored:
    stamp, peers = search.stamp, saver.peers
    assert stamp
    if not search.is_alike(stamp):
        saver.rules.check(search.facts.get("byRank", ()), saver.folder, stamp.ranks, peers.size)
    ((_, common),) = search.fetch(common=True)
    before = common.get(DESCRIPTION)
    has_content = any(name.endswith("content") for name in now["settings"])
    changed, if_finished = folds.check(
        before, now, saver.folder, "state", accept, is_same_data=has_content
    )
    given = holdings.settings()

    records = dict(enumerate(common["ranks"]))
    pieces: Iterable[tuple[int, Any]] = search.fetch(common=False)
    if search.facts.get("apart"):
        pieces = list(pieces)
        records.update({rank: piece[by_rank.RECORD] for rank, piece in pieces})

    def states_of(rank: int) -> dict[str, Any]:
        return by_rank.overlaid({**common, **records[rank]["states"]}, records[rank].get("own", []))

    states = states_of(peers.rank if stamp.ranks == peers.size else 0)
    if stamp.ranks != peers.size and GRADIENTS in states:
        states[GRADIENTS] = mean_gradients([states_of(at).get(GRADIENTS, {}) for at in records])
    if new := holdings.load(states, (piece for _, piece in pieces)):
        peers.tell_user(f"nothing was saved of {', '.join(sorted(new))}")
    if changed:
        peers.tell_user(f"going on with new settings: {', '.join(changed)}")
        wanted = {
            name: {key: value for key, value in settings.items() if f"{name}.{key}" in changed}
            for name, settings in given.items()
        }
        experiment.apply_changes(holdings.objects, before, wanted)
    elif before:
        # The saved settings are those in force, also where the script has scaled its own.
        now.update(settings={**now["settings"], **before["settings"]}, size=before["size"])

    modules = holdings.of_kind(torch.nn.Module)
    is_whole = stamp.layout in ("", UNSHARDED)
    may_repeat = is_whole and any(each._is_partial for each in holdings.samplers)
    record = records.get(peers.rank, {})
    # A replay would undo accepted settings. And a second State of one process is no restart.
    may_replay = before and not changed and not experiment.is_same_process(before, now)
    plan = record.get("replay")
    if stamp.ranks != peers.size and (first := records[0].get("replay")):
        plan = {**first, "random": plan["random"] if plan else None}
    return Restored(
        search.source,
        randomness.detached(record["random"]) if record else None,
        randomness.detached(record.get("metrics", {})),
        {at: holdings.distinct_parameters()[int(at)].grad for at in states.get(GRADIENTS, ())},
        {name: states[name] for name in modules if name in states} if may_repeat else {},
        if_finished,
        {name: states[name] for name in holdings.others() if name in states},
        copy.deepcopy(plan) if may_replay else None,
    )
