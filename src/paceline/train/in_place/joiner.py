"""Runs a joiner's set-up without the other ranks, and prepares the joiner to enter their group."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from . import sealing, shared_files, stores
from .ddp import Example, Modules
from .live_group import Settings
from .membership import JOIN_VARIABLE, Membership, client, exit_stopped
from .process_group import ReplaceableGroup
from .regrouping import SETUP_KEY
from .setup_record import CallSite, SetupRecord
from .spare import rank_variables
from .stores import Stores

_MEMBERS_SECONDS = 10.0
current: Joiner | None = None


class Setup(NamedTuple):
    """What a member has learned about the script. Every member's store has it."""

    record: SetupRecord
    directory: Path
    settings: Settings
    examples: dict[int, Example]
    fetch: CallSite  # at which the script takes its batches
    files: list[str]  # that the members read


def begin(plain: Any) -> None:
    """Is called inside `init_process_group`, which has made a group of this rank alone."""
    global current
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch._C._distributed_c10d._set_global_rank(rank)  # for PyTorch's messages
    current = current or Joiner()
    current.group = ReplaceableGroup(rank, size, plain, current)
    current.group.make_default()


class Joiner:
    """Answers the collectives of the set-up."""

    group: ReplaceableGroup

    def __init__(self) -> None:
        self._is_spare = os.environ[JOIN_VARIABLE] == "spare"
        latest = client().wait(lambda latest: latest.members, _MEMBERS_SECONDS)
        self.stores, sealing.key = Stores(latest.address), latest.key or sealing.key
        if (setup := self.stores.find(SETUP_KEY, latest.members)) is None:
            self.refuse("a rank that joins can reach none of the ranks that train")
        self.setup: Setup = setup
        stores.put(self.stores.own, SETUP_KEY, setup)
        self._cold = dict(setup.examples)
        self.end_guard: Callable[[], None] = shared_files.guard(
            setup.files, [str(setup.directory)], self.refuse, every_file=self._is_spare
        )

    def refuse(self, reason: str) -> NoReturn:
        client().exit_for_restart(reason)

    def answers(self, name: str, arguments: tuple[Any, ...]) -> bool:
        if refusal := self.setup.record.replay(name, arguments, self.group.own_rank):
            self.refuse(refusal)
        return True

    def on_gradients(self) -> None:
        """A joiner's gradients go nowhere."""

    def on_failure(self, error: Exception, *, can_go_on: bool, is_own: bool = False) -> None:
        raise error

    @property
    def is_warm(self) -> bool:
        return not self._cold

    def warm_up(self, modules: Modules) -> None:
        for key in self._cold.keys() & modules.by_key.keys():
            try:
                modules.warm_up(key, self._cold.pop(key), self.group)
            except Exception as error:
                self.refuse(f"a rank that joins cannot call the model by itself: {error!r:.200}")

    def rank_taker(self, mine: Any, skip: list[Any]) -> Callable[[Membership], Any] | None:
        """Returns the function that turns a spare into the rank that a membership gives it."""
        if not self._is_spare:
            return None
        first = self.group.own_rank
        placeholder = self.stores.find(f"variables/{first}", client().latest.members)

        def take(membership: Membership) -> Any:
            assert membership.rank is not None
            wanted = self.stores.find(f"variables/{membership.rank}", membership.members)
            refusal = f"no rank knows the set-up of rank {membership.rank} any more"
            if None not in (placeholder, wanted) and self.group.own_rank == first:
                refusal = rank_variables.adopt(mine, placeholder, wanted, skip)
            if refusal:
                client().report(rerun=refusal)
                # An exit that overtakes the report would count as a failure of the rank.
                client().wait(lambda latest: latest.rank is None, _MEMBERS_SECONDS)
                exit_stopped()
            self.group.renumber(membership.rank, self.group.world_size)
            group_rank = membership.rank // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
            os.environ.update(dict.fromkeys(["RANK", "ROLE_RANK"], str(membership.rank)))
            index = int(os.environ["PACELINE_INDEX"]) + group_rank - int(os.environ["GROUP_RANK"])
            os.environ.update(GROUP_RANK=str(group_rank), PACELINE_INDEX=str(index))
            return wanted

        return take
