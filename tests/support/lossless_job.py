"""Follows a job that runs scripts/lossless.py, and audits what it has trained on."""

import json
import os
import runpy
import sys
from collections import defaultdict

import pytest
from forked_ranks import results

from harness import SCRIPTS, until

COMMAND = ["python", str(SCRIPTS / "lossless.py")]
SAMPLES = 53
IN_PLACE = {"NO_COLLECTIVE": "1"}
RESTARTS = {"monitor": {"inPlace": False}}


class Lossless:
    def __init__(self, user):
        self._user = user

    def last_step(self, round_):
        return max((event["step"] for event in self._user.events("step", round=round_)), default=0)

    def trains(self, round_, world, *sources):
        """The ranks of a round, once they have gone on for a few epochs."""
        ranks = self._user.ranks(round_, world)
        found = {(rank["world"], rank["source"]) for rank in ranks}
        assert found in [{(world, source)} for source in sources], found
        until(
            lambda: self.last_step(round_) > ranks[0]["resumed"] + 11, self._user.status, pause=0.2
        )
        return ranks

    def started(self, count):
        """The latest rank that has made a step in round 1, once `count` have, and more steps."""
        latest = self._user.ranks(1, count) and self._user.events(round=1)[-1]
        until(lambda: self.last_step(1) > latest["resumed"] + 11, self._user.status, pause=0.2)
        return latest

    def lost_steps(self, round_):
        """At the start of this round."""
        return self.last_step(round_ - 1) - self._user.events(round=round_)[0]["resumed"]

    def audit(self, world, *, in_place=False):
        """Lets the job finish, and returns its status."""
        user = self._user
        if in_place:  # far enough ahead for every rank to see the same files
            epoch = user.events("step")[-1]["epoch"]
            for later in range(epoch + 200, epoch + 19, -20):
                user.write(f"last-epoch-{later}", "")
        status = user.finish()
        resumed = {event["round"]: event["resumed"] for event in user.events()}
        steps, committed = defaultdict(list), defaultdict(list)
        for event in user.events("step"):
            if all(event["step"] <= step for r, step in resumed.items() if r > event["round"]):
                steps[event["epoch"], event["step"]] += event["ids"]
        for (epoch, _), ids in steps.items():
            committed[epoch] += set(ids) if in_place else ids  # a broken step is made again
        done = user.events("done", round=status["round"])
        epochs = done[0]["epochs"]
        once = {epoch: list(range(SAMPLES)) for epoch in range(epochs)}
        assert {epoch: sorted(ids) for epoch, ids in committed.items()} == once
        assert committed[0] != committed[1]

        def undisturbed(_):
            os.chdir(user.folder)
            sys.argv[1:] = [str(epochs)]
            runpy.run_path(COMMAND[1])

        results(undisturbed)
        expected = json.loads((user.folder / "calm-events").read_text().splitlines()[-1])["weights"]
        assert [event["weights"] for event in done] == [pytest.approx(expected, abs=1e-9)] * world
        return status
