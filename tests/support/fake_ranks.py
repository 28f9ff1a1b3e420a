"""A simulated supervisor whose ranks recover in place, for the fake back end."""

import asyncio
import itertools
import time

from fake_backend import FakeReplica

SETUP_SECONDS = 5
_ports = itertools.count(10000)


class InPlaceReplica(FakeReplica):
    """Its ranks do as the ranks of `paceline.train` do. `say` changes what a rank reports."""

    processes = 1

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.report |= {"replaceable": self.processes, "turn": 0, "round": 0}
        self.ranks, self.memberships, self.joiners = {}, [], []
        self.commits, self.setup_seconds = True, SETUP_SECONDS
        self._sizes = {}  # the WORLD_SIZE of each rank

    def say(self, rank, **changes):
        self.ranks[rank] = self.ranks[rank] | changes
        self.tell(ranks=list(self.ranks.values()))

    def kill(self, rank, code=137, *, asked=False, tail=""):
        exit_ = {"rank": rank, "code": code, "time": time.time(), "asked": asked, "tail": tail}
        exit_["signal"] = "SIGKILL" if code == 137 else ""
        self.report["exits"] = [*self.report["exits"], exit_]
        self.say(rank, exited=True)
        if self.report.get("spare_rank") and not asked:
            self._stop()

    def finish(self):
        for rank in self.living():
            self.kill(rank, 0)
        self.tell(state="finished")

    def evict(self):
        self.tell(leaving=True)
        self._later(1, self._stop)
        self._later(1.1, self.end)

    def living(self):
        return [rank for rank, state in self.ranks.items() if not (state["exited"] or self.gone)]

    def _later(self, seconds, function, *arguments):
        asyncio.get_running_loop().call_later(seconds, function, *arguments)

    def _receive(self, message):
        if membership := message.get("membership"):
            self.memberships.append(membership)
            self._follow_all(membership)
        super()._receive(message)

    def _follow_all(self, membership):
        for rank, _, port in () if self.report.get("spare_rank") else membership["members"]:
            if rank in self.living() and self.ranks[rank].get("port") == port:
                self._follow(rank, membership)

    def _promote(self, first):
        shift = first - self.report["spare_rank"]
        self.ranks = {n + shift: state | {"rank": n + shift} for n, state in self.ranks.items()}
        self._sizes = {rank + shift: size for rank, size in self._sizes.items()}
        self.tell(ranks=list(self.ranks.values()), spare_rank=0)
        self._follow_all(self.memberships[-1])

    def _follow(self, rank, membership):
        version, state = membership["version"], self.ranks[rank]
        assert state["stage"] != "ready" or self._sizes[rank] == membership["world_size"]
        committed = version if membership["enough"] and self.commits else state["committed"]
        self.say(rank, stage="training", version=version, committed=committed, broken=False)

    def _obey(self, order):
        self.order, attempt = order, (order["round"], order.get("turn", 0))
        joiners = dict(order.get("joiners", ()))
        if order["verb"] != "prepare" and attempt > (self.report["round"], self.report["turn"]):
            state = "running" if order["verb"] == "run" else "stopped"
            self.ranks, first = {}, order["place"]["first_rank"]
            assert first or not order.get("spare")
            self.report["spare_rank"] = first if order.get("spare") else 0
            self.tell(state=state, round=attempt[0], turn=attempt[1], exits=[], ranks=[])
            self.starts.append((time.monotonic(), order))
            for rank in range(first, first + self.processes) if state == "running" else ():
                self._start(rank, joiners.get(rank, 0))
        elif order["verb"] != "run":
            self._later(0.01, self._stop, self.ranks)
        elif self.report.get("spare_rank"):
            if not order["spare"] and self.report["state"] == "running":
                self._promote(min(joiners))
        else:
            for rank, number in joiners.items():
                if number > self.ranks[rank]["attempt"] and self.report["state"] == "running":
                    self._start(rank, number)

    def _start(self, rank, number):
        def get_ready():
            if self.ranks.get(rank, {}).get("port") == port and rank in self.living():
                self.say(rank, stage="ready" if number else "training")

        port, self._sizes[rank] = next(_ports), self.order["place"]["world_size"]
        self.joiners += [(time.monotonic(), rank)] * bool(number)
        self.ranks[rank] = {"rank": rank, "attempt": number, "port": port, "committed": 0}
        self.report["exits"] = [each for each in self.report["exits"] if each["rank"] != rank]
        self.say(rank, stage="setup", exited=False)
        self._later(self.setup_seconds, get_ready)

    def _stop(self, ranks=None):
        if self.report["state"] == "running" and (ranks is None or ranks is self.ranks):
            for rank in self.living():
                self.kill(rank, 143, asked=True)
            self.tell(state="stopped")
