"""Chooses how a replica's command is run."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from paceline.protocol.commands.launchers import parse_launch
from paceline.protocol.commands.python import parse_python
from paceline.protocol.messages import Exit, Setup

from ..context import Context
from ..process.group import EndState, Round
from .ranks import prepare_ranks


class Work(Protocol):
    """What a replica does in each round: its ranks, a shell, or a launcher or host of MPI."""

    async def run(self, round_: Round) -> EndState: ...

    async def close(self, grace: float) -> None:
        """Ends what it keeps between rounds."""
        return


def choose_preparer(setup: Setup) -> Callable[[Context], Awaitable[Work | Exit]]:
    """Imports only the code that this replica needs. Call it early, before any upgrade."""
    command = setup["main"]["command"]
    if setup.get("duty", "ranks") != "ranks":
        from ..relay.launcher import prepare_relay

        return prepare_relay
    is_plain = command[0].rpartition("/")[2] == "torchrun" or parse_python(command)
    if setup["takes_over_torchrun"] and (parse_launch(command) or not is_plain):
        from .shell import prepare_launch

        return prepare_launch
    return prepare_ranks
