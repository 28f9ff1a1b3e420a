"""An edit reaches no round and no new replica of a job, until the job is restarted."""

from harness import manifest, until

SCRIPT = """
import os, time, model
with open("draft" + os.environ["RANK"], "w") as file:
    file.write(f"{RATE} {model.WIDTH}")
os.rename(file.name, f"seen-{os.environ['PACELINE_ROUND']}-{os.environ['RANK']}")
time.sleep(600)
"""


def test_every_replica_has_the_same_code_until_a_restart(user):
    def write(rate, width):
        user.write("train.py", f"RATE = {rate}{SCRIPT}")
        user.write("model.py", f"WIDTH = {width}")

    def seen(round_, ranks):
        files = [user.folder / f"seen-{round_}-{rank}" for rank in range(ranks)]
        until(lambda: all(file.exists() for file in files), user.status)
        return {file.read_text() for file in files}

    write(0.1, 8)
    user.apply(manifest(command=["python", "train.py"], maxReplicas=2))
    assert seen(1, 1) == {"0.1 8"}
    write(5.0, 64)
    user("scale", "job", "--replicas", 2)
    assert seen(2, 2) == {"0.1 8"}
    user("suspend", "job")
    user.reaches("Suspended")
    user("resume", "job")
    assert seen(3, 2) == {"0.1 8"}
    assert "model.py has changed on disk" in user("logs", "job").stdout
    user("restart", "job")
    assert seen(4, 2) == {"5.0 64"}
