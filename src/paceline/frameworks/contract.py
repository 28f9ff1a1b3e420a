"""What a framework module provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from paceline.api.manifest import Job
from paceline.errors import FieldError
from paceline.supervisor.protocol import Wiring


@dataclass(frozen=True)
class Seat:
    """One replica in one round."""

    job: Job
    uid: str
    role: str
    index: int
    round: int
    host: str  # of the round's rendezvous
    port: int
    env: Mapping[str, str]  # the user's own
    loopback: str | None  # the interface's name, where all replicas share one machine
    supervised: bool = True  # whether every replica of the job is


@dataclass(frozen=True)
class Framework:
    roles: tuple[str, ...]  # in the order of their ranks; empty allows any
    wire: Callable[[Seat], Wiring]
    settle: Callable[[Job], tuple[Job, list[FieldError]]] = lambda job: (job, [])
    takes_over_torchrun: bool = False
    # Tells an image's own entrypoint how many ranks to start, where that is several.
    processes_variable: str = ""
