"""What the parts of one supervisor share."""

from collections.abc import Callable
from dataclasses import dataclass

from .children import Children
from .output import Output
from .protocol import Lessons, Order, Setup
from .rendezvous import Rendezvous


@dataclass
class Context:
    setup: Setup
    children: Children
    output: Output
    rendezvous: Rendezvous
    teach: Callable[[Lessons], None]
    taught: Callable[[], Lessons]
    interpreter: list[str]  # the command that runs our own Python
    address: str  # at which peers reach this replica
    report: Callable[..., None]  # changes fields of the `Report`
    order: Callable[[], Order]  # the latest
