"""Adds to the last checkpoint what the script does between its last commit and its loop's end."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import distributed

from ..objects import by_rank, dtensor
from ..objects.registry import Registry
from ..peers import Peers
from ..sampler import Sampler
from . import tracing
from .after_commit import CommitSite


class Ending:
    """Saves again if the state changes after the step `total`. Every rank creates it there."""

    def __init__(
        self, registry: Registry, peers: Peers, site: CommitSite | None, save: Callable[[], None]
    ) -> None:
        self._registry, self._peers, self._save = registry, peers, weakref.WeakMethod(save)
        has_effects, lacks_loop = peers.all_max([bool(site and site.effects), site is None])
        self._saved = self._hashes() if has_effects or registry.samplers else {}
        if site and has_effects and not lacks_loop:
            tracing.after_step(site.code, site.line, self.save_if_changed)

    def save_if_changed(self) -> None:
        if (save := self._save()) and (self._peers.size == 1 or distributed.is_initialized()):
            earlier, self._saved = self._saved, self._hashes()
            if self._peers.all_max([earlier != self._saved])[0]:
                save()

    def _hashes(self) -> by_rank.Hashes:
        samplers = self._registry.of_kind(Sampler)
        states = {
            name: each for name, each in self._registry.states().items() if name not in samplers
        }
        return by_rank.hashes_of(dict(zip(("whole", "shards"), dtensor.split(states))))
