"""Lets only a few admitted jobs start at a time, so that a burst cannot overload the controller.

It holds back only whole jobs that have nothing yet. So a large job never waits half started, and a
job that recovers or grows never waits.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from paceline.api.status import Grant

START_SECONDS = 20.0  # after this time a job that is still starting no longer blocks other jobs
MIN_FREE_MEMORY = 0.1


@dataclass(frozen=True)
class StartLimits:
    """What a back end that starts replicas on its own machine can start now."""

    jobs_at_once: int
    max_replicas: int  # in total
    free_replicas: int  # in addition to the replicas that exist
    why_no_more: str  # explains the limit on replicas
    free_memory: float = 1.0  # as a share of all memory
    error: str = ""  # why no replica can be started


def hold_back(
    admitted: Mapping[str, int], limits: StartLimits, *, starting: int, running: int
) -> dict[str, Grant]:
    """Returns a grant with no sizes for each newly admitted job that must wait.

    `admitted` has the number of replicas of each job, with the most urgent job first. `running`
    counts the jobs that hold capacity, and `starting` counts those of them that are still starting.
    """
    held, free_replicas, free_starts = {}, limits.free_replicas, limits.jobs_at_once - starting
    for uid, size in admitted.items():
        # A job that will never fit does not block the jobs behind it.
        is_possible = size <= limits.max_replicas
        free_replicas -= size if is_possible else 0
        if limits.error or free_replicas < 0 or not is_possible:
            why = f"waits, because {limits.error or limits.why_no_more}"
        # The user may fill the memory with a few jobs. Only a burst of many jobs is stopped.
        elif running >= limits.jobs_at_once and limits.free_memory < MIN_FREE_MEMORY:
            why = f"waits for memory, because less than {MIN_FREE_MEMORY:.0%} of it is free"
        elif free_starts <= 0:
            why = "waits to start, because only a few jobs start at a time"
        else:
            free_starts -= 1
            continue
        held[uid] = Grant(reason="WaitingInLine", shortfall=why)
    return held
