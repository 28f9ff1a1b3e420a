"""What the parts of one supervisor share."""

from collections.abc import Callable
from dataclasses import dataclass

from .children import Children
from .output import Output
from .protocol import Lessons, Setup
from .rendezvous import Rendezvous


@dataclass
class Context:
    setup: Setup
    children: Children
    output: Output
    rendezvous: Rendezvous
    teach: Callable[[Lessons], None]
    taught: Callable[[], Lessons]
