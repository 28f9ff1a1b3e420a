"""Makes the Python processes of a replica run the code that the job was submitted with."""

from .context import Context
from .desk import Desk
from .link import Link
from .protocol import Order


class Code:
    def __init__(self, context: Context, link: Link, desk: Desk) -> None:
        self._context, self._link, self._desk = context, link, desk

    async def prepare(self, order: Order) -> None:
        """Call before the replica starts any process for this order."""
