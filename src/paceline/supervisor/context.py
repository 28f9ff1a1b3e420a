"""Holds what the parts of one supervisor share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from paceline.protocol.messages import Order, Preloads, Setup

from .controller_client import ControllerClient
from .launch.ports import Rendezvous, ReservedPort
from .membership import MembershipRelay
from .output.capture import Output
from .process.children import Children

_RECHECK_SECONDS = 0.25


@dataclass
class Context:
    setup: Setup
    children: Children
    output: Output
    rendezvous: Rendezvous
    client: ControllerClient
    preloads: Callable[[], Preloads]
    interpreter: list[str]  # the command that runs our own Python
    address: str  # at which peers reach this replica
    report: Callable[..., None]  # changes fields of the `Report`
    order: Callable[[], Order]  # the latest
    next_order: Callable[[], Awaitable[None]]  # waits for an order that arrives after the call
    own_port: ReservedPort
    is_terminating: Callable[[], bool]  # whether the replica itself has been told to exit
    membership: MembershipRelay

    async def wait_while(self, obstacle: Callable[[], str]) -> None:
        """Waits, and reports the reason, for as long as `obstacle` gives a reason."""
        while why := obstacle():
            self.report(waiting_for=why)
            await asyncio.sleep(_RECHECK_SECONDS)
