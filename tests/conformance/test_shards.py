"""The shard queue, with trainers that hold each shard until they are told to take the next."""

import contextlib
import signal
import time
from collections import Counter

import pytest

from harness import ACTOR, HANG_SECONDS, manifest, until

PRELUDE = """
from paceline.train import Shards
shards = Shards([f"part-{number}" for number in range(5)], max_failures=1)
loop = iter(shards)
def take():
    note("asks")
    note("took", shard=next(loop, None), in_pass=shards.current_pass)

def drain():
    for shard in loop:
        note("took", shard=shard, in_pass=shards.current_pass)
        if (shard, shards.current_pass) == ("part-3", 2):
            shards.fail("it is torn")
    note("over", saves=shards.may_save())
"""


def trainers(count, **spec):
    job = manifest(framework="paddle", command=[*ACTOR, PRELUDE], replicas=count, spec=spec)
    job["spec"]["roles"]["ps"] = {"command": ACTOR}
    return job


def trainer(user, index, turn=0):
    def found():
        started = [e for e in user.events() if e["env"]["PACELINE_ROLE"] == "worker"]
        return [e for e in started if e["env"]["PACELINE_INDEX"] == str(index)][turn:]

    return until(found)[0]


def takes(user, actor):
    before = len(user.events("took"))
    user.tell(actor, "take()")
    return until(lambda: user.events("took")[before:])[0]["shard"]


def survives(user, crash):
    """Two passes, through a killed trainer, a shard that fails, and the controller's `crash`."""

    user.apply(trainers(2, shards={"passes": 2}))
    first, second = trainer(user, 0), trainer(user, 1)
    assert [takes(user, each) for each in (first, second, first)] == ["part-0", "part-1", "part-2"]
    with crash():
        user.tell(first, "take()")
        until(lambda: len(user.events("asks")) == 4)
    assert until(lambda: user.events("took")[3:])[0]["shard"] == "part-3"

    user.host.kill(second["pid"])
    second = trainer(user, 1, turn=1)
    assert [takes(user, each) for each in (second, first)] == ["part-4", "part-1"]
    for each in (first, second):
        user.tell(each, "drain()")
    until(lambda: user.events("over")[1:])
    assert sorted(event["saves"] for event in user.events("over")) == [False, True]

    status = user.finish()
    taken = Counter((event["in_pass"], event["shard"]) for event in user.events("took"))
    once = {(number, f"part-{shard}"): 1 for number in (1, 2) for shard in range(5)}
    assert taken == once | {(1, "part-1"): 2, (2, "part-3"): 2}
    assert (status["round"], status["counts"]["failures"]) == (1, 1)
    assert (status["progress"]["step"], status["progress"]["total"]) == (10, 10)
    assert status["message"].endswith("; a shard was discarded")
    assert status["shards"]["default"] == {
        "currentPass": 2,
        "passes": 2,
        "total": 5,
        "done": 4,
        "finished": True,
        "discarded": 1,
        "lastDiscarded": "shard 3, in pass 2: it is torn",
    }
    assert "shard 3 (part-3) is discarded from pass 2: it is torn" in user("logs", "job").stdout


@pytest.mark.local
def test_the_queue_outlives_the_controller(owner):
    @contextlib.contextmanager
    def crash():
        owner.host.kill(controller := owner.controller_pid())
        until(lambda: not owner.host.alive(controller))
        yield
        owner("get")

    survives(owner, crash)


@pytest.mark.local
def test_waiting_for_the_controller_is_no_hang(owner):
    script = """
import os, time
from paceline.train import Shards
for _ in Shards(range(10**9)):
    open("began", "w").close()
    if os.path.exists("finish-job"):
        break
"""
    monitor = {"monitor": {"hangTimeoutSeconds": HANG_SECONDS}}
    owner.apply(manifest(command=["python", "-c", script], spec=monitor))
    until((owner.folder / "began").exists)
    owner.host.kill(owner.controller_pid())
    time.sleep(HANG_SECONDS + 1)  # The test is that this time passes without effect.
    owner("get")
    assert owner.finish()["counts"]["failures"] == 0


@pytest.mark.cluster
@pytest.mark.alone
def test_the_queue_outlives_the_operator(user):
    @contextlib.contextmanager
    def crash():
        user.host.kill(leader := user.controller_pid(), signal.SIGSTOP)
        try:
            yield
        finally:
            user.host.kill(leader)

    try:
        survives(user, crash)
    finally:
        user.await_operator()


@pytest.mark.local
def test_a_shard_that_kills_its_trainers_is_discarded_and_misuse_is_named(user):
    script = """
from paceline.train import Shards, ShardError
for rows in Shards(range(10), size=4, max_failures=1):
    assert rows.start != 4, "a bad row"
for mistake in (range(10), ["other", "data"]):
    try:
        list(Shards(mistake, size=4)) if len(mistake) == 10 else Shards(mistake).may_save()
    except ShardError as error:
        print(error)
for name in Shards("*.py", name="second"):
    break
"""
    user.write("train.py", script)
    done = user("run", "--name", "job", "train.py")
    assert "shard 1 (range(4, 8)) is discarded from pass 1: rank 0" in done.stderr
    assert "the queue 'default' is finished, so this loop would get nothing" in done.stdout
    assert "began with 3 shards, and this trainer has 2;" in done.stdout
    status = user.status()
    assert "AssertionError: a bad row" in status["shards"]["default"]["lastDiscarded"]
    assert status["counts"]["failures"] == 2
    assert "the queue second stopped in pass 1 of 1, with 0 of 1 shards done" in status["message"]


@pytest.mark.local
def test_a_model_that_is_lost_with_its_trainer_is_still_trained_on_every_shard(user):
    """Rounds 1 and 3 die in the middle, round 2 after its save. Round 4 loads a checkpoint."""
    script = """
import json, os
from paceline.train import Shards
round_, model, shards = int(os.environ["PACELINE_ROUND"]), [], Shards(range(6))
if round_ == 4:
    model, position = json.load(open("checkpoint"))
    shards.load_state_dict(position)
assert not shards.may_save()
for shard in shards:
    if shard == 2:
        json.dump([model, shards.state_dict()], open("checkpoint", "w"))
    if shard == 4 and round_ in (1, 3):
        os._exit(1)
    model.append(shard)
if shards.may_save():
    print(model, file=open("saves", "a"), flush=True)
os._exit(round_ == 2)
"""
    user.write("train.py", script)
    done = user("run", "--name", "job", "train.py")
    assert (user.folder / "saves").read_text() == "[0, 1, 2, 3, 4, 5]\n" * 2
    assert "the queue 'default' starts over" in done.stderr
