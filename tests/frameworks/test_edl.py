"""A job from EDL's manifest, with Paddle's real parameter server and the shard queue."""

import json
import os
import re
import shutil
import signal
from collections import Counter

import pytest
import yaml

from example_jobs import TRUTH
from harness import ROOT, until

# The example, but with each shard noted, and the second pass held up until the test lets it go.
WATCHED = """
import json, os, time
import paddle
import train_edl

def note(kind, shards, rows):
    event = {"kind": kind, "pass": shards.current_pass, "first": rows.start, "time": time.time()}
    event |= {"pid": os.getpid(), "pids": os.readlink("/proc/self/ns/pid")}
    with open("events", "a") as events:
        events.write(json.dumps(event | {"index": os.environ["PACELINE_INDEX"]}) + "\\n")

class Watched(train_edl.Shards):
    def __iter__(self):
        for rows in super().__iter__():
            note("took", self, rows)
            while self.current_pass == 2 and not os.path.exists("go"):
                time.sleep(0.05)
            yield rows
            note("done", self, rows)

train_edl.Shards = Watched
train_edl.main()
"""


@pytest.mark.once("local")
def test_every_shard_of_every_pass_is_trained_on_while_trainers_are_killed_and_added(user):
    def holders(count):
        return until(lambda: (e := user.events("took", **{"pass": 2}))[count - 1 :] and e)

    user.use("paddle2")
    shutil.copy(ROOT / "examples/paddle/train_edl.py", user.folder)
    user.write("watched.py", WATCHED)
    job = yaml.safe_load((ROOT / "examples/formats/edl.yaml").read_text())
    job["metadata"]["name"] = "job"
    job["spec"]["trainer"] |= {"entrypoint": "python watched.py", "max-instance": 2}
    user.apply(job)
    os.kill(holders(2)[0]["pid"], signal.SIGKILL)
    holders(3)
    job["spec"]["trainer"] |= {"min-instance": 3, "max-instance": 3}
    user.apply(job)
    added = holders(4)[-1]
    assert added["index"] == "2"
    os.kill(added["pid"], signal.SIGKILL)
    until(lambda: user.status()["counts"]["failures"] == 2, pause=user.pause)
    user.write("go", "")

    status = user.reaches("Succeeded", round=1)
    done = Counter((event["pass"], event["first"]) for event in user.events("done"))
    assert done == {(p, first): 1 for p in (1, 2, 3, 4) for first in range(0, 1000, 128)}
    assert len(user.events("took")) == len(done) + 2
    whole = {"currentPass": 4, "passes": 4, "total": 8, "done": 8, "discarded": 0}
    assert status["shards"] == {"default": whole | {"finished": True}}
    learned = re.findall(r"learned (\[.*\])", user("logs", "job").stdout)
    assert json.loads(learned[0]) == pytest.approx(TRUTH, abs=0.05)
