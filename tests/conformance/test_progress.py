"""Steps, stragglers, the report, `logFolder` and floods of output, on either back end."""

import json
from datetime import datetime

import pytest

from harness import manifest, until

PRINTS = """
for step in range(1, 21):
    time.sleep(0.03)
    print(f"step {step}/100 loss {1 / step}")
    print(f"Validation: 50%|#| {step}/40 [00:01<00:01, 9.9it/s]", file=sys.stderr)
note("printed")
"""
# In lockstep, as far as can be seen: only its own account gives the slow rank away.
TELLS = """
from paceline.train.supervisor_client import tell
tell("progress", resumed=10)
for step in range(11, 29):
    time.sleep(0.26)
    print("step 999")
    tell("progress", step=step, total=28, metrics={"acc": 0.5}, busy=0.25 if rank else 0.05)
sys.exit(0)
"""
FLOODS = """
import random
lines = b"".join(b"step %d: %s\\n" % (n, b"x" * 200) for n in range(5000))[: 1 << 20]
for block in (lines, b"y" * (1 << 20), random.randbytes(1 << 20)):
    for _ in range({megabytes} // 3):
        sys.stdout.buffer.write(block)
print("\\nthe flood is over", flush=True)
note("flooded")
"""


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


def test_steps_are_followed_through_a_crash_and_every_second_is_booked(user):
    monitor = {"logFolder": "shared/logs"}
    job = manifest(replicas=2, spec={"monitor": monitor}, policy={"cleanPodPolicy": "All"})
    user.apply(job)
    ranks = user.ranks(1, 2)
    user.tell(ranks[0], PRINTS)
    until(lambda: user.status().get("progress"), pause=user.pause)
    until(lambda: user.events("printed"))
    user.tell(ranks[1], "sys.exit(3)")
    ranks = user.ranks(2, 2)
    progress = user.status()["progress"]
    assert {"round": 1, "firstStep": 1, "step": 20, "total": 100}.items() <= progress.items()
    assert progress["metrics"] == {"loss": 0.05} and 0 < progress["rate"] < 100
    for rank in ranks:
        user.tell(rank, TELLS)

    status = user.reaches("Succeeded")
    progress = status["progress"]
    assert (progress["step"], progress["earlierStep"], progress["resumedStep"]) == (28, 20, 10)
    assert progress["metrics"] == {"acc": 0.5}
    assert [(each["rank"], each["slowdown"]) for each in progress["stragglers"]] == [(1, 5)]
    assert "28/28" in user("get").stdout
    until(lambda: not user.remains(ranks[0]), pause=user.pause)

    report = json.loads(user("report", "job", "-o", "json").stdout)
    wall = seconds(status["completionTime"]) - seconds(user.job()["metadata"]["creationTimestamp"])
    parts = report["seconds"]
    assert sum(parts.values()) == pytest.approx(wall, abs=0.001)
    assert report["wallSeconds"] == pytest.approx(wall, abs=0.001)
    assert parts["repeated"] > 2 and parts["training"] > 2 and parts["hanging"] == 0
    assert parts["starting"] > 0 and parts["recovering"] > 0 and "unrecorded" not in parts
    assert parts["setup"] > 0 and report["incidents"][0]["lostSeconds"] > parts["repeated"]
    assert report["goodputPercent"] == pytest.approx(100 * parts["training"] / wall, abs=0.1)
    assert [(r["firstStep"], r["lastStep"]) for r in report["rounds"]] == [(1, 20), (11, 28)]
    assert [(each["round"], each["rank"]) for each in report["incidents"]] == [(1, 1)]
    assert report["samples"] and report["notes"] == []

    (folder,) = (user.folder / "shared/logs").iterdir()
    assert "step 20/100 loss 0.05\n" in (folder / "worker-0.rank-0.round-1.log").read_text()
    assert (folder / "worker-1.rank-1.round-2.log").read_text() == "step 999\n" * 18
    assert "step 20/100" in user("logs", "job", "--rank", "0").stdout


def test_a_flood_of_lines_an_endless_line_and_binary_data_grow_nothing(user):
    on_a_cluster = hasattr(user, "kube")
    user.apply(manifest())
    (rank,) = user.ranks(1, 1)
    user.reaches("Running")
    watched = [rank["supervisor"], user.controller_pid()]
    before = peak = list(map(user.host.resident_bytes, watched))

    def is_over():
        nonlocal peak
        peak = list(map(max, peak, map(user.host.resident_bytes, watched)))
        return user.events("flooded")

    user.tell(rank, FLOODS.format(megabytes=120 if on_a_cluster else 1026))
    until(is_over)
    assert max(after - first for after, first in zip(peak, before, strict=True)) < 24 << 20
    status = user.finish()
    assert (status["round"], status["counts"]["failures"]) == (1, 0)
    assert len(json.dumps(status)) < 4000
    assert sum(path.stat().st_size for path in user.home.rglob("worker-0.*.log")) < 128 << 20
