"""Loads the state that a `Search` has chosen into the registered objects, or refuses it."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..objects import by_rank, rng
from ..objects.by_rank import mean_gradients
from ..objects.registry import DESCRIPTION, GRADIENTS, Registry
from ..saving.saver import Saver
from ..storage.save_id import UNSHARDED
from . import experiment
from .search import Search


class Restored(NamedTuple):
    source: str
    random: dict[str, Any] | None  # None for a rank that a larger size has added
    metrics: dict[str, Any]
    gradients: dict[str, Any]
    # For `replay.EpochStart`. They may be views of a snapshot, which the next save reuses.
    modules: dict[str, Any]
    if_finished: Exception | None  # as in `experiment.Checked`
    scores: dict[Any, Any] | None  # the script's best scores at the save. None for a second State
    others: dict[str, Any]  # the states of `Registry.others`, which may be such views too
    replay: dict[str, Any] | None  # as `replay.Planner` gives it


def restore(
    search: Search, registry: Registry, saver: Saver, now: dict[str, Any], *, accept: bool
) -> Restored:
    save_id, peers = search.save_id, saver.peers
    assert save_id
    if not search.has_same_layout(save_id):
        saver.rules.check(
            search.metadata.get("byRank", ()), saver.directory, save_id.ranks, peers.size
        )
    ((_, common),) = search.fetch(common=True)
    before = common.get(DESCRIPTION)
    has_content = any(name.endswith("content") for name in now["settings"])
    changed, if_finished = experiment.check(
        before, now, saver.directory, "state", accept, is_same_data=has_content
    )
    given = registry.settings()

    records = dict(enumerate(common["ranks"]))
    pieces: Iterable[tuple[int, Any]] = search.fetch(common=False)
    if search.metadata.get("apart"):
        pieces = list(pieces)
        records.update({rank: piece[by_rank.RECORD] for rank, piece in pieces})

    def states_of(rank: int) -> dict[str, Any]:
        return by_rank.overlaid({**common, **records[rank]["states"]}, records[rank].get("own", []))

    states = states_of(peers.rank if save_id.ranks == peers.size else 0)
    if save_id.ranks != peers.size and GRADIENTS in states:
        states[GRADIENTS] = mean_gradients([states_of(at).get(GRADIENTS, {}) for at in records])
    if new := registry.load(states, (piece for _, piece in pieces)):
        peers.log_on_rank0(f"there is no saved state for {', '.join(sorted(new))}")
    if changed:
        peers.log_on_rank0(f"continuing with new settings: {', '.join(changed)}")
        wanted = {
            name: {key: value for key, value in settings.items() if f"{name}.{key}" in changed}
            for name, settings in given.items()
        }
        experiment.apply_changes(registry.objects, before, wanted)
    elif before:
        # The saved settings stay in effect, also where the script has scaled its own.
        now.update(settings={**now["settings"], **before["settings"]}, size=before["size"])
        if save_id.ranks != peers.size:
            now["arguments"] = before.get("arguments", {})

    modules = registry.of_kind(torch.nn.Module)
    is_whole = save_id.layout in ("", UNSHARDED)
    may_repeat = is_whole and any(each._is_partial for each in registry.samplers)
    record = records.get(peers.rank, {})
    # A replay would undo accepted settings. And a second State of one process is no restart.
    is_same_process = bool(before) and experiment.is_same_process(before, now)
    may_replay = before and not changed and not is_same_process
    plan = record.get("replay")
    if save_id.ranks != peers.size and (first := records[0].get("replay")):
        plan = {**first, **{key: plan and plan[key] for key in ("random", "draws")}}
    return Restored(
        search.source,
        rng.detached(record["random"]) if record else None,
        rng.detached((record or records[0]).get("metrics", {})),
        {at: registry.distinct_parameters()[int(at)].grad for at in states.get(GRADIENTS, ())},
        {name: states[name] for name in modules if name in states} if may_repeat else {},
        if_finished,
        None if is_same_process else rng.detached((record or records[0]).get("scores", {})),
        {name: states[name] for name in registry.others() if name in states},
        copy.deepcopy(plan) if may_replay else None,
    )
