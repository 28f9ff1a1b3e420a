"""Real MPI, in three implementations, judged by where its ranks ran and what they learned."""

import contextlib
import re
import shutil
import signal

import psutil
import pytest
import yaml

from harness import ROOT, supervisor_of, until

APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "labelSelector": {"matchLabels": {"paceline.dev/role": "worker"}},
                "topologyKey": "kubernetes.io/hostname",
            }
        ]
    }
}
# What the image of such a worker would hold.
START_SSHD = """
echo 'sshd:x:74:74::/var/empty:/bin/false' >> /etc/passwd; mkdir -p /var/empty
until [ -e go-ahead ]; do sleep 0.1; done
exec {0}/bin/sshd -De -f /dev/null -p 2222 -h /root/.ssh/id_rsa -o SetEnv=PATH=$PATH
"""


def example(user, name="job"):
    """It trains until `stop` is called."""
    shutil.copy(ROOT / "examples/mpi/train.py", user.folder)
    job = yaml.safe_load((ROOT / "examples/mpi/job.yaml").read_text())
    job["metadata"]["name"] = name
    roles = job["spec"]["roles"]
    roles["launcher"]["command"][-2:] = [f"out-{name}", "1000000"]
    if hasattr(user, "kube"):
        roles["worker"]["template"] = {"spec": {"affinity": APART}}
        roles["launcher"]["env"] = {"OMPI_MCA_mpi_yield_when_idle": "1"}  # the nodes share cores
    return job


def ranks_in(user, role, index=0, name="job"):
    found = []
    for process in supervisor_of(user, role, index, name).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            found += (
                [process]
                if words[1:4] == ["-m", "mpi4py", "train.py"] and "python" in words[0]
                else []
            )
    return found


def saves(user, name="job"):
    """Waits for a checkpoint that is newer than now."""
    path = user.folder / f"out-{name}/checkpoint.npz"

    def stamp():
        return path.stat().st_mtime_ns if path.exists() else 0

    def state():
        return f"{user.status(name)}\n{user('logs', name).stdout[-4000:]}"

    before = stamp()
    until(lambda: stamp() > before or user.status(name)["phase"] == "Failed", state, pause=0.2)
    assert stamp() > before, state()


def stop(user, name="job"):
    """Returns the steps after which its rounds began, and those at which they ended well."""
    user.write(f"out-{name}/stop", "")
    user.reaches("Succeeded", name)
    output = user("logs", name).stdout
    ends = re.findall(r"accuracy on held-out points after step (\d+): (\S+)", output)
    assert ends, output
    assert float(ends[-1][1]) > 0.95
    starts = re.findall(r"4 ranks start after step (\d+)", output)
    return list(map(int, starts)), [int(step) for step, _ in ends]


def assert_ranks_are_in_the_workers(user, name="job"):
    assert [len(ranks_in(user, "worker", index, name)) for index in (0, 1)] == [2, 2]
    assert ranks_in(user, "launcher", name=name) == []
    if hasattr(user, "kube"):
        pods = [p for p in user.pods(name) if "-worker-" in p["metadata"]["name"]]
        assert len({pod["spec"]["nodeName"] for pod in pods}) == 2


@pytest.mark.once("cluster")
@pytest.mark.parametrize("implementation", ["openmpi4", "openmpi5", "mpich"])
def test_ranks_run_in_the_workers_survive_a_kill_and_save_when_stopped(user, implementation):
    user.use(implementation)
    user.apply(example(user))
    saves(user)
    assert_ranks_are_in_the_workers(user)
    victim = ranks_in(user, "worker", 1)[0]
    assert (victim.environ()["PACELINE_ROLE"], victim.environ()["PACELINE_INDEX"]) == (
        "worker",
        "1",
    )

    victim.kill()
    incident = user.reaches("Running", round=2)["incident"]
    said = user("logs", "job", "--round", 1).stdout
    # Open MPI reports only the first end that it hears of, which can be a survivor's abort.
    if '"abort"' in said and "on signal 9" not in said:
        assert incident["role"] == "launcher", said
    else:
        blamed = incident["role"], incident["index"], incident["exitCode"]
        assert blamed == ("worker", 1, 137), said
    saves(user)
    user("restart", "job")
    user.reaches("Running", round=3)
    saves(user)

    starts, ends = stop(user)
    assert starts[0] == 0 < starts[1] < starts[2] == ends[0] < ends[1]
    assert user.status()["counts"] == {"failures": 1, "disruptions": 1, "resizes": 0}


@pytest.mark.local
@pytest.mark.parametrize("implementation", ["openmpi4", "openmpi5", "mpich"])
def test_two_jobs_run_side_by_side_and_one_loses_a_whole_worker(user, implementation):
    user.use(implementation)
    user.apply(example(user, "one"), example(user, "two"))
    for name in ("one", "two"):
        saves(user, name)
        assert_ranks_are_in_the_workers(user, name)
    orphans = ranks_in(user, "worker", 0, "two")
    supervisor_of(user, "worker", 0, "two").send_signal(signal.SIGKILL)
    incident = user.reaches("Running", "two", round=2)["incident"]
    assert (incident["role"], incident["index"]) == ("worker", 0)
    assert not psutil.wait_procs(orphans, timeout=30)[1]
    assert [len(stop(user, name)[0]) for name in ("one", "two")] == [1, 2]


RAISES = """
from mpi4py import MPI
MPI.COMM_WORLD.barrier()
if MPI.COMM_WORLD.rank == 3:
    raise ValueError("bad batch")
MPI.COMM_WORLD.barrier()
"""


@pytest.mark.local
@pytest.mark.parametrize("implementation", ["openmpi4", "openmpi5", "mpich"])
def test_a_rank_that_raises_fails_the_job_while_the_others_wait_for_it(user, implementation):
    user.use(implementation)
    job = example(user)
    job["spec"]["runPolicy"] = {"backoffLimit": 0}
    user.write("train.py", RAISES)
    user.apply(job)
    assert user.reaches("Failed")["counts"]["failures"] == 1
    logs = user("logs", "job")
    assert "ValueError: bad batch" in logs.stdout + logs.stderr


@pytest.mark.cluster
def test_workers_that_start_their_own_sshd_are_reached_through_it_with_the_jobs_keys(user):
    environment = user.use("openmpi4")
    job = example(user)
    job["spec"]["roles"]["worker"]["command"] = ["sh", "-c", START_SSHD.format(environment)]
    user.apply(job)
    user.says("its sshd is not listening yet")
    user.write("go-ahead", "")
    saves(user)
    assert_ranks_are_in_the_workers(user)
    victim = ranks_in(user, "worker", 1)[0]
    assert "sshd" in [parent.name() for parent in victim.parents()]

    victim.kill()
    user.reaches("Running", round=2)
    saves(user)
    starts, _ = stop(user)
    assert starts[0] == 0 < starts[1]
    assert user.status()["counts"]["failures"] == 1
