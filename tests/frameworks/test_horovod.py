"""Real elastic Horovod over gloo, judged by who took which step and by what was learned."""

import contextlib
import re
import shutil
from collections import defaultdict

import psutil
import pytest
import yaml

from harness import ROOT, TIMEOUT, scaler, supervisor_of, until


class Training:
    """The example, which goes on until `finish`."""

    def __init__(self, user, name="job"):
        self._user, self._name = user, name
        self._log = user.folder / f"out-{name}/steps.log"
        user.use("horovod")
        shutil.copy(ROOT / "examples/horovod/train.py", user.folder)
        self.manifest = yaml.safe_load((ROOT / "examples/horovod/job.yaml").read_text())
        self.manifest["metadata"]["name"] = name
        self.command = self.manifest["spec"]["roles"]["launcher"]["command"]
        self.command[-2:] = [f"out-{name}", "1000000"]

    def steps(self):
        """The size and number of each step, by the host and the process that took it."""
        taken = defaultdict(list)
        for line in self._log.read_text().split("\n")[:-1] if self._log.exists() else ():
            host, pid, size, step = line.split()
            taken[host.removeprefix(f"{self._name}-"), pid].append((int(size), int(step)))
        return taken

    def goes_on_with(self, *hosts):
        """Waits until just these have taken ten more steps together."""
        latest = max((steps[-1][1] for steps in self.steps().values()), default=0)

        def done():
            return sorted(hosts) == sorted(
                host
                for (host, _), steps in self.steps().items()
                if sum(size == len(hosts) and step > latest for size, step in steps) >= 10
            )

        until(done, self._state, timeout=2 * TIMEOUT, pause=0.2)

    def rank(self, index):
        for process in supervisor_of(self._user, "worker", index, self._name).children(True):
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[:2] == ["python", "train.py"]:
                    return process
        raise AssertionError(self._state())

    def finish(self, ranks):
        self._user.write(f"out-{self._name}/stop", "")
        status = self._user.reaches("Succeeded", self._name)
        pattern = r"accuracy on held-out points: (\S+); weights sum to (\S+)"
        results = re.findall(pattern, self._user("logs", self._name).stdout)
        assert results == results[:1] * ranks != [], self._state()
        assert float(results[0][0]) > 0.9
        return status

    def _state(self):
        logs = self._user("logs", self._name)
        return f"{self._user.status(self._name)}\n{(logs.stdout + logs.stderr)[-6000:]}"


@pytest.mark.once("cluster")
@pytest.mark.timeout(600)  # four ranks start cold, one after the other
@pytest.mark.slow
def test_a_job_grows_shrinks_and_loses_a_worker_while_the_others_keep_running(user):
    job = Training(user)
    # As et-operator has it, whose requests these are.
    theirs = (ROOT / "examples/formats/et-operator.yaml").read_text()
    theirs = yaml.safe_load(theirs.replace("out 1000", "out-job 1000000"))
    user.apply(theirs | {"metadata": {"name": "job"}})
    job.goes_on_with("worker-0", "worker-1")
    survivors = [job.rank(0), job.rank(1)]
    env = survivors[1].environ()
    assert (env["PACELINE_ROLE"], env["PACELINE_INDEX"]) == ("worker", "1")

    # The script reaches the newcomer, which is not listed yet.
    user.write("greet.sh", "ssh \"${1%:*}\" 'echo $PACELINE_INDEX' > greeted")
    user.apply(scaler("out", toAdd={"count": 1}, script="greet.sh"))
    job.goes_on_with("worker-0", "worker-1", "worker-2")
    user.request_reaches("Succeeded", "out")
    assert (user.folder / "greeted").read_text() == "2\n"
    user.apply(scaler("in", toDelete={"count": 1}))
    user.request_reaches("Succeeded", "in")
    job.goes_on_with("worker-0", "worker-1")

    assert [job.rank(0), job.rank(1)] == survivors
    taken = job.steps()
    assert sorted(host for host, _ in taken) == ["worker-0", "worker-1", "worker-2"]
    for (host, _), steps in taken.items():
        sizes, numbers = zip(*steps, strict=True)
        first = numbers[0] if host == "worker-2" else 1
        assert list(numbers) == list(range(first, first + len(numbers))), "no step lost or redone"
        changes = [size for at, size in enumerate(sizes) if not at or sizes[at - 1] != size]
        assert changes == ([3] if host == "worker-2" else [2, 3, 2])
    assert user.status()["counts"] == {"failures": 0, "disruptions": 0, "resizes": 2}

    survivors[0].kill()
    incident = until(lambda: (s := user.status())["counts"]["failures"] and s["incident"])
    assert incident["message"] == "a rank of worker-0 was killed by SIGKILL"
    ((successor, _),) = until(lambda: job.steps().keys() - taken, timeout=2 * TIMEOUT, pause=0.2)
    assert successor.startswith("worker-0-")
    job.goes_on_with(successor, "worker-1")
    assert job.rank(1) == survivors[1]
    status = job.finish(ranks=2)
    assert (status["round"], status["counts"]["failures"]) == (1, 1)


@pytest.mark.local
def test_two_jobs_run_side_by_side_by_either_discovery_script(user):
    jobs = one, two = Training(user, "one"), Training(user, "two")
    two.command[:] = [word.replace("/etc/edl/", "/etc/mpi/") for word in two.command]
    for job in jobs:
        # Fewer than the example's --num-proc, and too few to look for a common interface.
        job.manifest["spec"]["roles"]["worker"]["replicas"] = 1
    user.apply(one.manifest, two.manifest)
    for job in (one, two, one):
        job.goes_on_with("worker-0")
    for job in jobs:
        assert job.finish(ranks=1)["round"] == 1
