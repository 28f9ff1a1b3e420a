"""A restart that nobody has asked for destroys nothing, and one that loses work says so."""

import json

import pytest

from harness import manifest, until

# It keeps its best model, and does not resume. Its data goes away in the eighth epoch, for good.
KEEPS_ITS_BEST = """
import os
for epoch in range(1, 11):
    if epoch == 8:
        open("outage", "w").close()
    if epoch > 1 and os.path.exists("outage"):
        raise OSError("the data store is away")
    open("best.pt", "w").write(f"epoch {epoch}")
"""
SAYS_THAT_IT_RESUMES = """
import os
from paceline.train import Shards
Shards(range(2))
print(os.environ["PACELINE_ROUND"], file=open("rounds", "a"), flush=True)
os._exit(1)
"""
# It resumes, and its batch of 8 must divide among the ranks, of which it needs two.
DIVIDES_ITS_BATCH = """
import os, time
from pathlib import Path
size, leads = int(os.environ["WORLD_SIZE"]), os.environ["RANK"] == "0"
assert 8 % size == 0 and size > 1, f"a batch of 8 does not suit {size} ranks"
log = Path("steps")
step = len(log.read_text().splitlines()) if log.exists() else 0
while not os.path.exists("finish-job"):
    time.sleep(0.05)
    step += 1
    if leads:
        print(step, size, file=log.open("a"), flush=True)
        print(f"step {step} loss 0.5")
"""


def unstated(user, script, **role):
    """A job whose user has said nothing about retries."""
    user.write("train.py", script)
    return manifest(command=["python", "train.py"], policy={"backoffLimit": None}, **role)


@pytest.mark.once("local")
def test_a_script_that_is_not_known_to_resume_keeps_its_best_model(user):
    said = user.run(unstated(user, KEEPS_ITS_BEST), code=1).stderr
    assert (user.folder / "best.pt").read_text() == "epoch 7"
    assert user.status()["round"] == 1
    assert "not known to resume" in said and "--max-restarts" in said and "paceline drill" in said


@pytest.mark.once("local")
def test_a_script_that_is_known_to_resume_is_retried_three_times(user):
    said = user.run(unstated(user, SAYS_THAT_IT_RESUMES), code=1).stderr
    assert (user.folder / "rounds").read_text().split() == ["1", "2", "3", "4"]
    assert "failure 1 of 3 allowed" in said


@pytest.mark.once("local")
def test_a_round_that_starts_over_and_a_loss_that_is_nan_are_told_while_the_job_runs(user):
    counts = "for step in range({}): print(f'step {{step}}/100 loss {}')"
    user.start("run", "-f", user.file([manifest()]))
    until(lambda: user.events(), pause=user.pause)
    user.tell(user.ranks(1, 1)[0], counts.format("1, 41", "0.5"))
    until(lambda: user.status().get("progress", {}).get("step") == 40, pause=user.pause)
    user("restart", "job")
    (rank,) = user.ranks(2, 1)
    user.tell(rank, counts.format("1, 4", "0.5"))
    told = "round 2 started over at step 1, although the job had reached step 40"
    until(lambda: told in user.printed(), user.printed)
    assert told in user("why", "job").stdout
    assert "(started over; the job had reached step 40)" in user("report", "job").stdout

    user.tell(rank, counts.format("4, 9", "nan"))
    told = "loss has been NaN or infinite since step 4"
    assert user.says(told)["progress"]["metrics"] == {}
    assert json.loads(user("why", "job", "-o", "json").stdout)["cause"]["kind"] == "NotFinite"
    assert told in user("why", "job").stdout.partition("Cause:")[2]
    until(lambda: told in user.printed(), user.printed)
    assert told in user.finish()["message"]


@pytest.mark.once("local")
def test_a_size_at_which_the_script_cannot_start_is_taken_back_and_spends_no_retry(user):
    def trains(round_):
        progress = user.status().get("progress", {})
        return progress.get("round") == round_ and progress["step"] > progress["firstStep"]

    user.apply(unstated(user, DIVIDES_ITS_BATCH, replicas=2, minReplicas=1, maxReplicas=3))
    until(lambda: trains(1), pause=user.pause)
    for size, round_ in ((3, 3), (1, 5)):
        user("scale", "job", "--replicas", size)
        until(lambda: trains(round_), user.status, pause=user.pause)  # noqa: B023
        status = user.reaches("Running", reason="Running", replicas=2)
        assert f"a batch of 8 does not suit {size} ranks" in status["message"]
        assert "returned to 2 replicas" in user("why", "job").stdout
    assert user.finish()["counts"] == {"failures": 0, "disruptions": 0, "resizes": 4}
    steps = (user.folder / "steps").read_text().splitlines()
    assert steps == [f"{step} 2" for step in range(1, len(steps) + 1)]


@pytest.mark.once("local")
def test_the_retries_of_one_call_are_not_spent_on_the_next(user):
    user.write("prepare.py", "from paceline.train import Shards; Shards(range(2))")
    job = unstated(user, KEEPS_ITS_BEST)
    user.write("run.sh", "set -e; torchrun --max-restarts 3 prepare.py; torchrun train.py")
    job["spec"]["roles"]["worker"]["command"] = ["sh", "run.sh"]
    user.run(job, code=1)
    assert (user.folder / "best.pt").read_text() == "epoch 7"
