"""Faults that only a cluster has."""

import contextlib
import signal
import time
from collections.abc import Iterator
from random import Random

import psutil

from chaos import blows, processes
from chaos.cluster import ClusterSite
from chaos.invariants import Breach, Cost
from chaos.site import Site
from chaos.subject import Subject
from chaos.tally import Tally
from chaos.waiting import until, what_stays
from paceline import PacelineError


def restart_api_server(site: Site, tally: Tally, dice: Random) -> Iterator[None]:
    """Restarts the API server, as a system fault."""
    assert isinstance(site, ClusterSite)
    yield
    time.sleep(dice.uniform(0, 1))
    site.switch("api", "stop")
    try:
        site.client.list()
    except PacelineError:
        tally.landed("restart the API server")
    finally:
        site.switch("api", "start")
    yield


def _has_ended_when_continued(rank: psutil.Process) -> bool:
    """Continues a paused rank so that it can handle a signal, and returns whether it ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        rank.resume()
    return not processes.lives(rank)


class Cut:
    """Disconnects node-2 until every job has continued without it. Its ranks must pause."""

    node = 2

    def __init__(self, site: ClusterSite, tally: Tally, dice: Random) -> None:
        self._site, self._tally, self._luck = site, tally, dice.random()
        self._stranded: dict[Subject, list[psutil.Process]] = {}

    def before(self, job: Subject) -> None:
        here = [
            int(pod["metadata"]["labels"]["paceline.dev/index"])
            for pod in self._site.pods(job.uid)
            if pod["spec"].get("nodeName") == f"node-{self.node}"
            and "deletionTimestamp" not in pod["metadata"]
        ]
        self._stranded[job] = [rank for at, rank in enumerate(job.ranks()) if at in here]

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        self._site.switch("node", self.node, "cut")
        try:
            until(lambda: not self._site.reaches(self.node), "the node to stop answering")
            self._tally.landed(f"cut off node-{self.node}")
            yield
        finally:
            self._site.switch("node", self.node, "mend")
        self._site.await_node(self.node)

    def during(self, job: Subject) -> None:
        if not (ranks := self._stranded[job]):
            return
        job.settle(blows.DISRUPTION + blows.regrowth(job) + blows.latecomers(job, len(ranks)))
        for rank in ranks:
            if processes.lives(rank) and rank.status() != psutil.STATUS_STOPPED:
                overlap = (
                    f"the cut-off rank {processes.describe(rank)} runs next to its replacement"
                )
                self._tally.broken(job.name, Breach("superseded", overlap))
        # Its end must have no effect, whether it is refused, exits as if done, or is killed.
        end = Random(f"{self._luck} {job.shape.name}").choice(
            [None, signal.SIGUSR1, signal.SIGKILL]
        )
        if end and not job.shape.trains and processes.lives(ranks[0]):
            ranks[0].send_signal(end)
            until(lambda: _has_ended_when_continued(ranks[0]), "a superseded rank to end")
            self._tally.landed("end a rank of a superseded round", job.name, end.name)

    def after(self, job: Subject) -> None:
        def alive() -> list[str]:
            return [processes.describe(p) for p in self._stranded[job] if processes.lives(p)]

        for rank in what_stays(alive):
            self._tally.broken(job.name, Breach("leak", f"the superseded rank {rank} still runs"))
        job.settle(Cost())


class OperatorCut(Cut):
    """Disconnects the operator's node until it loses its Lease. The jobs must lose nothing."""

    node = 1

    def during(self, job: Subject) -> None:
        time.sleep(10)

    def after(self, job: Subject) -> None:
        job.settle(Cost())
