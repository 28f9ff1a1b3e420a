"""Real DDP on two nodes, through the faults that disturb no other job."""

import os
import signal

from ddp_job import Training


def names(user):
    return {pod["metadata"]["name"] for pod in user.pods()}


def test_a_killed_rank_and_a_deleted_rank_0_pod(user):
    training, pods = Training(user), names(user)
    os.kill(training.ranks[1]["pid"], signal.SIGKILL)
    training.goes_on(2, 2)
    assert (names(user), user.status()["incident"]["rank"]) == (pods, 1)
    user.kubectl("delete", "pod", user.pod(0)["metadata"]["name"])
    training.goes_on(3, 2)
    training.finishes(2, failures=1, disruptions=1)
