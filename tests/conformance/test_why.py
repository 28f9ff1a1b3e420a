"""`why` and `stacks`, on either back end, as one job of eight ranks meets fault after fault."""

import json
import random
import signal

import pytest

from harness import HANG_SECONDS, SCRIPTS, manifest, until

LOCKSTEP = ["python", str(SCRIPTS / "lockstep.py")]


def why(user, name="job"):
    return json.loads(user("why", name, "-o", "json").stdout)


@pytest.mark.slow
def test_the_culprit_is_named_from_the_first_hang_until_after_the_replicas_have_gone(user):
    on_a_cluster = hasattr(user, "kube")
    job = manifest(
        command=LOCKSTEP,
        replicas=2,
        processes=4,
        template={
            "spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": "400Mi"}}}]}
        },
        policy={"backoffLimit": 3, "cleanPodPolicy": "All"},
        spec={"monitor": {"hangTimeoutSeconds": HANG_SECONDS, "nodeFailureLimit": 0}},
    )
    run = user.start("run", "-f", user.file([job]))
    until(lambda: "a step" in user.printed(), user.printed)

    def fault(rank, code):
        """Returns what `why` then says."""
        before = user.reaches("Running")
        user.write("order", code).rename(user.folder / f"job-{before['round']}-{rank}")
        until(lambda: user.status()["counts"] != before["counts"], user.status, pause=user.pause)
        answer = why(user)
        cause = answer["cause"]
        assert (cause["role"], cause["index"], cause["rank"]) == ("worker", rank // 4, rank), answer
        return answer

    live = json.loads(user("stacks", "job", "-o", "json").stdout)
    assert sorted(rank for group in live["groups"] for rank in group["ranks"]) == list(range(8))
    assert all(g["frames"][0]["file"].endswith("lockstep.py") for g in live["groups"]), live
    assert not any(user.status()["counts"].values())

    asleep = fault(5, "time.sleep(600)")
    assert asleep["cause"]["kind"] == "Hang"
    assert "rank 5 (worker-1) sleeps" in asleep["cause"]["message"]
    assert [group["ranks"] for group in asleep["stacks"]] == [[5], [0, 1, 2, 3, 4, 6, 7]]
    assert asleep["stacks"][-1]["frames"][-1]["function"] == "all_reduce"

    stopped = fault(5, "os.kill(os.getpid(), signal.SIGSTOP)")
    assert (stopped["cause"]["kind"], stopped["stacks"][0]["state"]) == ("Hang", "stopped")
    assert "obey" in [frame["function"] for frame in stopped["stacks"][0]["frames"]]

    # Only a pod has a memory limit for the kernel to enforce.
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))\n"
    hog = fault(random.randrange(8), ("" if on_a_cluster else limit) + "b'x' * 2**30")
    assert hog["cause"]["kind"] == "OutOfMemory"
    assert ("OOMKilled" if on_a_cluster else "MemoryError") in hog["cause"]["message"]

    user.reaches("Running")
    user.host.kill(user.supervisor_pid("worker", 1), signal.SIGTERM)
    user.reaches("Running", round=5)
    evicted = why(user)
    assert (evicted["cause"]["kind"], evicted["cause"]["index"]) == ("Eviction", 1)
    assert "used no retry" in evicted["action"]

    fault(rank := random.randrange(8), "raise ValueError('\\x1b[31mno labels')")
    assert run.wait(120) == 1
    if on_a_cluster:
        until(lambda: not user.pods(), pause=user.pause)
    last, text = why(user), user("why", "job").stdout
    assert (last["cause"]["kind"], last["cause"]["rank"]) == ("Exception", rank)
    assert [each["round"] for each in last["earlier"]] == [1, 2, 3, 4]
    assert last["earlier"][0]["stacks"] == asleep["stacks"]
    for shown in (text, user.printed().rpartition("job failed after")[2]):
        assert "in obey" in shown and "ValueError: no labels" in shown and "\x1b" not in shown
        assert "failed the job: failure 4; backoffLimit is 3" in shown
    assert len(text.splitlines()) < 20
    assert "no ranks run" in user("stacks", "job", code=1).stderr
