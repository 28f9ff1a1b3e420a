"""Sends the signals that `paceline drill` orders to the first rank of this replica."""

import contextlib
import os
import signal

from paceline.protocol.messages import Order

from ..context import Context
from ..hangs import stacks

_SIGNALS = {"KILL": signal.SIGKILL, "STOP": signal.SIGSTOP, "CONT": signal.SIGCONT}


class FaultInjector:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._done = ""

    def on_order(self, order: Order) -> None:
        if (fault := order.get("fault")) and fault["id"] != self._done:
            self._done = fault["id"]
            for rank in stacks.find_ranks(self._context)[:1]:
                with contextlib.suppress(OSError, KeyError):
                    os.kill(rank.pid, _SIGNALS[fault["signal"]])
                    note = f"the drill sends SIG{fault['signal']} to rank {rank.rank}"
                    self._context.output.log.note(order["round"], note)
