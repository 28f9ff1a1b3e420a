"""Progress and history, in the cases that are the same on a cluster but dear to try there."""

import json
import os
import signal

import pytest

from harness import ACTOR, HANG_SECONDS, alive, manifest, until

TELLS = """
from paceline.train.supervisor_client import tell
for step in range(1, 51):
    tell("progress", step=step)
    time.sleep(0.2)
"""


def report(user):
    return json.loads(user("report", "job", "-o", "json").stdout)


def reaches_step(user, step):
    def progress():
        return user.status().get("progress", {})

    until(lambda: progress().get("step") == step, progress)
    return progress()


def test_a_pattern_gives_the_time_left_and_a_folder_that_cannot_be_made_is_a_warning(user):
    monitor = {"progressPattern": r"seen (\d+) of (?P<total>\d+)", "logFolder": "/shared/logs"}
    user.write("logs", "a file is in the way")
    user.apply(manifest(spec={"monitor": monitor}), flags=["--mount", f"/shared={user.folder}"])
    prints = "for n in (6, 7): print(f'step 900, seen {n} of 9000'); time.sleep(0.2)"
    user.tell(user.ranks(1, 1)[0], prints)
    rate = reaches_step(user, 7)["rate"]
    header, row = (line.split() for line in user("get").stdout.splitlines())
    shown = dict(zip(header, row, strict=False))
    assert (shown["STEP"], shown["RATE"]) == ("7/9000", f"{rate:.3g}/s")
    assert shown["LEFT"][0].isdigit()
    assert user.finish()["round"] == 1
    assert f"cannot write to logFolder {user.folder}/logs/job-" in user("logs", "job").stdout


@pytest.mark.slow
def test_a_hang_is_booked_from_the_last_sign_of_life_which_a_told_step_is(user):
    spec = {"monitor": {"hangTimeoutSeconds": HANG_SECONDS}}
    user.apply(manifest(command=[*ACTOR, TELLS], policy={"backoffLimit": 0}, spec=spec))
    assert user.reaches("Failed")["progress"]["step"] == 50
    data = report(user)
    assert data["seconds"]["hanging"] > HANG_SECONDS - 0.5 and data["seconds"]["training"] > 9
    text = user("report", "job").stdout
    assert "round 1: 1 worker" in text and "steps 1 to 50" in text and "  failure: " in text
    assert f"goodput {data['goodputPercent']}%" in text


def test_the_history_and_the_steps_outlive_the_controller(owner):
    owner.apply(manifest())
    owner.tell(owner.ranks(1, 1)[0], "print('step 5'); time.sleep(0.1); print('step 6'); 1 / 0")
    (rank,) = owner.ranks(2, 1)
    job = {"namespace": owner.namespace, "name": "job", "record": "history"}
    until(lambda: len((owner.call("record", **job)["record"] or {}).get("rounds", ())) == 2)
    os.kill(pid := owner.controller_pid(), signal.SIGKILL)
    until(lambda: not alive(pid))
    owner.tell(rank, "print('step 7'); time.sleep(0.1); print('step 8'); note('done')")
    until(lambda: owner.events("done"))
    assert owner.finish()["progress"]["earlierStep"] == 6
    data = report(owner)
    assert [each["lastStep"] for each in data["rounds"]] == [6, 8]
    assert len(data["incidents"]) == 1 and data["notes"] == []
    assert sum(data["seconds"].values()) == pytest.approx(data["wallSeconds"], abs=0.001)
