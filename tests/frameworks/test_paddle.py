"""Real Paddle, collective and with parameter servers, judged by what it learns."""

import contextlib
import re

import psutil
import pytest

from example_jobs import BESIDE, Example
from harness import manifest, until

# Unlike `init_parallel_env`, fleet trains alone and says nothing unless it is given the endpoints.
FLEET = """
import paddle
from paddle.distributed import fleet

fleet.init(is_collective=True)
total = paddle.to_tensor([fleet.worker_index() + 1])
paddle.distributed.all_reduce(total)
print(f"{fleet.worker_num()} ranks, total {total.item()}")
"""
KILLED_ONCE = {"failures": 1, "disruptions": 0, "resizes": 0}


def launched(user, index):
    """The script that the launcher of one of the job's workers has started."""
    wanted = {"PACELINE_JOB": "job", "PADDLE_TRAINER_ID": str(index)}
    for process in user.processes():
        with contextlib.suppress(psutil.Error):
            is_script = process.cmdline()[1:3] == ["-u", "train.py"]
            if is_script and wanted.items() <= process.environ().items():
                return process
    raise AssertionError(f"worker {index} runs no script")


def turns(job, trainer):
    """For each process that has been that trainer, its losses in order."""
    found = {}
    lines = re.findall(rf"trainer {trainer}, pid (\d+): step \d+, loss (\S+)\n", job.output())
    for pid, loss in lines:
        found.setdefault(pid, []).append(float(loss))
    return list(found.values())


def has_learned(job, trainer, turn=0):
    """Waits for that, and returns the losses on the way."""

    def losses():
        found = turns(job, trainer)[turn:]
        return found[0] if found and len(found[0]) > 2 and found[0][-1] == 0 else None

    return until(losses, lambda: job.output()[-4000:], pause=0.1)


@pytest.mark.parametrize("beside", BESIDE)
def test_a_plain_script_survives_a_killed_worker_and_a_resize_warm(user, beside):
    job = Example(user, "paddle/job.yaml").endless().start()
    job.goes_on(20)
    if beside:
        other = Example(user, "paddle/job.yaml", "other")
        command = ["python", user.write("by_fleet.py", FLEET).name]
        other.roles["worker"] = {"processes": 2, "command": command}
        assert other.start().ends()["round"] == 1
        assert other.output().count("2 ranks, total 3") == 2
        assert user.status()["round"] == 1

    before = [job.parentage(job.rank("worker", index)) for index in (0, 1)]
    job.rank("worker", 1).kill()
    incident = user.reaches("Running", round=2)["incident"]
    assert (incident["index"], incident["exitCode"]) == (1, 137)
    job.goes_on(60)
    assert [job.parentage(job.rank("worker", index)) for index in (0, 1)] == before
    assert before[0] != before[1]

    user("scale", "job", "--replicas", 1)
    job.goes_on(10, "of 1: ")
    job.stop()
    assert job.succeeds()["counts"] == KILLED_ONCE | {"resizes": 1}
    # Alone, rank 0 sees every column, and half of them were learned from rank 1's gradients.
    assert job.steps("of 1: ")[0][1] < 1e-4
    assert [step for step, _ in job.steps("rank 0 of 2: ")].count(10) == 1  # it resumed


@pytest.mark.parametrize("beside", BESIDE)
def test_paddles_launcher_finds_its_peers_and_survives_a_killed_worker(user, beside):
    job = Example(user, "paddle/launch.yaml").endless().start()
    names = ["job"]
    if beside:
        # Here Paceline cannot see the launcher, and its flags are wrong.
        line = "python -m paddle.distributed.launch --nnodes 1 train.py out-other 1000000"
        other = Example(user, "paddle/launch.yaml", "other")
        other.roles["worker"]["command"] = ["sh", user.write("run.sh", line).name]
        other.start().goes_on(80, "rank 1 of 2: ")
        job.goes_on(10)
        other.stop()
        assert other.succeeds()["round"] == 1
        names.append("other")

    job.goes_on(10, "rank 0 of 2: ")
    launcher = launched(user, 1).parent()
    before = job.parentage(launcher)
    launched(user, 1).kill()
    assert user.reaches("Running", round=2)["incident"]["index"] == 1
    job.goes_on(80, "rank 1 of 2: ")
    assert not launcher.is_running()
    assert job.parentage(launched(user, 1).parent()) == before  # the launcher is a fork
    job.stop()
    assert job.succeeds()["counts"] == KILLED_ONCE
    for name in names:
        for index in (0, 1):
            log = user.folder / f"log/{user.namespace}.{name}.worker-{index}/workerlog.0"
            assert set(re.findall(r"rank (\d) of 2", log.read_text())) == {str(index)}


@pytest.mark.local
def test_a_scripts_error_is_reported_through_the_launcher(user):
    user.use("paddle")
    user.write("broken.py", "int('ten')")
    command = ["python", "-m", "paddle.distributed.launch", "broken.py"]
    user.apply(manifest(framework="paddle", command=command, restartPolicy="Never"))
    assert "exited with code 1: ValueError" in user.reaches("Failed")["message"]


@pytest.mark.once("cluster")
def test_trainers_come_and_go_while_the_server_keeps_the_model(user):
    job = Example(user, "paddle/ps.yaml", environment="paddle2").endless()
    job.roles["worker"]["replicas"] = 1
    job.start()
    assert has_learned(job, 0)[0] > 1
    server, first = job.rank("ps"), job.rank("worker", 0)

    # A trainer's first loss is that of the weights which it has just pulled from the server.
    user("scale", "job", "--replicas", 2)
    assert max(has_learned(job, 1)) < 1e-4
    second = job.rank("worker", 1)
    assert first.is_running()

    waiting = [process.pid for process in user.processes()]
    first.kill()
    assert max(has_learned(job, 0, turn=1)) < 1e-4
    again = job.rank("worker", 0)
    assert again.pid in waiting  # it had made its imports before it was needed
    assert second.is_running()

    user("scale", "job", "--replicas", 1)
    until(lambda: not second.is_running())
    done = len(turns(job, 0)[1])
    until(lambda: len(turns(job, 0)[1]) > done, pause=0.1)
    assert again.is_running() and server.is_running()
    job.stop()
    status = job.succeeds(forked=False)
    assert (status["round"], status["counts"]) == (1, KILLED_ONCE | {"resizes": 2})
    assert not server.is_running()
    assert max(turns(job, 1)[0]) < 1e-4
    assert (user.folder / "out-job/weights.npy").exists()  # trainer 0 is still the one that saves
    # Paddle replaces a global of its own as it trains, so a later import may not be preloaded.
    notes = [line for line in job.warm_start_notes() if "imported again" not in line]
    assert notes and all("standby process" in line for line in notes)


@pytest.mark.local
def test_two_jobs_with_servers_run_side_by_side_and_a_killed_server_restarts_its_own(user):
    jobs = [Example(user, "paddle/ps.yaml", name, "paddle2").endless() for name in ("job", "other")]
    for job in jobs:
        job.manifest["spec"]["warmStart"] = False  # which halves the imports
        job.roles["worker"]["replicas"] = 1
    job, other = jobs
    # As a PaddleJob with a Master has it.
    other.roles["ps"]["replicas"] = 2
    for role in other.roles.values():
        role["command"][1:1] = ["-m", "paddle.distributed.launch", "--log_dir", "logs"]
    for each in jobs:
        each.start()
    assert all(has_learned(each, 0)[0] > 1 for each in jobs)

    job.rank("ps").kill()
    other.stop()
    assert other.succeeds()["round"] == 1
    assert has_learned(job, 0, turn=1)[0] > 1  # the model is gone, and is learned again
    job.stop()
    status = job.succeeds()
    assert (status["round"], status["counts"], status["incident"]["role"]) == (2, KILLED_ONCE, "ps")
